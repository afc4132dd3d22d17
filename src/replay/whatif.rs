//! Replaying a trace through a pool alone, to measure it under other settings or on another card.
//!
//! The pool runs on the model driver, which has addresses and no memory.

use crate::driver::model::ModelDriver;
use crate::driver::{Counted, Stream};
use crate::pool::{Pool, PoolError, PoolId, Tag};
use crate::settings::Settings;
use crate::trace::{Op, Trace};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

/// The size in bytes of a card that no trace fills.
pub const ROOMY: u64 = 1 << 48;

/// The figures of a replay that reached the end of its trace.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
pub struct Run {
    /// The most bytes that the pool had reserved.
    pub reserved: u64,
    /// How many calls the pool made to the driver, as [`Counted`] counts them.
    pub driver_calls: u64,
    /// How often the cache was released to make room.
    pub retries: u64,
    /// The wall-clock time that the replay took.
    pub seconds: f64,
}

/// Replays `trace` under `settings` on a card of `card` bytes. `None` if it runs out of memory.
///
/// Work on the card takes no time, so a block that another stream used is free again by the next
/// request.
pub fn replay(trace: &Trace, settings: &Settings, card: u64) -> Result<Option<Run>, PoolError> {
    let calls = Arc::new(AtomicU64::new(0));
    let driver = Counted { driver: ModelDriver::prompt(card), calls: calls.clone() };
    let mut pool =
        Pool::new(0, Box::new(driver), settings.policy.clone(), trace.header.tie_break());
    pool.set_fraction(settings.memory_fraction)?;
    let start = Instant::now();
    match perform(trace, &mut pool) {
        Err(PoolError::OutOfMemory(_)) => return Ok(None),
        other => other?,
    }
    Ok(Some(Run {
        reserved: pool.stats().reserved_bytes.all.peak as u64,
        driver_calls: calls.load(Relaxed),
        retries: pool.stats().num_alloc_retries as u64,
        seconds: start.elapsed().as_secs_f64(),
    }))
}

fn perform(trace: &Trace, pool: &mut Pool) -> Result<(), PoolError> {
    // The handles avoid the small values, to which CUDA gives meanings of their own.
    let handle = |stream: u16| u64::from(stream) << 8;
    let id = |number: u32| PoolId(0, u64::from(number) + 1);
    let mut blocks = vec![0; trace.slots];
    for op in &trace.ops {
        match *op {
            Op::Allocate { slot, stream, size } => {
                blocks[slot as usize] = pool.allocate(size, handle(stream), Tag::default())?.address
            }
            Op::Free { slot } => _ = pool.free(blocks[slot as usize])?,
            Op::RecordStream { slot, stream } => {
                let stream = Stream { device: 0, handle: handle(stream) };
                pool.record_stream(blocks[slot as usize], stream)?
            }
            Op::EmptyCache => pool.empty_cache(None)?,
            Op::EnterPool(number) => pool.begin_capture(id(number), Box::new(|_| Ok(true)))?,
            Op::LeavePool(number) => pool.end_capture(id(number))?,
            Op::ReleasePool(number) => pool.release_pool(id(number))?,
            Op::EndStep => {}
        }
    }
    Ok(())
}
