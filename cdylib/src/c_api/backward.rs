//! The call of `backward()` that PyTorch's autograd threads are working for.
//!
//! Without the adapter, no origin travels with the work to those threads. So their allocations are
//! credited to the latest call that is still running.

use super::lock;
use crate::frames::Origin;
use crate::system;
use std::sync::{Arc, Mutex};

/// The calls of `backward()` that are running, oldest first.
pub static PASSES: Mutex<Vec<Arc<Origin>>> = Mutex::new(Vec::new());

thread_local! {
    static IS_AUTOGRAD: bool = system::thread_name().starts_with("pt_autograd");
}

/// The latest running call of `backward()`, if this is one of PyTorch's autograd threads.
pub fn origin() -> Option<Arc<Origin>> {
    IS_AUTOGRAD.with(|&is_autograd| is_autograd.then(|| lock(&PASSES).last().cloned())?)
}

/// Records that this thread is calling `backward()`. Returns the number to pass to [`leave`].
pub fn enter() -> usize {
    let pass = Arc::new(Origin::here(origin().as_deref()));
    let number = Arc::as_ptr(&pass) as usize;
    lock(&PASSES).push(pass);
    number
}

/// Records the end of the call for which [`enter`] returned `number`.
pub fn leave(number: usize) {
    lock(&PASSES).retain(|pass| Arc::as_ptr(pass) as usize != number);
}
