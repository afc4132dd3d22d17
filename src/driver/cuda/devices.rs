//! Questions about CUDA's devices that need no pool, for the C interface, `vramscope doctor` and
//! the metrics file.

use super::api::{Api, call};
use super::context::{handle_of, on_device, within};
use crate::driver::DriverError;
use std::ffi::CStr;

/// The newest CUDA that the driver supports, as major and minor.
pub fn version() -> Result<(i32, i32), DriverError> {
    let (api, mut version) = (Api::get()?, 0);
    call!(api.cuDriverGetVersion(&mut version)).map(|()| (version / 1000, version % 1000 / 10))
}

/// How many devices are visible. This starts CUDA, but creates no context.
pub fn device_count() -> Result<u32, DriverError> {
    let (api, mut count) = (Api::get()?, 0);
    call!(api.cuInit(0))?;
    call!(api.cuDeviceGetCount(&mut count)).map(|()| count as u32)
}

/// The name of a device, and its memory in bytes.
pub fn describe(device: u32) -> Result<(String, u64), DriverError> {
    let (api, handle, mut name, mut bytes) = (Api::get()?, handle_of(device)?, [0u8; 256], 0);
    call!(api.cuDeviceGetName(name.as_mut_ptr().cast(), 255, handle))?;
    call!(api.cuDeviceTotalMem_v2(&mut bytes, handle))?;
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
    Ok((name.to_string_lossy().into_owned(), bytes as u64))
}

/// The GPU's UUID, as `nvidia-smi` writes it. This creates no context.
pub fn uuid(device: u32) -> Result<String, DriverError> {
    let (api, handle, mut bytes) = (Api::get()?, handle_of(device)?, [0u8; 16]);
    call!(api.cuDeviceGetUuid_v2(&mut bytes, handle))?;
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    Ok(["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
}

/// Whether the device's primary context is active in this process. It is `true` if the driver
/// cannot say.
pub fn is_in_use(device: u32) -> bool {
    let (Ok(api), Ok(handle), mut active) = (Api::get(), handle_of(device), 1) else { return true };
    call!(api.cuDevicePrimaryCtxGetState(handle, &mut 0, &mut active)).is_err() || active != 0
}

/// The device of a stream other than a default one.
pub fn device_of(stream: u64) -> Result<u32, DriverError> {
    let (api, mut context, mut device) = (Api::get()?, std::ptr::null_mut(), 0);
    call!(api.cuStreamGetCtx(stream as _, &mut context))?;
    within(context, |api| call!(api.cuCtxGetDevice(&mut device))).map(|()| device as u32)
}

/// Waits for all work in the device's primary context.
pub fn synchronize(device: u32) -> Result<(), DriverError> {
    on_device(device, |api| call!(api.cuCtxSynchronize()))
}
