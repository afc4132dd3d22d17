//! The heap: large blocks in pages, so that idle memory can serve any request on any stream.
//!
//! - A *page* is physical memory. It is mapped for life at one place in the heap, its *home*.
//! - The heap's blocks are split and merged as in a segment, and take no notice of pages. Its
//!   unmapped addresses are *holes*.
//! - A freed block stays its stream's. Once a fence shows that its work is over, it can join the
//!   *shared bin*, which serves every stream.
//! - A *span* is a stretch of adjacent free blocks that a request may use.
//! - A *window* maps pages a second time, side by side. When no span is long enough, an *aliased
//!   block* lies in a window, and the blocks at its bytes' homes are its *backing*, in the state
//!   `Lent`. Freeing the aliased block frees them at once.
//! - A *move* is the mapping of a page into a new window, which costs driver calls.
//!
//! **Why moves die out.** A mapping never changes, and windows are kept. So where a block goes
//! depends on which bytes are free, and not on where pages have been. A step that repeats finds
//! the windows that it made the time before, and calls the driver no more. Where timing decides
//! which bytes another stream may take, moves may go on, and then they raise the heap's budget.
//!
//! **Why they are safe.** Within a stream, a window is reuse at another address, and the stream
//! orders it. Bytes go to another stream, and a window is unmapped, only once a fence has shown
//! that the work on them is over.

mod budget;
mod deferred_release;
mod export;
mod fence;
mod growth;
mod pieces;
mod shared_bin;
mod shrinking;
mod spans;
mod validate;
mod windows;

pub use growth::LARGEST_PAGE;

use super::block::BlockId;
use super::{BinKey, Pool};
use crate::driver::{Address, DriverError, PER_THREAD_STREAM, PageHandle};
use spans::Span;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy)]
struct Page {
    size: u64,
    handle: PageHandle,
}

/// The state of one device's heap. Its blocks are in the pool's slab and bins.
#[derive(Default)]
pub(super) struct Heap {
    /// The first block of each range of addresses. Ranges are kept for life.
    ranges: Vec<BlockId>,
    holes: BTreeMap<Address, BlockId>,
    /// Every page, by its home. They tile the ranges, except for the holes.
    pages: BTreeMap<Address, Page>,
    /// The homes of pages that another process may have mapped. These never enter a window.
    exported: BTreeSet<Address>,
    /// The bytes of all `pages`.
    reserved: u64,
    /// The size of the card, from the first growth on.
    card: u64,
    budget: budget::Budget,
    /// The stream that last looked beyond its own blocks.
    searcher: u64,
    shared_bin: shared_bin::SharedBin,
    windows: windows::Windows,
    fences: fence::Fences,
    deferred_release: deferred_release::DeferredRelease,
    /// Whether the driver has virtual memory, once it has been asked.
    supported: Option<bool>,
    /// A message for the user that has not been taken yet.
    notice: Option<String>,
    /// A scratch list, kept between searches to save allocating it.
    spans: Vec<Span>,
}

impl Heap {
    /// Whether the heap has reserved any addresses yet.
    pub(super) fn is_open(&self) -> bool {
        !self.ranges.is_empty()
    }

    /// The stream that last looked beyond its own blocks, for which reports count the free bytes.
    pub(super) fn searcher(&self) -> u64 {
        self.searcher
    }

    /// The first block of each range, and the blocks in windows.
    pub(super) fn first_blocks(&self) -> impl Iterator<Item = BlockId> {
        self.ranges.iter().copied().chain(self.windows.aliased_blocks())
    }

    /// Adds `change` to the bytes of the heap's live and pending blocks.
    #[inline]
    pub(super) fn count_active(&mut self, change: i64) {
        self.budget.count_active(change);
    }

    /// Whether the budget allows `bytes` more of pages, while serving a block of `size`.
    fn can_afford(&self, bytes: u64, size: u64) -> bool {
        self.reserved + bytes <= self.budget.bytes(size)
    }
}

impl Pool {
    /// Takes the message for the user, if there is one: that pages are unavailable, and why.
    pub fn take_notice(&mut self) -> Option<String> {
        self.heap.notice.take()
    }

    /// Whether any block may lie in mapped memory.
    pub fn has_pages(&self) -> bool {
        self.heap.is_open()
    }

    /// Whether the shared cache's large blocks for `stream` come from the heap. The first time that
    /// it matters, this asks whether the driver has virtual memory.
    pub(super) fn pages_serve(&mut self, stream: u64) -> Result<bool, DriverError> {
        if self.policy.paged && self.heap.supported.is_none() {
            match self.driver.pager() {
                Ok(_) => self.heap.supported = Some(true),
                Err(DriverError::Unavailable(why)) => {
                    self.heap.supported = Some(false);
                    self.heap.notice = Some(format!(
                        "{why}, so this job uses segments, as with expandable_segments:False."
                    ));
                }
                Err(other) => return Err(other),
            }
        }
        Ok(self.policy.paged && self.heap.supported == Some(true) && stream != PER_THREAD_STREAM)
    }

    /// Finds an unindexed block of `size` in a span or an existing window. `None` if there is none,
    /// or if no span fits and the budget allows growth, which is preferred to a window.
    #[inline(never)]
    pub(super) fn find_in_heap(&mut self, bin: u32, size: u64) -> Option<BlockId> {
        self.gather_for(bin);
        let spans = self.usable_spans(bin);
        let found = self.take_span(&spans, bin, size).or_else(|| {
            let growth = self.cheapest_growth(&spans, size);
            let should_grow = self.heap.can_afford(growth.bytes, size);
            (!should_grow).then(|| self.reuse_window(&spans, bin, size))?
        });
        self.heap.spans = spans;
        found
    }

    /// Obtains an unindexed block of `size`. It tries a span, growth within the budget, an existing
    /// window and a new window, in that order, and adds the pages that a new window lacks.
    pub(super) fn place_in_heap(&mut self, bin: u32, size: u64) -> Result<BlockId, DriverError> {
        self.release_deferred()?;
        self.gather_for(bin);
        loop {
            let spans = self.usable_spans(bin);
            if let Some(id) = self.take_span(&spans, bin, size) {
                return Ok(id);
            }
            let growth = self.cheapest_growth(&spans, size);
            if self.heap.can_afford(growth.bytes, size) && self.grow_if_room(growth, bin)? {
                continue;
            }
            if let Some(id) = self.reuse_window(&spans, bin, size) {
                return Ok(id);
            }
            match self.choose_pieces(&spans, size) {
                Ok(pieces) => return self.open_window(&pieces, &spans, bin, size),
                // A refused growth may have left a new range, so the plan is made again.
                Err(shortfall) => {
                    self.grow_by_at_least(shortfall, self.cheapest_growth(&spans, size), bin)?
                }
            }
        }
    }

    /// On a full card, frees what the heap can spare for a block of `size` in a bin of `key`.
    /// This waits for the device. Returns whether another try is worthwhile.
    pub(super) fn make_room_in_pages(
        &mut self,
        key: BinKey,
        size: u64,
    ) -> Result<bool, DriverError> {
        if !self.heap.is_open() {
            return Ok(false);
        }
        if !key.paged {
            return self.release_pages(self.policy.segment_size(size)).map(|bytes| bytes > 0);
        }
        self.reclaim_all(None)?;
        self.settle_all()?;
        let idle = self.idle_segments(|key| key.pool.is_none());
        idle.into_iter().try_for_each(|id| self.release(id))?;
        Ok(true)
    }
}
