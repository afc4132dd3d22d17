//! Reading frames through CPython's public API. It needs the GIL, so it runs outside every lock.
//! It checks the direct reader, and replaces it under `VRAMSCOPE_FRAMES=public`.

use super::folders::Folders;
use super::interpreter;
use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{ffi, intern};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use vramscope::track::Frame;

/// How long an allocation waits for the GIL. Its owner may be waiting for a lock of PyTorch's that
/// the allocating thread holds.
const WAIT_FOR_GIL: Duration = Duration::from_millis(250);

/// The innermost frame of `thread`, which must be a live thread state, or 0.
pub(super) fn innermost(py: Python<'_>, thread: usize) -> Option<Bound<'_, PyAny>> {
    let thread = Some(thread as *mut ffi::PyThreadState).filter(|it| !it.is_null())?;
    // SAFETY: the GIL is held, and the result is null or a new reference to a frame object.
    unsafe { Bound::from_owned_ptr_or_opt(py, ffi::PyThreadState_GetFrame(thread).cast()) }
}

/// The frame objects of `thread`, innermost first.
pub(super) fn walk(py: Python<'_>, thread: usize) -> impl Iterator<Item = Bound<'_, PyAny>> {
    std::iter::successors(innermost(py, thread), move |frame| {
        frame.getattr(intern!(py, "f_back")).ok().filter(|caller| !caller.is_none())
    })
}

/// The Python frames of `thread`, outermost first.
pub(super) fn frames(py: Python<'_>, thread: usize, folders: &Folders) -> PyResult<Vec<Frame>> {
    let mut frames = Vec::new();
    for frame in walk(py, thread) {
        let code = frame.getattr(intern!(py, "f_code"))?;
        let text = |name| {
            Ok::<_, PyErr>(
                code.getattr(name)?.cast_into::<PyString>()?.to_string_lossy().into_owned(),
            )
        };
        let number = |name| Ok::<_, PyErr>(frame.getattr(name)?.extract().unwrap_or(0));
        if let Some(function) = folders.function(text("co_filename")?, text("co_name")?) {
            frames.push(Frame {
                function: Arc::new(function),
                line: number("f_lineno")?,
                offset: number("f_lasti")?,
            });
        }
    }
    frames.reverse();
    Ok(frames)
}

/// The frames of the calling thread, whose state is `thread`. `None` if the GIL did not come in
/// time.
pub(super) fn own_frames(thread: usize, folders: &'static Folders) -> Option<Vec<Frame>> {
    let is_waiting = Arc::new(AtomicBool::new(true));
    let still_waits = is_waiting.clone();
    // Once the caller has gone on, its state may be deleted. That takes the GIL, so it cannot
    // happen between this check and the use.
    let read = interpreter::with_gil(WAIT_FOR_GIL, move |py| {
        let frames = still_waits.load(SeqCst).then(|| frames(py, thread, folders).ok());
        frames.flatten().unwrap_or_default()
    });
    is_waiting.store(false, SeqCst);
    read
}
