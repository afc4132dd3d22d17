//! The call of `backward()` that PyTorch's autograd threads are working for.
//!
//! Without the adapter nothing travels with the work, so they are credited to the latest call that
//! is still running.

use super::lock;
use crate::frames::Origin;
use crate::system;
use std::sync::{Arc, Mutex};

pub static PASSES: Mutex<Vec<Arc<Origin>>> = Mutex::new(Vec::new());

thread_local! {
    static IS_AUTOGRAD: bool = system::thread_name().starts_with("pt_autograd");
}

pub fn origin() -> Option<Arc<Origin>> {
    IS_AUTOGRAD.with(|&is_autograd| is_autograd.then(|| lock(&PASSES).last().cloned())?)
}

/// Returns the number that `leave` takes.
pub fn enter() -> usize {
    let pass = Arc::new(Origin::here(origin().as_deref()));
    let number = Arc::as_ptr(&pass) as usize;
    lock(&PASSES).push(pass);
    number
}

pub fn leave(number: usize) {
    lock(&PASSES).retain(|pass| Arc::as_ptr(pass) as usize != number);
}
