//! An unpickler for data only. It cannot call anything: an opcode that names a class or a function
//! ends the reading with an error.
//!
//! It is pickle's stack machine, and Python's `pickletools` documents the opcodes. A list or
//! dictionary is *open* while it is filled. It is closed, which makes it a small [`Value`], when it
//! is stored in another container or fetched from the memo. So a fetch never copies.

use super::SnapshotError;
use super::values::{MAX_DEPTH, Value, ValueKind, Values};
use crate::units::{GIB, MIB, size};
use std::io::{self, BufRead, BufReader, Read};

/// The opcode that starts a pickle of protocol 2 or later. The protocol's number follows it.
pub const PROTO: u8 = 0x80;
/// The newest protocol that is read.
const NEWEST: u8 = 5;
/// The most bytes that one string or number may have.
const MAX_TEXT: u64 = 64 * MIB;
/// The most memory that the reader's stack and tables may take.
const MAX_MEMORY: u64 = 4 * GIB;
/// The memory in use is checked once in this many opcodes, and after a string of more bytes than
/// this.
const AUDIT: u64 = 1 << 12;
/// Stands for a value whose contents are not kept, such as `None` or a float.
const NOTHING: Value = Value::Thing(ValueKind::Other, 0);

type Unpickled<T = ()> = Result<T, SnapshotError>;

/// A list or dictionary that is still being filled.
struct Open {
    kind: ValueKind,
    items: Vec<Value>,
    /// Its index in the memo, which must be updated when it is closed.
    memo: Option<usize>,
}

/// An item on the machine's stack.
enum Slot {
    Closed(Value),
    Open(Box<Open>),
}

/// The state of pickle's stack machine.
struct Machine<R> {
    source: BufReader<R>,
    stack: Vec<Slot>,
    /// The height of `stack` at each MARK that is still unmatched.
    marks: Vec<usize>,
    /// The values that the pickle may refer to again. For [`ValueKind::Open`], the number is an
    /// index into `stack`.
    memo: Vec<(ValueKind, u32)>,
    values: Values,
    /// A buffer for the string or long number that is being read.
    text: Vec<u8>,
    opcodes: u64,
    /// The bytes of memory that the open containers take.
    open_bytes: usize,
}

fn damaged(why: &str) -> SnapshotError {
    SnapshotError(format!("it is a damaged pickle: {why}"))
}

fn unreadable(error: io::Error) -> SnapshotError {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => SnapshotError("the file is cut off".into()),
        _ => crate::trace::TraceError::from(error).into(),
    }
}

/// Reads a pickle of protocol 2 to 5. Returns its value, and the tables that hold the contents.
pub fn read(source: impl Read) -> Unpickled<(Value, Values)> {
    let source = BufReader::with_capacity(1 << 16, source);
    let (stack, marks, memo, values, text) = Default::default();
    let mut machine =
        Machine { source, stack, marks, memo, values, text, opcodes: 0, open_bytes: 0 };
    if machine.source.fill_buf().map_err(unreadable)?.is_empty() {
        return Err(SnapshotError("the file is empty".into()));
    }
    match machine.bytes()? {
        [PROTO, 2..=NEWEST] => {}
        [PROTO, newer] if newer > NEWEST => {
            return Err(SnapshotError(format!(
                "it is in pickle protocol {newer}, and this vramscope reads up to {NEWEST}; update it"
            )));
        }
        _ => return Err(SnapshotError("it is not a pickle of protocol 2 or later".into())),
    }
    let top = machine.run()?;
    // Read on past the pickle's end, so that a compressed file's checksum is verified.
    io::copy(&mut machine.source.take(MIB), &mut io::sink()).map_err(unreadable)?;
    Ok((top, machine.values))
}

impl<R: Read> Machine<R> {
    #[inline(always)]
    fn bytes<const N: usize>(&mut self) -> Unpickled<[u8; N]> {
        let mut bytes = [0; N];
        self.source.read_exact(&mut bytes).map_err(unreadable)?;
        Ok(bytes)
    }

    /// Reads an unsigned little-endian number of `N` bytes.
    #[inline(always)]
    fn number<const N: usize>(&mut self) -> Unpickled<u64> {
        let mut wide = [0; 8];
        wide[..N].copy_from_slice(&self.bytes::<N>()?);
        Ok(u64::from_le_bytes(wide))
    }

