//! What a pickle holds. Frames, stacks, blocks and history entries make up nearly all of a
//! snapshot, so each is recognised as it is closed and kept in a few bytes.

use super::SnapshotError;
use crate::pool::{Action, PoolId, State};
use std::borrow::Borrow;
use std::hash::Hash;
use std::rc::Rc;

/// A snapshot's own containers lie 7 deep.
pub const MAX_DEPTH: u8 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueKind {
    /// `None`, a float, or an entry of no interest.
    Other,
    Text,
    /// Also a tuple or a set.
    List,
    Dict,
    /// Two numbers, as in the name of a pool.
    Pair,
    Frame,
    Stack,
    Block,
    Entry,
    /// Only in the memo: a container that is still being filled.
    Open,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    Number(u64),
    /// With its place in the table of its kind.
    Thing(ValueKind, u32),
}

impl Value {
    /// No pickler remembers numbers.
    pub fn thing(self) -> (ValueKind, u32) {
        match self {
            Self::Thing(kind, at) => (kind, at),
            Self::Number(_) => (ValueKind::Other, 0),
        }
    }

    pub fn of(self, wanted: ValueKind) -> Option<u32> {
        Some(self.thing()).filter(|(kind, _)| *kind == wanted).map(|(_, at)| at)
    }

    pub fn number(self) -> Option<u64> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }
}

/// Equal values share a number. The hasher is the standard one, since a file chooses the keys.
pub struct Table<T: ?Sized> {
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
    /// What a value costs beyond its own bytes.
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

#[derive(Clone, Copy, Debug)]
pub struct HistoryEntry {
    pub action: Action,
    /// For an error, the card's free bytes.
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    /// Microseconds since 1970, or 0.
    pub time: u64,
    pub stack: u32,
    pool: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct FileBlock {
    pub size: u64,
    pub requested: u64,
    pub state: State,
    pub stack: u32,
}

pub struct Values {
    pub texts: Table<str>,
    /// A file and a name, by their places in `texts`, and a line.
    pub frames: Table<[u32]>,
    /// Places in `frames`, innermost first. The first stack is the empty one.
    pub stacks: Table<[u32]>,
    pub entries: Vec<HistoryEntry>,
    pub blocks: Vec<FileBlock>,
    pairs: Table<[u64]>,
    /// The items of all other containers. A dictionary's alternate between keys and values.
    items: Vec<Value>,
    /// Where each starts and ends in `items`, and how deep it is.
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
    pub fn too_deep() -> SnapshotError {
        SnapshotError(format!("its containers are nested more than {MAX_DEPTH} deep"))
    }

    /// Roughly what it takes in memory.
    pub fn bytes(&self) -> usize {
        let tables = self.texts.bytes + self.frames.bytes + self.stacks.bytes + self.pairs.bytes;
        let records = size_of_val(&self.entries[..]) + size_of_val(&self.blocks[..]);
        tables + records + size_of_val(&self.items[..]) + size_of_val(&self.containers[..])
    }

    /// How many items its lists and dictionaries have in all.
    pub fn item_count(&self) -> usize {
        self.items.len()
    }

    pub fn intern_text(&mut self, text: &str) -> Value {
        Value::Thing(ValueKind::Text, self.texts.number(text))
    }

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

    fn sequence(&mut self, items: &[Value]) -> Option<(ValueKind, u32)> {
        if let &[Value::Number(first), Value::Number(second)] = items {
            return Some((ValueKind::Pair, self.pairs.number(&[first, second])));
        }
        self.scratch.clear();
        self.scratch.extend(items.iter().map_while(|item| item.of(ValueKind::Frame)));
        (self.scratch.len() == items.len())
            .then(|| (ValueKind::Stack, self.stacks.number(&self.scratch)))
    }

    /// A dictionary that lacks a field of its kind stays a plain one.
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
            // Before PyTorch 2.1, and in some of its profiler's files, these lie one level down.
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

    pub fn text(&self, value: Value) -> Option<&str> {
        Some(&self.texts.all[value.of(ValueKind::Text)? as usize])
    }

    fn items_of(&self, at: u32) -> &[Value] {
        let (start, end, _) = self.containers[at as usize];
        &self.items[start..end]
    }

    pub fn list(&self, value: Value) -> Option<&[Value]> {
        let is_empty = value.of(ValueKind::Stack) == Some(0);
        if is_empty { Some(&[]) } else { Some(self.items_of(value.of(ValueKind::List)?)) }
    }

    /// Only a dictionary's first fields are looked at, so that a huge one costs no time.
    fn field_among(&self, items: &[Value], name: &str) -> Option<Value> {
        let mut fields = items.as_chunks().0.iter().take(64);
        fields.find(|&&[key, _]| self.text(key) == Some(name)).map(|&[_, value]| value)
    }

    pub fn field(&self, dict: Value, name: &str) -> Option<Value> {
        self.field_among(self.items_of(dict.of(ValueKind::Dict)?), name)
    }

    /// `None` for the shared cache.
    pub fn pool(&self, pair: u32) -> Option<PoolId> {
        let pair = &self.pairs.all[pair as usize];
        Some(PoolId(pair[0], pair[1])).filter(|&pool| pool != PoolId(0, 0))
    }

    /// `None` if the entry does not say, as in older releases.
    pub fn pool_of(&self, entry: &HistoryEntry) -> Option<Option<PoolId>> {
        entry.pool.map(|pair| self.pool(pair))
    }
}
