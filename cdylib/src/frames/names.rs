//! The rules for naming frames, for the Python side. They need no allocator and no frame reader.

use pyo3::prelude::*;
use pyo3::types::PyString;
use vramscope::track::names::Label;
use vramscope::track::{FrameView, Landmarks};
use vramscope::util::cells;

/// Notes that the shell has compiled `source` under the name `file`, as the cell `number`.
#[pyfunction]
pub fn note_cell(
    file: &Bound<'_, PyString>,
    number: &Bound<'_, PyAny>,
    source: &Bound<'_, PyString>,
) {
    cells::note_run(&file.to_string_lossy(), number.extract().ok(), &source.to_string_lossy());
}

/// What a file, a line or a whole frame is called, as in `train.py`, `Cell 7, line 3` or
/// `train.py:12 in main`.
#[pyfunction]
#[pyo3(signature = (file, line = 0, function = "", cell = None))]
pub fn name_frame(
    file: &Bound<'_, PyString>,
    line: i64,
    function: &str,
    cell: Option<u32>,
) -> String {
    let (file, line) = (file.to_string_lossy(), line.try_into().unwrap_or(0));
    Label::new(&file, line, function).in_cell(cell).to_string()
}

/// The index of the frame that stands for a stack, of which each has its file, line and function, and
/// whether it is a library's.
#[pyfunction]
pub fn own_frame(stack: Vec<(String, u32, String, bool)>) -> Option<usize> {
    let frames = stack.iter();
    let frames = frames.map(|&(ref file, line, ref function, library)| FrameView {
        file,
        line,
        function,
        library,
    });
    Landmarks::of(frames).own
}
