//! The adapter's calls for private pools, which serve graph captures and `MemPool`, and for
//! releasing the cache.

use super::hooks::Foreign;
use super::{Message, Pointer, Status, StreamHandle, guarded, with_pool};
use crate::engine::{self, reentry};
use std::ffi::{CStr, c_char, c_void};
use vramscope::driver::DriverError;
use vramscope::pool::{PoolId, Upstream};

/// PyTorch's C++ closure that says whether a stream's allocations go to a private pool.
#[repr(C)]
pub struct Filter {
    closure: Foreign,
    /// Calls the closure. Returns 1 for yes, 0 for no, and a negative number if it threw.
    call: extern "C" fn(*mut c_void, StreamHandle) -> i32,
}

impl Filter {
    fn accepts(&self, stream: u64) -> Result<bool, String> {
        match (self.call)(self.closure.object, stream) {
            ..0 => {
                Err("CUDA error: PyTorch could not tell whether the stream is being captured"
                    .into())
            }
            answer => Ok(answer > 0),
        }
    }
}

/// A `MemPool`'s own allocator, which is that pool's upstream. Each function returns null, or a C
/// string that says why it failed.
#[repr(C)]
pub struct OwnAllocator {
    allocator: Foreign,
    /// Gives address 0 when it has no memory.
    allocate: extern "C" fn(*mut c_void, u64, &mut Pointer) -> *const c_char,
    release: extern "C" fn(*mut c_void, Pointer) -> *const c_char,
}

/// Calls one of an [`OwnAllocator`]'s functions, guarding against re-entry, and converts its error.
fn call_upstream(call: impl FnOnce() -> *const c_char) -> Result<(), DriverError> {
    let why = reentry::call_out(call);
    if why.is_null() {
        return Ok(());
    }
    // SAFETY: the adapter's promise; the string lasts until this thread's next call.
    let why = unsafe { CStr::from_ptr(why) }.to_string_lossy();
    Err(DriverError::Unavailable(format!("the memory pool's own allocator failed: {why}")))
}

impl Upstream for OwnAllocator {
    fn allocate(&mut self, size: u64) -> Result<Pointer, DriverError> {
        let mut address = 0;
        call_upstream(|| (self.allocate)(self.allocator.object, size, &mut address))?;
        if address == 0 { Err(DriverError::OutOfMemory) } else { Ok(address) }
    }

    fn release(&mut self, address: Pointer) -> Result<(), DriverError> {
        call_upstream(|| (self.release)(self.allocator.object, address))
    }
}

/// Sends the allocations that `filter` accepts to `pool`, for PyTorch's `beginAllocateToPool`.
#[unsafe(no_mangle)]
extern "C" fn vramscope_private_begin_capture(
    index: i32,
    pool: PoolId,
    filter: Filter,
    message: &mut Message,
) -> Status {
    let filter = Box::new(move |stream| filter.accepts(stream));
    guarded(message, || Ok(engine::device(index)?.pool.begin_capture(pool, filter)?))
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_private_end_capture(
    index: i32,
    pool: PoolId,
    message: &mut Message,
) -> Status {
    guarded(message, || Ok(engine::device(index)?.pool.end_capture(pool)?))
}

/// Notes that a graph capture has begun or ended on one of the device's streams.
#[unsafe(no_mangle)]
extern "C" fn vramscope_private_mark_capture(
    index: i32,
    under_way: bool,
    message: &mut Message,
) -> Status {
    with_pool(index, message, |pool| pool.mark_capture(under_way))
}

/// Promises that this PyTorch marks the beginning and the end of every capture.
#[unsafe(no_mangle)]
extern "C" fn vramscope_private_rely_on_capture_marks(message: &mut Message) -> Status {
    guarded(message, || {
        engine::each_device().for_each(|mut device| device.pool.rely_on_capture_marks());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_private_has_marked_capture(index: i32) -> bool {
    engine::device(index).is_ok_and(|device| device.pool.marked_captures() > 0)
}

/// Adds a user to `pool`, creating it if need be.
#[unsafe(no_mangle)]
extern "C" fn vramscope_private_retain_pool(
    index: i32,
    pool: PoolId,
    message: &mut Message,
) -> Status {
    with_pool(index, message, |device| device.retain_pool(pool))
}

/// Adds a user to `pool`. If that creates the pool, `allocator` becomes its upstream.
#[unsafe(no_mangle)]
extern "C" fn vramscope_private_retain_supplied_pool(
    index: i32,
    pool: PoolId,
    allocator: OwnAllocator,
    message: &mut Message,
) -> Status {
    with_pool(index, message, |device| device.retain_upstream_pool(pool, Box::new(allocator)))
}

/// Sets whether the pool's free blocks may serve the shared cache when the card is full, for
/// PyTorch's `setUseOnOOM`. With `early`, they are tried before the cache is released.
#[unsafe(no_mangle)]
extern "C" fn vramscope_private_lend_when_full(
    index: i32,
    pool: PoolId,
    lends: bool,
    early: bool,
    message: &mut Message,
) -> Status {
    with_pool(index, message, |device| {
        device.lend_when_full(pool, lends);
        device.borrow_last(!early);
    })
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_private_never_split(
    index: i32,
    pool: PoolId,
    message: &mut Message,
) -> Status {
    with_pool(index, message, |device| device.never_split(pool))
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_private_release_pool(
    index: i32,
    pool: PoolId,
    message: &mut Message,
) -> Status {
    guarded(message, || Ok(engine::device(index)?.pool.release_pool(pool)?))
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_private_pool_users(
    index: i32,
    pool: PoolId,
    users: &mut u32,
    message: &mut Message,
) -> Status {
    guarded(message, || {
        Ok(engine::device(index)?.pool.pool_users(pool).map(|count| *users = count)?)
    })
}

/// Releases one pool's cache on every device. Pool (0, 0) stands for the whole cache.
#[unsafe(no_mangle)]
extern "C" fn vramscope_private_empty_cache(pool: PoolId, message: &mut Message) -> Status {
    let only = Some(pool).filter(|&pool| pool != PoolId(0, 0));
    guarded(message, || {
        let result = engine::each_device().try_for_each(|mut device| device.pool.empty_cache(only));
        reentry::catch_up();
        Ok(result?)
    })
}
