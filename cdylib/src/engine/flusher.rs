//! The thread that keeps the report on disk recent, so that a job that is killed leaves one. It
//! writes the metrics file too.
//!
//! It checks for changes at growing intervals, and writes at once when there is news. A token
//! bucket limits the rate of those writes. The thread takes no signal and no GIL, and never calls
//! the driver.

use crate::sync::{Arc, Condvar, Mutex, lock, spawn};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;
use std::time::{Duration, Instant};
use vramscope::device::News;

/// The first and the longest pause between periodic checks. The pause starts short and doubles, so
/// that a short job is covered too.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(12)];
/// The longest that a thread of the job's waits for grave news to reach the disk.
const WAIT_FOR_DISK: Duration = Duration::from_millis(250);
/// The size of the token bucket: this many announcements in a row are written without delay.
const BURST: f64 = 16.0;
/// The time in which the bucket regains one token.
const REFILL: Duration = Duration::from_secs(30);
/// The delay before news is written when the bucket is empty. Nobody waits for such a write.
const THROTTLED: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    is_started: bool,
    is_stopped: bool,
    /// How many announcements there have been, and how many of them the latest write covers.
    announced: u64,
    covered: u64,
    /// When the news that is waiting must be written, or `None` if there is none.
    due: Option<Instant>,
    /// How many of the [`BURST`] tokens were in use when the latest was taken, and when that was.
    spent: Option<(f64, Instant)>,
}

impl State {
    /// Takes a token from the bucket. Returns whether there was one.
    fn may_hurry(&mut self, now: Instant) -> bool {
        let left_over = |(spent, at): (f64, Instant)| spent - (now - at).div_duration_f64(REFILL);
        let spent = self.spent.map_or(0.0, left_over).max(0.0) + 1.0;
        if spent <= BURST {
            self.spent = Some((spent, now));
        }
        spent <= BURST
    }
}

/// The handle of the thread that writes the report. The first announcement starts the thread.
#[derive(Default)]
pub struct ReportFlusher {
    state: Mutex<State>,
    changed: Condvar,
}

impl ReportFlusher {
    /// Schedules a write, and waits briefly for it if the news is grave and not throttled.
    ///
    /// Only the `write` of the call that starts the thread is kept. Its argument is true for news,
    /// and false for a periodic check.
    pub fn announce(self: &Arc<Self>, news: News, write: impl FnMut(bool) + Send + 'static) {
        let (mut state, now) = (lock(&self.state), Instant::now());
        if state.is_stopped {
            return;
        }
        if !state.is_started {
            let flusher = self.clone();
            state.is_started = spawn("vramscope-report", move || flusher.run(write)).is_ok();
        }
        state.announced += 1;
        let (mine, hurry) = (state.announced, state.may_hurry(now));
        let due = if hurry { now } else { now + THROTTLED };
        if state.due.is_none_or(|earlier| due < earlier) {
            state.due = Some(due);
            self.changed.notify_all();
        }
        if hurry && news == News::Grave && state.is_started {
            let is_unwritten = |state: &mut State| state.covered < mine && !state.is_stopped;
            drop(self.changed.wait_timeout_while(state, WAIT_FOR_DISK, is_unwritten));
        }
    }

    /// Ends the thread for good. It does not wait for a write that is under way.
    pub fn stop(&self) {
        lock(&self.state).is_stopped = true;
        self.changed.notify_all();
    }

    fn run(&self, mut write: impl FnMut(bool)) {
        let [mut pause, longest] = PAUSES;
        let (mut state, mut look) = (lock(&self.state), Instant::now() + pause);
        while !state.is_stopped {
            let now = Instant::now();
            let next = state.due.map_or(look, |due| due.min(look));
            if now < next {
                let woken = self.changed.wait_timeout(state, next - now);
                state = woken.unwrap_or_else(PoisonError::into_inner).0;
                continue;
            }
            if now >= look {
                pause = longest.min(2 * pause);
                look = now + pause;
            }
            let (is_news, announced) = (state.due.take().is_some(), state.announced);
            drop(state);
            // A panic ends the thread, or the panic hook would repeat its message at every check.
            let is_broken = catch_unwind(AssertUnwindSafe(|| write(is_news))).is_err();
            state = lock(&self.state);
            (state.covered, state.is_stopped) = (announced, state.is_stopped || is_broken);
            self.changed.notify_all();
        }
    }
}
