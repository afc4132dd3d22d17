//! Following the passes of a step, to learn which blocks outlive each.
//!
//! What is live when a backward pass begins was kept for it, and what that pass leaves are
//! gradients. Each look costs a visit to every site of the step, so it is taken only while there is
//! something new to see.

use super::ledger::Ledger;
use super::position::Work;

/// After a new site has appeared, the sites are looked at in this many steps.
const STEPS_TO_LOOK: u32 = 3;
/// Otherwise they are looked at in one step of this many, since their sizes may vary.
const LOOK_EVERY: u64 = 64;

/// Where the open step is among its passes.
#[derive(Default)]
pub(crate) struct Passes {
    work: Option<Work>,
    /// `work`, unless further requests of it must be looked at too.
    settled: Option<Work>,
    has_called_model: bool,
    steps: u64,
    /// The ledger's extent at the latest look, and how many more steps will be looked at.
    extent: usize,
    looks_left: u32,
    has_run_backward: bool,
    peak_before_update: u64,
}

impl Passes {
    /// The work whose requests need no call to [`Self::begin`].
    #[inline]
    pub(super) fn settled(&self) -> Option<Work> {
        self.settled
    }

    pub(super) fn unsettle(&mut self) {
        self.settled = None;
    }

    /// Notes a request of `work`, before it is met. `peak` is the open step's so far.
    pub(super) fn begin(&mut self, work: Work, is_settled: bool, peak: u64, ledger: &mut Ledger) {
        self.settled = is_settled.then_some(work);
        let before = self.work.replace(work);
        let is_first_model =
            work == Work::Model && !std::mem::replace(&mut self.has_called_model, true);
        let is_change = before != Some(work);
        self.has_run_backward |= work == Work::Backward;
        if is_change && work == Work::Optimizer {
            self.peak_before_update = peak;
        }
        if std::mem::replace(&mut self.extent, ledger.extent()) != self.extent {
            self.looks_left = STEPS_TO_LOOK;
        }
        if self.looks_left == 0 && !self.steps.is_multiple_of(LOOK_EVERY) {
            return;
        }
        if is_first_model {
            ledger.observe(|live, habits| habits.feeds_model |= live.this_step.blocks > 0);
        }
        if is_change && work == Work::Backward {
            ledger.observe(|live, it| {
                it.before_backward = it.before_backward.max(Some(live.all.bytes))
            });
        }
        if is_change && before == Some(Work::Backward) {
            ledger.observe(|live, it| it.after_backward = it.after_backward.max(live.all.bytes));
        }
    }

    pub(super) fn end_step(&mut self) {
        (self.settled, self.has_called_model) = (None, false);
        (self.steps, self.looks_left) = (self.steps + 1, self.looks_left.saturating_sub(1));
    }

    /// Whether the job has ever run a backward pass.
    pub fn has_run_backward(&self) -> bool {
        self.has_run_backward
    }

    /// The most bytes that were live in the step before its latest optimizer began.
    pub fn peak_before_update(&self) -> u64 {
        self.peak_before_update
    }
}
