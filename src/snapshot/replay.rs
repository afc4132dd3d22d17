//! Replaying one device's history from a snapshot, with every block at the address that PyTorch
//! gave it. The pool chooses no placements, so the diagnosis sees the job's own fragmentation.

use super::SnapshotError;
use super::contents::BEYOND;
use super::requests::Requests;
use super::start::Start;
use super::values::{HistoryEntry, Values};
use crate::driver::Address;
use crate::pool::import::{ImportedLayout, Owner};
use crate::pool::{Action, State, Tag};
use crate::replay::{MAX_RESERVED, ROOMY, ReplayDevice};
use crate::trace::{Calls, MAX_LIVE, Room};
use crate::track::{Models, Signal, SiteId};
use crate::units::{MIB, size};
use rustc_hash::FxHashMap;

/// Only this many of the first errors and of the last are diagnosed, which is what a report keeps.
/// Each costs a visit to every block.
const ERRORS_AT_EACH_END: usize = 4;
/// The most kinds of segment, by stream, pool and size class, that one device may have.
const MAX_OWNERS: usize = 1 << 12;

/// Replays one device of a snapshot on `target`, from the state in `start`.
pub struct SnapshotReplayer<'a> {
    pub target: ReplayDevice,
    pub values: &'a Values,
    pub calls: &'a Calls,
    pub requests: Requests,
    pub start: &'a Start<'a>,
    pub is_expandable: bool,
    pub state: ReplayState,
}

/// What a replay keeps track of as it goes, and the totals that the report needs from it.
#[derive(Default)]
pub struct ReplayState {
    layout: ImportedLayout,
    /// The live and pending blocks by their addresses in the file. Each has its address in the
    /// pool, its size, and whether it is live.
    blocks: FxHashMap<Address, (Address, u64, bool)>,
    /// The bytes of address space used so far, above [`BEYOND`], for blocks that did not fit.
    beyond: u64,
    /// The index of the next request in [`Requests::later`].
    requests_made: usize,
    pub peak_reserved: u64,
    pub errors: usize,
    /// Whether a request was refused while the card had room for it, which suggests a memory
    /// fraction.
    pub was_capped: bool,
}

