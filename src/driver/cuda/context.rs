//! Choosing the CUDA context in which a call runs.
//!
//! Memory always belongs to a device's primary context. A thread may have no context, another
//! device's, or a *guest*: a second context on the same device, such as a green context or
//! PyCUDA's. CUDA's runtime then works in the guest, so that is where PyTorch's work is.

use super::api::{Api, RELAXED, call};
use crate::driver::DriverError;
use cudarc::driver::sys::{CUcontext, CUdevice};
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::OnceLock;

/// A device's primary context, retained for the life of the process.
#[derive(Clone, Copy)]
pub(super) struct Primary {
    context: usize,
    pub device: CUdevice,
}

/// The driver's handle for the device with this index.
pub(super) fn handle_of(device: u32) -> Result<CUdevice, DriverError> {
    let (api, mut handle) = (Api::get()?, 0);
    call!(api.cuInit(0))?;
    call!(api.cuDeviceGet(&mut handle, device as c_int)).map(|()| handle)
}

/// The device's primary context, which this creates if the process has none yet.
pub(super) fn primary(device: u32) -> Result<Primary, DriverError> {
    // PyTorch numbers devices with a signed byte. Any beyond that are retained at every call.
    static RETAINED: [OnceLock<Primary>; 128] = [const { OnceLock::new() }; 128];
    let slot = RETAINED.get(device as usize);
    if let Some(&primary) = slot.and_then(OnceLock::get) {
        return Ok(primary);
    }
    let (api, device, mut context) = (Api::get()?, handle_of(device)?, null_mut());
    call!(api.cuDevicePrimaryCtxRetain(&mut context, device))?;
    let primary = Primary { context: context as usize, device };
    Ok(slot.map_or(primary, |slot| *slot.get_or_init(|| primary)))
}

/// Runs `work` in the device's primary context.
pub(super) fn on_device<T>(
    device: u32,
    work: impl FnOnce(&Api) -> Result<T, DriverError>,
) -> Result<T, DriverError> {
    within(primary(device)?.context as CUcontext, work)
}

/// The calling thread's context, if that is a guest on `device`.
pub(super) fn guest(device: u32) -> Result<Option<CUcontext>, DriverError> {
    let (api, primary, mut its_device) = (Api::get()?, primary(device)?, 0);
    let context = current(api)?;
    if context.is_null() || context as usize == primary.context {
        return Ok(None);
    }
    call!(api.cuCtxGetDevice(&mut its_device))?;
    Ok((its_device == primary.device).then_some(context))
}

/// Waits for all work in the calling thread's guest context, if it has one on `device`. A call that
/// waits for the primary context leaves a guest's work running, so this must come first.
pub(super) fn wait_for_guest(device: u32) -> Result<(), DriverError> {
    guest(device)?.map_or(Ok(()), |guest| within(guest, |api| call!(api.cuCtxSynchronize())))
}

fn current(api: &Api) -> Result<CUcontext, DriverError> {
    let mut context = null_mut();
    call!(api.cuCtxGetCurrent(&mut context)).map(|()| context)
}

/// Runs `work` in `context`, and leaves the thread as it found it.
///
/// Relaxed capture mode keeps a capture elsewhere in the process from forbidding the call; the pool
/// makes no call that would disturb a capture on its own device.
///
/// A failure to restore the mode or the context must not hide the result of `work`, or the pool
/// would lose track of a segment. Each gets a second try, which is harmless if the first worked.
pub(super) fn within<T>(
    context: CUcontext,
    work: impl FnOnce(&Api) -> Result<T, DriverError>,
) -> Result<T, DriverError> {
    let (api, mut mode) = (Api::get()?, RELAXED);
    let before = current(api)?;
    if before != context {
        call!(api.cuCtxPushCurrent_v2(context))?;
    }
    let result = call!(api.cuThreadExchangeStreamCaptureMode(&mut mode)).and_then(|()| {
        let result = work(api);
        let restore = |mut mode| call!(api.cuThreadExchangeStreamCaptureMode(&mut mode));
        let _ = restore(mode).or_else(|_| restore(mode));
        result
    });
    if before != context {
        let popped = call!(api.cuCtxPopCurrent_v2(&mut null_mut()));
        let _ = popped.or_else(|_| call!(api.cuCtxSetCurrent(before)));
    }
    result
}
