//! Finding the variable that counts a job's epochs, from a call of `backward()`.
//!
//! This is not written in Python, because a signal handler can raise at any line there, and its
//! exception could not be told from a fault of ours.

use super::locals::{CO_OPTIMIZED, variables};
use super::{PythonCaller, direct, public};
use crate::sync::{Mutex, lock};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt};
use rustc_hash::{FxBuildHasher, FxHashMap};
use vramscope::track::{Caller, Context};

const NAMES: [&str; 8] =
    ["epoch", "ep", "epoch_idx", "epoch_index", "epoch_id", "epoch_i", "i_epoch", "cur_epoch"];
const MAX_STACKS: usize = 1024;

/// How many frames out from the innermost the counter is, and its name.
type Place = (usize, &'static str);

/// The counter's place on each stack that has called `backward()`, by fingerprint. The lock is
/// held only with the GIL, and around no call into Python, so a fork never copies it while held.
static PLACES: Mutex<FxHashMap<u64, Option<Place>>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// The value of the epoch counter on the calling thread's stack, if it has one.
pub fn epoch_counter(py: Python<'_>) -> Option<i64> {
    let frames = || public::walk(py, direct::thread_state());
    let stack = PythonCaller::python_only(None, Context::default()).fingerprint();
    let known = lock(&PLACES).get(&stack).copied();
    let (depth, name) = known.unwrap_or_else(|| {
        let place = frames().enumerate().find_map(|(depth, it)| Some((depth, counter_in(&it)?)));
        let mut places = lock(&PLACES);
        if places.len() >= MAX_STACKS {
            places.clear();
        }
        *places.entry(stack).or_insert(place)
    })?;
    read(&frames().nth(depth)?, name)
}

fn is_function(code: &Bound<'_, PyAny>) -> Option<bool> {
    Some(code.getattr("co_flags").ok()?.extract::<u32>().ok()? & CO_OPTIMIZED != 0)
}

/// The name of the counter among the frame's own variables.
fn counter_in(frame: &Bound<'_, PyAny>) -> Option<&'static str> {
    let code = frame.getattr("f_code").ok()?;
    let lists: &[_] =
        if is_function(&code)? { &["co_varnames", "co_cellvars"] } else { &["co_names"] };
    let has = |list, name| code.getattr(list).and_then(|it| it.contains(name)).unwrap_or(false);
    let mut own = NAMES.into_iter().filter(|&name| lists.iter().any(|&list| has(list, name)));
    own.find(|name| read(frame, name).is_some())
}

/// The variable's value, if it is an integer.
fn read(frame: &Bound<'_, PyAny>, name: &str) -> Option<i64> {
    let value = if is_function(&frame.getattr("f_code").ok()?)? {
        let is_it = |key: &Bound<'_, PyAny>| key.extract::<&str>().is_ok_and(|key| key == name);
        variables(frame).ok()?.into_iter().find(|(key, _)| is_it(key))?.1
    } else {
        frame.getattr("f_globals").ok()?.cast_into::<PyDict>().ok()?.get_item(name).ok()??
    };
    value.cast_exact::<PyInt>().ok()?.extract().ok()
}
