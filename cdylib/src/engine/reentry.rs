//! Re-entrant calls: those that come back into the library while this thread has a device locked.
//!
//! A `MemPool`'s own allocator runs under the lock, and may be written in Python, whose collector
//! can free a tensor at any time. Such a free is put off. Anything else is refused, since it would
//! deadlock.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use vramscope::driver::Address;

/// One thread's call into foreign code, and the frees that were put off during it.
#[derive(Default)]
struct Callout {
    is_under_way: bool,
    frees: Vec<Address>,
}

/// How many threads are in a callout. While it is 0, nobody need look at thread-local state.
static CALLOUTS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static CALLOUT: RefCell<Callout> = RefCell::default();
}

fn with_callout<T: Default>(work: impl FnOnce(&mut Callout) -> T) -> T {
    CALLOUT.try_with(|callout| work(&mut callout.borrow_mut())).unwrap_or_default()
}

/// Runs foreign code with a device locked, and marks the thread so that re-entry is detected.
/// `work` must not unwind.
pub fn call_out<T>(work: impl FnOnce() -> T) -> T {
    CALLOUTS.fetch_add(1, Relaxed);
    with_callout(|callout| callout.is_under_way = true);
    let result = work();
    with_callout(|callout| callout.is_under_way = false);
    CALLOUTS.fetch_sub(1, Relaxed);
    result
}

/// Whether this thread is inside [`call_out`].
#[inline]
pub(super) fn is_under_way() -> bool {
    CALLOUTS.load(Relaxed) > 0 && with_callout(|callout| callout.is_under_way)
}

/// Queues a free that arrived during a callout, until this thread's next [`catch_up`].
pub fn put_off_free(address: Address) {
    with_callout(|callout| callout.frees.push(address));
}

/// Performs the frees that this thread put off. Call it with no lock held, after anything that may
/// have called out.
pub fn catch_up() {
    for address in with_callout(|callout| std::mem::take(&mut callout.frees)) {
        if let Ok(mut device) = super::device(super::owner_of(address)) {
            // The call that freed it has returned, so a bad address cannot be reported.
            let _ = device.free(address);
        }
    }
}
