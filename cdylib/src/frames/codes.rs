//! A cache of the names and lines of live code objects, by address.
//!
//! CPython reuses the address of a dead code object at once. So its deallocator is wrapped: when a
//! code object that was seen here dies, it is forgotten and the generation advances, which changes
//! every fingerprint.

use super::direct::RawFrame;
use super::folders::Folders;
use super::layout::DEALLOCATOR;
use crate::sync::lock;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use vramscope::track::{Frame, Function};

/// What has been resolved of one code object.
pub struct Code {
    /// Its function, or `None` for one that is left out of stacks.
    function: Option<Arc<Function>>,
    /// The line and the stable offset, by offset.
    instructions: FxHashMap<u32, (u32, u32)>,
}

/// The live code objects that have been resolved, by address.
pub static CODES: Mutex<FxHashMap<usize, Code>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));
static GENERATION: AtomicU64 = AtomicU64::new(1);
/// CPython's own deallocator of code objects.
static DEALLOCATE: OnceLock<ffi::destructor> = OnceLock::new();

/// A counter that advances whenever a code object in [`CODES`] dies. It is part of every
/// fingerprint.
#[inline]
pub fn generation() -> u64 {
    GENERATION.load(Ordering::Acquire)
}

/// Resolves `raw` (innermost first) to functions and lines, and appends them to `frames` (outermost
/// first).
pub fn resolve<'a>(
    raw: impl Iterator<Item = RawFrame<'a>>,
    folders: &Folders,
    frames: &mut Vec<Frame>,
) {
    let (mut codes, start) = (lock(&CODES), frames.len());
    for frame in raw {
        let code = codes.entry(frame.code()).or_insert_with(|| {
            let [file, name] = frame.names();
            Code {
                function: folders.function(file, name).map(Arc::new),
                instructions: FxHashMap::default(),
            }
        });
        if let Some(function) = code.function.clone() {
            let known = code.instructions.entry(frame.offset());
            let &mut (line, offset) =
                known.or_insert_with(|| (frame.line(), frame.stable_offset()));
            frames.push(Frame { function, line, offset });
        }
    }
    frames[start..].reverse();
}

unsafe extern "C" fn forget_and_deallocate(code: *mut PyObject) {
    if lock(&CODES).remove(&(code as usize)).is_some() {
        GENERATION.fetch_add(1, Ordering::Release);
    }
    if let Some(deallocate) = DEALLOCATE.get() {
        // SAFETY: this is the call that CPython meant to make.
        unsafe { deallocate(code) };
    }
}

/// Starts watching for the death of code objects. Returns whether that works here.
pub fn watch(any_code: &Bound<'_, PyAny>) -> bool {
    let code_type = any_code.get_type().as_type_ptr();
    // SAFETY: the slot is written only once the public API has confirmed its position, and with
    // the GIL held, so no deallocation is under way. The type is static and writable.
    unsafe {
        let slot = code_type.byte_add(DEALLOCATOR).cast::<ffi::destructor>();
        if slot.read() as usize != ffi::PyType_GetSlot(code_type, ffi::Py_tp_dealloc) as usize {
            return false;
        }
        if DEALLOCATE.set(slot.read()).is_ok() {
            slot.write(forget_and_deallocate);
        }
    }
    true
}
