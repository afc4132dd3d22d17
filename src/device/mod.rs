//! One device's pool and tracker, assembled.
//!
//! The pool never depends on the tracker: if tracking panics, it is dropped, the report says so,
//! and the job goes on with the same placement.
#![forbid(unsafe_code)]

mod errors;
mod message;
mod recording;
mod suspects;
mod watch;

#[cfg(not(test))]
#[doc(hidden)]
pub use crate::compat::device::*;
pub use errors::Errors;
pub(crate) use errors::card_at;
pub use suspects::Suspect;
pub(crate) use watch::SEARCHED_SITES;
pub use watch::{Alerts, News, Watch};

use crate::diagnose::{Failure, Finding, Holders, SegmentMap};
use crate::driver::{Address, Card};
use crate::pool::{Allocation, Checkpoint, JobEvent, Pool, PoolError, Refusal, Tag};
use crate::track::{Caller, Signal, SiteId, Tracker};
use std::panic::{AssertUnwindSafe, catch_unwind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceName {
    Cuda(u32),
    Host,
}

impl DeviceName {
    /// The device that a file names. Any name that no device has stands for `cuda:0`.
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

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DeviceError {
    #[error("{message}")]
    OutOfMemory { message: String, refusal: Box<Refusal> },
    #[error(transparent)]
    Pool(#[from] PoolError),
}

/// A request that the cache could not serve.
#[derive(Debug)]
pub struct Miss {
    size: u64,
    stream: u64,
    site: SiteId,
}

/// Everything that is known about the job beyond the pool itself.
#[derive(Default)]
pub struct History {
    pub tracker: Tracker,
    pub errors: Errors,
    pub holders: Holders,
    pub watch: Watch,
    /// The end of a step in the latest fifth of the job.
    pub map: Option<SegmentMap>,
    /// The card at that moment, had this pool been empty.
    pub card_without_pool: Option<Card>,
}

impl History {
    /// Runs `work` on the tracker, and looks at the job if steps have ended.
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
            self.watch.look(name, &mut self.tracker, &self.holders, pool);
            self.redraw_map(pool);
        }
        result
    }

    /// A map costs a visit to every block, so it is drawn ever more rarely.
    #[cold]
    fn redraw_map(&mut self, pool: &mut Pool) {
        let step = self.tracker.ledger().now().steps;
        if self.map.as_ref().is_none_or(|map| !(map.step..=map.step * 5 / 4).contains(&step)) {
            self.map = Some(SegmentMap::of(pool, step, false));
            let reserved = pool.stats().reserved_bytes.now();
            let emptied = |card: Card| Card { free: card.free.saturating_add(reserved), ..card };
            self.card_without_pool = pool.card().ok().map(emptied);
        }
    }
}

pub struct Device {
    pub name: DeviceName,
    pub pool: Pool,
    /// `None` after a fault in tracking.
    history: Option<Box<History>>,
    used: bool,
}

impl Device {
    pub fn new(name: DeviceName, pool: Pool) -> Self {
        Self { name, pool, history: Some(Box::default()), used: false }
    }

    /// Runs `work` on the history, and gives the history up if that panics. It may ask the pool's
    /// driver about the card, and changes no block.
    #[inline(always)]
    fn tracking<T>(&mut self, work: impl FnOnce(&mut History, &mut Pool) -> T) -> Option<T> {
        let history = self.history.as_deref_mut()?;
        let result = catch_unwind(AssertUnwindSafe(|| work(history, &mut self.pool)));
        if result.is_err() {
            self.history = None;
        }
        result.ok()
    }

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

    /// The first half of [`Self::allocate`]. After a miss, the caller may unlock the device and
    /// free blocks before it goes on.
    #[inline]
    pub fn allocate_cached(
        &mut self,
        size: u64,
        stream: u64,
        caller: &impl Caller,
    ) -> Result<Result<Allocation, Miss>, PoolError> {
        let tag = self.note_request(size, caller);
        let block = self.pool.allocate_cached(size, stream, tag)?;
        let miss = Miss { size, stream, site: SiteId(tag.site) };
        Ok(block.inspect(|block| self.note_allocation(block)).ok_or(miss))
    }

    #[cold]
    pub fn allocate_missed(&mut self, miss: Miss) -> Result<Allocation, DeviceError> {
        let tag = self.tracking(|history, _| history.tracker.ledger().tag(miss.site));
        let result = self.pool.allocate_anew(miss.size, miss.stream, tag.unwrap_or_default());
        if let Some(notice) = self.pool.take_notice() {
            self.tracking(|history, _| history.watch.say(notice));
        }
        match result.inspect(|block| self.note_allocation(block)) {
            Ok(block) => Ok(block),
            Err(PoolError::OutOfMemory(refusal)) => {
                let reason =
                    self.note_refusal(&refusal, miss.site, Some(crate::units::now()), false);
                let message =
                    message::out_of_memory(self.name, &refusal, self.pool.usage(), reason);
                Err(DeviceError::OutOfMemory { message, refusal })
            }
            Err(other) => Err(other.into()),
        }
    }

    /// See [`Pool::allocate_at`].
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

    /// See [`Pool::restore`]. Returns the addresses that it freed.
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

    #[inline(always)]
    pub(crate) fn note_allocation(&mut self, block: &Allocation) {
        self.tracking(|History { tracker, errors, watch, .. }, pool| {
            tracker.allocated(block, pool);
            if errors.note_success(SiteId(block.tag.site), block.size, tracker.clock().now().steps)
            {
                watch.announce(News::Plain);
            }
        });
    }

    /// Diagnoses and keeps an error that came at `time`, and returns the finding behind its verdict.
    /// `starts_late` says that the tracker missed the job's start.
    #[cold]
    pub(crate) fn note_refusal(
        &mut self,
        refusal: &Refusal,
        site: SiteId,
        time: Option<f64>,
        starts_late: bool,
    ) -> Option<Finding> {
        self.tracking(|History { tracker, errors, holders, watch, .. }, pool| {
            let card = card_at(refusal, pool);
            let mut failure = Failure::new(pool, card, tracker, refusal, site, starts_late);
            failure.time = time;
            let reason = failure.findings(tracker, holders).swap_remove(0);
            watch.suspect(failure.suspects().into_iter(), errors.count() == 0);
            errors.push(failure, site, pool);
            tracker.refused();
            watch.announce(News::Grave);
            reason
        })
    }

    #[inline]
    pub fn free(&mut self, address: Address) -> Result<Allocation, PoolError> {
        self.pool.free(address).inspect(|block| self.note_free(block))
    }

    #[inline(always)]
    pub(crate) fn note_free(&mut self, block: &Allocation) {
        self.tracking(|history, _| history.tracker.freed(block));
    }

    pub fn signal(&mut self, signal: &Signal) {
        self.record_signal(signal);
        let name = self.name;
        self.tracking(|history, pool| {
            history.advance(name, pool, |tracker, pool| tracker.signal(signal, pool))
        });
    }

    /// What the latest calls leave to be done once the device is unlocked.
    #[inline]
    pub fn take_alerts(&mut self) -> Option<Alerts> {
        self.history.as_mut()?.watch.alerts.take()
    }

    /// Starts a new story, as a forked child must. The pool is untouched.
    pub fn restart(&mut self) {
        self.used = false;
        self.tracking(|history, pool| {
            history.tracker.restart(pool);
            (history.errors, history.holders, history.watch, history.map) = Default::default();
        });
    }

    /// Notes that the job is over.
    pub fn finish(&mut self) {
        self.record_state();
        self.tracking(|history, _| history.tracker.finish());
    }

    /// Whether this process has asked the device for memory.
    pub fn is_used(&self) -> bool {
        self.used
    }

    /// Differs whenever a report would.
    pub fn activity(&self) -> impl PartialEq + Send + use<> {
        let progress = self.history().map(|it| (it.tracker.clock().now(), it.errors.count()));
        (self.pool.stats().allocation.all, self.pool.usage(), progress)
    }

    pub fn history(&self) -> Option<&History> {
        self.history.as_deref()
    }
}
