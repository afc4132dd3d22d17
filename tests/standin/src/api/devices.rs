//! Start-up, devices and contexts.

use std::ffi::CString;

use super::Gate;
use super::pointers::{Out, Text, TextOut, image};
use crate::model::{Code, Error, Gpu, Handle, Result, SECOND_CONTEXT};

const NAME: &str = "Stand-in GPU";
/// A context's handle is this plus its number.
pub const CONTEXT_BASE: Handle = 0xc7c0;

/// A card like an A100: attribute number, offsets in the `cudaDeviceProp` of CUDA 12 and 13 if it
/// is wanted there, and value.
const ATTRIBUTES: &[(i32, Option<[usize; 2]>, i32)] = &[
    (1, Some([320, 320]), 1024),     // threads in a block
    (2, Some([324, 324]), 1024),     // block width
    (3, Some([328, 328]), 1024),     // block height
    (4, Some([332, 332]), 64),       // block depth
    (5, Some([336, 336]), i32::MAX), // grid width
    (6, Some([340, 340]), 65535),    // grid height
    (7, Some([344, 344]), 65535),    // grid depth
    (8, Some([296, 296]), 48 << 10), // shared memory in a block
    (10, Some([308, 308]), 32),      // warp size
    (12, Some([304, 304]), 65536),   // registers in a block
    (13, None, 1_410_000),           // clock rate
    (16, Some([388, 384]), 108),     // multiprocessors
    (INTEGRATED, None, 1),
    (19, None, 1),                     // can map host memory
    (36, None, 1_215_000),             // memory clock rate
    (37, None, 5120),                  // memory bus width
    (38, Some([616, 596]), 40 << 20),  // L2 cache
    (39, Some([624, 604]), 2048),      // threads on a multiprocessor
    (41, Some([604, 588]), 1),         // unified addressing
    (75, Some([360, 360]), 8),         // compute capability, major
    (81, Some([640, 624]), 164 << 10), // shared memory on a multiprocessor
    (82, Some([648, 632]), 65536),     // registers on a multiprocessor
    (91, None, 1),                     // registered memory keeps its address
    (95, None, 1),                     // cooperative launch
    (97, Some([696, 672]), 163 << 10), // shared memory in a block, on request
    (102, None, 1),                    // virtual memory management
    (103, None, 1),                    // export to a file descriptor
    (106, Some([712, 688]), 32),       // blocks on a multiprocessor
    (FABRIC, None, 1),
];

const INTEGRATED: i32 = 18;
const FABRIC: i32 = 128;
const VIRTUAL_MEMORY: [i32; 3] = [102, 103, FABRIC];

pub fn driver_version(gpu: &Gpu) -> i32 {
    if gpu.config.cuda < 13 { 12080 } else { 13020 }
}

fn uuid(device: i32) -> [u8; 16] {
    std::array::from_fn(|at| 16 * at as u8 + device as u8)
}

/// `layout` is 0 for CUDA 12 and 1 for CUDA 13.
fn properties<const SIZE: usize>(gpu: &mut Gpu, device: i32, layout: usize) -> Result<[u8; SIZE]> {
    let capacity = gpu.device(device as usize)?.capacity;
    let mut properties = image(&[
        (0, NAME.as_bytes()),
        (256, &uuid(device)),
        (288, &capacity.to_le_bytes()),            // totalGlobalMem
        ([584, 568][layout], &[device as u8 + 1]), // pciBusID
    ]);
    for &(_, offset, value) in ATTRIBUTES {
        if let Some(offset) = offset.map(|it| it[layout]) {
            properties[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
        }
    }
    Ok(properties)
}

/// Checks a device ordinal from C.
pub fn ordinal(gpu: &mut Gpu, device: i32) -> Result<usize> {
    let device = usize::try_from(device).or(Err(Code::INVALID_DEVICE))?;
    gpu.device(device).map(|_| device)
}

fn number_of(gpu: &mut Gpu, context: Handle) -> Result<usize> {
    let number = context.wrapping_sub(CONTEXT_BASE);
    match gpu.device(number % SECOND_CONTEXT) {
        Ok(state) if state.active && number < SECOND_CONTEXT => Ok(number),
        Ok(_) if number / SECOND_CONTEXT == 1 => Ok(number),
        _ => Err(Error::Code(Code::INVALID_CONTEXT)),
    }
}

/// The address of a driver call, in its `_v2` form if it has one, or 0.
fn driver_symbol(name: &str) -> usize {
    let names = [format!("{name}_v2"), name.to_owned()].into_iter().flat_map(CString::new);
    // SAFETY: each name is a C string, and the result is only passed on.
    let mut found = names.map(|name| unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) });
    found.find(|symbol| !symbol.is_null()).map_or(0, |symbol| symbol.expose_provenance())
}

/// Stays outside the model's lock, because `dlsym` takes the loader's.
// SAFETY: the name replaces CUDA's, whose C signature this follows.
#[unsafe(no_mangle)]
extern "C" fn cudaGetDriverEntryPointByVersion(
    name: Text,
    out: Out<usize>,
    _version: u32,
    _flags: u64,
    missing: Out<i32>,
) -> i32 {
    let result = name.get().map(driver_symbol).and_then(|symbol| {
        missing.offer(i32::from(symbol == 0));
        out.set(symbol)
    });
    super::status("cudaGetDriverEntryPointByVersion", result)
}

