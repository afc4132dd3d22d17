//! The native half of `vramscope.no_leaks`.

use super::{Error, holder};
use crate::engine;
use crate::frames::{PythonCaller, interpreter};
use pyo3::prelude::*;
use std::collections::HashMap;
use std::ffi::OsString;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use vramscope::guard::{self, Claim, Claims, GuardHooks, SiteKey, Wanted};
use vramscope::report::Process;
use vramscope::track::{Context, Stacks};

/// Whether frames can be read without the GIL. A scope reads them with the device locked, so
/// otherwise it does not read them at all.
pub static READS_DIRECTLY: AtomicBool = AtomicBool::new(false);
/// Whether Python's garbage collector is running.
static COLLECTING: AtomicBool = AtomicBool::new(false);
/// The Python function that searches for the holders of whatever is growing in an open scope.
static PEEK: OnceLock<Py<PyAny>> = OnceLock::new();
/// How many scopes have been opened, which is the next one's id.
static OPENED: AtomicU64 = AtomicU64::new(0);

const HOOKS: GuardHooks =
    GuardHooks { locate, is_collecting: || COLLECTING.load(Relaxed), ask_for_holders };

/// The site key of the allocation under way, or the default key if frames cannot be read. `None`
/// ignores the block: what a library makes while it is imported is not the scope's doing.
fn locate(stacks: &mut Stacks) -> Option<SiteKey> {
    if !READS_DIRECTLY.load(Relaxed) {
        return Some(SiteKey::default());
    }
    let key = SiteKey::of(&PythonCaller::python_only(None, Context::default()), stacks);
    let mut inner = stacks.lines(key.site).take_while(|(function, _)| function.library);
    (!inner.any(|(function, _)| function.file.starts_with("<frozen importlib"))).then_some(key)
}

fn ask_for_holders() {
    if interpreter::is_running() {
        interpreter::on_main_thread(|py| PEEK.get().map_or(Ok(()), |it| it.call0(py).map(drop)));
    }
}

/// Notes that a garbage collection starts or stops. It is meant for `gc.callbacks`.
#[pyfunction]
pub fn note_collection(phase: &str, _details: &Bound<'_, PyAny>) {
    COLLECTING.store(phase == "start", Relaxed);
}

/// Parses the claim that Python gives by name for each block's address.
fn claims(named: HashMap<u64, String>) -> Claims {
    let claim = |name: &str| match name {
        "state" => Claim::State,
        "named" => Claim::Named,
        "listed" => Claim::Listed,
        "graph" => Claim::Graph,
        _ => Claim::Inside,
    };
    named.into_iter().map(|(address, name)| (address, claim(&name))).collect()
}

/// The stretch of the job that one `no_leaks` watches. It has the same id on every device.
#[pyclass(frozen)]
pub struct Scope(u64);

fn untracked() -> PyErr {
    Error::new_err("tracking has stopped at a fault in vramscope, so no leak would show")
}

#[pymethods]
impl Scope {
    /// Opens a scope. While something grows in it, the main thread calls `peek`; only the first
    /// scope's `peek` is kept.
    #[new]
    fn new(peek: Py<PyAny>) -> PyResult<Self> {
        if !engine::is_started() {
            return Err(Error::new_err("vramscope has no device to watch, so no leak would show"));
        }
        PEEK.get_or_init(|| peek);
        let id = OPENED.fetch_add(1, Relaxed);
        engine::each_device().for_each(|mut device| device.open_scope(id, HOOKS));
        Ok(Self(id))
    }

    /// The live blocks that were allocated in the scope. For each site, it gives the lines of
    /// `file` on its stack, and the addresses.
    fn blocks(&self, file: OsString) -> Vec<(Vec<u32>, Vec<u64>)> {
        let file = file.to_string_lossy();
        engine::each_device().flat_map(|mut device| device.born_in_scope(self.0, &file)).collect()
    }

    /// The groups of blocks whose holders are worth a search, each with its device: those that leak
    /// given the claims in `named`, or without claims, those that are growing.
    fn suspects(&self, named: Option<HashMap<u64, String>>) -> Vec<(i32, Wanted)> {
        let claims = named.map(claims);
        let of_device = |index| {
            let wanted =
                engine::device(index).map(|mut it| it.scope_suspects(self.0, claims.as_ref()));
            wanted.unwrap_or_default().into_iter().map(move |wanted| (index, wanted))
        };
        (0..engine::device_count()).flat_map(of_device).collect()
    }

    /// Records a group's holder. `words` are its kind, its path and the advice.
    fn set_holder(&self, device: i32, group: guard::Group, words: (String, OsString, String)) {
        if let Ok(mut device) = engine::device(device) {
            device.set_scope_holder(self.0, group, holder(&words.0, words.1, words.2));
        }
    }

    /// A report as JSON, if more than `tolerance` bytes have leaked.
    fn verdict(&self, named: HashMap<u64, String>, tolerance: u64) -> PyResult<Option<String>> {
        let (claims, mut findings) = (claims(named), Vec::new());
        for index in 0..engine::device_count() {
            let mut device = engine::device(index).map_err(|_| untracked())?;
            findings.extend(device.scope_findings(self.0, &claims).ok_or_else(untracked)?);
        }
        if findings.iter().map(|entry| entry.finding.bytes).sum::<u64>() <= tolerance {
            return Ok(None);
        }
        let process = Process { pid: std::process::id(), ..Process::default() };
        guard::report(process, findings).as_ref().map(super::reports::to_json).transpose()
    }

    /// Closes the scope, and returns how many allocations it saw.
    fn close(&self) -> u64 {
        engine::each_device().map(|mut device| device.close_scope(self.0)).sum()
    }
}
