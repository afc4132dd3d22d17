//! The native half of `vramscope.no_leaks`.

use super::Error;
use crate::engine;
use crate::frames::PythonCaller;
use crate::search::{self, Fault, Subject};
use pyo3::prelude::*;
use std::collections::HashMap;
use std::ffi::OsString;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use vramscope::guard::{self, Claim, Claims, GuardHooks, SiteKey};
use vramscope::report::Process;
use vramscope::track::Stacks;

/// How many scopes have been opened, which is the next one's id.
static OPENED: AtomicU64 = AtomicU64::new(0);

const HOOKS: GuardHooks = GuardHooks {
    locate,
    is_collecting: crate::collector::is_running,
    ask_for_holders: search::ask_for_peek,
};

/// The site key of the allocation under way, or the default key if frames cannot be read. `None`
/// ignores the block: what a library makes while it is imported is not the scope's doing.
fn locate(stacks: &mut Stacks) -> Option<SiteKey> {
    let Some(caller) = PythonCaller::if_direct() else { return Some(SiteKey::default()) };
    let key = SiteKey::of(&caller, stacks);
    let mut inner = stacks.lines(key.site).take_while(|(function, _)| function.library);
    (!inner.any(|(function, _)| function.file.starts_with("<frozen importlib"))).then_some(key)
}

/// Calls `work` in a copy of the job, and returns its bytes, of which there may be `room`. An
/// error's text is a clause that says why there are none.
#[pyfunction]
pub fn in_copy(py: Python<'_>, work: Py<PyAny>, room: u32) -> PyResult<Vec<u8>> {
    let result = match search::call(py, work.clone_ref(py), room)? {
        // The next copy is likely to be luckier.
        Err(Fault::Stuck) => search::call(py, work, room)?,
        result => result,
    };
    result.map_err(|why| Error::new_err(why.to_string()))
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
    /// Opens a scope.
    #[new]
    fn new() -> PyResult<Self> {
        if !engine::is_started() {
            return Err(Error::new_err("vramscope has no device to watch, so no leak would show"));
        }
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

    /// Searches with `find` for the holders of what has leaked, given the claims in `named`.
    fn search(&self, py: Python<'_>, named: HashMap<u64, String>, find: Py<PyAny>) -> PyResult<()> {
        search::wait_for_answers(py)?;
        search::search_now(py, Subject::Leaked(self.0, claims(named)), find)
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
