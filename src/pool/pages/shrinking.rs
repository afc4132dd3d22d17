//! Giving idle pages back to the driver.

use super::Heap;
use super::deferred_release::Resource;
use super::spans::Span;
use crate::driver::{Address, DriverError};
use crate::pool::Pool;
use crate::pool::block::{BlockId, State};
use std::ops::Range;

impl Heap {
    /// The part of `span` from its first page edge to its last, which is empty if it has just one.
    /// `None` if it touches no edge.
    pub(super) fn whole_pages(&self, span: &Span) -> Option<Range<Address>> {
        let page_at = |address| {
            let (&home, page) = self.pages.range(..=address).next_back().expect("a span has pages");
            home..home + page.size
        };
        let (first, last) = (page_at(span.start), page_at(span.end - 1));
        let start = if first.start == span.start { first.start } else { first.end };
        let end = if last.end == span.end { last.end } else { last.start };
        (start <= end).then_some(start..end)
    }
}

impl Pool {
    /// Releases idle pages, from the highest address down, until they come to `wanted` bytes. It
    /// waits for the device before the first. Returns the bytes released.
    pub(in crate::pool) fn release_pages(&mut self, wanted: u64) -> Result<u64, DriverError> {
        let mut released = 0;
        for span in self.spans_where(Vec::new(), |_| true).iter().rev() {
            let Some(idle) = self.heap.whole_pages(span).filter(|idle| !idle.is_empty()) else {
                continue;
            };
            if released == 0 {
                self.settle_all()?;
            }
            let from = idle.end.saturating_sub(wanted - released).max(idle.start);
            let start = *self.heap.pages.range(..=from).next_back().expect("a span has pages").0;
            self.remove_pages(span.first, start..idle.end);
            released += idle.end - start;
            if released >= wanted {
                break;
            }
        }
        self.heap.budget.room = None;
        self.forget_idle_streams()?;
        self.release_deferred().map(|()| released)
    }

    /// Turns the free pages at `homes`, which lie at or after the block `from`, into a hole. They
    /// and all their mappings are queued for deferred release.
    fn remove_pages(&mut self, from: BlockId, homes: Range<Address>) {
        let (mut id, size) = (
            self.take_range(from, homes.clone(), self.blocks[from].bin, None),
            homes.end - homes.start,
        );
        self.blocks[id].state = State::Hole;
        if let Some(next) = self.blocks[id].next.filter(|&at| self.blocks[at].state == State::Hole)
        {
            self.heap.holes.remove(&homes.end);
            self.blocks.absorb(id, next);
        }
        if let Some(before) =
            self.blocks[id].previous.filter(|&at| self.blocks[at].state == State::Hole)
        {
            self.blocks.absorb(before, id);
            id = before;
        }
        let heap = &mut self.heap;
        heap.holes.insert(self.blocks[id].address, id);
        heap.windows.cut_out(&homes, &mut heap.deferred_release);
        heap.deferred_release.push_back(Resource::Mappings(homes.start, size));
        while let Some((&home, page)) = heap.pages.range(homes.clone()).next() {
            heap.deferred_release.push_back(Resource::Page(page.handle));
            heap.pages.remove(&home);
            heap.exported.remove(&home);
        }
        heap.reserved -= size;
        self.stats.reserved_bytes.add(false, -(size as i64));
        self.stats.num_device_free += 1;
    }
}
