//! A picture of the segments, of bounded size however many blocks there are.

use crate::pool::{BlockView, Pool, SegmentView, State};
use crate::units::total;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;

const MAX_SEGMENTS: usize = 128;
const MAX_STRETCHES: usize = 48;

/// Neighbouring blocks. They are alike, unless their segment had too many to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stretch {
    pub bytes: u64,
    pub free: u64,
    pub pending: u64,
    /// How many are live or pending.
    pub blocks: u64,
    /// Whose the largest part is. In a report, an index into the device's `sites`.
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MappedSegment {
    pub address: u64,
    pub bytes: u64,
    pub stream: u64,
    /// It belongs to a graph's pool or a `MemPool`.
    pub private: bool,
    /// It is part of the heap of pages, where nothing pins free bytes.
    pub paged: bool,
    /// In address order, with nothing between them.
    pub stretches: Vec<Stretch>,
}

impl MappedSegment {
    fn of(segment: SegmentView) -> Self {
        let mut stretches: Vec<Stretch> = segment.blocks.iter().map(Stretch::of).collect();
        join(&mut stretches, Stretch::is_like);
        if stretches.len() > MAX_STRETCHES {
            // Any two neighbours that remain are together larger than the grain.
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

fn join(stretches: &mut Vec<Stretch>, belong: impl Fn(&Stretch, &Stretch) -> bool) {
    stretches.dedup_by(|next, first| {
        let together = belong(first, next);
        if together {
            first.absorb(*next);
        }
        together
    });
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SegmentMap {
    /// It shows the end of this step, or the error in it.
    pub step: u64,
    pub at_error: bool,
    /// Those that pin the most first, then the largest.
    pub segments: Vec<MappedSegment>,
    pub omitted_segments: u64,
    pub omitted_bytes: u64,
}

impl SegmentMap {
    pub fn of(pool: &Pool, step: u64, at_error: bool) -> Self {
        let mut map = Self { step, at_error, ..Self::default() };
        for segment in pool.segments() {
            map.segments.push(MappedSegment::of(segment));
            if map.segments.len() == 2 * MAX_SEGMENTS {
                map.keep_the_telling();
            }
        }
        map.keep_the_telling();
        map
    }

    fn keep_the_telling(&mut self) {
        self.segments.sort_by_cached_key(|segment| Reverse((segment.pinned(), segment.bytes)));
        for segment in self.segments.drain(MAX_SEGMENTS.min(self.segments.len())..) {
            self.omitted_segments += 1;
            self.omitted_bytes += segment.bytes;
        }
    }
}