impl SnapshotReplayer<'_> {
    /// Replays the whole history. `marks` are the sorted indices of the entries that begin a step,
    /// for a history whose stacks cannot show that.
    pub fn replay(&mut self, marks: &[usize]) -> Result<(), SnapshotError> {
        let (start, values) = (self.start, self.values);
        self.set_up()?;
        let entries = || start.history.iter().map(|&at| &values.entries[at as usize]);
        let all_errors = entries().filter(|entry| entry.action == Action::OutOfMemory).count();
        let mut marks = marks.iter().peekable();
        for (at, entry) in entries().enumerate() {
            if marks.next_if_eq(&&at).is_some() {
                self.target.signal(&Signal::Step);
            }
            let range = (entry.address, entry.size);
            match entry.action {
                Action::Allocate => {
                    let tag = self.request(entry);
                    self.place(entry.address, entry.stream, (0, entry.size), tag, true)?
                }
                Action::FreeRequested => self.free(entry.address, !start.has_completions),
                Action::FreeCompleted => self.free(entry.address, true),
                Action::SegmentAllocate | Action::Map => {
                    let owner = start.last_segments.owner_of(entry, values);
                    self.add_segment(range, owner, entry.action == Action::Map)?
                }
                Action::SegmentFree | Action::Unmap => {
                    self.state.layout.remove_segment(&mut self.target.device.pool, range);
                }
                // The only action left is an out-of-memory error.
                _ => {
                    let site = SiteId(self.request(entry).site);
                    let from_the_end = all_errors - self.state.errors - 1;
                    if self.state.errors.min(from_the_end) < ERRORS_AT_EACH_END {
                        self.refuse(entry, site);
                    }
                    self.state.errors += 1;
                }
            }
        }
        Ok(())
    }

    /// Creates the segments and blocks from before the history. If there is an error, the first one
    /// gives the card's size.
    fn set_up(&mut self) -> Result<(), SnapshotError> {
        let start = self.start;
        self.target.starts_late = !start.blocks.is_empty();
        for (&address, &(end, owner)) in &start.segments.0 {
            self.add_segment((address, end - address), owner, self.is_expandable)?;
        }
        for (at, &(address, stream, block)) in start.blocks.iter().enumerate() {
            let caller = self.calls.earlier_caller(self.requests.earlier[at].into());
            let tag = self.target.request(block.requested, &caller);
            self.place(address, stream, (block.size, block.requested), tag, false)?;
            if block.state == State::Pending {
                self.free(address, false);
            }
        }
        if let Some((peak, reserved, error)) = start.first_error(self.values) {
            self.target.room = Some(self.room(error, reserved.min(ROOMY), peak.min(ROOMY)));
        }
        Ok(())
    }

    /// Notifies the tracker of the history's next request, and returns the tag for its block.
    fn request(&mut self, entry: &HistoryEntry) -> Tag {
        let request = self.requests.later[self.state.requests_made];
        self.state.requests_made += 1;
        let models = Models { outermost: request.model.into(), innermost: request.layer.into() };
        self.target.request(entry.size, &self.calls.caller(request.call.into(), models))
    }

    /// Adds a segment, and fails if that takes the device beyond a limit. With `joins`, it merges
    /// with its owner's adjacent segments, as the parts of an expandable segment do.
    fn add_segment(
        &mut self,
        range: (Address, u64),
        owner: Owner,
        joins: bool,
    ) -> Result<(), SnapshotError> {
        let pool = &mut self.target.device.pool;
        self.state.layout.add_segment(pool, range, owner, joins);
        if self.state.layout.kinds(pool) > MAX_OWNERS {
            return Err(SnapshotError(format!(
                "a device has more than {MAX_OWNERS} streams and pools"
            )));
        }
        self.state.peak_reserved = self.state.peak_reserved.max(self.target.reserved());
        if self.state.peak_reserved > MAX_RESERVED {
            return Err(SnapshotError(format!(
                "a device has more than {} reserved, which no card holds",
                size(MAX_RESERVED)
            )));
        }
        Ok(())
    }

    /// Allocates a block at `address`. A `size` of 0 is worked out from `requested` by PyTorch's
    /// rules, and `is_timely` is false for a block from before the history. A block that finds no
    /// free room at its address gets a segment of its own, so that the totals stay right.
    fn place(
        &mut self,
        address: Address,
        stream: u64,
        (size, requested): (u64, u64),
        tag: Tag,
        is_timely: bool,
    ) -> Result<(), SnapshotError> {
        self.free(address, true);
        let pool = &mut self.target.device.pool;
        let size = if size == 0 { pool.policy().block_size(requested) } else { size };
        let by_policy = is_timely && !self.is_expandable;
        let mut block = self.state.layout.place(pool, (address, size), requested, tag, by_policy);
        if block.is_none() {
            let range = (BEYOND + MAX_LIVE + self.state.beyond, size);
            self.state.beyond = (self.state.beyond + size) % BEYOND;
            self.add_segment(range, Owner { stream, pool: None }, false)?;
            block =
                self.state.layout.place(&mut self.target.device.pool, range, requested, tag, false);
        }
        if let Some(block) = block {
            self.target.device.note_allocation(&block);
            self.state.blocks.insert(address, (block.address, block.size, true));
        }
        Ok(())
    }

    /// Frees the block at the file's `address`, if there is one. It stays pending until a call with
    /// `is_reusable`, which also removes any segment that was made up for it.
    fn free(&mut self, address: Address, is_reusable: bool) {
        let Some((place, size, is_live)) = self.state.blocks.get_mut(&address) else { return };
        let (device, range) = (&mut self.target.device, (*place, *size));
        if std::mem::take(is_live)
            && let Ok((block, _)) = device.pool.begin_wait(range.0)
        {
            device.note_free(&block);
        }
        if is_reusable {
            self.state.blocks.remove(&address);
            self.state.layout.end_wait(&mut device.pool, range.0);
            if range.0 != address {
                self.state.layout.remove_segment(&mut device.pool, range);
            }
        }
    }

    /// Infers the card from an error, for which the file gives only the free bytes.
    ///
    /// If a new segment would have fitted in them, a limit must have refused it. The limit is taken
    /// to be `peak`, which the job had been allowed, or `reserved` if the segment would have fitted
    /// under `peak` too.
    fn room(&mut self, error: &HistoryEntry, reserved: u64, peak: u64) -> Room {
        let (free, policy) = (error.address.min(ROOMY), self.target.device.pool.policy());
        let needed = policy.segment_size(error.size.clamp(1, ROOMY << 1));
        // The margin allows for a driver that holds back a little of what it calls free.
        let is_capped = free >= needed + 64 * MIB;
        self.state.was_capped |= is_capped;
        let limit = is_capped.then_some(if peak < reserved + needed { peak } else { reserved });
        Room { total: reserved + free, outside: 0, limit }
    }

    /// Diagnoses an out-of-memory error, on the card that its entry implies.
    fn refuse(&mut self, entry: &HistoryEntry, site: SiteId) {
        self.target.room = Some(self.room(entry, self.target.reserved(), self.state.peak_reserved));
        let owner = Owner { stream: entry.stream, pool: self.values.pool_of(entry).flatten() };
        let time = (entry.time > 0).then_some((entry.time / 1000) as f64 / 1000.0);
        self.target.refuse(entry.size.clamp(1, 1 << 60), owner, site, time);
    }
}
