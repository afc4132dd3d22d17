//! The process's metrics: reading them for the job, and keeping them in the `metrics_file`.

use super::{SETUP, Setup, all_devices, each_device, is_started, note};
use crate::sync::lock;
use std::path::PathBuf;
use std::sync::MutexGuard;
use std::time::Instant;
use vramscope::device::{Device, DeviceName, Metrics};
use vramscope::driver::cuda;
use vramscope::render::prometheus::{Exposition, MetricsFile, is_collected};
use vramscope::report::Process;

/// The metrics of the device with this `index`, or of all together. `None` if none can be used. It
/// waits for each device's lock, so the thread must not hold the GIL.
pub fn read(index: Option<u32>) -> Option<Metrics> {
    combine(each_device(), index)
}

/// As [`read`], but it gives up if a device is locked.
pub fn try_read(index: Option<u32>) -> Option<Metrics> {
    combine(all_devices(Instant::now())?.into_iter().map(|(_, device)| device), index)
}

fn combine(
    devices: impl Iterator<Item = MutexGuard<'static, Device>>,
    index: Option<u32>,
) -> Option<Metrics> {
    let chosen = devices.filter(|device| index.is_none_or(|it| it == device.name.index()));
    let all = chosen.map(|mut device| device.metrics()).reduce(Metrics::and);
    all.or_else(|| (!is_started()).then(Metrics::unused))
}

/// Asks the driver for the UUIDs of `devices` if a file needs them, because the thread that writes
/// it may not. Only a thread of the job's may call it.
pub(super) fn identify(setup: &mut Setup, devices: impl Iterator<Item = DeviceName>) {
    if setup.settings.metrics_file.is_some() && setup.uuids.is_empty() {
        let uuid = |name| match name {
            DeviceName::Cuda(index) => cuda::uuid(index).ok(),
            DeviceName::Host => None,
        };
        setup.uuids = devices.map(uuid).collect();
    }
}

/// Writes one process's `metrics_file`.
#[derive(Default)]
pub(super) struct Exporter {
    file: MetricsFile,
    /// The setting for which a failure has been printed.
    warned_of: Option<PathBuf>,
}

impl Exporter {
    /// Replaces the file, if one is asked for and the process has allocated. No lock of the engine's
    /// may be held. It does not call the driver.
    pub fn write(&mut self, process: impl FnOnce() -> Process, is_running: bool) {
        let wanted = |it: &Setup| Some((it.settings.metrics_file.clone()?, it.uuids.clone()));
        let Some((asked, uuids)) = lock(&SETUP).as_ref().and_then(wanted) else { return };
        let used = each_device().filter(|device| device.is_used());
        let devices = Vec::from_iter(used.map(|mut device| {
            let uuid = uuids.get(device.name.index() as usize).cloned().flatten();
            (device.name, uuid, device.metrics())
        }));
        if devices.is_empty() {
            return;
        }
        let shown = asked.display();
        match self.file.write(&Exposition::new(process(), devices, is_running), &asked) {
            Ok(path) if is_collected(&path) => {}
            Ok(_) => note(format!(
                "node_exporter will not read the metrics_file {shown}, because its name does not end in .prom."
            )),
            Err(_) if self.warned_of.as_ref() == Some(&asked) => {}
            Err(error) => {
                note(format!(
                    "warning: the metrics were not written to {shown}: {error}. Set metrics_file to a writable path. The job goes on."
                ));
                self.warned_of = Some(asked);
            }
        }
    }
}
