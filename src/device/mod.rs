//! A device: one card's pool, together with the tracker that follows it.
//!
//! The pool never depends on the tracker: if tracking panics, it is dropped, the report says so,
//! and the job goes on with the same placement.
#![forbid(unsafe_code)]

mod census;
mod clues;
mod errors;
mod message;
mod metrics;
mod pressure;
mod recording;
mod rescuing;
mod suspects;
mod watch;

#[cfg(not(test))]
#[doc(hidden)]
pub use crate::compat::device::*;
pub use census::{Blocks, Occasion};
pub use errors::Errors;
pub(crate) use errors::card_at;
pub use metrics::{METRICS, Metric, Metrics};
pub use rescuing::Shortage;
pub use suspects::Suspect;
pub(crate) use watch::SEARCHED_SITES;
pub use watch::{Alerts, News, SearchReason, Watch};

use crate::diagnose::{Failure, Finding, Holders, RescueAction, SegmentMap};
use crate::driver::{Address, Card};
use crate::pool::{Allocation, Checkpoint, JobEvent, Pool, PoolError, Refusal, Tag};
use crate::track::{Caller, Signal, SiteId, Tracker};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Which device this is. It is displayed as `cuda:0` or `host`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceName {
    /// The GPU with this CUDA index.
    Cuda(u32),
    /// CPU memory that stands in for a GPU.
    Host,
}

impl DeviceName {
    /// Reads a device's name from a file. A name that is not recognised stands for `cuda:0`.
    pub(crate) fn parse(name: &str) -> Self {
        let index = name.strip_prefix("cuda:").and_then(|index| index.parse().ok());
        if name == "host" { Self::Host } else { Self::Cuda(index.unwrap_or(0)) }
    }

    /// CUDA's number for the device, or 0 for the host.
    pub fn index(self) -> u32 {
        if let Self::Cuda(index) = self { index } else { 0 }
    }
}

impl std::fmt::Display for DeviceName {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Host => f.write_str("host"),
        }
    }
}

/// Why a device could not meet a request.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DeviceError {
    /// There was no room for it.
    #[error("{message}")]
    OutOfMemory {
        /// The error's text: PyTorch's wording, followed by the diagnosis.
        message: String,
        /// The figures of the refused request.
        refusal: Box<Refusal>,
    },
    /// Any other error of the pool, such as misuse or a failure of the driver.
    #[error(transparent)]
    Pool(#[from] PoolError),
}

/// A request that the cache could not serve, to be passed to [`Device::allocate_missed`].
#[derive(Debug)]
pub struct Miss {
    size: u64,
    stream: u64,
    site: SiteId,
}

/// Everything that is known about the job beyond the pool itself.
#[derive(Default)]
pub struct History {
    /// The job's sites and steps, and what each site holds.
    pub tracker: Tracker,
    /// The out-of-memory errors so far.
    pub errors: Errors,
    /// What the searches for holders have found.
    pub holders: Holders,
    /// The warnings given so far, and the alerts that have yet to be taken.
    pub watch: Watch,
    /// The segments at the end of some step in the latest fifth of the job.
    pub map: Option<SegmentMap>,
    /// The card when `map` was drawn, with the pool's reserved bytes counted as free. It lets a
    /// report be made without a call to the driver.
    pub card_without_pool: Option<Card>,
}

impl History {
    /// Runs `work` on the tracker. If that ends any steps, this notifies the pool's listeners,
    /// follows any rescue, checks for leaks and near misses, and keeps the map recent.
    #[inline(always)]
    fn advance<T>(
        &mut self,
        name: DeviceName,
        pool: &mut Pool,
        work: impl FnOnce(&mut Tracker, &Pool) -> T,
    ) -> T {
        let before = self.tracker.ledger().now();
        let result = work(&mut self.tracker, pool);
        if self.tracker.ledger().now() != before {
            pool.notify_job_event(JobEvent::EndStep);
            self.watch.look(name, before, &mut self.tracker, &self.holders, pool);
            self.redraw_map(pool);
        }
        result
    }

    /// Draws the map again once the job is a quarter longer than at the last one. A map costs a
    /// visit to every block, hence the geometric schedule.
    #[cold]
    fn redraw_map(&mut self, pool: &mut Pool) {
        let step = self.tracker.ledger().now().steps;
        if self.map.as_ref().is_none_or(|map| !(map.step..=map.step * 5 / 4).contains(&step)) {
            self.map = Some(SegmentMap::of(pool, step, false));
            let reserved = pool.reserved_on_card();
            let emptied = |card: Card| Card { free: card.free.saturating_add(reserved), ..card };
            self.card_without_pool = pool.card().ok().map(emptied);
        }
    }
}

