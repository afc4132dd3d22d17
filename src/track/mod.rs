//! Tracking which code allocated each block, and in which step of the job.
//!
//! - A *site* is a whole call stack, by source line.
//! - A *step* is one iteration of the job's main loop. It ends at the first allocation of the next,
//!   so every site is sampled at the same point of the loop.
//!
//! For each request, the [`Tracker`] interns the caller's stack in [`Stacks`] and shows it to the
//! [`Clock`], which finds steps. The [`Ledger`] accounts for the block under its site, and adds a
//! sample to each changed site's [`Trend`] when a step ends. Leaks are diagnosed from those trends.
#![forbid(unsafe_code)]

mod input;
mod landmarks;
mod ledger;
mod load;
mod loaders;
mod marks;
pub mod names;
mod passes;
mod position;
mod release;
pub mod roles;
mod sizes;
mod stack;
mod step_log;
mod steps;
mod timeline;
mod traits;
mod trend;

#[cfg(not(test))]
#[doc(hidden)]
pub use crate::compat::track::*;
pub use crate::thresholds::BREAK;
pub use input::Input;
pub(crate) use input::{Fitted, Inputs};
pub use landmarks::{FrameView, Landmarks};
pub(crate) use ledger::Habits;
pub use ledger::{Amount, Holding, Ledger, Outlier, Site};
pub use marks::{HighWaterMarks, Level, Record};
pub use position::{Position, Work};
pub(crate) use release::Releaser;
pub use roles::{Function, Role};
pub use stack::{Caller, Context, Frame, Models, SiteId, Stacks};
pub(crate) use step_log::{Event, LoggedStep, StepLog};
pub use steps::{Clock, Phase, Signal, Time};
pub use timeline::Row;
pub(crate) use traits::{Topic, Traits};
pub(crate) use trend::Measure;
pub use trend::Trend;

use crate::pool::{Allocation, Pool, Tag};
use load::Load;
use loaders::Loaders;
use passes::Passes;
use steps::Tick;
use timeline::Timeline;

/// The most memory in use over some period. The tracker keeps its own peaks, because frameworks
/// reset the pool's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peaks {
    /// The most bytes allocated at once.
    pub allocated: u64,
    /// The most bytes reserved at once.
    pub reserved: u64,
}

impl Peaks {
    #[inline]
    fn of(pool: &Pool) -> Self {
        Self {
            allocated: pool.stats().allocated_bytes.now(),
            reserved: pool.stats().reserved_bytes.now(),
        }
    }

    #[inline]
    fn max(self, other: Self) -> Self {
        Self {
            allocated: self.allocated.max(other.allocated),
            reserved: self.reserved.max(other.reserved),
        }
    }
}

/// A step whose peak was the highest yet and well above the usual, with the block to blame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Surge {
    /// The site that allocated the unusually large block.
    pub site: SiteId,
    /// That block, compared with the site's usual sizes.
    pub outlier: Outlier,
    /// The most bytes allocated at once during the step.
    pub peak: u64,
    /// The median of the earlier steps' peaks.
    pub usual_peak: u64,
}

/// The history of one device's allocations, by site and by step.
#[derive(Default)]
pub struct Tracker {
    stacks: Stacks,
    clock: Clock,
    ledger: Ledger,
    timeline: Timeline,
    /// The peaks of the open step, which is the one in progress.
    step_peaks: Peaks,
    /// The peaks over all steps that have ended.
    earlier_peaks: Peaks,
    /// A histogram of each step's peak of allocated bytes.
    peak_sizes: sizes::Sizes,
    /// The latest surge, until it is taken.
    surge: Option<Surge>,
    passes: Passes,
    inputs: Inputs,
    log: StepLog,
    loaders: Loaders,
    /// The size of the first block that a model has asked for in the open step, or 0.
    first_in_model: u64,
    /// How many blocks the job had allocated when that step began.
    earlier_allocations: u64,
    /// How each measure of the steps' loads has moved. It stands in the place of the bytes.
    loads: [Trend; 2],
    /// The most bytes that were live in the latest step to end, and those live at its end.
    last_step: (u64, u64),
    /// The site of the request that ended that step.
    first_site: SiteId,
    /// Whether the job is over.
    pub(crate) is_finished: bool,
}

impl Tracker {
    /// Notes a request that `pool` is about to get, and returns the tag for its block.
    #[inline]
    pub fn request(&mut self, caller: &impl Caller, size: u64, pool: &Pool) -> Tag {
        let (site, work) = self.stacks.with_call(caller, |call| {
            self.clock.observe(call, caller.models(), size);
            (call.site, call.work)
        });
        if !self.clock.ticks.is_empty() {
            self.apply_ticks(pool);
            self.first_site = site;
        }
        if work != self.passes.settled() {
            self.change_work(site, work, size, caller);
        }
        self.ledger.tag(site)
    }

