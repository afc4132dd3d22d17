//! Locks and threads. `tests/locking.rs` puts a model checker's in this module's place.

use std::sync::PoisonError;
pub use std::sync::{Arc, Condvar, Mutex, MutexGuard, RwLock, atomic};
pub use vramscope::util::os::spawn;

/// For state that a panic cannot leave half-changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
