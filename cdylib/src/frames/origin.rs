//! The call of `backward()` that an autograd thread is working for.
//!
//! PyTorch runs the backward pass of CUDA tensors on threads of its own. The adapter keeps an
//! origin in PyTorch's thread-local state, which follows the work there.

use super::{PythonCaller, direct};
use crate::sync::lock;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::sync::{Arc, Mutex};
use vramscope::track::{Caller, Context, Frame, Models};

const MAX_CACHED: usize = 1024;

/// A resolved copy of a thread's stack, which other threads can use.
pub struct SavedStack {
    pub fingerprint: u64,
    pub models: Models,
    /// The frames, outermost first.
    pub frames: Arc<[Frame]>,
}

/// The frames of earlier origins, by fingerprint, so that each step need not resolve them again.
/// The cache is emptied when it reaches `MAX_CACHED`.
pub static STACKS: Mutex<FxHashMap<u64, Arc<[Frame]>>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// One call of `backward()`: the thread that made it, and its stack.
pub struct Origin {
    /// The caller's Python thread state.
    thread: usize,
    stack: Arc<SavedStack>,
    /// What lies beneath `thread`'s own frames, if this backward pass is inside another.
    beneath: Option<Arc<SavedStack>>,
}

impl Origin {
    /// Saves the calling thread's stack. `outer` is the backward pass that this one is inside, if
    /// any.
    pub fn here(outer: Option<&Self>) -> Self {
        let caller = PythonCaller::python_only(outer, Context::default());
        let fingerprint = caller.fingerprint();
        let known = lock(&STACKS).get(&fingerprint).cloned();
        let frames = known.unwrap_or_else(|| {
            let frames: Arc<[Frame]> = caller.frames().into();
            let mut stacks = lock(&STACKS);
            if stacks.len() >= MAX_CACHED {
                stacks.clear();
            }
            stacks.entry(fingerprint).or_insert(frames).clone()
        });
        let thread = direct::thread_state();
        let stack = Arc::new(SavedStack { fingerprint, models: caller.models(), frames });
        Self { thread, stack, beneath: outer.and_then(|outer| outer.beneath(thread)).cloned() }
    }

    /// The stack to put beneath the frames of `thread`. The thread that called `backward()` still
    /// has the saved frames on its own stack, so it gets only those of an outer pass.
    #[inline]
    pub(super) fn beneath(&self, thread: usize) -> Option<&Arc<SavedStack>> {
        if thread == self.thread { self.beneath.as_ref() } else { Some(&self.stack) }
    }
}
