//! What the library asks of the adapter.

use super::{Note, StreamHandle};
use std::ffi::c_void;
use std::sync::OnceLock;
use vramscope::driver::Address;
use vramscope::pool::{Action, Change, PoolId};

/// A C++ object, owned by whoever holds this.
#[repr(C)]
pub struct Foreign {
    pub object: *mut c_void,
    destroy: extern "C" fn(*mut c_void),
}

// SAFETY: the adapter hands over only what PyTorch's own allocator uses from any thread under its
// lock: filters, allocators and recorded contexts.
unsafe impl Send for Foreign {}
// SAFETY: as above; a shared one is only read.
unsafe impl Sync for Foreign {}

impl Drop for Foreign {
    fn drop(&mut self) {
        (self.destroy)(self.object);
    }
}

/// An entry of the memory history. The notes are the adapter's, and may be null.
#[repr(C)]
pub struct Entry {
    action: Action,
    device: i32,
    address: Address,
    size: u64,
    stream: StreamHandle,
    pool: PoolId,
    note: *const Note,
    /// From when the block or segment was allocated.
    first_note: *const Note,
}

pub fn object_of(note: Option<&Foreign>) -> *const Note {
    note.map_or(std::ptr::null(), |note| note.object.cast_const())
}

impl Entry {
    pub fn new(device: i32, change: Change, note: &Foreign, first: Option<&Foreign>) -> Self {
        let Change { action, address, size, stream, pool } = change;
        let (pool, note, first_note) =
            (pool.unwrap_or(PoolId(0, 0)), note.object.cast_const(), object_of(first));
        Self { action, device, address, size, stream, pool, note, first_note }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Hooks {
    /// Does what PyTorch does before it asks CUDA for memory. No lock may be held.
    pub before_growing: extern "C" fn(),
    /// The time, and this thread's context for its present call.
    pub take_note: extern "C" fn() -> Foreign,
    /// Tells PyTorch's trace trackers.
    pub track: extern "C" fn(&Entry),
}

static HOOKS: OnceLock<Hooks> = OnceLock::new();

/// `None` under the host driver.
pub fn hooks() -> Option<Hooks> {
    HOOKS.get().copied()
}

#[unsafe(no_mangle)]
extern "C" fn vramscope_private_set_hooks(hooks: Hooks) {
    HOOKS.get_or_init(|| hooks);
}
