//! Checkpoints of private pools, for trees of CUDA graphs.

use super::{Message, Pointer, Status, guarded};
use crate::engine;
use std::ffi::c_void;
use vramscope::pool::{Checkpoint, PoolId};

type EachAddress = extern "C" fn(*mut c_void, Pointer);

/// Saves the state of `pool`. The adapter owns the result until it calls
/// `vramscope_private_checkpoint_drop`.
#[unsafe(no_mangle)]
extern "C" fn vramscope_private_checkpoint(
    index: i32,
    pool: PoolId,
    saved: &mut Option<Box<Checkpoint>>,
    message: &mut Message,
) -> Status {
    guarded(message, || {
        *saved = Some(Box::new(engine::device(index)?.pool.checkpoint(pool)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_private_checkpoint_drop(_saved: Option<Box<Checkpoint>>) {}

/// Calls `visit` with `context` and the address of each block that is live in the checkpoint.
#[unsafe(no_mangle)]
extern "C" fn vramscope_private_checkpoint_blocks(
    saved: &Checkpoint,
    visit: EachAddress,
    context: *mut c_void,
) {
    saved.addresses().for_each(|address| visit(context, address));
}

/// Puts a pool back into a saved state. `freed` gets `context` and the address of each block that
/// was live until now.
#[unsafe(no_mangle)]
extern "C" fn vramscope_private_restore(
    index: i32,
    saved: &Checkpoint,
    freed: EachAddress,
    context: *mut c_void,
    message: &mut Message,
) -> Status {
    guarded(message, || {
        let addresses = engine::device(index)?.restore(saved)?;
        addresses.into_iter().for_each(|address| freed(context, address));
        Ok(())
    })
}
