//! Running a recorded job again, with no GPU.
//!
//! [`report()`] replays a trace through a pool and a tracker, and so diagnoses it. [`replay`] runs
//! it through a pool alone, under other settings, and [`smallest_card()`] searches with that.
#![forbid(unsafe_code)]

mod device;
mod log;
mod replayer;
mod report;
mod smallest_card;
mod whatif;

pub use report::report;
pub use smallest_card::{Fit, smallest_card};
pub use whatif::{ROOMY, Run, replay};

pub(crate) use device::{MAX_RESERVED, ReplayDevice, add_excerpts, report_of};
pub(crate) use log::Log;
pub(crate) use report::replay_trace;
