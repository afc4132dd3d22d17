//! The values of an unpickled snapshot, held in compact tables.
//!
//! Frames, stacks, blocks and history entries make up nearly all of a snapshot. So each is
//! recognised as soon as its container is complete, and is kept in a few bytes.

use super::SnapshotError;
use crate::pool::{Action, PoolId, State};
use std::borrow::Borrow;
use std::hash::Hash;
use std::rc::Rc;

/// The deepest nesting of containers that is read. A real snapshot has 7 levels.
pub const MAX_DEPTH: u8 = 64;

/// The type of a value that is not a number, which says which table holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueKind {
    /// `None`, a float, or a history entry with an unknown action. Its contents are not kept.
    Other,
    /// A string or a byte string.
    Text,
    /// A list, tuple or set that is neither a `Pair` nor a `Stack`.
    List,
    /// A dictionary that is not a frame, a block or a history entry.
    Dict,
    /// A sequence of two numbers, such as the id of a pool.
    Pair,
    /// A dictionary that describes a stack frame.
    Frame,
    /// A sequence of frames. Every empty sequence counts as one.
    Stack,
    /// A dictionary that describes a block of a segment.
    Block,
    /// A dictionary that describes an entry of the history.
    Entry,
    /// A container that is still being filled. It occurs only in the pickle's memo.
    Open,
}

/// A handle to an unpickled value, whose contents lie in [`Values`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    /// An integer, or a boolean as 0 or 1.
    Number(u64),
    /// Any other value, with its index in the table of its kind.
    Thing(ValueKind, u32),
}

impl Value {
    /// The value's kind and index, which is all that the memo stores. A number becomes `Other`,
    /// since no pickler puts numbers in the memo.
    pub fn thing(self) -> (ValueKind, u32) {
        match self {
            Self::Thing(kind, at) => (kind, at),
            Self::Number(_) => (ValueKind::Other, 0),
        }
    }

    /// The value's index in its table, if it is of the `wanted` kind.
    pub fn of(self, wanted: ValueKind) -> Option<u32> {
        Some(self.thing()).filter(|(kind, _)| *kind == wanted).map(|(_, at)| at)
    }

    /// The value as an integer, if it is one.
    pub fn number(self) -> Option<u64> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }
}

/// An interner: equal values share a number. It uses the standard hasher, which resists collision
/// attacks, since the file chooses the keys.
pub struct Table<T: ?Sized> {
    /// The distinct values, indexed by their numbers.
    pub all: Vec<Rc<T>>,
    numbers: std::collections::HashMap<Rc<T>, u32>,
    bytes: usize,
}

impl<T: ?Sized> Default for Table<T> {
    fn default() -> Self {
        Self { all: Vec::new(), numbers: Default::default(), bytes: 0 }
    }
}

impl<T: ?Sized + Hash + Eq> Table<T> {
    /// Roughly how many bytes of memory a value costs beyond its own.
    const OVERHEAD: usize = 96;

    fn number(&mut self, value: &T) -> u32
    where
        for<'a> Rc<T>: From<&'a T> + Borrow<T>,
    {
        self.numbers.get(value).copied().unwrap_or_else(|| {
            let (shared, number) = (Rc::<T>::from(value), self.all.len() as u32);
            self.all.push(shared.clone());
            self.numbers.insert(shared, number);
            self.bytes += size_of_val(value) + Self::OVERHEAD;
            number
        })
    }
}

/// One entry of a device's history, from the snapshot's `device_traces`.
#[derive(Clone, Copy, Debug)]
pub struct HistoryEntry {
    pub action: Action,
    /// The address of the block or segment. For an out-of-memory error, the card's free bytes.
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    /// Microseconds since 1970, or 0.
    pub time: u64,
    /// An index into [`Values::stacks`].
    pub stack: u32,
    /// The pool's id as an index into the pairs, if the entry has one. See [`Values::pool_of`].
    pool: Option<u32>,
}

/// A block of a segment, as the snapshot describes it.
#[derive(Clone, Copy, Debug)]
pub struct FileBlock {
    pub size: u64,
    pub requested: u64,
    pub state: State,
    /// The stack that allocated it, as an index into [`Values::stacks`].
    pub stack: u32,
}