    /// Runs opcodes up to STOP, and returns the value on top of the stack.
    fn run(&mut self) -> Unpickled<Value> {
        loop {
            self.opcodes += 1;
            if self.opcodes.is_multiple_of(AUDIT) {
                self.audit()?;
            }
            let value = match self.bytes::<1>()?[0] {
                // BINGET and LONG_BINGET.
                b'h' => self.number::<1>().and_then(|at| self.get(at))?,
                b'j' => self.number::<4>().and_then(|at| self.get(at))?,
                // BININT1, BININT2, BININT, LONG1 and LONG4.
                b'K' => Value::Number(self.number::<1>()?),
                b'M' => Value::Number(self.number::<2>()?),
                b'J' => Value::Number(i32::from_le_bytes(self.bytes()?) as u64),
                0x8a => self.number::<1>().and_then(|length| self.long(length))?,
                0x8b => self.number::<4>().and_then(|length| self.long(length))?,
                // NEWTRUE, NEWFALSE, NONE and BINFLOAT.
                flag @ (0x88 | 0x89) => Value::Number((flag == 0x88).into()),
                b'N' => NOTHING,
                b'G' => self.bytes::<8>().map(|_| NOTHING)?,
                // Strings and byte strings, with a length of 1, 4 or 8 bytes.
                0x8c | b'U' | b'C' => self.number::<1>().and_then(|length| self.string(length))?,
                b'X' | b'T' | b'B' => self.number::<4>().and_then(|length| self.string(length))?,
                0x8d | 0x8e | 0x96 => self.number::<8>().and_then(|length| self.string(length))?,
                // EMPTY_TUPLE, TUPLE1 to TUPLE3, TUPLE and FROZENSET.
                b')' => self.tuple(self.stack.len())?,
                short @ 0x85..=0x87 => self.last(short - 0x84).and_then(|at| self.tuple(at))?,
                b't' | 0x91 => self.mark().and_then(|at| self.tuple(at))?,
                // STOP.
                b'.' => return self.last(1).and_then(|at| self.close(at)),
                other => {
                    self.rearrange(other)?;
                    continue;
                }
            };
            self.stack.push(Slot::Closed(value));
        }
    }

    /// Runs an opcode that pushes no closed value, or refuses it.
    fn rearrange(&mut self, opcode: u8) -> Unpickled {
        match opcode {
            // MEMOIZE, BINPUT and LONG_BINPUT.
            0x94 => self.put(self.memo.len() as u64),
            b'q' => self.number::<1>().and_then(|at| self.put(at)),
            b'r' => self.number::<4>().and_then(|at| self.put(at)),
            // EMPTY_LIST, EMPTY_SET, EMPTY_DICT and MARK.
            b']' | 0x8f => self.open(ValueKind::List),
            b'}' => self.open(ValueKind::Dict),
            b'(' if self.marks.len() == usize::from(MAX_DEPTH) => Err(Values::too_deep()),
            b'(' => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            // APPEND, SETITEM, APPENDS, ADDITEMS and SETITEMS.
            b'a' => self.last(1).and_then(|at| self.fill(ValueKind::List, at)),
            b's' => self.last(2).and_then(|at| self.fill(ValueKind::Dict, at)),
            b'e' | 0x90 => self.mark().and_then(|at| self.fill(ValueKind::List, at)),
            b'u' => self.mark().and_then(|at| self.fill(ValueKind::Dict, at)),
            // FRAME, whose length is only a hint for buffering.
            0x95 => self.bytes::<8>().map(drop),
            // GLOBAL, REDUCE and the others that look up, call or build a Python object.
            b'c' | b'i' | 0x93 | 0x82..=0x84 | b'P' | b'Q' | b'R' | b'b' | b'o' | 0x81 | 0x92 => {
                Err(SnapshotError(
                    "it is a pickle that would run Python code, which no memory snapshot does; nothing was run".into(),
                ))
            }
            other => Err(damaged(&format!("{other:#04x} is no opcode of plain data"))),
        }
    }

    /// Fails if the reader takes more than [`MAX_MEMORY`].
    #[cold]
    fn audit(&self) -> Unpickled {
        let own = size_of_val(&self.stack[..]) + size_of_val(&self.memo[..]) + self.open_bytes;
        if (own + self.values.bytes()) as u64 > MAX_MEMORY {
            return Err(SnapshotError(format!(
                "reading it would take more than {} of memory; record with a smaller max_entries",
                size(MAX_MEMORY)
            )));
        }
        Ok(())
    }

    fn read_text(&mut self, length: u64) -> Unpickled {
        if length > MAX_TEXT {
            return Err(damaged(&format!("one value is longer than {}", size(MAX_TEXT))));
        }
        self.text.resize(length as usize, 0);
        self.source.read_exact(&mut self.text).map_err(unreadable)
    }

    fn string(&mut self, length: u64) -> Unpickled<Value> {
        self.read_text(length)?;
        let value = self.values.intern_text(&String::from_utf8_lossy(&self.text));
        if length > AUDIT { self.audit().map(|()| value) } else { Ok(value) }
    }

