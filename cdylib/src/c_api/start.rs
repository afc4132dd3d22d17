//! Configuring and starting the engine on the C interface's first call, unless an adapter has
//! already started it.

use super::{ApiError, Status};
use crate::{engine, frames, lifecycle, system};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use vramscope::driver::cuda;
use vramscope::pool::TieBreak;
use vramscope::settings::{self, DriverChoice, Settings, SettingsError};

static STARTED_HERE: AtomicBool = AtomicBool::new(false);

/// The settings in force, which are read from the environment if there are none yet.
pub fn settings() -> Result<Settings, SettingsError> {
    static FIRST: Once = Once::new();
    if let Some(settings) = engine::settings() {
        return Ok(settings);
    }
    let settings = settings::anchored(in_whole_segments(settings::for_library()?)?)?;
    FIRST.call_once(|| {
        frames::follow(&settings);
        engine::configure(settings.clone(), settings::run_name());
    });
    Ok(settings)
}

/// Puts `text` on top of the settings in force.
pub fn configure(text: &str) -> Result<(), SettingsError> {
    let change = |settings: &Settings| match settings.with(text)? {
        changed if was_by_adapter() => settings::anchored(changed),
        changed => settings::anchored(in_whole_segments(changed)?),
    };
    let changed = change(&settings()?)?;
    if engine::is_started() {
        engine::reconfigure(change)?;
    } else {
        engine::configure(changed.clone(), settings::run_name());
    }
    frames::follow(&changed);
    Ok(())
}

/// Whether the engine is running, and an adapter started it rather than the C interface.
pub fn was_by_adapter() -> bool {
    engine::is_started() && !STARTED_HERE.load(SeqCst)
}

/// Switches expandable segments off. Mapped pages must be opened to each peer device and must not
/// move under a graph, and the C interface is notified of neither peers nor graphs.
fn in_whole_segments(settings: Settings) -> Result<Settings, SettingsError> {
    settings.with("expandable_segments:False")
}

/// Starts the engine if it is not running, and arranges for the report at exit.
///
/// Only `driver:host` gives host memory. There is no fallback to it, because a caller that expects
/// a GPU's memory would fail far from here.
pub fn ensure_started() -> Result<(), ApiError> {
    static AT_EXIT: Once = Once::new();
    if engine::is_started() {
        return Ok(());
    }
    let no_gpu = |why: String| {
        let cure = "To try the program on host memory, set driver:host";
        ApiError(Status::Failed, format!("no GPU can be used: {why}. {cure}"))
    };
    let devices = match settings()?.driver {
        DriverChoice::Host => None,
        _ => match cuda::device_count().map_err(|error| no_gpu(error.to_string()))? {
            0 => return Err(no_gpu("the driver sees none".into())),
            count => Some(count),
        },
    };
    STARTED_HERE.store(true, SeqCst);
    lifecycle::start(devices, TieBreak::OldestSegment)?;
    // After the driver has registered its own handlers, so that this one runs while it is still up.
    AT_EXIT.call_once(|| system::at_exit(finish));
    Ok(())
}

/// Reports at exit. Under Python it does nothing, because the interpreter's own exit handlers have
/// reported by now.
extern "C" fn finish() {
    let _ = std::panic::catch_unwind(engine::finish);
}
