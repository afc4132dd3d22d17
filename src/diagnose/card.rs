//! The accounting of a whole card: where each of its bytes is.

use super::thresholds::NOTABLE_OUTSIDE;
use crate::driver::{Card, Process};
use crate::pool::Pool;
use crate::units::total;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// One stream's part of the shared cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamCache {
    /// The stream's handle.
    pub stream: u64,
    /// The total size of its free blocks.
    pub bytes: u64,
}

/// A card's bytes at one moment, by use: `total = live + pending + cached + graph_pools + outside +
/// free`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardLedger {
    /// The card's capacity.
    pub total: u64,
    /// Blocks that the job has not freed.
    pub live: u64,
    /// Freed blocks that another stream may still use.
    pub pending: u64,
    /// Free blocks of the shared cache.
    pub cached: u64,
    /// Free blocks that private pools keep for their graphs.
    pub graph_pools: u64,
    /// Other processes, the CUDA context, and libraries that allocate for themselves.
    pub outside: u64,
    /// What the driver has not given to anyone.
    pub free: u64,
    /// The cap on this allocator that a memory fraction sets.
    pub limit: Option<u64>,
    /// The parts of `cached`, largest first.
    pub cached_by_stream: Vec<StreamCache>,
    /// The other processes' parts of `outside`. The driver is asked for them only at an error on a
    /// crowded card.
    pub other_processes: Vec<Process>,
}

impl CardLedger {
    /// Combines the pool's figures with the driver's. What neither explains is `outside`.
    pub fn new(pool: &Pool, card: Card) -> Self {
        let usage = pool.usage();
        let (mut by_stream, mut graph_pools) = (BTreeMap::new(), 0);
        for (private, stream, bytes) in pool.free_bytes() {
            *if private.is_some() {
                &mut graph_pools
            } else {
                by_stream.entry(stream).or_default()
            } += bytes;
        }
        let mut cached_by_stream: Vec<_> =
            by_stream.into_iter().map(|(stream, bytes)| StreamCache { stream, bytes }).collect();
        cached_by_stream.sort_by_key(|cache| std::cmp::Reverse(cache.bytes));
        // Where memory is shared with the host, a driver can count our cache as free.
        let total = card.total.max(usage.reserved);
        let free = card.free.min(total - usage.reserved);
        Self {
            total,
            live: usage.allocated,
            pending: usage.pending,
            cached: cached_by_stream.iter().map(|cache| cache.bytes).sum(),
            graph_pools,
            outside: total - usage.reserved - free,
            free,
            limit: pool.limit(),
            cached_by_stream,
            other_processes: Vec::new(),
        }
    }

    /// All the bytes that the pool has from the driver.
    pub fn reserved(&self) -> u64 {
        total([self.live, self.pending, self.cached, self.graph_pools])
    }

    /// The most that this allocator could reserve.
    pub fn room(&self) -> u64 {
        self.total.saturating_sub(self.outside).min(self.limit.unwrap_or(u64::MAX))
    }

    /// Whether so much lies outside the allocator that it can be blamed for an error. It cannot be
    /// if the memory fraction is the tighter bound.
    pub fn is_crowded(&self) -> bool {
        self.limit.is_none_or(|limit| limit > self.room())
            && self.outside > NOTABLE_OUTSIDE.min(self.total / 5)
    }

    /// The part of `cached` that belongs to `stream`.
    pub fn cached_on(&self, stream: u64) -> u64 {
        let cache = self.cached_by_stream.iter().find(|cache| cache.stream == stream);
        cache.map_or(0, |cache| cache.bytes)
    }
}
