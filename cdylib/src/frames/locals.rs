//! Reading a frame's variables. Before 3.13, `frame.f_locals` would copy them into a dictionary
//! that keeps the job's tensors alive, and would disturb a debugger.

use super::layout::{FRAME_OF_OBJECT, Layout};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

/// The flag of code whose variables are locals, unlike those of a module or a class body.
pub(super) const CO_OPTIMIZED: u32 = 1;

type Variable<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>);

/// The types of frames and of cells. They are looked up once, since an import can run the job's code.
pub(super) fn types(py: Python<'_>) -> PyResult<&'static [Py<PyAny>; 2]> {
    static TYPES: PyOnceLock<[Py<PyAny>; 2]> = PyOnceLock::new();
    TYPES.get_or_try_init(py, || {
        let types = py.import("types")?;
        Ok([types.getattr("FrameType")?.unbind(), types.getattr("CellType")?.unbind()])
    })
}

/// The bound local, cell and free variables of a function's frame, on any thread, running or not.
/// Module and class bodies have none.
pub fn variables<'py>(frame: &Bound<'py, PyAny>) -> PyResult<Vec<Variable<'py>>> {
    let py = frame.py();
    let [frame_type, cell_type] = types(py)?;
    if !frame.get_type().is(frame_type) {
        return Err(pyo3::exceptions::PyTypeError::new_err("a frame is needed"));
    }
    let code = frame.getattr("f_code")?;
    let minor = py.version_info().minor;
    if code.getattr("co_flags")?.extract::<u32>()? & CO_OPTIMIZED == 0 {
        return Ok(Vec::new());
    }
    let Some(layout) = Layout::listed(minor) else {
        let variables = PyDict::new(py);
        variables.call_method1("update", (frame.getattr("f_locals")?,))?;
        return Ok(variables.iter().collect());
    };
    let names = |attribute| code.getattr(attribute)?.extract::<Vec<String>>();
    let (mut slots, cells, free) =
        (names("co_varnames")?, names("co_cellvars")?, names("co_freevars")?);
    let own_slots: Vec<_> =
        cells.iter().filter(|cell| minor == 10 || !slots.contains(cell)).cloned().collect();
    slots.extend(own_slots.into_iter().chain(free.iter().cloned()));

    // SAFETY: the frame object keeps its frame alive, and that has a slot for each name. Each is
    // null or a reference, and the GIL is not released between reading one and counting it. A
    // cleared frame has null in every slot.
    let values: Vec<_> = unsafe {
        let object = frame.as_ptr().cast::<u8>();
        let frame =
            if minor == 10 { object } else { object.add(FRAME_OF_OBJECT).cast::<*mut u8>().read() };
        let first = frame.add(layout.locals).cast::<*mut pyo3::ffi::PyObject>();
        (0..slots.len())
            .map(|slot| Bound::from_borrowed_ptr_or_opt(py, first.add(slot).read()))
            .collect()
    };
    let bound = slots.into_iter().zip(values).filter_map(|(name, value)| {
        let value = value?;
        let is_cell =
            (cells.contains(&name) || free.contains(&name)) && value.get_type().is(cell_type);
        let value = if is_cell { value.getattr("cell_contents").ok()? } else { value };
        Some((pyo3::types::PyString::new(py, &name).into_any(), value))
    });
    Ok(bound.collect())
}
