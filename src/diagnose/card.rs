//! The accounting of a whole card: where each of its bytes is.

use crate::driver::{Card, Process};
use crate::pool::Pool;
use crate::thresholds::NOTABLE_OUTSIDE;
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
/// free`. Blocks that rescue has put in host memory count as live, so that the sum is then larger
/// by [`Self::spilled`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardLedger {
    /// The card's capacity.
    pub total: u64,
    /// Blocks that the job has not freed, less any that a pool's own allocator has unmapped.
    pub live: u64,
    /// Freed blocks that another stream may still use.
    pub pending: u64,
    /// Free blocks of the shared cache.
    pub cached: u64,
    /// Free blocks that private pools keep, for their graphs or as `MemPool`s.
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

/// The bytes that pools' own allocators have unmapped or never put on the card, as vLLM's does in
/// its sleep mode. `excess` is how much more is reserved than the driver says is in use.
///
/// The CUDA context hides some of them, so the excess is rounded up to a whole pool, or to all such
/// pools, where a context could explain the difference.
pub(super) fn unmapped(pool: &Pool, excess: u64, total: u64) -> u64 {
    if excess == 0 {
        return 0;
    }
    let pools = pool.reserved_by_pool().iter().filter(|(id, _)| pool.has_upstream(**id));
    let sizes = pools.map(|(_, bytes)| bytes.now());
    let all = sizes.clone().sum();
    let whole =
        sizes.chain([all]).filter(|&it| it >= excess && it - excess <= context_limit(total));
    whole.min().unwrap_or(excess.min(all))
}

/// The most outside the allocator that a CUDA context explains, on a card of this size.
fn context_limit(total: u64) -> u64 {
    NOTABLE_OUTSIDE.min(total / 5)
}

impl CardLedger {
    /// Combines the pool's figures with the driver's. What neither explains is `outside`.
    pub fn new(pool: &Pool, card: Card) -> Self {
        let (usage, reserved, spilled) = (pool.usage(), pool.reserved_on_card(), pool.spilled());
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
        // A file may not give the card's size. Otherwise the card is as large as the driver says.
        let total = if card.total == 0 { reserved } else { card.total };
        let excess = reserved.saturating_sub(total.saturating_sub(card.free));
        let asleep = unmapped(pool, excess, total);
        let idle_there: u64 = (pool.free_bytes())
            .filter(|(private, ..)| asleep > 0 && private.is_some_and(|it| pool.has_upstream(it)))
            .map(|(.., bytes)| bytes)
            .sum();
        let graph_pools = graph_pools - idle_there.min(asleep);
        let live = usage.allocated.saturating_sub(asleep.saturating_sub(idle_there));
        let cached = cached_by_stream.iter().map(|cache| cache.bytes).sum();
        // Where memory is shared with the host, a driver can count our cache as free, and can grant
        // more than the card has.
        let mut left = total.saturating_add(spilled);
        let [live, pending, cached, graph_pools, free] =
            [live, usage.pending, cached, graph_pools, card.free].map(|bytes| {
                let counted = bytes.min(left);
                left -= counted;
                counted
            });
        Self {
            total,
            live,
            pending,
            cached,
            graph_pools,
            outside: left,
            free,
            limit: pool.limit(),
            cached_by_stream,
            other_processes: Vec::new(),
        }
    }

    /// Adds those of `listed` that cannot be this process under another id. If they hold more than
    /// lies outside the allocator, this one is among them, and could be any that is large enough.
    pub(crate) fn with_others(self, mut listed: Vec<Process>) -> Self {
        if total(listed.iter().map(|it| it.bytes)) > self.outside {
            listed.retain(|it| it.bytes < self.reserved().saturating_sub(self.spilled()));
        }
        Self { other_processes: listed, ..self }
    }

    /// All the bytes that the pool has from the driver.
    pub fn reserved(&self) -> u64 {
        total([self.live, self.pending, self.cached, self.graph_pools])
    }

    /// The part of [`Self::reserved`] that is in host memory.
    pub fn spilled(&self) -> u64 {
        total([self.reserved(), self.outside, self.free]).saturating_sub(self.total)
    }

    /// The most that this allocator could reserve.
    pub fn room(&self) -> u64 {
        self.total.saturating_sub(self.outside).min(self.limit.unwrap_or(u64::MAX))
    }

    /// Whether so much lies outside the allocator that it can be blamed for an error. It cannot be
    /// if the memory fraction is the tighter bound.
    pub fn is_crowded(&self) -> bool {
        Self::crowds(self.outside, self.total, self.limit)
    }

    /// As [`Self::is_crowded`], for a card of which only these figures are known.
    pub(super) fn crowds(outside: u64, total: u64, limit: Option<u64>) -> bool {
        limit.is_none_or(|limit| limit > total.saturating_sub(outside))
            && outside > context_limit(total)
    }

    /// The part of `cached` that belongs to `stream`.
    pub fn cached_on(&self, stream: u64) -> u64 {
        let cache = self.cached_by_stream.iter().find(|cache| cache.stream == stream);
        cache.map_or(0, |cache| cache.bytes.min(self.cached))
    }
}
