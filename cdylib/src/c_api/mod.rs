//! The C interface: the public functions of `vramscope.h`, which need no adapter and no Python. It
//! serves C and C++ programs, and PyTorch through `CUDAPluggableAllocator`.

mod backward;
mod blocks;
#[allow(unsafe_code)]
mod exports;
mod memory;
mod python;
#[allow(unsafe_code)]
mod pytorch;
pub mod start;

use crate::engine::Unusable;
use crate::lifecycle::fork::HIGHER_LOCKS;
use crate::sync::{self, Mutex, MutexGuard};
use std::sync::atomic::{AtomicBool, Ordering};
use vramscope::device::DeviceError;
use vramscope::driver::DriverError;
use vramscope::pool::PoolError;
use vramscope::settings::SettingsError;

/// The `vramscope_status` of `vramscope.h`. The values are public, and never change.
#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok = 0,
    OutOfMemory = 1,
    /// A bad pointer, device or setting.
    Invalid = 2,
    /// A request that a cache cannot serve safely, such as one on a stream that is being captured.
    Unsupported = 3,
    /// No GPU, a driver error, a report that cannot be written, or an internal fault.
    Failed = 4,
}

/// A failed call: the status to return, and the text for `vramscope_last_error`.
pub struct ApiError(pub Status, pub String);

impl From<PoolError> for ApiError {
    fn from(error: PoolError) -> Self {
        Self(Status::Failed, error.to_string())
    }
}

impl From<DriverError> for ApiError {
    fn from(error: DriverError) -> Self {
        Self(Status::Failed, error.to_string())
    }
}

impl From<SettingsError> for ApiError {
    fn from(error: SettingsError) -> Self {
        Self(Status::Invalid, error.0)
    }
}

impl From<DeviceError> for ApiError {
    fn from(error: DeviceError) -> Self {
        let is_full = matches!(error, DeviceError::OutOfMemory { .. });
        Self(if is_full { Status::OutOfMemory } else { Status::Failed }, error.to_string())
    }
}

impl From<Unusable> for ApiError {
    fn from(why: Unusable) -> Self {
        match why {
            Unusable::NoSuchDevice(index) => {
                let last = crate::engine::device_count() - 1;
                Self(Status::Invalid, format!("there is no device {index}; the last is {last}"))
            }
            Unusable::Reentered => Self(Status::Failed, crate::engine::REENTERED.into()),
            Unusable::Broken => Self(
                Status::Failed,
                "an internal fault has stopped the allocator, which hands out no more memory so \
                 as not to corrupt any. Please report this."
                    .into(),
            ),
        }
    }
}

/// Takes one of this module's locks. The first call registers them with the fork handlers, which
/// must take them too. No other lock is taken under them.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.load(Ordering::Acquire) {
        *sync::lock(&HIGHER_LOCKS) =
            Some(|| Box::new((sync::lock(&blocks::BLOCKS), sync::lock(&backward::PASSES))));
        IS_REGISTERED.store(true, Ordering::Release);
    }
    sync::lock(mutex)
}
