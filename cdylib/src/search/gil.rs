//! Making the GIL usable in a copy of the job.
//!
//! The copy has the GIL's mutexes and condition variables as other threads were using them, and not
//! those threads. `PyOS_AfterFork_Child` would renew them, but it also runs the job's fork hooks and
//! deletes the other threads' frames, which are evidence. So the copy renews them itself. In the
//! job they are only read.

use crate::frames::interpreter;
use pyo3::prelude::*;
use std::sync::OnceLock;

/// CPython's `_gil_runtime_state`, which is the same from 3.10 to 3.15.
#[repr(C)]
struct Gil {
    /// The switch interval in microseconds, the thread state of the holder, and 1 while it is held.
    signature: [usize; 3],
    _switches: usize,
    waiting: [Waiting; 2],
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Waiting(libc::pthread_cond_t, libc::pthread_mutex_t);

static ADDRESS: OnceLock<usize> = OnceLock::new();

/// Finds the GIL in the interpreter's static state, by what it must hold while this thread has it.
/// If it is not found, a copy that is taken while another thread waits for the GIL may get stuck.
pub fn locate(py: Python<'_>) -> PyResult<()> {
    let seconds: f64 = py.import("sys")?.call_method0("getswitchinterval")?.extract()?;
    // SAFETY: the GIL is held.
    let holder = unsafe { pyo3::ffi::PyThreadState_Get() } as usize;
    let (signature, runtime) =
        ([(seconds * 1e6).round() as usize, holder, 1], interpreter::runtime());
    let words = Vec::from_iter(interpreter::runtime_words());
    let places = runtime.step_by(8).zip(words.windows(size_of::<Gil>() / 8));
    if let [(address, _)] = Vec::from_iter(places.filter(|(_, it)| it.starts_with(&signature)))[..]
    {
        ADDRESS.get_or_init(|| address);
    }
    Ok(())
}

/// Forgets the threads that were waiting for the GIL.
///
/// # Safety
/// The calling thread must hold the GIL, and be the only one in its process.
pub unsafe fn forget_waiters() {
    if let Some(&address) = ADDRESS.get() {
        let unused = Waiting(libc::PTHREAD_COND_INITIALIZER, libc::PTHREAD_MUTEX_INITIALIZER);
        // SAFETY: `locate` found a whole `Gil` there, and nobody else uses it.
        unsafe { (&raw mut (*(address as *mut Gil)).waiting).write([unused; 2]) };
    }
}