/// One card's pool, with the history of the job that uses it.
pub struct Device {
    /// The card that it serves.
    pub name: DeviceName,
    /// The cache of blocks. Allocating or freeing on it directly bypasses the tracker.
    pub pool: Pool,
    /// What tracking has learnt. `None` after a panic in tracking.
    history: Option<Box<History>>,
    used: bool,
    rescuer: rescuing::Rescuer,
}

impl Device {
    /// A device around `pool`, with an empty history.
    pub fn new(name: DeviceName, pool: Pool) -> Self {
        Self { name, pool, history: Some(Box::default()), used: false, rescuer: Default::default() }
    }

    /// Runs `work` on the history, and drops the history if that panics. Returns `None` from then
    /// on. `work` may ask the pool's driver about the card, but must change no block that is in use.
    #[inline(always)]
    fn tracking<T>(&mut self, work: impl FnOnce(&mut History, &mut Pool) -> T) -> Option<T> {
        let history = self.history.as_deref_mut()?;
        let result = catch_unwind(AssertUnwindSafe(|| work(history, &mut self.pool)));
        if result.is_err() {
            self.drop_history();
        }
        result.ok()
    }

    #[cold]
    fn drop_history(&mut self) {
        let history = self.history.take();
        self.rescuer.was_steady = history.is_some_and(|it| it.watch.steadiness.is_steady());
    }

    /// Allocates `size` bytes on `stream`, and attributes the block to the stack of `caller`. An
    /// out-of-memory error is diagnosed and kept for the report.
    #[inline]
    pub fn allocate(
        &mut self,
        size: u64,
        stream: u64,
        caller: &impl Caller,
    ) -> Result<Allocation, DeviceError> {
        match self.allocate_cached(size, stream, caller)? {
            Ok(block) => Ok(block),
            Err(miss) => self.allocate_missed(miss),
        }
    }

    /// The first half of [`Self::allocate`], which only tries the cache. After a miss, the caller
    /// may unlock the device and free blocks before it calls [`Self::allocate_missed`].
    #[inline(always)]
    pub fn allocate_cached(
        &mut self,
        size: u64,
        stream: u64,
        caller: &impl Caller,
    ) -> Result<Result<Allocation, Miss>, PoolError> {
        let tag = self.note_request(size, caller);
        let Some(block) = self.pool.allocate_cached(size, stream, tag)? else {
            self.tracking(|history, _| history.tracker.missed(caller));
            return Ok(Err(Miss { size, stream, site: SiteId(tag.site) }));
        };
        self.note_allocation(&block);
        Ok(Ok(block))
    }

    /// The second half of [`Self::allocate`]. It tries the cache again and then the driver, and
    /// rescues or diagnoses a refusal. It has no garbage collected.
    #[cold]
    pub fn allocate_missed(&mut self, miss: Miss) -> Result<Allocation, DeviceError> {
        self.try_card(miss)?.or_else(|mut shortage| {
            self.begin_rescue(&mut shortage, false);
            self.end_rescue(shortage, false)
        })
    }

    /// Words the latest error again, if a search has answered since `message` was made for it.
    pub fn revise(&mut self, message: &str) -> Option<String> {
        self.tracking(|History { errors, tracker, holders, .. }, _| {
            let failure = errors.kept().last().filter(|_| errors.is_revised)?;
            Some(message::diagnosed(message, failure.findings(tracker, holders).first()))
        })?
    }

    /// Allocates and tracks a block that starts at `address`. See [`Pool::allocate_at`].
    pub fn allocate_at(
        &mut self,
        address: Address,
        size: u64,
        stream: u64,
        caller: &impl Caller,
    ) -> Result<Allocation, PoolError> {
        let tag = self.note_request(size, caller);
        self.pool
            .allocate_at(address, size, stream, tag)
            .inspect(|block| self.note_allocation(block))
    }

    /// Returns a private pool to a checkpoint, as [`Pool::restore`] does, and tracks the changes.
    /// Restored blocks keep their sites and count as new. Returns the addresses that were freed.
    pub fn restore(&mut self, saved: &Checkpoint) -> Result<Vec<Address>, PoolError> {
        let now = self.tracking(|history, _| history.tracker.ledger().tag(SiteId(0)));
        let [freed, restored] =
            self.pool.restore(saved, |Tag { site, .. }| Tag { site, ..now.unwrap_or_default() })?;
        self.tracking(|history, pool| {
            freed.iter().for_each(|block| history.tracker.freed(block));
            restored.iter().for_each(|block| history.tracker.allocated(block, pool));
        });
        Ok(freed.iter().map(|block| block.address).collect())
    }

