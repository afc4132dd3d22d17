//! The interpreter, if the process has one. The library's imports from it are weak (see
//! `build.rs`), so in a C program they are null, and nothing may call them.

use pyo3::prelude::*;
use std::ffi::{c_int, c_void};

type CFunction = unsafe extern "C" fn() -> c_int;

/// An address in the interpreter's code, if there was an interpreter when this library was loaded.
#[inline]
pub fn code() -> Option<usize> {
    static IMPORT: Option<CFunction> = Some(pyo3::ffi::Py_IsInitialized);
    // SAFETY: the loader has stored an address or null. The read is volatile because the compiler
    // takes every function's address to be non-null.
    unsafe { (&raw const IMPORT).read_volatile() }.map(|function| function as usize)
}

/// Whether the process has an interpreter that is initialised and not yet finalised.
pub fn is_running() -> bool {
    // SAFETY: the function is present, and may be called at any time.
    code().is_some() && unsafe { pyo3::ffi::Py_IsInitialized() } != 0
}

/// Whether the calling thread holds the GIL. The interpreter must be running.
pub fn is_attached() -> bool {
    // SAFETY: the type is that in pystate.h; the function is not part of the stable ABI.
    let check = unsafe { super::direct::function::<CFunction>(c"PyGILState_Check") };
    // SAFETY: it may be called without the GIL.
    check.is_some_and(|check| unsafe { check() } != 0)
}

type Callback = fn(Python<'_>) -> PyResult<()>;

/// Has the main thread do `work` between two bytecodes, and raise its error there. Returns whether
/// the request was taken. The interpreter must be running.
pub fn on_main_thread(work: Callback) -> bool {
    extern "C" fn between_bytecodes(work: *mut c_void) -> c_int {
        // SAFETY: the argument is the function that was cast below.
        let work = unsafe { std::mem::transmute::<*mut c_void, Callback>(work) };
        let raised =
            || Python::try_attach(|py| work(py).map_err(|error| error.restore(py)).is_err());
        -c_int::from(std::panic::catch_unwind(raised).is_ok_and(|raised| raised == Some(true)))
    }
    // SAFETY: this call needs no GIL.
    unsafe { pyo3::ffi::Py_AddPendingCall(Some(between_bytecodes), work as *mut c_void) == 0 }
}
