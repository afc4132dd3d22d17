//! What must happen before a block of the plain route may go back to the pool.
//!
//! The pool is told of captures by the adapter. Here nobody tells it, so a block that a capturing
//! stream uses is held back: an event recorded there could never be queried.

use super::{ApiError, Status, lock};
use crate::engine;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::sync::Mutex;
use vramscope::driver::{Address, DriverError, Stream, cuda};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reuse {
    /// Every stream that uses the block is recorded.
    InStreamOrder,
    /// Any stream may be using it, so a free waits for every device in use.
    AfterWaiting,
    /// The owner is a cache, which expects a free to do what `cudaFree` does.
    ByTheDriver,
}

pub struct LiveBlock {
    pub stream: Stream,
    pub on_host: bool,
    pub reuse: Reuse,
    pub other_streams: Vec<Stream>,
}

pub struct LiveBlocks {
    live: FxHashMap<Address, LiveBlock>,
    /// Freed, but still live as far as the pool knows.
    held_back: Vec<(Address, LiveBlock)>,
}

pub static BLOCKS: Mutex<LiveBlocks> =
    Mutex::new(LiveBlocks { live: FxHashMap::with_hasher(FxBuildHasher), held_back: Vec::new() });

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

pub fn free(address: Address) -> Result<(), ApiError> {
    let block = lock(&BLOCKS).live.remove(&address).ok_or_else(|| unknown(address))?;
    give_back(address, block)
}

/// Tries again with the blocks that were held back.
pub fn retry() -> Result<(), ApiError> {
    let held_back = std::mem::take(&mut lock(&BLOCKS).held_back);
    let results = held_back.into_iter().map(|(address, block)| give_back(address, block));
    results.collect::<Vec<_>>().into_iter().collect()
}

pub fn devices_in_use() -> Vec<u32> {
    (0..engine::device_count() as u32).filter(|&device| cuda::is_in_use(device)).collect()
}

/// The default stream is never captured, so the driver is not asked about it.
pub fn is_capturing(stream: Stream) -> Result<bool, DriverError> {
    Ok(stream.handle != 0 && cuda::is_capturing(stream)?)
}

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

/// A driver that fails here is shutting down or broken, and says so to the program's next call.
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
