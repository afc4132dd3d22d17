//! Bringing in `vramscope._c_api` when the library was loaded by its path into a Python process.
//!
//! That takes the GIL, once. The allocating thread may hold a lock that the GIL's owner is waiting
//! for, so it never takes the GIL itself. Until the work is done, stacks are native and the
//! wrapper's frees are cautious.

use super::memory::STREAMS_ARE_RECORDED;
use crate::engine;
use crate::frames::{Client, Object, interpreter};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;
use std::time::Duration;

const WAIT_FOR_GIL: Duration = Duration::from_secs(10);

pub fn observe(client: Client) {
    static TRIED: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];
    // Only then is PyTorch's current allocator known to be a wrapper around this library.
    let is_current = client == Client::Wrapper { direct: true };
    let tried = &TRIED[usize::from(is_current)];
    if tried.load(SeqCst) || !interpreter::is_running() || tried.swap(true, SeqCst) {
        return;
    }
    // Without PyTorch, `threading` may not be imported yet, and takes whichever thread imports it
    // for the main one. Nor is there any hurry.
    if client == (Client::Program { under_pytorch: false }) {
        interpreter::on_main_thread(|py| adopt(py, false));
        return;
    }
    let work = move || _ = Python::try_attach(|py| adopt(py, is_current).is_ok());
    if interpreter::is_attached() {
        return work();
    }
    let (running, finished) = mpsc::channel::<()>();
    let _ = crate::sync::spawn("vramscope", move || {
        work();
        drop(running);
    });
    let _ = finished.recv_timeout(WAIT_FOR_GIL);
}

/// Fails only with what is the job's own, such as a KeyboardInterrupt.
fn adopt(py: Python<'_>, is_current: bool) -> PyResult<()> {
    let attempt = || {
        let names = PyDict::new(py);
        names.set_item("module", py.import("vramscope._c_api")?)?;
        names.set_item("library", Object::own().map(|own| own.path.into_os_string()))?;
        names.set_item("is_current", is_current)?;
        // Evaluating gives the frame reader a frame that is not vramscope's to check itself on.
        py.eval(c"module.adopt(library, is_current)", Some(&names), None)
    };
    match attempt() {
        Ok(_) => _ = STREAMS_ARE_RECORDED.fetch_or(is_current, SeqCst),
        Err(why) if why.is_instance_of::<PyException>(py) => {
            engine::note(format!("vramscope cannot set itself up in this Python ({why})."))
        }
        Err(interruption) => return Err(interruption),
    }
    Ok(())
}