    /// Reads a two's-complement integer of `length` bytes. A negative one wraps, as it did in the
    /// C++ that wrote it, and one that needs more than 64 bits saturates.
    fn long(&mut self, length: u64) -> Unpickled<Value> {
        self.read_text(length)?;
        let fill = if self.text.last().is_some_and(|&top| top >= 0x80) { 0xff } else { 0 };
        let mut low = [fill; 8];
        low.iter_mut().zip(&self.text).for_each(|(to, from)| *to = *from);
        let fits = self.text.iter().skip(8).all(|&byte| byte == fill);
        Ok(Value::Number(if fits { u64::from_le_bytes(low) } else { u64::MAX }))
    }

    /// The index in the stack at which its last `count` values start.
    fn last(&self, count: u8) -> Unpickled<usize> {
        let start = self.stack.len().checked_sub(count.into());
        start.ok_or_else(|| damaged("a value is missing"))
    }

    /// Pops the latest MARK, and returns the index in the stack at which its values start.
    fn mark(&mut self) -> Unpickled<usize> {
        let start = self.marks.pop().filter(|&start| start <= self.stack.len());
        start.ok_or_else(|| damaged("a container has no start"))
    }

    fn open(&mut self, kind: ValueKind) -> Unpickled {
        self.open_bytes += size_of::<Open>();
        self.stack.push(Slot::Open(Box::new(Open { kind, items: Vec::new(), memo: None })));
        Ok(())
    }

    /// The value at index `at` of the stack. An open container is first closed, and its entry in
    /// the memo updated.
    #[inline(always)]
    fn close(&mut self, at: usize) -> Unpickled<Value> {
        let open = match &self.stack[at] {
            Slot::Closed(value) => return Ok(*value),
            Slot::Open(open) => open,
        };
        let value = self.values.add(open.kind, &open.items)?;
        self.open_bytes -= size_of::<Open>() + size_of_val(&open.items[..]);
        if let Some(memo) =
            open.memo.filter(|&memo| self.memo[memo] == (ValueKind::Open, at as u32))
        {
            self.memo[memo] = value.thing();
        }
        self.stack[at] = Slot::Closed(value);
        Ok(value)
    }

    /// Pops the values from index `start` upwards, closes them, and appends them to `items`.
    fn collect(&mut self, start: usize, items: &mut Vec<Value>) -> Unpickled {
        items.reserve(self.stack.len() - start);
        for at in start..self.stack.len() {
            items.push(self.close(at)?);
        }
        self.stack.truncate(start);
        Ok(())
    }

    fn tuple(&mut self, start: usize) -> Unpickled<Value> {
        let mut items = Vec::new();
        self.collect(start, &mut items)?;
        self.values.add(ValueKind::List, &items)
    }

    /// Moves the values from index `start` upwards into the open container just below them.
    fn fill(&mut self, kind: ValueKind, start: usize) -> Unpickled {
        let mut items = std::mem::take(&mut self.container(kind, start)?.items);
        self.open_bytes += (self.stack.len() - start) * size_of::<Value>();
        self.collect(start, &mut items)?;
        if kind == ValueKind::Dict && !items.len().is_multiple_of(2) {
            return Err(damaged("a key has no value"));
        }
        self.container(kind, start)?.items = items;
        Ok(())
    }

    fn container(&mut self, kind: ValueKind, start: usize) -> Unpickled<&mut Open> {
        match self.stack[..start].last_mut() {
            Some(Slot::Open(open)) if open.kind == kind => Ok(open),
            _ => Err(damaged("items have no container, or one that contains itself")),
        }
    }

    /// Fetches a value from the memo, and closes it if it is still open.
    #[inline(always)]
    fn get(&mut self, index: u64) -> Unpickled<Value> {
        match self.memo.get(index as usize) {
            Some(&(ValueKind::Open, at)) => self.close(at as usize),
            Some(&(kind, number)) => Ok(Value::Thing(kind, number)),
            None => Err(damaged("it refers to a value that it has not given")),
        }
    }

    /// Stores the top of the stack in the memo at `index`. That may not exceed the number of
    /// opcodes so far, which keeps a small file from making a huge memo.
    fn put(&mut self, index: u64) -> Unpickled {
        if index > self.opcodes {
            return Err(damaged("it numbers more values than it has given"));
        }
        let (at, index) = (self.last(1)?, index as usize);
        let thing = match &mut self.stack[at] {
            Slot::Open(open) if open.memo.is_none() => {
                open.memo = Some(index);
                (ValueKind::Open, at as u32)
            }
            _ => self.close(at)?.thing(),
        };
        if index >= self.memo.len() {
            self.memo.resize(index + 1, NOTHING.thing());
        }
        self.memo[index] = thing;
        Ok(())
    }
}
