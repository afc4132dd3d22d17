//! Where CPython keeps what the reader needs, on 64-bit platforms with the GIL.
//!
//! From 3.13 the interpreter has a table of these offsets for debuggers, and those of earlier
//! releases are listed here. Either kind is checked against the public API before use.

/// How a frame stores its current instruction, in the field at offset `at`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    /// An `int` that counts two-byte units.
    Index { at: usize },
    /// A pointer into the bytecode, which starts at `bytecode` in the code object.
    Pointer { at: usize, bytecode: usize },
}

/// The byte offsets of fields in the structs of one CPython release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// In the thread state: the current frame, or the C frame that has it at `in_c_frame`.
    pub top: usize,
    pub in_c_frame: Option<usize>,
    /// In a frame, as are the next four: the calling frame.
    pub previous: usize,
    pub code: usize,
    pub instruction: Instruction,
    /// A byte that is at least [`SHIM_OWNER`] in the interpreter's own entry frames.
    pub owner: Option<usize>,
    /// The first of the variables' slots.
    pub locals: usize,
    /// In a code object: the file's name and the function's.
    pub names: [usize; 2],
}

/// The lowest value of a frame's `owner` that marks an entry frame, which runs no Python function.
pub const SHIM_OWNER: u8 = 3;
/// The low bits in which, from 3.14, a reference in a frame carries a tag.
pub const TAG_BITS: usize = 3;
/// The offset, in a frame object of 3.11 or 3.12, of the pointer to the interpreter's frame.
pub const FRAME_OF_OBJECT: usize = 24;
/// The offset of `tp_dealloc` in a type object.
pub const DEALLOCATOR: usize = 48;

/// How many words of `_PyRuntime` are searched for the table, which comes first in it.
pub const TABLE_WORDS: usize = 512;
const WORD: usize = 8;
const COOKIE: usize = usize::from_le_bytes(*b"xdebugpy");

/// Whether these can be the offsets of different pointers that all lie before `end`.
fn are_pointers(offsets: &[usize], end: usize) -> bool {
    let fits = |(at, offset): (usize, &usize)| {
        offset.is_multiple_of(WORD) && *offset < end && !offsets[..at].contains(offset)
    };
    offsets.iter().enumerate().all(fits)
}

impl Layout {
    /// The layout of Python 3.`minor`, if that is a release with no table.
    pub fn listed(minor: u8) -> Option<Self> {
        let pointer = |bytecode| Instruction::Pointer { at: 56, bytecode };
        let common = Self {
            top: 56,
            in_c_frame: Some(8),
            previous: 48,
            code: 32,
            instruction: pointer(184),
            owner: None,
            locals: 72,
            names: [112, 120],
        };
        Some(match minor {
            10 => Self {
                top: 24,
                in_c_frame: None,
                previous: 24,
                instruction: Instruction::Index { at: 96 },
                locals: 352,
                names: [104, 112],
                ..common
            },
            11 => common,
            12 => Self {
                in_c_frame: Some(0),
                previous: 8,
                code: 0,
                instruction: pointer(192),
                owner: Some(70),
                ..common
            },
            _ => return None,
        })
    }

    /// The layout that `_Py_DebugOffsets` gives, or `None` if `words` do not begin with such a
    /// table, or the interpreter has no GIL.
    ///
    /// The table has a section for each struct: its size, then offsets. Every release has added
    /// sections, and fields after those that are needed here. So each section is found by its shape
    /// rather than its position.
    pub fn from_table(words: &[usize]) -> Option<Self> {
        let [COOKIE, _version, 0, table @ ..] = words else { return None };
        let top = table.windows(5).find_map(|section| match *section {
            [size, 0, 8, 16, top] if are_pointers(&[0, 8, 16, top], size) => Some(top),
            _ => None,
        })?;
        // A frame ends in its variables and a code object in its bytecode, of which the size
        // counts one word.
        let &[_, previous, code, at, locals, owner] = table.windows(6).find(|it| {
            it[0].checked_sub(WORD) == Some(it[4])
                && are_pointers(&it[1..4], it[4])
                && it[5] < it[4]
        })?
        else {
            return None;
        };
        let code_object = table.windows(10).find(|it| {
            let pointers = [it[1], it[2], it[3], it[4], it[7], it[8]];
            it[0].checked_sub(WORD) == Some(it[9]) && are_pointers(&pointers, it[9])
        })?;
        Some(Self {
            top,
            in_c_frame: None,
            previous,
            code,
            instruction: Instruction::Pointer { at, bytecode: code_object[9] },
            owner: Some(owner),
            locals,
            names: [code_object[1], code_object[2]],
        })
    }
}
