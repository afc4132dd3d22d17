//! The adapter's calls for sharing memory with other processes (CUDA IPC) and with peer devices.

use super::{Message, Pointer, Status, guarded};
use crate::engine;
use crate::sync::lock;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{c_char, c_void};
use std::sync::Mutex;
use vramscope::driver::cuda::Import;

/// The memory that is open from other processes. CUDA opens a handle only once in a process, so
/// imports are reference-counted.
struct Imports {
    /// Each open import and its number of users.
    by_handle: BTreeMap<Vec<u8>, (Import, usize)>,
    /// Pairs of a device and a peer that may use its memory.
    peers: Vec<(u32, u32)>,
}

static IMPORTS: Mutex<Imports> =
    Mutex::new(Imports { by_handle: BTreeMap::new(), peers: Vec::new() });

/// Makes an IPC handle for the block at `address`. `take` gets `context` and the handle's bytes,
/// and `offset` is where the block starts in the memory that the handle opens.
#[unsafe(no_mangle)]
extern "C" fn vramscope_private_export(
    address: Pointer,
    offset: &mut i64,
    take: extern "C" fn(*mut c_void, *const c_char, usize),
    context: *mut c_void,
    message: &mut Message,
) -> Status {
    guarded(message, || {
        let shared = engine::device(engine::owner_of(address))?.pool.share(address)?;
        *offset = shared.offset as i64;
        take(context, shared.handle.as_ptr().cast(), shared.handle.len());
        Ok(())
    })
}

/// Opens another process's handle, or adds a user if it is already open, and gives its address.
///
/// # Safety
/// `handle` must point to `length` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn vramscope_private_open_import(
    device: u32,
    handle: *const c_char,
    length: usize,
    address: &mut Pointer,
    message: &mut Message,
) -> Status {
    // SAFETY: the caller's promise.
    let handle = unsafe { std::slice::from_raw_parts(handle.cast::<u8>(), length) };
    guarded(message, || {
        let Imports { by_handle, peers } = &mut *lock(&IMPORTS);
        let peers: Vec<_> =
            peers.iter().filter(|(of, _)| *of == device).map(|pair| pair.1).collect();
        let (import, users) = match by_handle.entry(handle.to_vec()) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(place) => place.insert((Import::open(handle, device, &peers)?, 0)),
        };
        (*address, *users) = (import.address(), *users + 1);
        Ok(())
    })
}

/// Takes a user from an import, and closes it with the last.
///
/// # Safety
/// `handle` must point to `length` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn vramscope_private_close_import(
    handle: *const c_char,
    length: usize,
    message: &mut Message,
) -> Status {
    // SAFETY: the caller's promise.
    let handle = unsafe { std::slice::from_raw_parts(handle.cast::<u8>(), length) };
    guarded(message, || {
        // The lock is kept while closing, or the handle could be opened twice.
        let mut imports = lock(&IMPORTS);
        if let Entry::Occupied(mut open) = imports.by_handle.entry(handle.to_vec()) {
            open.get_mut().1 -= 1;
            if open.get().1 == 0 {
                open.remove().0.close()?;
            }
        }
        Ok(())
    })
}

/// Lets `peer` use the pages and the imports of `device`, present and future.
#[unsafe(no_mangle)]
extern "C" fn vramscope_private_add_peer(device: u32, peer: u32, message: &mut Message) -> Status {
    guarded(message, || {
        engine::device(device as i32)?.pool.add_peer(peer)?;
        let Imports { by_handle, peers } = &mut *lock(&IMPORTS);
        if !peers.contains(&(device, peer)) {
            peers.push((device, peer));
        }
        Ok(by_handle.values_mut().try_for_each(|(import, _)| import.add_peer(device, peer))?)
    })
}

/// Whether any memory of the device may be mapped pages, and not from `cudaMalloc`. Any open import
/// counts as such.
#[unsafe(no_mangle)]
extern "C" fn vramscope_private_has_pages(index: i32) -> bool {
    engine::device(index).is_ok_and(|device| device.pool.has_pages())
        || !lock(&IMPORTS).by_handle.is_empty()
}
