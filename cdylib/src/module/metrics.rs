//! The native half of `vramscope.metrics()`.

use crate::engine;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString};
use vramscope::device::Metrics;

/// The metrics of the device with this `index`, or of all together. A figure that is not known is
/// given as `unknown`, or else left out.
#[pyfunction]
pub fn metrics<'py>(
    py: Python<'py>,
    index: Option<u32>,
    unknown: Option<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyDict>> {
    /// Each figure's key, and whether it is a whole number.
    static KEYS: PyOnceLock<Vec<(Py<PyString>, bool)>> = PyOnceLock::new();
    let keys = KEYS.get_or_init(py, || {
        Vec::from_iter(Metrics::names().map(|(metric, role)| {
            let role = role.map(|role| format!("/{role}")).unwrap_or_default();
            let key = PyString::intern(py, &format!("vramscope/{}{role}", metric.name));
            (key.unbind(), metric.is_whole())
        }))
    });
    let count = engine::device_count() as u32;
    if let Some(index) = index.filter(|&index| count > 0 && index >= count) {
        let why = format!("there is no device {index}; the last is {}", count - 1);
        return Err(PyValueError::new_err(why));
    }
    // Letting go of the GIL can cost milliseconds, so that is done only in order to wait.
    let metrics =
        engine::metrics::try_read(index).or_else(|| py.detach(|| engine::metrics::read(index)));
    let dict = PyDict::new(py);
    for (at, (key, is_whole)) in keys.iter().enumerate() {
        match (metrics.as_ref().and_then(|it| it.values()[at]), &unknown) {
            (Some(value), _) if *is_whole => dict.set_item(key, value as u64)?,
            (Some(value), _) => dict.set_item(key, value)?,
            (None, Some(unknown)) => dict.set_item(key, unknown)?,
            (None, None) => {}
        }
    }
    Ok(dict)
}
