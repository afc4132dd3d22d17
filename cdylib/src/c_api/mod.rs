//! The plain route: the public C interface of `vramscope.h`, which needs no adapter and no Python.
//! It serves C and C++ programs, and PyTorch through `CUDAPluggableAllocator`.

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

/// The values are public, and never change.
#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok = 0,
    OutOfMemory = 1,
    Invalid = 2,
    Unsupported = 3,
    Failed = 4,
}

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

/// Takes one of this module's locks, which a fork must take too. No other lock is taken under them.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.load(Ordering::Acquire) {
        *sync::lock(&HIGHER_LOCKS) =
            Some(|| Box::new((sync::lock(&blocks::BLOCKS), sync::lock(&backward::PASSES))));
        IS_REGISTERED.store(true, Ordering::Release);
    }
    sync::lock(mutex)
}