    /// Passes a coming request to the recorder and the tracker, and returns the tag for its block.
    /// The device's first request also asks for a report, since there is none yet.
    #[inline(always)]
    pub(crate) fn note_request(&mut self, size: u64, caller: &impl Caller) -> Tag {
        if !self.used {
            self.used = true;
            self.tracking(|history, _| history.watch.announce(News::Grave));
        }
        self.record_request(size, caller);
        let name = self.name;
        let tag = self.tracking(|history, pool| {
            history.advance(name, pool, |tracker, pool| tracker.request(caller, size, pool))
        });
        tag.unwrap_or_default()
    }

    /// Tracks a new block. If it shows a recovery from an error, a new report is asked for.
    #[inline(always)]
    pub(crate) fn note_allocation(&mut self, block: &Allocation) {
        self.tracking(|History { tracker, errors, watch, .. }, pool| {
            tracker.allocated(block, pool);
            if errors.note_success(SiteId(block.tag.site), block.size, tracker.clock().now().steps)
            {
                watch.announce(News::Plain);
            }
            if watch.peak.is_reached(tracker.ledger().total()) {
                watch.alerts.get_or_insert_default();
            }
        });
    }

    /// Diagnoses and keeps an error that came at `time`, and returns the finding behind its
    /// verdict. `starts_late` says that the tracker missed the job's start, and `would_help` what
    /// rescue would have done.
    #[cold]
    pub(crate) fn note_refusal(
        &mut self,
        refusal: &Refusal,
        site: SiteId,
        time: Option<f64>,
        starts_late: bool,
        would_help: Option<RescueAction>,
    ) -> Option<Finding> {
        self.tracking(|History { tracker, errors, holders, watch, .. }, pool| {
            let card = card_at(refusal, pool);
            let survey = &mut errors.survey;
            survey.refresh(pool, tracker.clock().now().steps + 1);
            let mut failure =
                Failure::surveyed(pool, card, tracker, refusal, site, starts_late, survey);
            (failure.time, failure.would_help) = (time, would_help);
            if errors.relate(&mut failure, site, watch.rescues.give_up()) {
                let suspects = failure.suspects().into_iter();
                watch.suspect(suspects, SearchReason::Error, Some(SearchReason::Error));
            }
            let reason = failure.findings(tracker, holders).swap_remove(0);
            errors.push(failure, site);
            tracker.refused();
            watch.announce(News::Grave);
            reason
        })
    }

    /// Frees the block at `address`, and returns it.
    #[inline]
    pub fn free(&mut self, address: Address) -> Result<Allocation, PoolError> {
        self.pool.free(address).inspect(|block| _ = self.note_free(block))
    }

    /// Tracks a block that the pool has just freed. Returns whether its site has thereby given back
    /// its growth.
    #[inline(always)]
    pub(crate) fn note_free(&mut self, block: &Allocation) -> bool {
        self.tracking(|history, _| history.tracker.remove(block)) == Some(true)
    }

    /// Passes a signal from the job, such as the end of a step, to the recorder and the tracker.
    pub fn signal(&mut self, signal: &Signal) {
        self.record_signal(signal);
        let name = self.name;
        self.tracking(|history, pool| {
            history.advance(name, pool, |tracker, pool| tracker.signal(signal, pool))
        });
    }

    /// Whether [`Self::take_alerts`] has any to give.
    #[inline]
    pub fn has_alerts(&self) -> bool {
        self.history().is_some_and(|history| history.watch.alerts.is_some())
    }

    /// Takes the alerts raised since the last call. The caller acts on them after it has unlocked
    /// the device.
    #[inline]
    pub fn take_alerts(&mut self) -> Option<Alerts> {
        self.history.as_mut()?.watch.alerts.take()
    }

    /// Forgets the job's history, as a forked child must. The pool is untouched, and live blocks
    /// are still counted.
    pub fn restart(&mut self) {
        self.used = false;
        self.tracking(|history, pool| {
            history.tracker.restart(pool);
            (history.errors, history.holders, history.watch, history.map) = Default::default();
        });
    }

    /// Notes that the job is over, which counts its last step and records the final state.
    pub fn finish(&mut self) {
        self.record_state();
        self.tracking(|history, pool| {
            history.tracker.finish_on(pool);
            history.finish_gauges(pool);
        });
    }

    /// Whether this process has asked the device for memory.
    pub fn is_used(&self) -> bool {
        self.used
    }

    /// An opaque value that changes with every allocation, free, step and error. Comparing two
    /// shows whether the report needs rewriting.
    pub fn activity(&self) -> impl PartialEq + Send + use<> {
        let progress = self.history().map(|it| (it.tracker.clock().now(), it.errors.count()));
        (self.pool.stats().allocation.all, self.pool.usage(), progress)
    }

    /// What tracking has learnt about the job. `None` if tracking has panicked.
    pub fn history(&self) -> Option<&History> {
        self.history.as_deref()
    }
}
