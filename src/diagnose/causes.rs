//! Ranking the causes of an out-of-memory error.
//!
//! Each possible cause accounts for some bytes. One that accounts for the whole shortfall could
//! have caused the error alone, and the largest of those is blamed. If there is none, the job does
//! not fit.

use super::finding::Verdict;
use serde::{Deserialize, Serialize};

/// One thing that took room on the card when a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    /// The verdict that the error has if this cause is blamed.
    pub kind: Verdict,
    /// How much room it took.
    pub bytes: u64,
    /// Whether removing only this cause would have let the request fit.
    pub sufficient: bool,
}

/// What is known about a failed request. Every figure is in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Evidence {
    /// How much more room the request needed.
    pub shortfall: u64,
    /// What was allocated.
    pub live: u64,
    /// What the leaking sites were seen to gain.
    pub leaked: u64,
    /// All that the leaking sites hold, if the history starts in mid-run and so misses part of
    /// their growth. Otherwise 0.
    pub held_by_leaks: u64,
    /// Whether only reference cycles hold the largest leak.
    pub leak_is_garbage: bool,
    /// What only reference cycles hold.
    pub garbage: u64,
    /// How far this step's outlying blocks exceed their usual sizes.
    pub spike: u64,
    /// The free blocks of the shared cache.
    pub cached: u64,
    /// The part of `cached` that only other streams may use.
    pub cached_elsewhere: u64,
    /// The free blocks of private pools that the request could not use.
    pub in_pools: u64,
    /// Whether the step would probably have failed without the shared cache's gaps too. They are
    /// then not blamed, even if they cover this request.
    pub outgrows_gaps: bool,
    /// The most that one edit would free of what the job keeps for nothing. Gaps of less than half
    /// of that are not blamed.
    pub wasted: u64,
    /// The least that a leak, idle pools or pending blocks must take to be blamed. Where no step
    /// like this has finished, covering its latest request says little.
    pub least: u64,
    /// Freed blocks that wait for other streams.
    pub pending: u64,
    /// What lies outside the allocator, if that is more than a CUDA context explains. Otherwise 0.
    pub outside: u64,
}

/// Lists the cause to blame, then whatever else took room, largest first. The list is never empty.
pub fn rank(evidence: &Evidence) -> Vec<Cause> {
    let cause = |kind, bytes| Cause { kind, bytes, sufficient: bytes >= evidence.shortfall.max(1) };
    let is_elsewhere = evidence.cached_elsewhere > evidence.cached / 2;
    let cache = if is_elsewhere { Verdict::StreamCache } else { Verdict::Fragmentation };
    let mut gaps = cause(cache, evidence.cached);
    gaps.sufficient &= !evidence.outgrows_gaps && evidence.cached >= evidence.wasted / 2;
    // Whatever is smaller than gaps that waste dwarfs is dwarfed too.
    let is_dwarfed = |bytes| bytes <= evidence.cached && evidence.cached < evidence.wasted / 2;
    let large = |kind, bytes| {
        let Cause { sufficient, .. } = cause(kind, bytes);
        Cause {
            kind,
            bytes,
            sufficient: sufficient && bytes >= evidence.least && !is_dwarfed(bytes),
        }
    };
    let mut causes = vec![
        large(Verdict::Leak, evidence.leaked),
        cause(Verdict::Spike, evidence.spike),
        gaps,
        large(Verdict::Fragmentation, evidence.in_pools),
        large(Verdict::Pending, evidence.pending),
        cause(Verdict::Outside, evidence.outside),
    ];
    causes.retain(|cause| cause.bytes > 0);
    causes.sort_by_key(|cause| std::cmp::Reverse((cause.sufficient, cause.bytes)));
    // These two overlap with the causes above, so they are listed only where they are blamed.
    blame_if_largest(&mut causes, cause(Verdict::Leak, evidence.held_by_leaks));
    match causes.first_mut().filter(|top| top.sufficient && top.kind == Verdict::Leak) {
        Some(leak) if evidence.leak_is_garbage => leak.kind = Verdict::Garbage,
        Some(_) => {}
        None => blame_if_largest(&mut causes, cause(Verdict::Garbage, evidence.garbage)),
    }
    if causes.first().is_none_or(|top| !top.sufficient) {
        causes.insert(0, Cause { kind: Verdict::Capacity, bytes: evidence.live, sufficient: true });
    }
    causes
}

/// Puts `cause` first, in place of any other of its kind, if it is sufficient and the largest.
fn blame_if_largest(causes: &mut Vec<Cause>, cause: Cause) {
    if cause.sufficient && causes.iter().all(|other| cause.bytes > other.bytes) {
        causes.retain(|other| other.kind != cause.kind);
        causes.insert(0, cause);
    }
}
