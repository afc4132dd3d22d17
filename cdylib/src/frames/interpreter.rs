//! The interpreter, if the process has one. The library's imports from it are weak (see
//! `build.rs`), so in a C program they are null, and nothing may call them.

use super::direct;
use pyo3::prelude::*;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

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

/// The words of `_PyRuntime`, the interpreter's static state, in order. They may change under the
/// reader, and mean nothing until they have been checked.
pub fn runtime_words() -> impl Iterator<Item = usize> {
    let Range { start, end } = runtime();
    // SAFETY: the loader gives these as the bounds of one aligned, static struct.
    (0..(end - start) / 8).map(move |at| unsafe { (start as *const usize).add(at).read_volatile() })
}

/// The addresses of `_PyRuntime`. They are empty if the interpreter does not export it.
pub fn runtime() -> Range<usize> {
    static RUNTIME: OnceLock<Range<usize>> = OnceLock::new();
    RUNTIME.get_or_init(|| crate::system::extent_of(c"_PyRuntime").unwrap_or_default()).clone()
}

/// Whether the calling thread holds the GIL. The interpreter must be running.
pub fn is_attached() -> bool {
    type Current = unsafe extern "C" fn() -> usize;
    static CURRENT: OnceLock<Option<Current>> = OnceLock::new();
    // `PyGILState_Check` would always say yes once there has been a second interpreter.
    let names = [c"PyThreadState_GetUnchecked", c"_PyThreadState_UncheckedGet"];
    // SAFETY: the type is that in pystate.h, where 3.13 renamed the function.
    let look_up = || names.into_iter().find_map(|name| unsafe { direct::function(name) });
    let own = direct::thread_state();
    // SAFETY: it may be called without the GIL.
    own != 0 && CURRENT.get_or_init(look_up).is_some_and(|current| unsafe { current() } == own)
}

/// Does `work` with the GIL, and never waits for that without a limit. Unless this thread holds it
/// already, another does the work. After `limit` this returns `None`, and the work is done later.
pub fn with_gil<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce(Python<'_>) -> T + Send + 'static,
) -> Option<T> {
    if is_attached() {
        return Python::try_attach(work);
    }
    let (done, result) = mpsc::channel();
    let elsewhere = move || _ = Python::try_attach(work).map(|result| done.send(result));
    crate::sync::spawn("vramscope-gil", elsewhere).ok()?;
    result.recv_timeout(limit).ok()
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
