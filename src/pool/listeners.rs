//! Telling listeners what the pool does, in the terms of PyTorch's memory history.

use super::block::BlockId;
use super::{BinKey, Pool, PoolId};
use crate::driver::{Address, Stream};
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The order is PyTorch's, and part of the C ABI.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Allocate,
    FreeRequested,
    /// No stream uses the block any more.
    FreeCompleted,
    SegmentAllocate,
    /// Told while the segment still exists.
    SegmentFree,
    /// Pages begin to serve a stream at these addresses.
    Map,
    /// They stop, and serve elsewhere or go back to the driver.
    Unmap,
    Snapshot,
    /// The address is the card's free bytes.
    OutOfMemory,
    Annotate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    pub action: Action,
    pub address: Address,
    /// Of a block, what was requested.
    pub size: u64,
    pub stream: u64,
    pub pool: Option<PoolId>,
}

/// What the job did that PyTorch's history leaves out, and a replay needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobEvent {
    /// Another stream uses the live block at this address.
    RecordStream(Address, Stream),
    /// The job asked for the cache to be released.
    EmptyCache,
    /// The private pool has lost its last user.
    DropPool(PoolId),
    EndStep,
}

pub trait Listener: Any + Send {
    fn hear(&mut self, change: Change);
    fn hear_deed(&mut self, _deed: JobEvent) {}
}

impl Pool {
    /// The pool's listener of type `T`.
    pub fn listener<T: Listener>(&mut self) -> Option<&mut T> {
        self.listeners.iter_mut().find_map(|each| (&mut **each as &mut dyn Any).downcast_mut())
    }

    pub fn add_listener(&mut self, listener: Box<dyn Listener>) {
        self.listeners.push(listener);
    }

    pub(crate) fn notify_job_event(&mut self, event: JobEvent) {
        self.notify_each(|listener| listener.hear_deed(event));
    }

    /// The pool may be in the middle of a change, so a listener that panics is dropped.
    fn notify_each(&mut self, notify: impl Fn(&mut dyn Listener)) {
        self.listeners.retain_mut(|listener| {
            catch_unwind(AssertUnwindSafe(|| notify(&mut **listener))).is_ok()
        });
    }

    /// What listeners would hear if `action` befell the live block at `address`.
    pub fn change_of(&self, action: Action, address: Address) -> Option<Change> {
        let id = *self.live.get(&address)?;
        let BinKey { stream, pool, .. } = self.key_of(id);
        Some(Change { action, address, size: self.blocks[id].requested, stream, pool })
    }

    #[inline]
    pub(super) fn notify_block(&mut self, action: Action, id: BlockId) {
        if !self.listeners.is_empty() {
            let block = &self.blocks[id];
            self.notify(action, block.address, block.requested, block.bin);
        }
    }

    #[inline(never)]
    pub(super) fn notify(&mut self, action: Action, address: Address, size: u64, bin: u32) {
        let BinKey { stream, pool, .. } = self.bins[bin as usize].key;
        self.notify_each(|listener| listener.hear(Change { action, address, size, stream, pool }));
    }
}
