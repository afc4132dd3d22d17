//! The live blocks of the C interface, and what must happen before one may go back to the pool.
//!
//! The adapter notifies the pool of graph captures, but the C interface cannot. So a freed block
//! that a capturing stream uses is held back: an event recorded on that stream could never be
//! queried.

use super::{ApiError, Status, lock};
use crate::engine;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::sync::Mutex;
use vramscope::driver::{Address, DriverError, Stream, cuda};

/// What a free must wait for before the block can be used again. It depends on who allocated it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reuse {
    /// Every stream that uses the block is recorded.
    InStreamOrder,
    /// Any stream may be using it, so a free waits for every device in use.
    AfterWaiting,
    /// The owner is a cache, which expects a free to do what `cudaFree` does.
    ByTheDriver,
}

/// What the C interface must remember about a block in order to free it.
pub struct LiveBlock {
    /// The stream that it was allocated for.
    pub stream: Stream,
    pub on_host: bool,
    pub reuse: Reuse,
    /// The streams recorded as using it too. The pool learns of them only at the free.
    pub other_streams: Vec<Stream>,
}

/// Every block that the C interface has taken from a pool and not yet given back.
pub struct LiveBlocks {
    live: FxHashMap<Address, LiveBlock>,
    /// Freed, but still live as far as the pool knows.
    held_back: Vec<(Address, LiveBlock)>,
}

/// The one table of blocks, for all devices.
pub static BLOCKS: Mutex<LiveBlocks> =
    Mutex::new(LiveBlocks { live: FxHashMap::with_hasher(FxBuildHasher), held_back: Vec::new() });

/// Records a block that has just been allocated.
pub fn add(address: Address, block: LiveBlock) {
    lock(&BLOCKS).live.insert(address, block);
}

/// Runs `work` on a live block, under the lock.
pub fn with<T>(address: Address, work: impl FnOnce(&mut LiveBlock) -> T) -> Result<T, ApiError> {
    lock(&BLOCKS).live.get_mut(&address).map(work).ok_or_else(|| unknown(address))
}

fn unknown(address: Address) -> ApiError {
    ApiError(Status::Invalid, format!("{address:#x} is not the start of a live allocation"))
}

/// Gives a block back to its pool, or holds it back if that is not yet safe. Fails if `address` is
/// not the start of a live block.
pub fn free(address: Address) -> Result<(), ApiError> {
    let block = lock(&BLOCKS).live.remove(&address).ok_or_else(|| unknown(address))?;
    give_back(address, block)
}

/// Tries again to give back every block that was held back, and returns the first error.
pub fn retry() -> Result<(), ApiError> {
    let held_back = std::mem::take(&mut lock(&BLOCKS).held_back);
    let results = held_back.into_iter().map(|(address, block)| give_back(address, block));
    results.collect::<Vec<_>>().into_iter().collect()
}

/// The indices of the CUDA devices that the process has started to use.
pub fn devices_in_use() -> Vec<u32> {
    (0..engine::device_count() as u32).filter(|&device| cuda::is_in_use(device)).collect()
}

/// Whether `stream` is being captured into a graph. The default stream never is, so the driver is
/// not asked about it.
pub fn is_capturing(stream: Stream) -> Result<bool, DriverError> {
    Ok(stream.handle != 0 && cuda::is_capturing(stream)?)
}

/// Whether the block may go back to the pool now. It first waits for whatever its [`Reuse`]
/// demands.
fn is_ready(block: &LiveBlock) -> Result<bool, DriverError> {
    if block.on_host {
        return Ok(true);
    }
    for &stream in &block.other_streams {
        if is_capturing(stream)? {
            return Ok(false);
        }
    }
    match block.reuse {
        Reuse::InStreamOrder => {}
        Reuse::AfterWaiting => devices_in_use().into_iter().try_for_each(cuda::synchronize)?,
        Reuse::ByTheDriver => cuda::synchronize(block.stream.device)?,
    }
    Ok(true)
}

/// Frees the block in its pool, or holds it back if it is not ready.
///
/// A driver error while checking also holds it back, silently: such a driver is shutting down or
/// broken, and will fail the program's next call too.
fn give_back(address: Address, block: LiveBlock) -> Result<(), ApiError> {
    if is_ready(&block) != Ok(true) {
        lock(&BLOCKS).held_back.push((address, block));
        return Ok(());
    }
    let mut device = engine::device(block.stream.device as i32)?;
    for stream in block.other_streams {
        device.pool.record_stream(address, stream)?;
    }
    device.free(address)?;
    if block.reuse == Reuse::ByTheDriver {
        device.pool.empty_cache(None)?;
    }
    Ok(())
}
