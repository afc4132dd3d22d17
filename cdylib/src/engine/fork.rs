//! The engine's part in a fork: holding its locks across it, and resetting the child's state.

use super::reporting::{FORK_STATE, ForkState};
use super::{SETUP, Setup, devices, tracing};
use crate::sync::{MutexGuard, lock};
use vramscope::device::Device;

/// Holds the engine's locks.
pub struct Paused {
    setup: MutexGuard<'static, Option<Setup>>,
    devices: Vec<MutexGuard<'static, Device>>,
    fork_state: MutexGuard<'static, ForkState>,
}

impl Paused {
    /// Takes the locks, which waits until no other thread is in the engine. Broken devices are
    /// skipped.
    pub fn new() -> Self {
        let setup = lock(&SETUP);
        let devices = devices().iter().filter_map(|device| device.lock().ok()).collect();
        Self { setup, devices, fork_state: lock(&FORK_STATE) }
    }

    /// Gives the forked child a history, a trace and a report of its own.
    pub fn enter_child(&mut self) {
        self.fork_state.enter_child();
        for device in &mut self.devices {
            device.restart();
            if self.setup.as_ref().is_some_and(|setup| setup.settings.trace) {
                tracing::start(device);
            }
        }
    }
}
