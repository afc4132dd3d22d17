//! Searching a copy of the job for what holds its memory.
//!
//! The job pays only for a fork. The copy may take its time, get stuck or crash, and nothing that it
//! does to the interpreter or to PyTorch can reach the job.
//!
//! This file decides when to search. `errand` gets the GIL and the devices' locks, `copy` forks and
//! follows, `inside` is the copy's side of that, and `holders` and `census` have the questions and
//! the answers.

mod budget;
mod census;
#[allow(unsafe_code)]
mod copy;
#[allow(unsafe_code)]
mod errand;
#[allow(unsafe_code)]
mod gil;
mod holders;
#[allow(unsafe_code)]
mod inside;
#[allow(unsafe_code)]
mod mailbox;

pub use copy::Fault;
pub use errand::{SEARCHES, Searches};
pub use holders::Subject;

use crate::engine;
use crate::sync::lock;
use budget::Delay;
use errand::{Devices, Errand, Ticket};
use holders::{Allocating, Message};
use mailbox::Mailbox;
use pyo3::prelude::*;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError::Timeout};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use vramscope::device::SearchReason;

/// How long the end of a job, or a report on demand, waits for the searches under way.
const WAIT_FOR_ANSWERS: Duration = Duration::from_secs(8);
/// How long the end of a job then waits for them to stop.
const WAIT_FOR_STOP: Duration = Duration::from_secs(1);
/// How long an allocation under `no_leaks` waits for a search. Each answer spares later ones.
const WAIT_FOR_PEEK: Duration = Duration::from_secs(3);
/// How often a wait lets the job's signal handlers run.
const SLICE: Duration = Duration::from_millis(20);

/// The Python function that searches, and when it was set, which is the job's start.
static FIND: OnceLock<(Arc<Py<PyAny>>, Instant)> = OnceLock::new();
/// Whether something is growing in a scope, and has not been searched for.
static PEEK_IS_DUE: AtomicBool = AtomicBool::new(false);

/// Sets the Python function that a copy calls with groups of blocks, the seconds and the scale of an
/// attempt, and the one with which it takes stock. Only the first call counts.
pub fn start(find: Bound<'_, PyAny>, take_stock: Py<PyAny>) -> PyResult<()> {
    gil::locate(find.py())?;
    census::start(take_stock);
    FIND.get_or_init(|| (Arc::new(find.unbind()), Instant::now()));
    Ok(())
}

fn is_on() -> bool {
    let is_wanted = FIND.get().is_some() && engine::settings().is_some_and(|it| it.holders);
    is_wanted && !lock(&SEARCHES).is_stopped
}

/// Starts a search of `subject`.
fn search(ticket: Ticket, subject: Subject, find: Arc<Py<PyAny>>) -> Errand {
    let (asked, begun) = (subject.clone(), Instant::now());
    let work = move |py: Python<'_>, devices: Devices<'_>, mailbox: &Mailbox| {
        asked.answer(devices, find.bind(py), mailbox)
    };
    errand::run(ticket, holders::ROOM, work, move |news| {
        let news = news.map(|it| serde_json::from_slice::<Message>(it).unwrap_or_default());
        let is_answer = news.as_ref().is_ok_and(|(_, answers)| answers.is_some());
        let is_outdated = is_answer && subject.is_of_suspects() && {
            let latest = &mut lock(&SEARCHES).answered;
            *latest = Some(begun).max(*latest);
            *latest > Some(begun)
        };
        for index in 0..engine::device_count() {
            let Ok(mut device) = engine::device(index) else { continue };
            match &news {
                Ok(message) => holders::record(index, &mut device, message, is_outdated),
                Err(fault) => subject.give_up(index, &mut device, fault),
            }
            let alerts = device.take_alerts();
            drop(device);
            alerts.inspect(engine::pass_on);
        }
        is_answer
    })
}

/// A ticket for a search, if a job that began at `started` can afford one for this reason now.
fn admit(reason: SearchReason, started: &Instant, is_charged: bool) -> Result<Ticket, Delay> {
    let check = |resident: Option<u64>| {
        let mut searches = lock(&SEARCHES);
        searches.budget.resident = resident.unwrap_or(searches.budget.resident);
        searches.budget.allows(reason, started.elapsed()).map(|()| searches)
    };
    // A search that was put off is asked for every few steps, so the first check reads no file.
    check(None).map(drop)?;
    Ok(Ticket::issue(&mut *check(Some(copy::own_figure("RssAnon:") << 10))?, is_charged))
}

/// Has a copy take stock of a device that is at a peak, if the job can afford that. A device asks
/// only a few times, so the cost is not charged to later searches. No lock may be held.
pub fn request_at_peak(device: i32) {
    let Some((find, started)) = FIND.get().filter(|_| is_on()) else { return };
    if let Ok(ticket) = admit(SearchReason::Unsearched, started, false) {
        let _ = engine::device(device).map(|mut device| device.note_copy_at_peak());
        Allocating::during(|it| drop(search(ticket, Subject::Peak(device, it), find.clone())));
    }
}

/// Waits for the search at an error, so that the error's text can have what it finds.
fn wait_at_error(errand: &Errand, started: &Instant) {
    let (begun, limit) = (Instant::now(), lock(&SEARCHES).budget.wait_at_error(started.elapsed()));
    if errand.has_begun {
        let _ = errand.has_ended.recv_timeout(limit);
        lock(&SEARCHES).budget.waited += begun.elapsed();
    }
}

