//! Reading the calling thread's own frames without the GIL.
//!
//! This is sound because only a thread itself pushes, pops and advances its frames, and it is busy
//! here. Each frame keeps its code object alive, and what is read of that never changes.

use super::interpreter;
use super::layout::{Instruction, Layout, SHIM_OWNER, TABLE_WORDS, TAG_BITS};
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use std::ffi::{CStr, c_int};
use std::marker::PhantomData;

type LineOf = unsafe extern "C" fn(*mut PyObject, c_int) -> c_int;
type Out = *mut c_int;
type SpanOf = unsafe extern "C" fn(*mut PyObject, c_int, Out, Out, Out, Out) -> c_int;

/// Walks a thread's frames by the field offsets of one CPython release.
pub struct Reader {
    layout: Layout,
    /// `PyCode_Addr2Line`. Like `span_of`, it only decodes a code object's line table, so it needs
    /// no GIL.
    line_of: LineOf,
    /// `PyCode_Addr2Location`, which Python 3.10 lacks.
    span_of: Option<SpanOf>,
}

/// One of the calling thread's frames. It must not outlive the call into this library.
#[derive(Clone, Copy)]
pub struct RawFrame<'a> {
    address: usize,
    reader: &'a Reader,
    this_thread_only: PhantomData<*const ()>,
}

/// Reads a field of one of CPython's structs.
///
/// # Safety
/// `base + offset` must be a readable, aligned `T`.
#[inline]
unsafe fn field<T: Copy>(base: usize, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { ((base + offset) as *const T).read() }
}

/// Looks up a function among the process's global symbols.
///
/// # Safety
/// `F` must be the type of the function called `name`.
pub unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: a null pointer is `None`, and the caller vouches for the type.
    unsafe { std::mem::transmute_copy(&libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())) }
}

/// The calling thread's Python state, or 0 if it has none.
#[inline]
pub fn thread_state() -> usize {
    if interpreter::code().is_none() {
        return 0;
    }
    // SAFETY: it is present, reads a thread-local slot, and needs no GIL.
    unsafe { ffi::PyGILState_GetThisThreadState() as usize }
}

impl Reader {
    /// A reader for this interpreter, or `None` if its layout is unknown or wrong. Some Python
    /// function must be running on this thread.
    pub fn new(py: Python<'_>) -> Option<Self> {
        // SAFETY: the types are those in CPython's code.h.
        let (line_of, span_of) =
            unsafe { (function(c"PyCode_Addr2Line")?, function(c"PyCode_Addr2Location")) };
        let layout = Layout::listed(py.version_info().minor).or_else(|| {
            Layout::from_table(&Vec::from_iter(interpreter::runtime_words().take(TABLE_WORDS)))
        })?;
        Some(Self { layout, line_of, span_of }).filter(|it| it.fits(py).is_ok_and(|fits| fits))
    }

    /// Whether the layout leads to the running frame and its code, as the public API gives them. It
    /// follows a pointer only once that has proved right, so a wrong layout cannot crash it.
    fn fits(&self, py: Python<'_>) -> PyResult<bool> {
        let Some(object) = super::public::innermost(py, thread_state()) else { return Ok(false) };
        let (code, layout) = (object.getattr("f_code")?, self.layout);
        let names = [code.getattr("co_filename")?, code.getattr("co_name")?];
        let (running, offset) =
            (object.as_ptr() as usize, object.getattr("f_lasti")?.extract::<u32>()?);
        // SAFETY: each offset lies within its struct. A frame object is over eight words long.
        Ok(unsafe {
            let top = self.top(thread_state());
            let frame = RawFrame { address: top, reader: self, this_thread_only: PhantomData };
            // From 3.11 a frame object points to its frame.
            (top == running || top != 0 && (2..8).any(|at| top == field::<usize>(running, 8 * at)))
                && frame.code() == code.as_ptr() as usize
                && layout.names.map(|at| field::<*mut PyObject>(frame.code(), at))
                    == names.map(|it| it.as_ptr())
                && frame.offset() == offset
        })
    }

    /// The address of the thread's innermost frame, or 0.
    ///
    /// # Safety
    /// `thread` must be a live thread state.
    #[inline]
    unsafe fn top(&self, thread: usize) -> usize {
        // SAFETY: a thread state always has a C frame, on the versions that use one.
        unsafe {
            let top = field(thread, self.layout.top);
            self.layout.in_c_frame.map_or(top, |offset| field(top, offset))
        }
    }

