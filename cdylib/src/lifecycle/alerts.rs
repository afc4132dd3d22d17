//! Acting on a device's alerts, once it is unlocked.
//!
//! The search for holders needs the GIL, and the allocating thread may hold locks of PyTorch's that
//! the GIL's owner is waiting for. So the main thread is asked to search between two bytecodes.
//! If another Python thread allocated, the main one may be asleep, and a short-lived thread searches.

use crate::sync::{lock, spawn};
use crate::{engine, frames};
use pyo3::prelude::*;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::thread::JoinHandle;
use vramscope::device::{Alerts, News};
use vramscope::render::text::render_alert;
use vramscope::util::os::say;

static SEARCH: OnceLock<Py<PyAny>> = OnceLock::new();
static DUE: AtomicBool = AtomicBool::new(false);
static STOPPED: AtomicBool = AtomicBool::new(false);
pub static SEARCHER: Mutex<Option<JoinHandle<()>>> = Mutex::new(None);

/// `search` is called without arguments, and raises only what a signal handler does.
pub fn set_search(search: Py<PyAny>) {
    SEARCH.get_or_init(|| search);
}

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
        // The interpreter is up until `stop` has had the lock.
        DUE.store(frames::interpreter::on_main_thread(search_if_due), SeqCst);
    }
}

/// A KeyboardInterrupt that lands in the search is the job's, so it is passed on.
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

/// Lets a search finish, and allows no more: shutdown would kill its thread in mid-call.
pub fn stop(py: Python<'_>) {
    let searcher = {
        let mut searcher = lock(&SEARCHER);
        STOPPED.store(true, SeqCst);
        searcher.take()
    };
    py.detach(|| searcher.map(JoinHandle::join));
    let _ = search_if_due(py);
}

/// A forked child has no such thread.
pub fn forget_searcher(searcher: &mut Option<JoinHandle<()>>) {
    std::mem::forget(searcher.take());
    DUE.store(false, SeqCst);
}
