//! Reading frames through CPython's public API. It needs the GIL, so it runs outside every lock.
//! It checks the direct reader, and replaces it on an interpreter whose layout is unknown.

use super::folders::Folders;
use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{ffi, intern};
use std::sync::Arc;
use vramscope::track::Frame;

/// The calling thread's Python frames, outermost first.
pub fn frames(py: Python<'_>, folders: &Folders) -> PyResult<Vec<Frame>> {
    // SAFETY: the GIL is held, and the result is null or a borrowed frame object.
    let mut next = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
    let mut frames = Vec::new();
    while let Some(frame) = next.filter(|frame| !frame.is_none()) {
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
        next = Some(frame.getattr(intern!(py, "f_back"))?);
    }
    frames.reverse();
    Ok(frames)
}