// SAFETY: the name replaces CUDA's, whose C signature this follows.
#[unsafe(no_mangle)]
extern "C" fn cudaGetDriverEntryPoint(
    name: Text,
    out: Out<usize>,
    flags: u64,
    missing: Out<i32>,
) -> i32 {
    cudaGetDriverEntryPointByVersion(name, out, 0, flags, missing)
}

entry_points! { Gate::Outside, |gpu, thread|
    [cudaDriverGetVersion, cuDriverGetVersion](out: Out<i32>) { out.set(driver_version(gpu))? }
    [cudaRuntimeGetVersion](out: Out<i32>) { out.set(driver_version(gpu).min(13000))? }
}

entry_points! { Gate::Passive, |gpu, thread|
    [cuInit](_flags: u32) {}
    [cudaGetDeviceCount, cuDeviceGetCount](out: Out<i32>) { out.set(gpu.config.devices as i32)? }
    [cuDeviceGet](out: Out<i32>, device: i32) { out.set(ordinal(gpu, device)? as i32)? }
    [cuDeviceTotalMem_v2](out: Out<usize>, device: i32) {
        out.set(gpu.device(device as usize)?.capacity)?
    }
    [cudaGetDeviceProperties](out: Out<[u8; 1008]>, device: i32) {
        out.set(properties(gpu, device, 1)?)?
    }
    [cudaGetDeviceProperties_v2](out: Out<[u8; 1032]>, device: i32) {
        out.set(properties(gpu, device, 0)?)?
    }
    [cudaDeviceGetAttribute, cuDeviceGetAttribute](out: Out<i32>, attribute: i32, device: i32) {
        ordinal(gpu, device)?;
        let present = (gpu.config.vmm || !VIRTUAL_MEMORY.contains(&attribute))
            && (gpu.config.fabric || attribute != FABRIC)
 && (gpu.config.hidden > 0 || attribute != INTEGRATED);
        out.set(ATTRIBUTES.iter().find(|row| present && row.0 == attribute).map_or(0, |row| row.2))?
    }
    [cuDeviceGetName](out: TextOut, room: i32, device: i32) {
        ordinal(gpu, device)?;
        // SAFETY: `room` is the size of this buffer.
        unsafe { out.set(NAME, room) }?
    }
    [cuDeviceGetUuid_v2](out: Out<[u8; 16]>, device: i32) {
        ordinal(gpu, device)?;
        out.set(uuid(device))?
    }
    [cudaDeviceGetPCIBusId, cuDeviceGetPCIBusId](out: TextOut, room: i32, device: i32) {
        let id = format!("0000:{:02x}:00.0", ordinal(gpu, device)? + 1);
        // SAFETY: `room` is the size of this buffer.
        unsafe { out.set(&id, room) }?
    }
    [cudaDeviceCanAccessPeer, cuDeviceCanAccessPeer](out: Out<i32>, device: i32, peer: i32) {
        out.set(i32::from(ordinal(gpu, device)? != ordinal(gpu, peer)?))?
    }

    [cudaGetDevice](out: Out<i32>) { out.set(thread.device().unwrap_or(0) as i32)? }
    [cudaSetDevice](device: i32) {
        gpu.device(device as usize)?.active = true;
        thread.set(Some(device as usize))?
    }
    [cuDevicePrimaryCtxRetain](out: Out<Handle>, device: i32) {
        gpu.device(device as usize)?.active = true;
        out.set(CONTEXT_BASE + device as usize)?
    }
    [cuDevicePrimaryCtxRelease_v2](device: i32) { ordinal(gpu, device)? }
    [cuDevicePrimaryCtxGetState](device: i32, flags: Out<u32>, active: Out<i32>) {
        flags.offer(0);
        active.set(i32::from(gpu.device(device as usize)?.active))?
    }
    [cuCtxCreate_v2](out: Out<Handle>, _flags: u32, device: i32) {
        let number = SECOND_CONTEXT + ordinal(gpu, device)?;
        thread.push(number)?;
        out.set(CONTEXT_BASE + number)?
    }
    [cuCtxGetCurrent](out: Out<Handle>) {
        out.set(thread.context().map_or(0, |number| CONTEXT_BASE + number))?
    }
    [cuCtxGetDevice](out: Out<i32>) { out.set(thread.device()? as i32)? }
    [cuCtxSetCurrent](context: Handle) {
        thread.set((context != 0).then(|| number_of(gpu, context)).transpose()?)?
    }
    [cuCtxPushCurrent_v2](context: Handle) { thread.push(number_of(gpu, context)?)? }
    [cuCtxPopCurrent_v2](out: Out<Handle>) { out.offer(CONTEXT_BASE + thread.pop()?) }
    [cuCtxEnablePeerAccess](context: Handle, _flags: u32) {
        let peer = number_of(gpu, context)? % SECOND_CONTEXT;
        gpu.enable_peer(thread, peer)?
    }
}

entry_points! { Gate::Binding, |gpu, thread|
    [cudaDeviceEnablePeerAccess](peer: i32, _flags: u32) { gpu.enable_peer(thread, peer as usize)? }
    [cudaDeviceSynchronize, cuCtxSynchronize]() { gpu.synchronize_device(thread)? }
}
