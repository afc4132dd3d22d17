//! The process's one allocator: its settings, and its devices behind a lock each.
//!
//! Locks are taken in the order settings, device, then the table of code objects in `frames`. None
//! is held while waiting for the GIL. They are the standard library's, which a forked child can
//! safely unlock.

mod flusher;
mod fork;
pub mod host;
pub mod metrics;
mod owners;
pub mod reentry;
mod reporting;
mod tracing;

pub use fork::Paused;
pub use reporting::{
    current_report, describe, finish, hint_at_rank, keep_no_report, read_rank, report_now,
};

use crate::messages::say;
use crate::sync::lock;
use reporting::announce;
use std::mem::discriminant;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::time::Instant;
use vramscope::device::{Alerts, Device, DeviceName, News};
use vramscope::driver::cuda::{CudaDriver, Runtime};
use vramscope::driver::host::HostDriver;
use vramscope::driver::{Address, Counted, Driver};
use vramscope::pool::{Pool, PoolError, TieBreak};
use vramscope::render::text::{Style, render_alert};
use vramscope::settings::{Settings, SettingsError};
use vramscope::track::Signal;

/// What the engine knows apart from its devices. It exists from [`configure`] on.
struct Setup {
    settings: Settings,
    /// The folder, below `report_dir`, that the processes of one job share.
    run: String,
    /// What [`note`] has printed, to be repeated in the report.
    notes: Vec<String>,
    /// The latest signal of each kind from before there were devices.
    early_signals: Vec<Signal>,
    /// Each device's UUID, once a metrics file has needed them.
    uuids: Vec<Option<String>>,
}

type MakeRuntime = fn() -> Option<Box<dyn Runtime>>;

static SETUP: Mutex<Option<Setup>> = Mutex::new(None);
/// Either every CUDA device, or the host alone.
static DEVICES: OnceLock<Box<[Mutex<Device>]>> = OnceLock::new();
static OWNERS: owners::Owners = owners::Owners::new();
static TIE_BREAK: OnceLock<TieBreak> = OnceLock::new();
static RUNTIME: OnceLock<MakeRuntime> = OnceLock::new();
static DRIVER_CALLS: OnceLock<Arc<AtomicU64>> = OnceLock::new();

/// The count of calls to the CUDA driver. Calls are counted only if this was first called before
/// [`start`].
pub fn driver_calls() -> &'static AtomicU64 {
    DRIVER_CALLS.get_or_init(Arc::default)
}

/// Has the devices that [`start`] creates take their segments through what `runtime` gives.
pub fn use_runtime(runtime: MakeRuntime) {
    RUNTIME.get_or_init(|| runtime);
}

fn cuda_driver(index: u32) -> Box<dyn Driver> {
    let driver = CudaDriver::new(index).through(RUNTIME.get().and_then(|make| make()));
    match DRIVER_CALLS.get().cloned() {
        Some(calls) => Box::new(Counted { driver, calls }),
        None => Box::new(driver),
    }
}

fn devices() -> &'static [Mutex<Device>] {
    DEVICES.get().map_or(&[], |devices| devices)
}

/// Sets the settings that [`start`] will use and the name of the run, and prints the settings'
/// notices. Any earlier notes and early signals are dropped.
pub fn configure(settings: Settings, run: String) {
    crate::messages::start();
    // The locale is read now, so that our own threads need not read the environment.
    Style::of_locale();
    let notices = settings.notices();
    let (notes, early_signals, uuids) = Default::default();
    *lock(&SETUP) = Some(Setup { settings, run, notes, early_signals, uuids });
    notices.into_iter().for_each(note);
}

/// A copy of the settings in force, or `None` before [`configure`].
pub fn settings() -> Option<Settings> {
    lock(&SETUP).as_ref().map(|setup| setup.settings.clone())
}

/// Prints `text` unless it has been printed before, and repeats it in the report. It does nothing
/// before [`configure`].
pub fn note(text: String) {
    if let Some(setup) = lock(&SETUP).as_mut().filter(|setup| !setup.notes.contains(&text)) {
        say(&format!("vramscope: {text}\n"));
        setup.notes.push(text);
    }
}

/// Has the report written and prints the messages, as far as `alerts` asks for each. No device may
/// be locked.
pub fn pass_on(alerts: &Alerts) {
    // First, so that whoever kills the job on reading a warning finds it in the report.
    alerts.news.into_iter().for_each(announce);
    alerts.messages.iter().for_each(|message| say(&render_alert(message)));
}

/// Changes the settings of a running allocator.
pub fn reconfigure(
    change: impl FnOnce(&Settings) -> Result<Settings, SettingsError>,
) -> Result<(), SettingsError> {
    apply(change, true)
}

/// Follows the settings that the job has given PyTorch while running. As there, the memory fraction
/// is read only when CUDA starts.
pub fn follow_pytorch(text: &str) -> Result<(), SettingsError> {
    apply(|settings| settings.changed_to(text), false)
}

