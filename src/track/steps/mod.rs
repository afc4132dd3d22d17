//! Finding a job's steps, epochs and phases from the order of its allocations.
//!
//! Each allocation has a *position* in the job's code, and positions are ordered as the program
//! runs. A move to an earlier position is therefore a back edge: some loop has gone round.
//!
//! - `detector` finds the back edges of one entry point, and decides from the work inside each loop
//!   whether its iterations are steps.
//! - `repeat` finds the iterations of a loop that never leaves one position, and so shows no back
//!   edge.
//! - `other_loops` decides when a loop that runs no model has repeated enough to count.
//! - `clock` chooses the detector to follow, counts its steps, and adds epochs and phases.

mod clock;
mod detector;
mod other_loops;
mod repeat;

pub(super) use clock::Tick;
pub use clock::{Clock, Phase, Signal, Time};