    /// Notes a request that begins other work than the last, or that may show the step's input.
    #[cold]
    fn change_work(&mut self, site: SiteId, work: Option<Work>, size: u64, caller: &dyn Caller) {
        let Some(work) = work else { return };
        if work == Work::Model && self.first_in_model == 0 {
            self.first_in_model = size;
        }
        if work == Work::Model && self.inputs.is_looking() {
            self.inputs.look(site, || caller.input());
        }
        if work == Work::Optimizer {
            self.log.note_optimizer();
        }
        let is_settled = work != Work::Model || !self.inputs.is_looking();
        self.passes.begin(work, is_settled, self.step_peaks.allocated, &mut self.ledger);
    }

    /// Accounts for a block that `pool` has just handed out.
    #[inline]
    pub fn allocated(&mut self, block: &Allocation, pool: &Pool) {
        self.ledger.add(block);
        self.log.note(block, block.wanted);
        self.step_peaks = self.step_peaks.max(Peaks::of(pool));
    }

    /// Accounts for a block that the job has freed.
    #[inline]
    pub fn freed(&mut self, block: &Allocation) {
        self.remove(block);
    }

    /// As [`Self::freed`], and returns whether the block's site has now given back its growth.
    #[inline]
    pub(crate) fn remove(&mut self, block: &Allocation) -> bool {
        self.log.note(block, 0);
        self.ledger.remove(block)
    }

    /// Notes that it was the garbage collector that freed `block`.
    pub(crate) fn note_collected(&mut self, block: &Allocation) {
        self.ledger.collect(block);
    }

    /// Notes the frames that have made `site` give back its growth.
    pub(crate) fn note_releaser(&mut self, site: SiteId, freeing: &[Frame]) {
        let mut functions = Vec::from_iter(self.stacks.lines(site).map(|(function, _)| function));
        functions.reverse();
        self.ledger.name_releaser(site, Releaser::of(&functions, freeing));
    }

    /// Notes that the data loader which was started at `place` has this many batches.
    pub(crate) fn note_loader(&mut self, place: u64, batches: u64) {
        self.loaders.begin(place, batches, self.clock.now());
    }

    /// Applies what the job says about its progress, which may end a step.
    pub fn signal(&mut self, signal: &Signal, pool: &Pool) {
        self.clock.signal(signal);
        self.apply_ticks(pool);
    }

    /// Forgets the history, as a forked child must. Live blocks are still counted.
    pub fn restart(&mut self, pool: &Pool) {
        self.clock.restart();
        self.is_finished = false;
        self.apply_ticks(pool);
        (self.step_peaks, self.earlier_peaks) = (Peaks::of(pool), Peaks::default());
    }

    /// Counts the job's last step.
    pub fn finish(&mut self) {
        self.clock.finish();
        self.is_finished = true;
    }

    /// As [`Self::finish`], and keeps that step for the estimate of the largest batch.
    pub(crate) fn finish_on(&mut self, pool: &Pool) {
        let before = self.clock.now();
        self.finish();
        if self.clock.now() != before && self.log.steps().is_empty() && !self.ledger.cut_short {
            let training = self.clock.now().train_steps > before.train_steps;
            self.log_step(training, self.step_peaks.allocated, pool);
        }
    }

    /// How far the step that is ending rose above what lasts. Any more that its models have left
    /// than before does not count as lasting, since the next step will make as much again.
    fn swing(&self, peak: u64) -> u64 {
        let growth = self.ledger.total().saturating_sub(self.last_step.1);
        let left = || {
            let in_models =
                self.ledger.touched().filter(|it| self.stacks.traits(it.0).work == Work::Model);
            in_models.map(|(_, site)| site.live.this_step.bytes).sum::<u64>()
        };
        let left = if growth > peak / 100 { growth.min(left()) } else { 0 };
        peak.saturating_sub(self.ledger.total() - left)
    }

    /// Passes the end of a step to what follows inputs and passes, and to the log.
    fn log_step(&mut self, training: bool, peak: u64, pool: &Pool) {
        let (is_whole, floor) = (!self.ledger.cut_short, self.ledger.total());
        let call = self.inputs.end_step(is_whole);
        let is_early =
            call.and_then(|it| self.inputs.fitted(it.site)).is_some_and(|it| it.steps <= 2);
        let step = LoggedStep { end: self.log.events().len(), call, training, peak, floor };
        if is_whole && call.is_some() {
            self.log.weigh(step, is_early);
        }
        self.log.end_step(step, pool);
        self.passes.end_step();
        self.last_step = (peak, floor);
    }

    /// The load of the step that ends at `time`, which is added to the trends of the loads.
    fn take_load(&mut self, time: Time, training: bool) -> Load {
        let (first_in_model, allocations) =
            (std::mem::take(&mut self.first_in_model), self.ledger.allocations());
        let input = self.inputs.latest().map(|it| it.bytes());
        let requests = allocations - std::mem::replace(&mut self.earlier_allocations, allocations);
        // Only what the user would recognise is followed, and only in a step that ran a model.
        let measures = [input, (first_in_model > 0).then_some(requests)];
        for (trend, measure) in self.loads.iter_mut().zip(measures) {
            if let Some(bytes) = measure.filter(|&it| it != trend.level.bytes) {
                trend.push(Level { time, bytes, ..Level::default() }, training, Load::default());
            }
        }
        Load { input: input.unwrap_or(first_in_model), requests }
    }

