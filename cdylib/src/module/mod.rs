//! The Python module `vramscope._native`. `_native.pyi` gives its types.

mod hooks;
mod inspection;
mod metrics;
mod pressure;
mod reports;
mod scopes;

use crate::adapter_abi::sources;
use crate::{c_api, engine, frames, lifecycle, messages, search};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use std::ffi::OsString;
use std::path::PathBuf;
use vramscope::device::DeviceName;
use vramscope::settings::{self, SettingsError};
use vramscope::track::{Signal, roles};

pyo3::create_exception!(
    vramscope,
    Error,
    PyRuntimeError,
    "vramscope cannot start, or was given a bad setting or file."
);

fn raise(error: SettingsError) -> PyErr {
    Error::new_err(error.0)
}

#[pymodule]
mod _native {
    use super::*;

    #[pymodule_export]
    use super::Error;
    #[pymodule_export]
    use super::hooks::{
        note_backward, note_group, note_loader_pass, note_replay, note_spawn, set_notebook,
    };
    #[pymodule_export]
    use super::inspection::{conclude, pool_states};
    #[pymodule_export]
    use super::metrics::metrics;
    #[pymodule_export]
    use super::pressure::{pending_pressure, take_pressure, watch_pressure};
    #[pymodule_export]
    use super::reports::{empty_report, open_report, render_page, render_text, search_findings};
    #[pymodule_export]
    use super::scopes::{Scope, in_copy};
    #[pymodule_export]
    use crate::collector::note_collection;
    #[pymodule_export]
    use crate::frames::names::{name_frame, note_cell, own_frame};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        // Python looked at descriptor 2 before the job could open anything.
        if module.py().import("sys")?.getattr("__stderr__").is_ok_and(|it| it.is_none()) {
            messages::started_without_stderr();
        }
        module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
        module.add("VARIABLES", settings::VARIABLES)?;
        module.add("REPLAY", sources::REPLAY_SOURCES)?;
        module.add("ADAPTER", sources::SOURCES.to_vec())
    }

    /// Runs the `vramscope` command, and returns its exit status.
    #[pyfunction]
    fn main(arguments: Vec<OsString>, python: PathBuf) -> i32 {
        let library = frames::Object::own().map(|own| own.path);
        vramscope_cli::main(arguments, &vramscope_cli::Installation { python, library })
    }

    /// Prints a line for the job's user.
    #[pyfunction]
    fn say(py: Python<'_>, text: &str) {
        py.detach(|| messages::say(&format!("vramscope: {text}\n")));
    }

    /// Quotes a setting's value, if need be, so that it is read back unchanged.
    #[pyfunction]
    fn quote(value: &str) -> String {
        settings::quote(value)
    }

    /// Reads the settings. Returns the environment variable that names the run and its value, or
    /// `None` if vramscope is not asked for.
    ///
    /// `at_start` has the values of `VARIABLES` when Python started, and `asked` is what the job
    /// passed to `install`.
    #[pyfunction]
    fn configure(
        at_start: Vec<Option<String>>,
        asked: Option<&str>,
    ) -> PyResult<Option<(&'static str, String)>> {
        let Some(settings) = settings::choose(&at_start, asked).map_err(raise)? else {
            return Ok(None);
        };
        let run = settings::run_name();
        frames::follow(&settings);
        engine::configure(settings, run.clone());
        Ok(Some((settings::RUN, run)))
    }

    /// Puts `text` on top of the settings in force, and returns PyTorch's part of the result.
    #[pyfunction]
    fn reconfigure(text: &str) -> PyResult<String> {
        engine::reconfigure(|settings| settings::anchored(settings.with(text)?)).map_err(raise)?;
        let settings = engine::settings().unwrap_or_default();
        frames::follow(&settings);
        Ok(settings.for_pytorch())
    }

    /// The backend other than vramscope that these allocator settings choose, if any.
    #[pyfunction]
    fn other_backend(text: &str) -> Option<String> {
        settings::other_backend(text)
    }

    /// The changes to the environment that are due as Python starts.
    #[pyfunction]
    fn set_aside() -> settings::Changes {
        settings::set_aside()
    }

    /// For a job that runs on another backend: the changes to the environment, and a notice.
    #[pyfunction]
    fn step_aside(at_start: Vec<Option<String>>) -> (settings::Changes, Option<String>) {
        settings::step_aside(&at_start)
    }

    /// The name that `torch.cuda.get_allocator_backend()` is to give.
    #[pyfunction]
    fn backend_name() -> String {
        engine::settings().unwrap_or_default().backend_name.to_string_lossy().into_owned()
    }

    /// Raises, unless the settings can be followed on a ROCm build of PyTorch.
    #[pyfunction]
    fn refuse_rocm() -> PyResult<()> {
        settings::refuse_rocm(&engine::settings().unwrap_or_default()).map_err(raise)
    }

    /// Changes the settings of the C interface, as `vramscope_configure` does.
    #[pyfunction]
    fn configure_c_api(text: &str) -> PyResult<()> {
        c_api::start::configure(text).map_err(raise)
    }

    #[pyfunction]
    fn has_allocated() -> bool {
        engine::each_device().any(|device| device.is_used())
    }

    /// The count of calls to the CUDA driver. They are counted only if this is first called before
    /// vramscope starts.
    #[pyfunction]
    fn driver_calls() -> u64 {
        engine::driver_calls().load(std::sync::atomic::Ordering::Relaxed)
    }

    /// The variables to set so that PyTorch sees only its own keys, and child processes see all.
    #[pyfunction]
    fn environment() -> settings::Changes {
        engine::settings().map(|settings| settings::environment(&settings)).unwrap_or_default()
    }

    /// Whether vramscope is to serve CUDA tensors rather than CPU ones. It raises if the C
    /// interface has already started on the other driver.
    #[pyfunction]
    fn uses_cuda(built_with_cuda: bool, python: PathBuf) -> PyResult<bool> {
        let settings = engine::settings().unwrap_or_default();
        let cuda = settings::uses_cuda(&settings, built_with_cuda, &python).map_err(raise)?;
        if engine::device(0).is_ok_and(|device| (device.name == DeviceName::Host) == cuda) {
            return Err(Error::new_err(
                "vramscope_malloc has already started vramscope on another driver than PyTorch \
                 needs; set driver:cuda or driver:host for both",
            ));
        }
        Ok(cuda)
    }

    /// Gives allocations Python stacks from now on. `wanted` is the value of `VRAMSCOPE_FRAMES`.
    #[pyfunction]
    fn start_reading_frames(
        module_call: &Bound<'_, PyAny>,
        torch: String,
        own: String,
        libraries: Vec<String>,
        wanted: &str,
    ) {
        frames::workspace::locate();
        frames::start(module_call, frames::Folders { torch, own, libraries }, wanted);
    }

    #[pyfunction]
    fn is_library_file(file: &Bound<'_, pyo3::types::PyString>, folders: Vec<String>) -> bool {
        roles::is_library_file(&file.to_string_lossy(), &folders)
    }

    #[pyfunction]
    fn frame_locals<'py>(
        frame: &Bound<'py, PyAny>,
    ) -> PyResult<Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)>> {
        frames::variables(frame)
    }

    /// Sets the functions with which a copy of the job searches for holders and takes stock.
    #[pyfunction]
    fn set_search(find: Bound<'_, PyAny>, take_stock: Py<PyAny>) -> PyResult<()> {
        search::start(find, take_stock)
    }

    /// Has the shapes of models' inputs read from now on. See `frames::inputs::start`.
    #[pyfunction]
    fn start_reading_inputs(
        class: &Bound<'_, PyAny>,
        sample: &Bound<'_, PyAny>,
        implementation: usize,
        shape_of: usize,
    ) {
        frames::inputs::start(class, sample, implementation, shape_of);
    }

    /// The fix for a holder that belongs to a library, if one is known for any of these owners.
    #[pyfunction]
    fn advice_for_owner(owners: Vec<Bound<'_, pyo3::types::PyString>>) -> Option<&'static str> {
        let owners = Vec::from_iter(owners.iter().map(|it| it.to_string_lossy().into_owned()));
        vramscope::diagnose::advice_for_owner(&owners)
    }

    /// Ends a step, and returns whether there is pressure to tell the job of.
    #[pyfunction]
    fn step() -> bool {
        lifecycle::signal(Signal::Step);
        lifecycle::pressure::is_due()
    }

    #[pyfunction]
    fn epoch() {
        lifecycle::signal(Signal::Epoch);
    }

    #[pyfunction]
    fn phase(name: Option<String>) {
        lifecycle::signal(Signal::Phase(name));
    }

    #[pyfunction]
    fn describe(program: OsString, python: String, pytorch: String) {
        engine::describe(program.to_string_lossy().into_owned(), python, pytorch);
    }

    #[pyfunction]
    fn keep_no_report() {
        engine::keep_no_report();
    }

    /// The report as it stands, as JSON, or `None` if this process has not allocated.
    #[pyfunction]
    fn report() -> Option<String> {
        serde_json::to_string(&engine::current_report()?).ok()
    }

    /// Ends the searches and the reading of frames, then writes and prints the last report. `find`
    /// makes any search that is still owed. The only errors are those of the job's signal handlers.
    #[pyfunction]
    fn finish(py: Python<'_>, find: Option<Py<PyAny>>) -> PyResult<()> {
        let interruption = search::stop(py, find);
        frames::stop(py);
        messages::set_notebook(None);
        py.detach(messages::flush);
        // The panic hook prints any fault, which must not change how the job exits.
        let _ = std::panic::catch_unwind(engine::finish);
        interruption
    }
}
