//! The native half of what is hooked into a job. The observers run no Python code and raise nothing,
//! so an exception in a wrapper can only be the job's own.

use crate::sync::{Mutex, lock};
use crate::{frames, lifecycle, messages};
use pyo3::prelude::*;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use vramscope::track::Signal;

/// Sends the signal that `observe` finds, if any. The panic hook prints a fault.
fn signal(observe: impl FnOnce() -> Option<Signal>) {
    let _ = catch_unwind(AssertUnwindSafe(|| observe().map(lifecycle::signal)));
}

/// Notes a call of `backward()`, and signals if the variable that counts epochs is new or changed.
#[pyfunction]
pub fn note_backward(py: Python<'_>) {
    static LATEST: Mutex<Option<i64>> = Mutex::new(None);
    signal(|| {
        let epoch = frames::epoch_counter(py)?;
        let before = lock(&LATEST).replace(epoch);
        (before != Some(epoch)).then_some(Signal::EpochCounter { changed: before.is_some() })
    });
}

/// Signals that a pass over a data loader begins here.
#[pyfunction]
pub fn note_loader_pass(py: Python<'_>) {
    signal(|| frames::place(py).map(Signal::LoaderPass));
}

/// Offers each message to `show`, which returns whether it has put the text in a notebook.
#[pyfunction]
pub fn set_notebook(show: Py<PyAny>) {
    static SHOW: OnceLock<Py<PyAny>> = OnceLock::new();
    SHOW.get_or_init(|| show);
    messages::set_notebook(Some(|text| {
        Python::try_attach(|py| SHOW.get()?.bind(py).call1((text,)).ok()?.is_truthy().ok())
            == Some(Some(true))
    }));
}
