//! A log of the job's allocations through its first few steps, from which another batch size can
//! be tried.
//!
//! It begins with the job, because where the optimizer's state lands in the first step decides how
//! much is lost to gaps ever after. If that log is no use, it begins again at the end of a step,
//! from the blocks that are live then.

use super::SiteId;
use super::input::ModelCall;
use crate::driver::Address;
use crate::pool::{Allocation, Pool, State};
use std::sync::Mutex;

/// The most allocations and frees in a log. Each try of a batch size replays them all.
const MAX_EVENTS: usize = 1 << 17;
/// A log is complete after this many training steps, once an optimizer has run in it.
const TRAINING_STEPS: usize = 3;
/// Otherwise it waits for this many steps, since gradients may be accumulating.
const MAX_STEPS: usize = 34;
/// How often a log may begin again. Each time costs a visit to every block.
const MAX_RESTARTS: u32 = 16;

/// An allocation or, with no bytes, a free.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Event {
    pub address: Address,
    pub bytes: u64,
    pub site: SiteId,
}

/// A step that has ended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LoggedStep {
    /// How many events the log had by its end.
    pub end: usize,
    pub call: Option<ModelCall>,
    pub training: bool,
    /// The most bytes that were live in it, and those live at its end.
    pub peak: u64,
    pub floor: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Open,
    /// It will begin again when the open step ends.
    Spoilt,
    Complete,
}

/// The log of one device.
#[derive(Default)]
pub(crate) struct StepLog {
    stage: Stage,
    events: Vec<Event>,
    steps: Vec<LoggedStep>,
    restarts: u32,
    has_optimizer: bool,
    /// The highest step of the job's main kind, whether or not it is in the log.
    highest: Option<LoggedStep>,
    /// The latest answer that a replay gave, with the key of its question.
    pub memo: Mutex<Option<([u64; 4], u64)>>,
}

impl StepLog {
    /// Adds an allocation, or with `bytes` of 0 a free.
    #[inline]
    pub(super) fn note(&mut self, block: &Allocation, bytes: u64) {
        if self.stage == Stage::Open {
            self.push(Event { address: block.address, bytes, site: SiteId(block.tag.site) });
        }
    }

    #[inline(never)]
    fn push(&mut self, event: Event) {
        self.events.push(event);
        if self.events.len() >= MAX_EVENTS {
            self.stage = if self.has_a_call() { Stage::Complete } else { Stage::Spoilt };
        }
    }

    fn has_a_call(&self) -> bool {
        self.steps.iter().any(|step| step.call.is_some())
    }

    pub(super) fn note_optimizer(&mut self) {
        self.has_optimizer = true;
    }

    /// Notes an error. What the job does next may have another batch size, and no step in common
    /// with the work that failed.
    pub(super) fn note_error(&mut self) {
        if self.stage == Stage::Open {
            self.stage = Stage::Spoilt;
        }
    }

    /// Forgets the steps, which have turned out to be parts of one.
    pub(super) fn forget_steps(&mut self) {
        (self.steps, self.highest) = Default::default();
        if self.stage == Stage::Complete {
            self.stage = Stage::Spoilt;
        }
    }

    /// Keeps a whole step if it is the highest yet. `is_early` says that it is one of its loop's
    /// first two. The second replaces the first, whose peak includes loading and searches for
    /// kernels.
    pub(super) fn weigh(&mut self, step: LoggedStep, is_early: bool) {
        let site = |it: &LoggedStep| it.call.map(|call| call.site);
        let gives_way = |old: LoggedStep| {
            (old.training, old.peak) < (step.training, step.peak)
                || is_early && site(&old) == site(&step) && old.training == step.training
        };
        if self.highest.is_none_or(gives_way) {
            self.highest = Some(step);
        }
    }

    /// Ends a step, and decides whether the log has enough.
    pub(super) fn end_step(&mut self, step: LoggedStep, pool: &Pool) {
        let trained = self.steps.iter().filter(|step| step.training).count();
        match self.stage {
            Stage::Open => {
                self.steps.push(step);
                let is_enough =
                    self.has_optimizer && step.training && trained + 1 >= TRAINING_STEPS;
                if is_enough || self.steps.len() >= MAX_STEPS {
                    self.stage = Stage::Complete;
                }
            }
            Stage::Spoilt => self.restart(pool),
            Stage::Complete => {
                if step.call.is_some() && (!self.has_a_call() || step.training && trained == 0) {
                    self.restart(pool);
                }
            }
        }
    }

    /// Begins again from the blocks that are live now, if that can be afforded.
    fn restart(&mut self, pool: &Pool) {
        let blocks = pool.stats().allocation.now() as usize;
        if self.restarts == MAX_RESTARTS || blocks > MAX_EVENTS / 2 {
            self.stage = Stage::Complete;
            return;
        }
        let live = pool.segments().flat_map(|it| it.blocks).filter(|it| it.state == State::Live);
        self.events = Vec::from_iter(live.map(|block| Event {
            address: block.address,
            bytes: pool.policy().block_size(block.requested),
            site: SiteId(block.tag.site),
        }));
        self.steps.clear();
        (self.stage, self.restarts) = (Stage::Open, self.restarts + 1);
    }

    /// The events, including any after the last step's end.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    pub fn steps(&self) -> &[LoggedStep] {
        &self.steps
    }

    pub fn highest(&self) -> Option<LoggedStep> {
        self.highest
    }

    /// How often the log has begun again. Unless that is 0, it does not show where older blocks lie.
    pub fn restarts(&self) -> u32 {
        self.restarts
    }
}
