//! The native half of `vramscope.inspect`. Its data cross as JSON.

use super::Error;
use crate::engine;
use pyo3::prelude::*;
use vramscope::diagnose::Inspection;
use vramscope::render::text::Style;
use vramscope::render::{html, text};

fn raise(error: serde_json::Error) -> PyErr {
    Error::new_err(error.to_string())
}

/// The state of each of our pools that has been used.
#[pyfunction]
pub fn pool_states(py: Python<'_>) -> PyResult<String> {
    let used = || engine::each_device().filter(|it| it.is_used()).map(|it| it.pool_state());
    serde_json::to_string(&py.detach(|| Vec::from_iter(used()))).map_err(raise)
}

/// The inspection that follows from these observations: as JSON, as text and as HTML.
#[pyfunction]
pub fn conclude(observations: &str) -> PyResult<(String, String, String)> {
    let inspection = Inspection::new(&serde_json::from_str(observations).map_err(raise)?);
    let text = text::inspection(&inspection, Style::of_locale()).trim_end().into();
    Ok((serde_json::to_string(&inspection).map_err(raise)?, text, html::inspection(&inspection)))
}
