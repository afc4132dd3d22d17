//! Where CPython keeps what the reader needs, on 64-bit platforms with the GIL.
//!
//! A minor release fixes these offsets. They are checked against the public API before use.

/// How a frame stores its current instruction, in the field at offset `at`.
#[derive(Clone, Copy)]
pub enum Instruction {
    /// An `int` that counts two-byte units.
    Index { at: usize },
    /// A pointer into the bytecode, which starts at `bytecode` in the code object.
    Pointer { at: usize, bytecode: usize },
}

/// The byte offsets of fields in the structs of one CPython release.
#[derive(Clone, Copy)]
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
    /// In a code object: the file's name. The function's name is the next field.
    pub filename: usize,
}

/// The lowest value of a frame's `owner` that marks an entry frame, which runs no Python function.
pub const SHIM_OWNER: u8 = 3;
/// The low bits in which, from 3.14, a reference in a frame carries a tag.
pub const TAG_BITS: usize = 3;
/// The offset, in a frame object of 3.11 or 3.12, of the pointer to the interpreter's frame.
pub const FRAME_OF_OBJECT: usize = 24;
/// The offset of `tp_dealloc` in a type object.
pub const DEALLOCATOR: usize = 48;

impl Layout {
    /// The layout of Python 3.`minor`, or `None` if it is unknown or pointers are not 64 bits wide.
    pub fn of(minor: u8) -> Option<Self> {
        let pointer = |bytecode| Instruction::Pointer { at: 56, bytecode };
        let recent = Self {
            top: 72,
            in_c_frame: None,
            previous: 8,
            code: 0,
            instruction: pointer(200),
            owner: Some(70),
            locals: 72,
            filename: 112,
        };
        let older = Self { top: 56, code: 32, owner: None, ..recent };
        Some(match minor {
            _ if size_of::<usize>() != 8 => return None,
            10 => Self {
                top: 24,
                previous: 24,
                instruction: Instruction::Index { at: 96 },
                locals: 352,
                filename: 104,
                ..older
            },
            11 => Self { in_c_frame: Some(8), previous: 48, instruction: pointer(184), ..older },
            12 => Self { top: 56, in_c_frame: Some(0), instruction: pointer(192), ..recent },
            13 => recent,
            14 => Self { instruction: pointer(208), owner: Some(74), locals: 80, ..recent },
            _ => return None,
        })
    }
}
