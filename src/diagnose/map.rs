//! The map of a pool's segments that reports show.
//!
//! Its size is bounded however many blocks there are: neighbouring blocks are merged into
//! *stretches*, and only the segments that pin the most free bytes are kept.

use crate::pool::{BlockView, Pool, SegmentView, State};
use crate::units::total;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;

const MAX_SEGMENTS: usize = 128;
/// The most stretches in one segment.
const MAX_STRETCHES: usize = 48;

/// A run of neighbouring blocks. They share a state and a site, unless their segment had too many
/// blocks to show apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stretch {
    /// The size of the whole run.
    pub bytes: u64,
    /// How many of those bytes are free.
    pub free: u64,
    /// How many of those bytes are pending.
    pub pending: u64,
    /// How many of its blocks are live or pending.
    pub blocks: u64,
    /// The site that holds the largest part, or `None` if all is free. In a report this is an index
    /// into the device's `sites`, and also `None` for a site that is not listed there.
    pub site: Option<u32>,
}

impl Stretch {
    fn of(block: &BlockView) -> Self {
        let part = |state| if block.state == state { block.size } else { 0 };
        let site = (block.state != State::Free).then_some(block.tag.site);
        let (free, pending) = (part(State::Free), part(State::Pending));
        Self { bytes: block.size, free, pending, blocks: site.is_some().into(), site }
    }

    fn is_like(&self, other: &Self) -> bool {
        (self.site, self.pending > 0) == (other.site, other.pending > 0)
    }

    /// Appends `next`, and takes its site if it has more bytes in use than all before it.
    fn absorb(&mut self, next: Self) {
        if next.bytes - next.free > self.bytes - self.free {
            self.site = next.site;
        }
        self.bytes += next.bytes;
        self.free += next.free;
        self.pending += next.pending;
        self.blocks += next.blocks;
    }
}

/// One segment in a [`SegmentMap`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MappedSegment {
    /// The address of its first byte.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
    /// The handle of the stream that it serves.
    pub stream: u64,
    /// Whether it belongs to a graph's pool or a `MemPool`.
    pub private: bool,
    /// Whether it is part of the heap of pages, where nothing pins free bytes.
    pub paged: bool,
    /// Its contents in address order, with nothing between them.
    pub stretches: Vec<Stretch>,
}

impl MappedSegment {
    fn of(segment: SegmentView) -> Self {
        let mut stretches: Vec<Stretch> = segment.blocks.iter().map(Stretch::of).collect();
        join(&mut stretches, Stretch::is_like);
        if stretches.len() > MAX_STRETCHES {
            // Any two neighbours that remain are together larger than the grain, which bounds their
            // number.
            let grain = (2 * segment.size).div_ceil(MAX_STRETCHES as u64 - 2);
            join(&mut stretches, |first, next| first.bytes + next.bytes <= grain);
        }
        stretches.shrink_to_fit();
        let SegmentView { address, size: bytes, stream, paged, pool, .. } = segment;
        Self { address, bytes, stream, private: pool.is_some(), paged, stretches }
    }

    /// The free bytes that its blocks keep from being released.
    pub fn pinned(&self) -> u64 {
        let is_held = !self.paged && self.stretches.iter().any(|it| it.bytes > it.free);
        if is_held { total(self.stretches.iter().map(|stretch| stretch.free)) } else { 0 }
    }
}

/// Merges each stretch into the one before it wherever `belong` holds for the two.
fn join(stretches: &mut Vec<Stretch>, belong: impl Fn(&Stretch, &Stretch) -> bool) {
    stretches.dedup_by(|next, first| {
        let together = belong(first, next);
        if together {
            first.absorb(*next);
        }
        together
    });
}

/// The layout of a pool's segments at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SegmentMap {
    /// The step whose end, or whose error, the map shows.
    pub step: u64,
    /// Whether it was drawn at an out-of-memory error.
    pub at_error: bool,
    /// Up to 128 segments: those that pin the most free bytes first, then the largest.
    pub segments: Vec<MappedSegment>,
    /// How many further segments the pool had.
    pub omitted_segments: u64,
    /// Their total size.
    pub omitted_bytes: u64,
}

impl SegmentMap {
    /// Draws the pool as it is now, which visits every block. `step` and `at_error` only label it.
    pub fn of(pool: &Pool, step: u64, at_error: bool) -> Self {
        let mut map = Self { step, at_error, ..Self::default() };
        for segment in pool.segments() {
            map.segments.push(MappedSegment::of(segment));
            if map.segments.len() == 2 * MAX_SEGMENTS {
                map.keep_top_segments();
            }
        }
        map.keep_top_segments();
        map
    }

    /// Sorts the segments, and counts all beyond `MAX_SEGMENTS` as omitted.
    fn keep_top_segments(&mut self) {
        self.segments.sort_by_cached_key(|segment| Reverse((segment.pinned(), segment.bytes)));
        for segment in self.segments.drain(MAX_SEGMENTS.min(self.segments.len())..) {
            self.omitted_segments += 1;
            self.omitted_bytes += segment.bytes;
        }
    }
}