fn apply(
    change: impl FnOnce(&Settings) -> Result<Settings, SettingsError>,
    caps_memory: bool,
) -> Result<(), SettingsError> {
    let mut guard = lock(&SETUP);
    let setup = guard.as_mut().ok_or_else(|| SettingsError("vramscope is not installed".into()))?;
    let new = change(&setup.settings)?;
    if (new.driver, new.host_capacity) != (setup.settings.driver, setup.settings.host_capacity) {
        return Err(SettingsError("driver and host_capacity_mb cannot change once vramscope is installed; set them from the start".into()));
    }
    if setup.settings.trace && !new.trace && is_started() {
        return Err(SettingsError("trace cannot be switched off once vramscope has started; trace_limit_mb bounds the file".into()));
    }
    for mut device in each_device() {
        device.pool.set_policy(new.policy.clone());
        device.set_rescue(&new, host::now);
        if new.trace && !setup.settings.trace {
            tracing::start(&mut device);
        }
        if caps_memory && new.memory_fraction != setup.settings.memory_fraction {
            device
                .pool
                .set_fraction(new.memory_fraction)
                .map_err(|error| SettingsError(error.to_string()))?;
        }
    }
    let notices = new.notices();
    let has_new_file = new.metrics_file != setup.settings.metrics_file;
    setup.settings = new;
    metrics::identify(setup, each_device().map(|device| device.name));
    drop(guard);
    notices.into_iter().for_each(note);
    if has_new_file && each_device().any(|device| device.is_used()) {
        announce(News::Grave);
    }
    Ok(())
}

/// Creates `cuda_devices` devices, or the host's if there is no count. Returns whether it did:
/// later calls do nothing.
pub fn start(cuda_devices: Option<u32>, tie_break: TieBreak) -> Result<bool, PoolError> {
    let mut guard = lock(&SETUP);
    let setup =
        guard.as_mut().ok_or_else(|| PoolError::Misuse("vramscope is not installed".into()))?;
    let names = match cuda_devices {
        Some(count) => (0..count).map(DeviceName::Cuda).collect(),
        None => vec![DeviceName::Host],
    };
    metrics::identify(setup, names.iter().copied());
    let Setup { settings, early_signals, .. } = &*setup;
    let spilled = Arc::<AtomicU64>::default();
    let device = |name: DeviceName| {
        let driver = match name {
            DeviceName::Cuda(index) => cuda_driver(index),
            DeviceName::Host => Box::new(HostDriver::new(settings.host_capacity)),
        };
        let pool = Pool::new(name.index(), driver, settings.policy.clone(), tie_break);
        let mut device = Device::new(name, pool);
        device.pool.set_registry(|device, start, is_held| OWNERS.register(device, start, is_held));
        device.pool.share_spill_limit(spilled.clone());
        device.set_rescue(settings, host::now);
        device.pool.set_fraction(settings.memory_fraction)?;
        early_signals.iter().for_each(|signal| device.signal(signal));
        if settings.trace {
            tracing::start(&mut device);
        }
        Ok::<_, PoolError>(Mutex::new(device))
    };
    let devices = names.into_iter().map(device).collect::<Result<_, _>>()?;
    TIE_BREAK.get_or_init(|| tie_break);
    Ok(DEVICES.set(devices).is_ok())
}

/// How many devices there are: 0 before [`start`], and 1 with the host driver.
pub fn device_count() -> i32 {
    devices().len() as i32
}

/// Whether [`start`] has created any device.
pub fn is_started() -> bool {
    !devices().is_empty()
}

/// Why a device cannot be locked.
#[derive(Debug)]
pub enum Unusable {
    /// No device has this index, or the engine has not started.
    NoSuchDevice(i32),
    /// A panic left the pool in an unknown state, so it must hand out nothing more.
    Broken,
    /// This thread already holds a device's lock.
    Reentered,
}

/// The error message for [`Unusable::Reentered`].
pub const REENTERED: &str = "a memory pool's own allocator called back into vramscope, which is waiting for it; it may free CUDA tensors, but not make them or ask about memory";

/// Locks the device with this index.
#[inline(always)]
pub fn device(index: i32) -> Result<MutexGuard<'static, Device>, Unusable> {
    let device = devices().get(index as usize).ok_or(Unusable::NoSuchDevice(index))?;
    if reentry::is_under_way() {
        return Err(Unusable::Reentered);
    }
    device.lock().map_err(|_| Unusable::Broken)
}

/// The only device on which `address` can be live.
#[inline]
pub fn owner_of(address: Address) -> i32 {
    OWNERS.owner_of(address) as i32
}

/// Each usable device in turn, locked.
pub fn each_device() -> impl Iterator<Item = MutexGuard<'static, Device>> {
    (0..device_count()).filter_map(|index| device(index).ok())
}

/// Locks every usable device at once, or gives up at `deadline`. A thread that holds the GIL must
/// lock them in this way, since a `MemPool`'s own allocator can wait for it under a device's lock.
pub fn all_devices(deadline: Instant) -> Option<Vec<(i32, MutexGuard<'static, Device>)>> {
    let mut locked = Vec::new();
    for (index, device) in (0..).zip(devices()) {
        loop {
            match device.try_lock() {
                Ok(device) => break locked.push((index, device)),
                Err(TryLockError::Poisoned(_)) => break,
                Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return None,
                Err(TryLockError::WouldBlock) => std::thread::yield_now(),
            }
        }
    }
    Some(locked)
}

/// Keeps a signal that comes before there are devices. Returns whether it did.
pub fn keep_early_signal(signal: &Signal) -> bool {
    let mut guard = (!is_started()).then(|| lock(&SETUP));
    let setup = guard.as_mut().and_then(|setup| setup.as_mut()).filter(|_| !is_started());
    let Some(Setup { early_signals, .. }) = setup else { return false };
    early_signals.retain(|earlier| discriminant(earlier) != discriminant(signal));
    early_signals.push(signal.clone());
    true
}
