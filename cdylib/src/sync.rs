//! The locks and threads that the library uses. They are imported through this module so that
//! `tests/locking.rs` can replace them with a model checker's.

use std::sync::PoisonError;
pub use std::sync::{Arc, Condvar, Mutex, MutexGuard, RwLock, atomic};
pub use vramscope::util::os::spawn;

/// Locks `mutex` even if it is poisoned. Use it only for state that a panic cannot leave
/// half-changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
