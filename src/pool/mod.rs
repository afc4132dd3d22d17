//! The block cache of one device.
//!
//! - A *segment* is one allocation from the driver. It belongs to one bin for life.
//! - A *block* is a part of a segment: *live*, *pending* (freed, but another stream may still use
//!   it) or *free*. Live + pending + free = reserved.
//! - A *bin* holds the free blocks that may serve a request: those of one stream, of small or of
//!   large segments, and of the shared cache or one private pool.
//! - With [`Policy::paged`], the large blocks of the shared cache lie in a *heap* of pages instead
//!   of in segments; see the `pages` module.
//!
//! A block freed on its stream can be reused there at once, because the stream runs in order.
#![forbid(unsafe_code)]

mod alloc;
mod block;
mod checkpoint;
pub(crate) mod import;
mod index;
mod listeners;
mod pages;
mod policy;
mod private;
mod release;
mod segments;
mod sharing;
mod split;
mod stats;
mod streams;
mod usage;
mod validate;

#[cfg(not(test))]
#[doc(hidden)]
pub use crate::compat::pool::*;
pub use block::{State, Tag};
pub use checkpoint::Checkpoint;
pub use listeners::{Action, Change, JobEvent, Listener};
pub use pages::LARGEST_PAGE;
pub use policy::{Policy, ROUNDING_INTERVALS, TieBreak};
pub use private::{PoolId, StreamFilter, Upstream};
pub use sharing::Shared;
pub use stats::{BySize, Stat, Stats};
pub use usage::{BlockView, SegmentView, Usage};

use crate::driver::{Address, Card, Driver, DriverError, Process};
use block::{BlockId, Blocks};
use index::FreeIndex;
use policy::GRAIN;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PoolError {
    #[error("out of memory")]
    OutOfMemory(Box<Refusal>),
    #[error(transparent)]
    Driver(#[from] DriverError),
    #[error("invalid device pointer: {0:#x} is not a live allocation")]
    UnknownAddress(Address),
    #[error("{0}")]
    Misuse(String),
}

/// A request that could not be met, even after the cache was released.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub block_size: u64,
    /// What the driver was asked for.
    pub segment_size: u64,
    pub stream: u64,
    pub pool: Option<PoolId>,
    pub card: Card,
    /// The cap on reserved memory that a memory fraction sets.
    pub limit: Option<u64>,
    /// Refused by [`Policy::reject_above`], with the cache kept.
    pub rejected: bool,
}

/// A block as handed out or taken back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub address: Address,
    pub size: u64,
    /// The request, rounded to the grain. Unlike `size`, it does not depend on what was cached.
    pub wanted: u64,
    pub tag: Tag,
}

impl Allocation {
    #[inline]
    fn new(address: Address, size: u64, requested: u64, tag: Tag) -> Self {
        Self { address, size, wanted: requested.next_multiple_of(GRAIN), tag }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct BinKey {
    pool: Option<PoolId>,
    stream: u64,
    small: bool,
    paged: bool,
}

struct Bin {
    key: BinKey,
    free: FreeIndex,
}

/// Told a device, the start of a range of addresses, and whether the range is now that device's.
/// It hears of a range before any block in it is handed out, and again before it is given back.
pub type Registry = fn(u32, Address, bool);

pub struct Pool {
    device: u32,
    driver: Box<dyn Driver>,
    policy: Policy,
    tie_break: TieBreak,
    fraction: f64,
    /// `fraction` of the card in bytes, from the first segment on, unless that is all of it.
    limit: Option<u64>,
    /// The card's size, once [`Policy::reject_above`] has needed it.
    total: Option<u64>,
    blocks: Blocks,
    /// The first block of each segment, by address. It keeps its id through splits and merges.
    segments: BTreeMap<Address, BlockId>,
    /// Bytes ever reserved, which ranks segments by age.
    ever_reserved: u64,
    live: FxHashMap<Address, BlockId>,
    bins: Vec<Bin>,
    bin_ids: FxHashMap<BinKey, u32>,
    /// Slots of `bins` whose private pool is gone.
    vacant_bins: Vec<u32>,
    /// The latest bin of the shared cache to serve large, and small, requests, with its stream.
    recent_bins: [Option<(u64, u32)>; 2],
    /// Times idleness. It counts searches of the shared large bins while collection is on, and
    /// fences.
    clock: u64,
    waiting: streams::Waiting,
    private: private::PrivatePools,
    heap: pages::Heap,
    stats: Stats,
    listeners: Vec<Box<dyn Listener>>,
    registry: Registry,
}

impl Pool {
    pub fn new(device: u32, driver: Box<dyn Driver>, policy: Policy, tie_break: TieBreak) -> Self {
        Self {
            device,
            driver,
            policy,
            tie_break,
            fraction: 1.0,
            limit: None,
            total: None,
            blocks: Blocks::default(),
            segments: BTreeMap::new(),
            ever_reserved: 0,
            live: FxHashMap::default(),
            bins: Vec::new(),
            bin_ids: FxHashMap::default(),
            vacant_bins: Vec::new(),
            recent_bins: [None; 2],
            clock: 0,
            waiting: streams::Waiting::default(),
            private: private::PrivatePools::default(),
            heap: pages::Heap::default(),
            stats: Stats::default(),
            listeners: Vec::new(),
            registry: |_, _, _| (),
        }
    }

    pub fn set_registry(&mut self, registry: Registry) {
        self.registry = registry;
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn set_policy(&mut self, policy: Policy) {
        (self.policy, self.recent_bins) = (policy, [None; 2]);
    }

    pub fn limit(&self) -> Option<u64> {
        self.limit
    }

    pub fn fraction(&self) -> f64 {
        self.fraction
    }

    /// Caps reserved memory at a share of the card. What is already reserved stays.
    pub fn set_fraction(&mut self, fraction: f64) -> Result<(), PoolError> {
        if !(0.0..=1.0).contains(&fraction) {
            return Err(PoolError::Misuse(format!(
                "invalid memory fraction {fraction}; it must be from 0 to 1"
            )));
        }
        (self.fraction, self.limit) = (fraction, None);
        // Asking an unused device for its size would put a context on it.
        if self.ever_reserved > 0 || self.heap.is_open() {
            self.settle_limit()?;
        }
        Ok(())
    }

    fn settle_limit(&mut self) -> Result<(), DriverError> {
        if self.fraction < 1.0 && self.limit.is_none() {
            self.limit = Some((self.fraction * self.driver.card()?.total as f64) as u64);
        }
        Ok(())
    }

    pub fn card(&mut self) -> Result<Card, DriverError> {
        self.driver.card()
    }

    pub fn other_processes(&mut self) -> Vec<Process> {
        self.driver.other_processes()
    }
}
