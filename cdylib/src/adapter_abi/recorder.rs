//! One device's memory history, as `torch.cuda.memory._record_memory_history` defines it.

use super::hooks::{Entry, Foreign, Hooks};
use crate::engine::reentry;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::sync::Arc;
use vramscope::driver::Address;
use vramscope::pool::{Action, Change, Listener};

type SharedNote = Arc<Foreign>;

/// A ring buffer, which keeps the latest `capacity` items.
pub struct Ring<T> {
    items: VecDeque<T>,
    capacity: usize,
}

impl<T> Ring<T> {
    fn new() -> Self {
        Self { items: VecDeque::new(), capacity: 0 }
    }

    /// Appends `item`, and drops the oldest items beyond the capacity.
    pub fn push(&mut self, item: T) {
        self.items.push_back(item);
        self.items.drain(..self.items.len().saturating_sub(self.capacity));
    }

    /// The items, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.items.iter()
    }

    fn reset(&mut self, capacity: usize, clear: bool) {
        self.capacity = capacity;
        if clear {
            self.items = VecDeque::new();
        }
    }
}

/// The options of one call of PyTorch's `recordHistory`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Recording {
    is_on: bool,
    /// Whether to drop what has been recorded so far.
    clear: bool,
    /// Bit `n` leaves out the action numbered `n`.
    skipped: u32,
    capacity: usize,
}

/// The pool listener that keeps the history, and passes each change to PyTorch's trace trackers.
pub struct HistoryRecorder {
    device: i32,
    hooks: Hooks,
    recording: Recording,
    /// Whether any trace tracker is attached. Trackers get every change, even while recording is
    /// off.
    pub has_trackers: bool,
    /// Each change with its note and, for a free, the note from the allocation.
    entries: Ring<(Change, SharedNote, Option<SharedNote>)>,
    /// The annotations from `record_function` and the like.
    pub annotations: Ring<Foreign>,
    /// The notes from when each active block, and each segment, was allocated.
    blocks: FxHashMap<Address, SharedNote>,
    segments: FxHashMap<Address, SharedNote>,
}

impl HistoryRecorder {
    /// A recorder that is switched off until [`Self::set`] switches it on.
    pub fn new(device: i32, hooks: Hooks) -> Self {
        let (recording, has_trackers, blocks, segments) = Default::default();
        let (entries, annotations) = (Ring::new(), Ring::new());
        Self { device, hooks, recording, has_trackers, entries, annotations, blocks, segments }
    }

    /// Applies new options. Switching recording off also drops the entries and annotations.
    pub fn set(&mut self, recording: Recording) {
        let (capacity, clear) = (recording.capacity.max(1), recording.clear || !recording.is_on);
        self.entries.reset(capacity, clear);
        self.annotations.reset(capacity, clear);
        self.recording = recording;
    }

    /// The history, oldest first. The entries point into the recorder's notes.
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let entries = self.entries.iter();
        entries
            .map(|(change, note, first)| Entry::new(self.device, *change, note, first.as_deref()))
    }

    /// The note from the allocation of the active block at `address`, if recording was on then.
    pub fn note_of_block(&self, address: Address) -> Option<&Foreign> {
        self.blocks.get(&address).map(Arc::as_ref)
    }

    /// The note from the allocation of the segment at `address`, if recording was on then.
    pub fn note_of_segment(&self, address: Address) -> Option<&Foreign> {
        self.segments.get(&address).map(Arc::as_ref)
    }
}

impl Listener for HistoryRecorder {
    fn hear(&mut self, change: Change) {
        let Change { action, address, .. } = change;
        let first = match action {
            Action::FreeRequested => self.blocks.get(&address).cloned(),
            Action::FreeCompleted => self.blocks.remove(&address),
            Action::SegmentFree => self.segments.remove(&address),
            _ => None,
        };
        if !self.recording.is_on && !self.has_trackers {
            return;
        }
        let note = (self.hooks.take_note)();
        if self.has_trackers {
            let entry = Entry::new(self.device, change, &note, first.as_deref());
            reentry::call_out(|| (self.hooks.track)(&entry));
        }
        if !self.recording.is_on {
            return;
        }
        let note = Arc::new(note);
        match action {
            Action::Allocate => _ = self.blocks.insert(address, note.clone()),
            Action::SegmentAllocate => _ = self.segments.insert(address, note.clone()),
            _ => {}
        }
        if self.recording.skipped >> action as u32 & 1 == 0 {
            self.entries.push((change, note, first));
        }
    }
}