    /// Applies the step ends and restarts that the clock has queued to the ledger and the timeline.
    #[cold]
    fn apply_ticks(&mut self, pool: &Pool) {
        for at in 0..self.clock.ticks.len() {
            let tick = self.clock.ticks[at];
            let Tick::Step { now, epoch, opens_epoch, training, phase } = tick else {
                self.ledger.restart();
                self.timeline = Timeline::default();
                self.log.forget_steps();
                self.loaders.restart();
                self.loads = Default::default();
                continue;
            };
            let peaks = std::mem::replace(&mut self.step_peaks, Peaks::of(pool));
            if peaks.allocated > self.earlier_peaks.allocated {
                self.surge = self.find_surge(peaks.allocated, now.steps).or(self.surge);
            }
            self.peak_sizes.add(peaks.allocated);
            let swing = self.swing(peaks.allocated);
            self.log_step(training, peaks.allocated, pool);
            let load = self.take_load(now, training);
            self.ledger.end_step(now, opens_epoch, training, swing, load);
            self.earlier_peaks = self.earlier_peaks.max(peaks);
            self.timeline.push(Row {
                step: now.steps,
                epoch,
                phase,
                usage: pool.usage(),
                peak_allocated: peaks.allocated,
                peak_reserved: peaks.reserved,
            });
        }
        self.clock.ticks.clear();
    }

    /// Looks for the block to blame, if `peak` is more than a quarter above the median step's.
    fn find_surge(&self, peak: u64, step: u64) -> Option<Surge> {
        let usual_peak =
            self.peak_sizes.percentile(50).filter(|&usual| peak > usual + usual / 4)?;
        let outliers = self.ledger.touched().filter_map(|(id, site)| {
            Some((id, site.outlier(site.largest_in_step, step, || self.is_plain(id))?))
        });
        let (site, outlier) = outliers.max_by_key(|(id, outlier)| (outlier.size, id.0))?;
        // A small outlier beside a leak or a larger phase is not why the peak is high.
        (16 * outlier.size >= peak - usual_peak).then_some(Surge {
            site,
            outlier,
            peak,
            usual_peak,
        })
    }

    /// Whether the site's work is [`Work::Plain`] or a data loader's. Such a line does not stand
    /// for many layers or parameters, so its blocks can be compared with each other.
    pub fn is_plain(&self, site: SiteId) -> bool {
        matches!(self.stacks.work(site), Work::Plain | Work::Loader)
    }

    /// Notes the input of the model whose request the cache has just missed, in case it is refused.
    pub(crate) fn missed(&mut self, caller: &dyn Caller) {
        self.inputs.at_miss = caller.input().or(self.inputs.at_miss);
    }

    /// Notes that a request of the open step was refused.
    pub fn refused(&mut self) {
        self.ledger.cut_short = true;
        self.log.note_error();
        self.inputs.look_again();
        self.passes.unsettle();
    }

    /// The inputs of the open step and of earlier ones.
    pub(crate) fn inputs(&self) -> &Inputs {
        &self.inputs
    }

    /// The trends of the steps' inputs in bytes, and of their numbers of allocations.
    pub(crate) fn loads(&self) -> &[Trend; 2] {
        &self.loads
    }

    /// The data loaders' latest passes.
    pub(crate) fn loaders(&self) -> &Loaders {
        &self.loaders
    }

    /// The log of the job's first steps.
    pub(crate) fn log(&self) -> &StepLog {
        &self.log
    }

    /// The job's backward passes and updates.
    pub(crate) fn passes(&self) -> &Passes {
        &self.passes
    }

    /// The most bytes that were live in the latest step to end, and those live at its end.
    pub(crate) fn last_step(&self) -> (u64, u64) {
        self.last_step
    }

    /// The site of the open step's first request. In the job's first step it is not known.
    pub(crate) fn first_site(&self) -> SiteId {
        self.first_site
    }

    /// Returns the latest surge since the previous call, if there was one.
    pub fn take_surge(&mut self) -> Option<Surge> {
        self.surge.take()
    }

    /// The interned call stacks, which give each [`SiteId`] its meaning.
    pub fn stacks(&self) -> &Stacks {
        &self.stacks
    }

    /// The count of steps, epochs and phases.
    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// The account of what each site holds.
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// The pool's usage at the ends of steps, oldest first. In a long job a row covers many steps.
    pub fn timeline(&self) -> &[Row] {
        self.timeline.rows()
    }

    /// The most bytes allocated in the latest quarter of the job. This leaves out the peaks of
    /// start-up searches, such as autotuning.
    pub fn recent_peak(&self) -> u64 {
        let rows = self.timeline();
        rows[rows.len() * 3 / 4..]
            .iter()
            .map(|row| row.peak_allocated)
            .fold(self.step_peaks.allocated, u64::max)
    }

    /// The peaks of the open step so far.
    pub(crate) fn open_step_peaks(&self) -> Peaks {
        self.step_peaks
    }

    /// The peaks of the whole job, including the open step.
    pub fn peaks(&self) -> Peaks {
        self.earlier_peaks.max(self.step_peaks)
    }
}
