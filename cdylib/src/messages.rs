//! All that the library prints inside a job.
//!
//! A thread that takes no signals does the writing, and lives only while there is some to do. So a
//! full pipe, a broken one or a stopped terminal can hold up that thread, and never the job.

use crate::sync::{Condvar, Mutex, MutexGuard, lock, spawn};
use std::backtrace::{Backtrace, BacktraceStatus};
use std::collections::VecDeque;
use std::sync::{Once, PoisonError};
use std::time::{Duration, Instant};
use vramscope::util::stderr::Stderr;

/// How long a thread waits for its message, so that it keeps its place in the job's own output.
const WAIT: Duration = Duration::from_millis(40);
/// How long the end of the process waits for a message.
const LAST_WAIT: Duration = Duration::from_secs(1);
/// With this many messages unwritten, further ones are dropped.
const BACKLOG: usize = 64;

/// Shows a message in a notebook, and returns whether it did.
pub type Notebook = fn(&str) -> bool;

/// The messages that wait to be written, and where they go.
pub struct Outbox {
    /// Each with the time it came. The thread runs while there is any, and is writing the first.
    queue: VecDeque<(Instant, String)>,
    stderr: Option<Stderr>,
    notebook: Option<Notebook>,
}

/// The process's one [`Outbox`]. No other lock is taken while this one is held.
pub static OUTBOX: Mutex<Outbox> =
    Mutex::new(Outbox { queue: VecDeque::new(), stderr: None, notebook: None });
static EMPTIED: Condvar = Condvar::new();

impl Outbox {
    /// Forgets the parent's messages, thread and notebook in a forked child.
    pub fn enter_child(&mut self) {
        self.queue.clear();
        self.notebook = None;
    }

    fn stderr(&mut self) -> Stderr {
        *self.stderr.get_or_insert_with(Stderr::now)
    }
}

/// Notes which file is the job's stderr, and has panics printed like any other message.
pub fn start() {
    static HOOK: Once = Once::new();
    lock(&OUTBOX).stderr();
    HOOK.call_once(|| {
        std::panic::set_hook(Box::new(|panic| {
            let trace = Some(Backtrace::capture());
            let trace = trace.filter(|it| it.status() == BacktraceStatus::Captured);
            say(&format!(
                "vramscope: {panic}\n{}",
                trace.map_or(String::new(), |it| it.to_string())
            ))
        }))
    });
}

/// Notes that the job was started with descriptor 2 closed, whatever that is by now.
pub fn started_without_stderr() {
    lock(&OUTBOX).stderr = Some(Stderr::Closed);
}

/// Offers each later message to `notebook` first, or no longer does.
pub fn set_notebook(notebook: Option<Notebook>) {
    lock(&OUTBOX).notebook = notebook;
}

/// Prints `text` where the job's user will see it, if there is such a place.
pub fn say(text: &str) {
    let mut outbox = lock(&OUTBOX);
    let has_writer = || !outbox.queue.is_empty() || spawn("vramscope-say", write_all).is_ok();
    if outbox.queue.len() < BACKLOG && has_writer() {
        outbox.queue.push_back((Instant::now(), text.into()));
        wait(outbox, WAIT);
    }
}

/// Waits a little longer for what has not been written, because the process is about to end.
pub fn flush() {
    wait(lock(&OUTBOX), LAST_WAIT);
}

/// Waits until the queue is empty, or its oldest message is as old as `limit`. So nobody waits for
/// a stderr that is known to be stuck.
fn wait(outbox: MutexGuard<'_, Outbox>, limit: Duration) {
    let Some((oldest, _)) = outbox.queue.front() else { return };
    let left = limit.saturating_sub(oldest.elapsed());
    let waited = EMPTIED.wait_timeout_while(outbox, left, |outbox| !outbox.queue.is_empty());
    drop(waited.unwrap_or_else(PoisonError::into_inner));
}

fn write_all() {
    let mut outbox = lock(&OUTBOX);
    while let Some((_, text)) = outbox.queue.front().cloned() {
        let (notebook, stderr) = (outbox.notebook, outbox.stderr());
        drop(outbox);
        if !notebook.is_some_and(|show| std::panic::catch_unwind(|| show(&text)).unwrap_or(false)) {
            stderr.write(&text);
        }
        outbox = lock(&OUTBOX);
        outbox.queue.pop_front();
    }
    EMPTIED.notify_all();
}