/// Starts the search that a device wants, or puts it off if the job cannot afford it yet. No lock
/// may be held. It waits for no other device's, since that one may be waiting for this thread.
pub fn request(device: i32, reason: SearchReason) {
    let Some((find, started)) = FIND.get().filter(|_| is_on()) else { return };
    match admit(reason, started, true) {
        Ok(ticket) if reason == SearchReason::Error => Allocating::during(|it| {
            wait_at_error(&search(ticket, Subject::Error(device, it), find.clone()), started)
        }),
        Ok(ticket) => drop(search(ticket, Subject::Suspects, find.clone())),
        Err(delay) => {
            let Ok(mut device) = engine::device(device) else { return };
            if delay == Delay::Costly && reason > SearchReason::Grown {
                device.note_unsearched("a search would cost this job too much time");
            }
            device.postpone_search(reason);
        }
    }
}

/// Asks for [`peek`]. It may be called with a device locked.
pub fn ask_for_peek() {
    PEEK_IS_DUE.store(true, Relaxed);
}

/// Whether [`peek`] has been asked for.
#[inline]
pub fn peek_is_due() -> bool {
    PEEK_IS_DUE.load(Relaxed)
}

/// Searches for what is growing in the open scopes, and waits for the answer. A function's list is
/// gone when it returns, so its name must be learnt while it grows. No lock may be held.
#[cold]
pub fn peek() {
    let Some((find, _)) = FIND.get().filter(|_| PEEK_IS_DUE.swap(false, Relaxed) && is_on()) else {
        return;
    };
    let ticket = Ticket::issue(&mut lock(&SEARCHES), false);
    let _ = search(ticket, Subject::Growing, find.clone()).has_ended.recv_timeout(WAIT_FOR_PEEK);
}

/// Waits without the GIL until `is_over`, which may wait for as long as it is given. The job's
/// signal handlers run meanwhile, and an exception of theirs ends the wait.
fn wait(py: Python<'_>, mut is_over: impl FnMut(Duration) -> bool + Send) -> PyResult<()> {
    // A handler may fork, and its child has no search to wait for.
    let job = std::process::id();
    while std::process::id() == job && !py.detach(|| is_over(SLICE)) {
        py.check_signals()?;
    }
    Ok(())
}

fn wait_for_end(py: Python<'_>, has_ended: Receiver<()>) -> PyResult<()> {
    wait(py, move |slice| has_ended.recv_timeout(slice) != Err(Timeout))
}

/// Waits briefly until each search under way has an answer.
pub fn wait_for_answers(py: Python<'_>) -> PyResult<()> {
    let deadline = Instant::now() + WAIT_FOR_ANSWERS;
    wait(py, |slice| {
        errand::wait_until(slice, |it| it.unanswered == 0) || Instant::now() > deadline
    })
}

/// Starts a search that the budget does not cover, with `find` in place of the usual function.
fn search_uncharged(subject: Subject, find: Py<PyAny>) -> Option<Receiver<()>> {
    let ticket = is_on().then(|| Ticket::issue(&mut lock(&SEARCHES), false))?;
    Some(search(ticket, subject, Arc::new(find)).has_ended)
}

/// Searches with `find`, because the job asks for it, and waits for the answer.
pub fn search_now(py: Python<'_>, subject: Subject, find: Py<PyAny>) -> PyResult<()> {
    search_uncharged(subject, find).map_or(Ok(()), |has_ended| wait_for_end(py, has_ended))
}

/// Calls `work` in a copy, and returns the bytes that it returns, of which there may be `room`.
pub fn call(py: Python<'_>, work: Py<PyAny>, room: u32) -> PyResult<Result<Vec<u8>, Fault>> {
    // On PyTorch's own allocator, nothing has called `start`.
    gil::locate(py)?;
    let ticket = Ticket::issue(&mut lock(&SEARCHES), false);
    let work = move |py: Python<'_>, _: Devices<'_>, mailbox: &Mailbox| {
        mailbox.post(work.bind(py).call0()?.extract()?);
        Ok(())
    };
    let (send, news) = mpsc::channel();
    let on_news = move |it: Result<&[u8], Fault>| send.send(it.map(Vec::from)).is_ok();
    wait_for_end(py, errand::run(ticket, room, work, on_news).has_ended)?;
    Ok(news.try_recv().unwrap_or(Err(Fault::Crashed)))
}

/// Ends all searching, because the interpreter is about to shut down. It first searches with `find`
/// for new suspects whose search was put off, and waits briefly for every answer.
pub fn stop(py: Python<'_>, find: Option<Py<PyAny>>) -> PyResult<()> {
    let owed = engine::each_device().filter_map(|mut device| device.take_search_reason()).max();
    if let Some(find) = find.filter(|_| owed > Some(SearchReason::Grown)) {
        search_uncharged(Subject::Suspects, find);
    }
    let waited = wait_for_answers(py);
    lock(&SEARCHES).is_stopped = true;
    py.detach(|| errand::wait_until(WAIT_FOR_STOP, |it| it.budget.running == 0));
    waited
}