/// The tables that hold the contents of every [`Value`] in one pickle.
pub struct Values {
    pub texts: Table<str>,
    /// Each frame is its file and its function's name, as indices into `texts`, and then its line.
    pub frames: Table<[u32]>,
    /// Each stack is indices into `frames`, innermost first. Stack 0 is the empty one.
    pub stacks: Table<[u32]>,
    pub entries: Vec<HistoryEntry>,
    pub blocks: Vec<FileBlock>,
    pairs: Table<[u64]>,
    /// The items of all other containers. A dictionary's alternate between keys and values.
    items: Vec<Value>,
    /// Where each container starts and ends in `items`, and how many levels of nesting it has.
    containers: Vec<(usize, usize, u8)>,
    scratch: Vec<u32>,
}

impl Default for Values {
    fn default() -> Self {
        let (texts, frames, entries, blocks, pairs, items, containers, scratch) =
            Default::default();
        let mut stacks = Table::<[u32]>::default();
        stacks.number(&[]);
        Self { texts, frames, stacks, entries, blocks, pairs, items, containers, scratch }
    }
}

/// PyTorch's names for what its history records.
pub const ACTIONS: [(&str, Action); 8] = [
    ("alloc", Action::Allocate),
    ("free_requested", Action::FreeRequested),
    ("free_completed", Action::FreeCompleted),
    ("segment_alloc", Action::SegmentAllocate),
    ("segment_free", Action::SegmentFree),
    ("segment_map", Action::Map),
    ("segment_unmap", Action::Unmap),
    ("oom", Action::OutOfMemory),
];

impl Values {
    /// The error for nesting beyond [`MAX_DEPTH`].
    pub fn too_deep() -> SnapshotError {
        SnapshotError(format!("its containers are nested more than {MAX_DEPTH} deep"))
    }

    /// Roughly how many bytes of memory the tables take.
    pub fn bytes(&self) -> usize {
        let tables = self.texts.bytes + self.frames.bytes + self.stacks.bytes + self.pairs.bytes;
        let records = size_of_val(&self.entries[..]) + size_of_val(&self.blocks[..]);
        tables + records + size_of_val(&self.items[..]) + size_of_val(&self.containers[..])
    }

    /// How many items its lists and dictionaries have in all.
    pub fn item_count(&self) -> usize {
        self.items.len()
    }

    /// The value for `text`, which is stored only once however often it occurs.
    pub fn intern_text(&mut self, text: &str) -> Value {
        Value::Thing(ValueKind::Text, self.texts.number(text))
    }

    /// Stores a complete list or dictionary, in compact form if it is recognised. It fails if the
    /// nesting is too deep.
    pub fn add(&mut self, kind: ValueKind, items: &[Value]) -> Result<Value, SnapshotError> {
        let known = if kind == ValueKind::Dict { self.record(items) } else { self.sequence(items) };
        if let Some((kind, at)) = known {
            return Ok(Value::Thing(kind, at));
        }
        let inner =
            items.iter().filter_map(|item| item.of(ValueKind::List).or(item.of(ValueKind::Dict)));
        let depth = 1 + inner.map(|at| self.containers[at as usize].2).max().unwrap_or(0);
        if depth > MAX_DEPTH {
            return Err(Self::too_deep());
        }
        self.containers.push((self.items.len(), self.items.len() + items.len(), depth));
        self.items.extend_from_slice(items);
        Ok(Value::Thing(kind, self.containers.len() as u32 - 1))
    }

    /// Stores a sequence as a pair or a stack, if it is one.
    fn sequence(&mut self, items: &[Value]) -> Option<(ValueKind, u32)> {
        if let &[Value::Number(first), Value::Number(second)] = items {
            return Some((ValueKind::Pair, self.pairs.number(&[first, second])));
        }
        self.scratch.clear();
        self.scratch.extend(items.iter().map_while(|item| item.of(ValueKind::Frame)));
        (self.scratch.len() == items.len())
            .then(|| (ValueKind::Stack, self.stacks.number(&self.scratch)))
    }