    /// The thread's frames, innermost first, without the interpreter's own entry frames.
    ///
    /// # Safety
    /// `thread` must be what [`thread_state`] returns, and the interpreter must stay alive while
    /// the frames are in use.
    #[inline]
    pub unsafe fn frames(&self, thread: usize) -> impl Iterator<Item = RawFrame<'_>> {
        let layout = self.layout;
        // SAFETY: the caller's promise.
        let mut next = if thread == 0 { 0 } else { unsafe { self.top(thread) } };
        std::iter::from_fn(move || {
            while next != 0 {
                let address = next;
                // SAFETY: `address` is a frame of this thread.
                let is_shim = unsafe {
                    next = field(address, layout.previous);
                    layout.owner.is_some_and(|owner| field::<u8>(address, owner) >= SHIM_OWNER)
                };
                if !is_shim {
                    return Some(RawFrame { address, reader: self, this_thread_only: PhantomData });
                }
            }
            None
        })
    }
}

impl RawFrame<'_> {
    #[inline]
    fn get<T: Copy>(&self, offset: usize) -> T {
        // SAFETY: the frame is alive, and every offset comes from the checked layout.
        unsafe { field(self.address, offset) }
    }

    /// The address of the frame's code object.
    #[inline]
    pub fn code(&self) -> usize {
        self.get::<usize>(self.reader.layout.code) & !TAG_BITS
    }

    /// A number for the current instruction, which differs between any two instructions of live
    /// code objects.
    #[inline]
    pub fn place(&self) -> u64 {
        match self.reader.layout.instruction {
            Instruction::Index { at } => {
                (self.code() as u64).rotate_left(17) ^ u64::from(self.get::<u32>(at))
            }
            Instruction::Pointer { at, .. } => self.get(at),
        }
    }

    /// The address in a local variable's slot, or 0 if it is unbound.
    ///
    /// # Safety
    /// The frame's code must have that many local and cell variables.
    #[inline]
    pub unsafe fn local(&self, slot: usize) -> usize {
        let reference: usize = self.get(self.reader.layout.locals + 8 * slot);
        // With both tag bits set it is a number, not a reference.
        if reference & TAG_BITS == TAG_BITS { 0 } else { reference & !TAG_BITS }
    }

    /// The current instruction's offset in the bytecode, in bytes. It is 0 in a frame that has not
    /// started.
    pub fn offset(&self) -> u32 {
        let offset = match self.reader.layout.instruction {
            Instruction::Index { at } => 2 * i64::from(self.get::<i32>(at)),
            Instruction::Pointer { at, bytecode } => {
                self.get::<i64>(at) - (self.code() + bytecode) as i64
            }
        };
        u32::try_from(offset).unwrap_or(0)
    }

    /// The source line of the current instruction, or 0 if it has none.
    pub fn line(&self) -> u32 {
        // SAFETY: the offset is within the live code object.
        let line = unsafe { (self.reader.line_of)(self.code() as _, self.offset() as c_int) };
        u32::try_from(line).unwrap_or(0)
    }

    /// The offset at which the current expression's instructions begin. Unlike `offset`, it stays
    /// the same when the interpreter specialises a call.
    pub fn stable_offset(&self) -> u32 {
        let span = |offset: u32| {
            let mut span = [0; 4];
            let [line, column, last_line, last_column] = span.each_mut();
            // SAFETY: as in `line`, with four integers to fill.
            unsafe {
                (self.reader.span_of?)(
                    self.code() as _,
                    offset as c_int,
                    line,
                    column,
                    last_line,
                    last_column,
                )
            };
            Some(span)
        };
        let mut offset = self.offset();
        let here = span(offset);
        while here.is_some() && offset >= 2 && span(offset - 2) == here {
            offset -= 2;
        }
        offset
    }

    /// The names of the code's file and function, in that order.
    pub fn names(&self) -> [String; 2] {
        self.reader.layout.names.map(|offset| {
            // SAFETY: both fields are exact, finished strings, which these two calls only read.
            unsafe {
                let text = field(self.code(), offset);
                let characters =
                    (0..ffi::PyUnicode_GetLength(text)).map(|at| ffi::PyUnicode_ReadChar(text, at));
                characters
                    .map(|code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER))
                    .collect()
            }
        })
    }
}
