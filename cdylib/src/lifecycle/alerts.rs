//! Acting on a device's alerts, once it is unlocked.
//!
//! The search for holders needs the GIL, and the allocating thread may hold locks of PyTorch's that
//! the GIL's owner is waiting for. So the main thread is asked to search between two bytecodes. If
//! another Python thread allocated, the main one may be asleep, so a short-lived thread searches
//! instead.

use crate::sync::{lock, spawn};
use crate::{engine, frames};
use pyo3::prelude::*;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::thread::JoinHandle;
use vramscope::device::{Alerts, News};
use vramscope::render::text::render_alert;
use vramscope::util::os::say;

/// The Python function that searches for holders.
static SEARCH: OnceLock<Py<PyAny>> = OnceLock::new();
/// Whether a search has been asked for and has not yet begun.
static DUE: AtomicBool = AtomicBool::new(false);
static STOPPED: AtomicBool = AtomicBool::new(false);
/// The latest short-lived search thread. Its lock also orders requests for a search against
/// [`stop`].
pub static SEARCHER: Mutex<Option<JoinHandle<()>>> = Mutex::new(None);

/// Sets the Python function that searches for holders; only the first call counts. `search` is
/// called without arguments, and must raise only what a signal handler raises.
pub fn set_search(search: Py<PyAny>) {
    SEARCH.get_or_init(|| search);
}

/// Has the report written, prints the messages, and schedules a search for holders, as far as
/// `alerts` asks for each. No device may be locked.
#[cold]
pub fn act(alerts: Alerts) {
    // First, so that whoever kills the job on reading a warning finds it in the report.
    alerts.news.into_iter().for_each(engine::announce);
    alerts.messages.iter().for_each(|message| say(&render_alert(message)));
    if !alerts.wants_holders || SEARCH.get().is_none() {
        return;
    }
    let mut searcher = lock(&SEARCHER);
    if STOPPED.load(SeqCst) {
        return;
    }
    let was_due = DUE.swap(true, SeqCst);
    if frames::is_side_thread() {
        if searcher.as_ref().is_none_or(JoinHandle::is_finished) {
            let search = || _ = Python::try_attach(search_if_due);
            *searcher = spawn("vramscope", search).ok();
        }
    } else if !was_due {
        // The interpreter is still up: its shutdown calls `stop` first, which needs this lock.
        DUE.store(frames::interpreter::on_main_thread(search_if_due), SeqCst);
    }
}

/// Runs the search if one is due, then has the report written. An error, such as a
/// KeyboardInterrupt that lands in the search, belongs to the job and is passed on.
fn search_if_due(py: Python<'_>) -> PyResult<()> {
    match SEARCH.get().filter(|_| DUE.swap(false, SeqCst)) {
        Some(search) => {
            search.call0(py)?;
            py.detach(|| engine::announce(News::Grave));
            Ok(())
        }
        None => Ok(()),
    }
}

/// Finishes any search that is running or due, and allows no more. The interpreter's shutdown would
/// kill a search thread in mid-call.
pub fn stop(py: Python<'_>) {
    let searcher = {
        let mut searcher = lock(&SEARCHER);
        STOPPED.store(true, SeqCst);
        searcher.take()
    };
    py.detach(|| searcher.map(JoinHandle::join));
    let _ = search_if_due(py);
}

/// Forgets the search thread and any request for a search in a forked child, which has no such
/// thread to join.
pub fn forget_searcher(searcher: &mut Option<JoinHandle<()>>) {
    std::mem::forget(searcher.take());
    DUE.store(false, SeqCst);
}
