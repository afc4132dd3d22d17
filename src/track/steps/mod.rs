//! Finding a job's steps, epochs and phases from the order of its allocations.

mod clock;
mod detector;
mod other_loops;
mod repeat;

pub(super) use clock::Tick;
pub use clock::{Clock, Phase, Signal, Time};
