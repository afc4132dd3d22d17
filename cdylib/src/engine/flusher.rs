//! The thread that keeps the report on disk recent, so that a job that is killed leaves one.
//!
//! It takes no signal and no GIL, and never calls the driver.

use crate::sync::{Arc, Condvar, Mutex, lock, spawn};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;
use std::time::{Duration, Instant};
use vramscope::device::News;

/// The pause between looks doubles from the first to the second, so a short job is covered too.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(12)];
/// How long a thread of the job's waits for grave news to reach the disk.
const WAIT_FOR_DISK: Duration = Duration::from_millis(250);
/// So much news is written at once. Beyond that it is written once a second, and nobody waits.
const BURST: f64 = 16.0;
/// The pause in which one more is allowed.
const REFILL: Duration = Duration::from_secs(30);
const THROTTLED: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    is_started: bool,
    is_stopped: bool,
    /// How much news there has been, and how much of it the latest writing covers.
    announced: u64,
    covered: u64,
    due: Option<Instant>,
    /// How much of [`BURST`] was used up, and when.
    spent: Option<(f64, Instant)>,
}

impl State {
    fn may_hurry(&mut self, now: Instant) -> bool {
        let left_over = |(spent, at): (f64, Instant)| spent - (now - at).div_duration_f64(REFILL);
        let spent = self.spent.map_or(0.0, left_over).max(0.0) + 1.0;
        if spent <= BURST {
            self.spent = Some((spent, now));
        }
        spent <= BURST
    }
}

#[derive(Default)]
pub struct ReportFlusher {
    state: Mutex<State>,
    changed: Condvar,
}

impl ReportFlusher {
    /// The first `write` is kept. It is told whether there is news.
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

    /// It does not wait for a writing that is under way.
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
            // The panic hook has said what went wrong, and would say it again at every look.
            let is_broken = catch_unwind(AssertUnwindSafe(|| write(is_news))).is_err();
            state = lock(&self.state);
            (state.covered, state.is_stopped) = (announced, state.is_stopped || is_broken);
            self.changed.notify_all();
        }
    }
}