    /// Stores a dictionary as a history entry, a block or a frame. `None` if it lacks a field that
    /// its kind needs, in which case it stays an ordinary dictionary.
    fn record(&mut self, items: &[Value]) -> Option<(ValueKind, u32)> {
        let field = |name| self.field_among(items, name);
        let number = |name| field(name)?.number();
        let stack = || field("frames").and_then(|frames| frames.of(ValueKind::Stack));
        if let Some(name) = field("action").and_then(|action| self.text(action)) {
            let Some(&(_, action)) = ACTIONS.iter().find(|(known, _)| *known == name) else {
                return Some((ValueKind::Other, 0));
            };
            let is_error = action == Action::OutOfMemory;
            let entry = HistoryEntry {
                action,
                address: if is_error {
                    number("device_free").unwrap_or(0)
                } else {
                    number("addr")?
                },
                size: number("size")?,
                stream: number("stream").unwrap_or(0),
                time: number("time_us").unwrap_or(0),
                stack: stack().unwrap_or(0),
                pool: field("pool_id").and_then(|pool| pool.of(ValueKind::Pair)),
            };
            self.entries.push(entry);
            return Some((ValueKind::Entry, self.entries.len() as u32 - 1));
        }
        if let Some(state) = field("state").and_then(|state| self.text(state)) {
            let state = match state {
                "active_allocated" => State::Live,
                "active_pending_free" | "active_awaiting_free" => State::Pending,
                "inactive" => State::Free,
                _ => return None,
            };
            // Before PyTorch 2.1, and in some of its profiler's files, the requested size and the
            // frames lie in the first item of the block's `history`.
            let old = |name| self.field(*self.list(field("history")?)?.first()?, name);
            let size = number("size")?;
            let requested = number("requested_size").or_else(|| old("real_size")?.number());
            let stack = stack().or_else(|| old("frames")?.of(ValueKind::Stack)).unwrap_or(0);
            self.blocks.push(FileBlock {
                size,
                requested: requested.unwrap_or(size),
                state,
                stack,
            });
            return Some((ValueKind::Block, self.blocks.len() as u32 - 1));
        }
        let (file, name) =
            (field("filename")?.of(ValueKind::Text)?, field("name")?.of(ValueKind::Text)?);
        let line = number("line").and_then(|line| line.try_into().ok()).unwrap_or(0);
        Some((ValueKind::Frame, self.frames.number(&[file, name, line])))
    }

    /// The string that `value` stands for, if it is one.
    pub fn text(&self, value: Value) -> Option<&str> {
        Some(&self.texts.all[value.of(ValueKind::Text)? as usize])
    }

    fn items_of(&self, at: u32) -> &[Value] {
        let (start, end, _) = self.containers[at as usize];
        &self.items[start..end]
    }

    /// The items of `value`, if it is an ordinary list or an empty sequence.
    pub fn list(&self, value: Value) -> Option<&[Value]> {
        let is_empty = value.of(ValueKind::Stack) == Some(0);
        if is_empty { Some(&[]) } else { Some(self.items_of(value.of(ValueKind::List)?)) }
    }

    /// Looks up `name` among a dictionary's items. Only the first 64 fields are searched, so that a
    /// huge dictionary costs no time.
    fn field_among(&self, items: &[Value], name: &str) -> Option<Value> {
        let mut fields = items.as_chunks().0.iter().take(64);
        fields.find(|&&[key, _]| self.text(key) == Some(name)).map(|&[_, value]| value)
    }

    /// The value under the key `name`, if `dict` is an ordinary dictionary that has it.
    pub fn field(&self, dict: Value, name: &str) -> Option<Value> {
        self.field_among(self.items_of(dict.of(ValueKind::Dict)?), name)
    }

    /// The private pool that a pair names. `None` for (0, 0), which is the shared cache.
    pub fn pool(&self, pair: u32) -> Option<PoolId> {
        let pair = &self.pairs.all[pair as usize];
        Some(PoolId(pair[0], pair[1])).filter(|&pool| pool != PoolId(0, 0))
    }

    /// An entry's pool, as [`Self::pool`] gives it. The outer `None` means that the entry does not
    /// say, as in older releases of PyTorch.
    pub fn pool_of(&self, entry: &HistoryEntry) -> Option<Option<PoolId>> {
        entry.pool.map(|pair| self.pool(pair))
    }
}
