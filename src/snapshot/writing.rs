//! Writing a pickle with the few opcodes that PyTorch's viewer knows.

use super::pickle::PROTO;
use std::collections::HashMap;
use std::io::{self, Write};

/// The most items that one APPENDS adds to a list. The viewer passes them as the arguments of one
/// call, so there must be few.
const BATCH: usize = 1000;
/// The buffer is written out once it has this many bytes.
const FLUSH_AT: usize = 1 << 16;

/// The memo index of a value that has been written, by which [`Pickler::again`] repeats it.
#[derive(Clone, Copy)]
pub struct Memo(u32);

/// A streaming writer of pickles in protocol 4.
pub struct Pickler<'a> {
    out: &'a mut dyn Write,
    bytes: Vec<u8>,
    /// How many values the memo has.
    memos: u32,
    /// The strings written so far, so that each is spelt out only once.
    texts: HashMap<String, Memo>,
}

impl<'a> Pickler<'a> {
    /// Starts a pickle. It is buffered, and incomplete until [`Self::finish`].
    pub fn new(out: &'a mut dyn Write) -> Self {
        Self { out, bytes: vec![PROTO, 4], memos: 0, texts: HashMap::new() }
    }

    /// Ends the pickle with STOP, and flushes it.
    pub fn finish(mut self) -> io::Result<()> {
        self.bytes.push(b'.');
        self.out.write_all(&self.bytes)?;
        self.out.flush()
    }

    /// Writes out the buffer if it has reached [`FLUSH_AT`].
    pub fn flush_if_due(&mut self) -> io::Result<()> {
        if self.bytes.len() < FLUSH_AT {
            Ok(())
        } else {
            self.out.write_all(&std::mem::take(&mut self.bytes))
        }
    }

    /// Stores the value that was written last in the memo.
    pub fn remember(&mut self) -> Memo {
        self.bytes.push(0x94);
        self.memos += 1;
        Memo(self.memos - 1)
    }

    /// Writes a reference to a value in the memo.
    pub fn again(&mut self, Memo(number): Memo) {
        match u8::try_from(number) {
            Ok(short) => self.bytes.extend([b'h', short]),
            Err(_) => self.bytes.extend([b'j'].into_iter().chain(number.to_le_bytes())),
        }
    }

    /// Writes a string, or a reference to it if it has been written before.
    pub fn text(&mut self, text: &str) -> &mut Self {
        if let Some(&memo) = self.texts.get(text) {
            self.again(memo);
        } else {
            self.bytes.push(b'X');
            self.bytes.extend((text.len() as u32).to_le_bytes());
            self.bytes.extend(text.as_bytes());
            let memo = self.remember();
            self.texts.insert(text.into(), memo);
        }
        self
    }

    /// Writes an integer. It is capped at `i64::MAX`, since the viewer reads at most 8 bytes, with
    /// a sign.
    pub fn number(&mut self, number: u64) -> &mut Self {
        let number = number.min(i64::MAX as u64);
        let (opcode, length): (&[u8], _) = match number {
            0..0x100 => (b"K", 1),
            0x100..0x8000_0000 => (b"J", 4),
            _ => (b"\x8a\x08", 8),
        };
        self.bytes.extend(opcode.iter().chain(&number.to_le_bytes()[..length]));
        self
    }

    /// Writes `True` or `False`.
    pub fn flag(&mut self, flag: bool) {
        self.bytes.push(if flag { 0x88 } else { 0x89 });
    }

    /// Writes a tuple of two integers.
    pub fn pair(&mut self, first: u64, second: u64) {
        self.number(first).number(second).bytes.push(0x86);
    }

    /// Starts a dictionary. Write its keys and values in turn, and then call [`Self::end_dict`].
    pub fn begin_dict(&mut self) -> &mut Self {
        self.bytes.extend(b"}(");
        self
    }

    /// Ends the innermost dictionary that has been started.
    pub fn end_dict(&mut self) {
        self.bytes.push(b'u');
    }

    /// Writes a list. `write` must write exactly one value for each of `items`.
    pub fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T) -> io::Result<()>,
    ) -> io::Result<()> {
        self.bytes.push(b']');
        let mut items = items.into_iter().peekable();
        while items.peek().is_some() {
            self.bytes.push(b'(');
            items.by_ref().take(BATCH).try_for_each(|item| write(self, item))?;
            self.bytes.push(b'e');
            self.flush_if_due()?;
        }
        Ok(())
    }
}
