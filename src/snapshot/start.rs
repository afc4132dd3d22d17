//! Reconstructing a device's segments and blocks at the start of its history.
//!
//! A snapshot shows only the final state, and its history may begin in mid-run. Undoing the history
//! in reverse gives the first segments. A block was there at the start if the history frees it
//! before any allocation at its address, or if it is in the final state and never mentioned.

use super::contents::DeviceContents;
use super::values::{FileBlock, HistoryEntry, Values};
use crate::driver::Address;
use crate::pool::import::Owner;
use crate::pool::{Action, State};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// A history may contradict itself this often, and once more for each hundred entries.
const MAX_CONTRADICTIONS: usize = 4;

/// An interval map of reserved memory: from each range's start to its end and owner. None overlap.
#[derive(Default)]
pub struct Ranges(pub BTreeMap<Address, (Address, Owner)>);

impl Ranges {
    /// Clears the addresses from `start` to `end`, and trims or splits the ranges that overlap
    /// them.
    fn remove(&mut self, start: Address, end: Address) {
        while let Some((&from, &(to, owner))) = self.0.range(..end).next_back() {
            if to <= start {
                break;
            }
            self.0.remove(&from);
            self.0.extend((to > end).then_some((end, (to, owner))));
            self.0.extend((from < start).then_some((from, (start, owner))));
        }
    }

    fn insert(&mut self, start: Address, size: u64, owner: Owner) {
        if size > 0 {
            self.remove(start, start + size);
            self.0.insert(start, (start + size, owner));
        }
    }

    /// The owner of the segment that an entry is about. Older releases of PyTorch do not name its
    /// pool, which is then taken from the range at that address, if that has the same stream.
    pub fn owner_of(&self, entry: &HistoryEntry, values: &Values) -> Owner {
        let there = self.0.range(..=entry.address).next_back().map(|(_, range)| range);
        let there = there.filter(|(end, it)| entry.address < *end && it.stream == entry.stream);
        let pool = values.pool_of(entry).unwrap_or(there.and_then(|(_, owner)| owner.pool));
        Owner { stream: entry.stream, pool }
    }
}

/// A device's state at the start of its history, and the history to replay from there.
pub struct Start<'a> {
    /// Indices into [`Values::entries`], oldest first. Empty if the history is contradictory.
    pub history: &'a [u32],
    /// Whether the file's history contradicts itself too often to be followed. The start is then
    /// the final state.
    pub is_contradictory: bool,
    /// The segments at the start.
    pub segments: Ranges,
    /// The segments at the end, when the snapshot was taken.
    pub last_segments: Ranges,
    /// The live and pending blocks at the start, each with its address and stream. One that the
    /// history frees has a `size` of 0, since only its requested size is known.
    pub blocks: Vec<(Address, u64, FileBlock)>,
    /// Whether the history says when freed blocks became reusable.
    pub has_completions: bool,
}

impl<'a> Start<'a> {
    /// Works back from `device`'s final state. A contradictory history is left out.
    pub fn of(device: &'a DeviceContents, values: &Values) -> Self {
        let start = Self::given(device, &device.history, values);
        if start.is_contradictory {
            return Self { is_contradictory: true, ..Self::given(device, &[], values) };
        }
        start
    }

    /// Works back from the final state through `history`, and counts its contradictions.
    fn given(device: &DeviceContents, history: &'a [u32], values: &Values) -> Self {
        let entries = || history.iter().map(|&at| &values.entries[at as usize]);
        let (mut states, mut blocks, mut contradictions) = (FxHashMap::default(), Vec::new(), 0);
        for &HistoryEntry { action, address, size: requested, stream, .. } in entries() {
            let now = match action {
                Action::Allocate => State::Live,
                Action::FreeRequested => State::Pending,
                Action::FreeCompleted => State::Free,
                _ => continue,
            };
            match (states.insert(address, now), now) {
                // The block is older than the history. It gets no stack, since this entry's is that
                // of the free, not of the allocation.
                (None, State::Pending | State::Free) => {
                    let block = FileBlock { size: 0, requested, state: State::Live, stack: 0 };
                    blocks.push((address, stream, block))
                }
                (Some(State::Free), State::Pending) => contradictions += 1,
                (Some(before), _) if before == now => contradictions += 1,
                _ => {}
            }
        }
        let (mut segments, mut last_segments) = (Ranges::default(), Ranges::default());
        for segment in &device.segments {
            let owner = Owner { stream: segment.stream, pool: segment.pool };
            segments.insert(segment.address, segment.size, owner);
            last_segments.insert(segment.address, segment.size, owner);
            let mut address = segment.address;
            for &block in &segment.blocks {
                if block.state != State::Free && block.size > 0 && !states.contains_key(&address) {
                    blocks.push((address, segment.stream, block));
                }
                address += block.size;
            }
        }
        for entry in entries().rev().filter(|entry| entry.size > 0) {
            match entry.action {
                Action::SegmentAllocate | Action::Map => {
                    segments.remove(entry.address, entry.address + entry.size)
                }
                Action::SegmentFree | Action::Unmap => segments.insert(
                    entry.address,
                    entry.size,
                    last_segments.owner_of(entry, values),
                ),
                _ => {}
            }
        }
        Self {
            history,
            is_contradictory: contradictions > MAX_CONTRADICTIONS + history.len() / 100,
            has_completions: entries().any(|entry| entry.action == Action::FreeCompleted),
            segments,
            last_segments,
            blocks,
        }
    }

    /// Finds the history's first out-of-memory error. Returns the peak of reserved bytes up to it,
    /// the bytes reserved at that moment, and its entry.
    pub fn first_error<'v>(&self, values: &'v Values) -> Option<(u64, u64, &'v HistoryEntry)> {
        let sizes = self.segments.0.iter().map(|(start, (end, _))| end - start);
        let mut reserved = sizes.fold(0, u64::saturating_add);
        let mut peak = reserved;
        for entry in self.history.iter().map(|&at| &values.entries[at as usize]) {
            match entry.action {
                Action::SegmentAllocate | Action::Map => {
                    reserved = reserved.saturating_add(entry.size)
                }
                Action::SegmentFree | Action::Unmap => {
                    reserved = reserved.saturating_sub(entry.size)
                }
                Action::OutOfMemory => return Some((peak, reserved, entry)),
                _ => {}
            }
            peak = peak.max(reserved);
        }
        None
    }
}
