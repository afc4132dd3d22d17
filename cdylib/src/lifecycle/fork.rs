//! The fork handlers. A fork copies locks but not the threads that hold them, so the forking thread
//! takes every lock first, and releases them in both processes afterwards.

use crate::messages::{OUTBOX, Outbox};
use crate::search::{SEARCHES, Searches};
use crate::sync::{Mutex, MutexGuard, lock};
use crate::{engine, frames, system};
use std::any::Any;
use std::cell::Cell;

/// Takes some locks, and holds them until its result is dropped.
type Pause = fn() -> Box<dyn Any>;

/// The function that takes the locks of a higher layer, the C interface. This mutex is held across
/// the fork too, so that layer cannot begin to use its locks unnoticed.
pub static HIGHER_LOCKS: Mutex<Option<Pause>> = Mutex::new(None);

/// The guards that the forking thread holds from just before the fork until just after it.
struct ForkLocks {
    engine: engine::Paused,
    _frames: frames::Paused,
    _higher: (Option<Box<dyn Any>>, MutexGuard<'static, Option<Pause>>),
    searches: MutexGuard<'static, Searches>,
    outbox: MutexGuard<'static, Outbox>,
}

thread_local! {
    static HELD: Cell<Option<ForkLocks>> = const { Cell::new(None) };
}

/// Installs the fork handlers. Call it once only, or a fork would take each lock twice.
pub fn register() {
    system::around_fork(before, in_parent, in_child);
}

extern "C" fn before() {
    let _ = HELD.try_with(|held| {
        let (engine, _frames) = (engine::Paused::new(), frames::pause());
        let pause = lock(&HIGHER_LOCKS);
        let _higher = (pause.map(|pause| pause()), pause);
        let (searches, outbox) = (lock(&SEARCHES), lock(&OUTBOX));
        held.set(Some(ForkLocks { engine, _frames, _higher, searches, outbox }));
    });
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(Cell::take);
}

extern "C" fn in_child() {
    frames::forget_other_threads();
    if let Ok(Some(mut held)) = HELD.try_with(Cell::take) {
        // The copies and the threads that follow them stay with the parent.
        *held.searches = Searches::default();
        held.outbox.enter_child();
        drop(held.outbox);
        held.engine.enter_child();
    }
}
