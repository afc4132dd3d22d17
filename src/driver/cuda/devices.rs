//! The driver calls that the plain route and `vramscope doctor` need beyond the pool's own.

use crate::driver::{DriverError, Stream};
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

type Handle = usize;

/// Calls the driver's function of this name, with arguments of these types.
macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        static ADDRESS: OnceLock<Result<usize, DriverError>> = OnceLock::new();
        let name = concat!(stringify!($name), "\0");
        ADDRESS.get_or_init(|| find(name)).clone().and_then(|address| {
            // SAFETY: throughout this file, the types are those in cuda.h, pointers refer to live
            // locals, and handles came from the driver or, for streams, from the caller.
            let code = unsafe {
                std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> u32>(address)(
                    $($argument),*
                )
            };
            if code == 0 { Ok(()) } else { Err(failure(stringify!($name), code)) }
        })
    }};
}

fn find(name: &str) -> Result<usize, DriverError> {
    let symbol = CStr::from_bytes_until_nul(name.as_bytes()).unwrap_or_default();
    // SAFETY: loading NVIDIA's library runs only its own initialisers. It is never unloaded.
    let library = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) };
    if library.is_null() {
        let why = "the CUDA driver (libcuda.so.1) cannot be loaded";
        return Err(DriverError::Unavailable(why.into()));
    }
    // SAFETY: the handle is valid, and the symbol is a C string.
    let address = unsafe { libc::dlsym(library, symbol.as_ptr()) } as usize;
    (address != 0).then_some(address).ok_or_else(|| {
        DriverError::Unavailable(format!("the CUDA driver lacks {symbol:?}; update it"))
    })
}

fn failure(call: &'static str, code: u32) -> DriverError {
    let mut text: *const c_char = std::ptr::null();
    if call != "cuGetErrorString" {
        let _ = call!(cuGetErrorString(code => u32, &mut text => *mut *const c_char));
    }
    // SAFETY: the driver stores null or a pointer to a static C string.
    let text = if text.is_null() { c"unknown error" } else { unsafe { CStr::from_ptr(text) } };
    DriverError::Call { call, code, text: text.to_string_lossy().into_owned() }
}

/// The newest CUDA that the driver supports, as major and minor.
pub fn version() -> Result<(i32, i32), DriverError> {
    let mut version = 0;
    call!(cuDriverGetVersion(&mut version => *mut c_int))?;
    Ok((version / 1000, version % 1000 / 10))
}

/// Starts CUDA, but creates no context.
pub fn device_count() -> Result<u32, DriverError> {
    let mut count = 0;
    call!(cuInit(0 => c_uint))?;
    call!(cuDeviceGetCount(&mut count => *mut c_int))?;
    Ok(count as u32)
}

fn handle_of(device: u32) -> Result<c_int, DriverError> {
    let mut handle = 0;
    call!(cuDeviceGet(&mut handle => *mut c_int, device as c_int => c_int))?;
    Ok(handle)
}

/// The name of a device, and its memory in bytes.
pub fn describe(device: u32) -> Result<(String, u64), DriverError> {
    let (handle, mut name, mut bytes) = (handle_of(device)?, [0u8; 256], 0);
    call!(cuDeviceGetName(name.as_mut_ptr() => *mut u8, 255 => c_int, handle => c_int))?;
    call!(cuDeviceTotalMem_v2(&mut bytes => *mut usize, handle => c_int))?;
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
    Ok((name.to_string_lossy().into_owned(), bytes as u64))
}

/// Whether the process has a context on the device. In doubt, it has.
pub fn is_in_use(device: u32) -> bool {
    let (mut flags, mut active) = (0, 1);
    let _ = handle_of(device).and_then(|handle| {
        call!(cuDevicePrimaryCtxGetState(
            handle => c_int, &mut flags => *mut c_uint, &mut active => *mut c_int
        ))
    });
    active != 0
}

fn primary_context(device: u32) -> Result<Handle, DriverError> {
    static CONTEXTS: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];
    let slot = CONTEXTS.get(device as usize);
    let mut context = slot.map_or(0, |slot| slot.load(Relaxed));
    if context == 0 {
        let handle = handle_of(device)?;
        call!(cuDevicePrimaryCtxRetain(&mut context => *mut Handle, handle => c_int))?;
        slot.inspect(|slot| slot.store(context, Relaxed));
    }
    Ok(context)
}

fn within(
    mut context: Handle,
    work: impl FnOnce() -> Result<(), DriverError>,
) -> Result<(), DriverError> {
    call!(cuCtxPushCurrent_v2(context => Handle))?;
    work().and(call!(cuCtxPopCurrent_v2(&mut context => *mut Handle)))
}

/// Whether the stream's work is going into a graph. The default stream's never is.
pub fn is_capturing(Stream { device, handle }: Stream) -> Result<bool, DriverError> {
    let mut status = 0;
    if handle != 0 {
        within(
            primary_context(device)?,
            || call!(cuStreamIsCapturing(handle as Handle => Handle, &mut status => *mut c_int)),
        )?;
    }
    Ok(status != 0)
}

/// The device of a stream other than a default one.
pub fn device_of(stream: u64) -> Result<u32, DriverError> {
    let (mut context, mut device) = (0, 0);
    call!(cuStreamGetCtx(stream as Handle => Handle, &mut context => *mut Handle))?;
    within(context, || call!(cuCtxGetDevice(&mut device => *mut c_int)))?;
    Ok(device as u32)
}

pub fn synchronize(device: u32) -> Result<(), DriverError> {
    within(primary_context(device)?, || call!(cuCtxSynchronize()))
}
