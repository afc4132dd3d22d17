//! The CUDA driver's functions, loaded from `libcuda.so.1` at run time.
//!
//! cudarc supplies only the types. Its loader prefers `libcuda.so`, which can be the toolkit's
//! stub. Its wrappers panic on a missing symbol, and return a Rust enum, for which a status code
//! from a newer driver would be undefined behaviour.

use crate::driver::DriverError;
use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdeviceptr, CUevent, CUmemAccessDesc, CUmemAllocationHandleType,
    CUmemAllocationProp, CUresult, CUstream,
};
use libloading::Library;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::mem::ManuallyDrop;
use std::ptr::null;
use std::sync::OnceLock;

/// `CUipcMemHandle`.
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

const SUCCESS: u32 = CUresult::CUDA_SUCCESS as u32;
/// CUDA's status code for an allocation that does not fit.
pub const OUT_OF_MEMORY: u32 = CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;
/// The status code for a bad handle, which includes a stream of another context than the event's.
pub const INVALID_HANDLE: u32 = CUresult::CUDA_ERROR_INVALID_HANDLE as u32;
/// The status code for an operation that the device or the platform lacks.
pub const NOT_SUPPORTED: u32 = CUresult::CUDA_ERROR_NOT_SUPPORTED as u32;
/// The status code with which a query says that an event has not completed.
pub const NOT_READY: u32 = CUresult::CUDA_ERROR_NOT_READY as u32;
/// The capture mode in which a graph capture forbids none of the thread's calls.
pub const RELAXED: c_uint = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;
/// The flag for an event that records no time, which makes it cheaper.
pub const NO_TIMING: c_uint = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint;

/// Declares `Api` and its loader from a list of functions and their argument types.
macro_rules! api {
    ($($name:ident($($argument:ty),*);)*) => {
        /// The table of the driver's functions. One that the installed driver lacks is `None`, and
        /// fails only when it is called.
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: Option<unsafe extern "C" fn($($argument),*) -> u32>,)*
        }

        impl Api {
            fn load() -> Option<Self> {
                // SAFETY: loading NVIDIA's library runs only its own initialisers. It is the file
                // that CUDA's runtime loads, and it is never unloaded.
                let library = ManuallyDrop::new(unsafe { Library::new("libcuda.so.1") }.ok()?);
                Some(Self {$(
                    // SAFETY: the field's type is the function's declaration in cuda.h.
                    $name: unsafe { library.get(stringify!($name).as_bytes()) }.ok().map(|it| *it),
                )*})
            }
        }
    };
}

api! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetUuid_v2(*mut [u8; 16], CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDevicePrimaryCtxGetState(CUdevice, *mut c_uint, *mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxSetCurrent(CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuThreadExchangeStreamCaptureMode(*mut c_uint);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostAlloc(*mut u64, usize, c_uint);
    cuMemFreeHost(u64);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventSynchronize(CUevent);
    cuEventDestroy_v2(CUevent);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuStreamIsCapturing(CUstream, *mut c_uint);
    cuCtxSynchronize();
    cuDeviceGetAttribute(*mut c_int, c_uint, CUdevice);
    cuMemGetAllocationGranularity(*mut usize, *const CUmemAllocationProp, c_uint);
    cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, u64);
    cuMemAddressFree(CUdeviceptr, usize);
    cuMemCreate(*mut u64, usize, *const CUmemAllocationProp, u64);
    cuMemRelease(u64);
    cuMemMap(CUdeviceptr, usize, usize, u64, u64);
    cuMemUnmap(CUdeviceptr, usize);
    cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize);
    cuMemExportToShareableHandle(*mut c_int, u64, CUmemAllocationHandleType, u64);
    cuMemImportFromShareableHandle(*mut u64, usize, CUmemAllocationHandleType);
    cuIpcGetMemHandle(*mut IpcHandle, CUdeviceptr);
    cuIpcOpenMemHandle_v2(*mut CUdeviceptr, IpcHandle, c_uint);
    cuIpcCloseMemHandle(CUdeviceptr);
    cuGetErrorString(u32, *mut *const c_char);
}

/// Calls the driver and turns its status into a `Result`.
macro_rules! call {
    ($api:ident.$name:ident($($argument:expr),*)) => {{
        // SAFETY: throughout this module, pointer arguments refer to live locals of the declared
        // type, and handles came from the driver or, for streams, from the caller's CUDA runtime.
        let code = $api.$name.map(|function| unsafe { function($($argument),*) });
        $api.check(stringify!($name), code)
    }};
}
pub(super) use call;

impl Api {
    /// The process's table, loaded at the first call. A failure to load is final.
    pub fn get() -> Result<&'static Self, DriverError> {
        static API: OnceLock<Option<Api>> = OnceLock::new();
        let why = "the CUDA driver (libcuda.so.1) cannot be loaded";
        API.get_or_init(Self::load).as_ref().ok_or_else(|| DriverError::Unavailable(why.into()))
    }

    /// Turns the status `code` of the function `call` into a `Result`. `code` is `None` if the
    /// driver lacks the function.
    pub fn check(&self, call: &'static str, code: Option<u32>) -> Result<(), DriverError> {
        Err(match code {
            Some(SUCCESS) => return Ok(()),
            Some(OUT_OF_MEMORY) => DriverError::OutOfMemory,
            // This answer to a query is frequent, and nobody reads its text.
            Some(NOT_READY) => DriverError::Call { call, code: NOT_READY, text: String::new() },
            Some(code) => DriverError::Call { call, code, text: self.describe(code) },
            None => DriverError::Unavailable(format!("the CUDA driver lacks {call}; update it")),
        })
    }

    /// Whether a device's yes-or-no `attribute` is set.
    pub fn has(&self, device: CUdevice, attribute: c_uint) -> Result<bool, DriverError> {
        let (api, mut value) = (self, 0);
        call!(api.cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value != 0)
    }

    fn describe(&self, code: u32) -> String {
        let mut text = null();
        // SAFETY: the driver stores null or a pointer to a static C string in `text`.
        unsafe {
            if self.cuGetErrorString.map(|get| get(code, &mut text)) != Some(SUCCESS)
                || text.is_null()
            {
                return "unknown error".into();
            }
            CStr::from_ptr(text).to_string_lossy().into_owned()
        }
    }
}

/// Whether the driver's library loads. This does not start CUDA.
pub fn is_installed() -> bool {
    Api::get().is_ok()
}
