//! The functions of `vramscope.h`, which documents them. Their names and types are public, and
//! never change.
//!
//! No panic crosses this boundary. The only exception that does is the one that `vramscope_malloc`
//! throws for PyTorch.

use super::{ApiError, Status, backward, memory, pytorch, start};
use crate::engine::{self, Unusable};
use crate::frames::{Client, NativeStack};
use crate::lifecycle;
use crate::messages::say;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use vramscope::track::Signal;

type Pointer = *mut c_void;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs `work`, turns a panic into an error, and keeps any error's text for `vramscope_last_error`.
fn guarded<T>(work: impl FnOnce() -> Result<T, ApiError>) -> Result<T, ApiError> {
    let result = catch_unwind(AssertUnwindSafe(work));
    result.unwrap_or_else(|_| Err(Unusable::Broken.into())).inspect_err(|ApiError(_, text)| {
        let text = CString::new(text.replace('\0', " ")).unwrap_or_default();
        let _ = LAST_ERROR.try_with(|last| last.replace(text));
    })
}

/// As [`guarded`], for functions that return only a status.
fn status(work: impl FnOnce() -> Result<(), ApiError>) -> Status {
    guarded(work).map_or_else(|ApiError(status, _)| status, |()| Status::Ok)
}

/// As [`guarded`], for functions that return nothing: the error is printed.
fn aloud(function: &str, work: impl FnOnce() -> Result<(), ApiError>) {
    if let Err(ApiError(_, text)) = guarded(work) {
        say(&format!("{function}: {text}\n"));
    }
}

fn invalid(why: &str) -> ApiError {
    ApiError(Status::Invalid, why.into())
}

#[unsafe(no_mangle)]
extern "C-unwind" fn vramscope_malloc(size: usize, device: c_int, stream: Pointer) -> Pointer {
    let failure = match guarded(|| memory::allocate(size as u64, device, stream as u64)) {
        Ok(address) => return address as Pointer,
        Err(failure) => failure,
    };
    match NativeStack::here().client {
        // PyTorch's own allocator checks for null: it releases its cache, retries, and raises its
        // own error.
        Client::MemPool if failure.0 == Status::OutOfMemory => {}
        Client::MemPool | Client::Wrapper { .. } | Client::Program { under_pytorch: true } => {
            pytorch::throw(failure)
        }
        Client::Itself | Client::Program { under_pytorch: false } => {
            say(&format!("vramscope_malloc: {}\n", failure.1))
        }
    }
    null_mut()
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_try_malloc(
    out: Option<&mut std::mem::MaybeUninit<Pointer>>,
    size: usize,
    device: c_int,
    stream: Pointer,
) -> Status {
    status(|| {
        let out = out.ok_or_else(|| invalid("the place for the result is null"))?.write(null_mut());
        *out = memory::allocate(size as u64, device, stream as u64)? as Pointer;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_free(pointer: Pointer, _size: usize, _device: c_int, stream: Pointer) {
    aloud("vramscope_free", || memory::free(pointer as u64, stream as u64));
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_record_stream(pointer: Pointer, stream: Pointer) -> Status {
    if pointer.is_null() {
        return Status::Ok;
    }
    status(|| memory::record_stream(pointer as u64, stream as u64))
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_promise_record_stream() {
    memory::STREAMS_ARE_RECORDED.store(true, SeqCst);
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_empty_cache() -> Status {
    status(memory::empty_cache)
}

/// Passes on the end of a step or an epoch. If the settings are bad it does nothing, and leaves
/// them for the next allocation to report.
fn mark(signal: Signal) {
    let _ = catch_unwind(|| {
        if engine::is_started() || start::settings().is_ok() {
            lifecycle::signal(signal);
        }
    });
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_step() {
    mark(Signal::Step);
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_epoch() {
    mark(Signal::Epoch);
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_report() -> Status {
    status(|| crate::engine::report_now().map_err(|why| ApiError(Status::Failed, why)))
}

/// Puts the settings in `text` on top of those in force.
///
/// # Safety
/// `text` must be null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn vramscope_configure(text: *const c_char) -> Status {
    status(|| {
        if text.is_null() {
            return Err(invalid("the settings are null"));
        }
        // SAFETY: the caller's promise.
        let text = unsafe { CStr::from_ptr(text) }.to_str();
        Ok(start::configure(text.map_err(|_| invalid("the settings are not valid UTF-8"))?)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

// The rest are for `vramscope._c_api` alone.

#[unsafe(no_mangle)]
extern "C" fn vramscope_private_plain_set_fraction(fraction: f64, device: c_int) {
    aloud("vramscope", || memory::set_fraction(fraction, device));
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_private_plain_enter_backward() -> usize {
    catch_unwind(backward::enter).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_private_plain_leave_backward(pass: usize) {
    let _ = catch_unwind(|| backward::leave(pass));
}
