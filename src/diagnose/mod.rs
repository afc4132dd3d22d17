//! Diagnosis: turning what the pool and the tracker know into findings.
//!
//! Everything here only reads the two, and never calls the driver. [`rank`] is the one place that
//! decides why a request failed.
#![forbid(unsafe_code)]

mod card;
mod causes;
mod failure;
mod finding;
mod fragments;
mod leaks;
mod map;
mod rise;
mod spike;
mod stack;
mod survey;
mod survivors;
mod thresholds;

#[cfg(not(test))]
#[doc(hidden)]
pub use crate::compat::diagnose::*;
pub use card::CardLedger;
pub use causes::{Cause, Evidence, rank};
pub use failure::Failure;
pub use finding::*;
pub use fragments::stranded;
pub use leaks::{Leak, groups, leak_findings, leaks};
pub use map::{MappedSegment, SegmentMap, Stretch};
pub use spike::spike_finding;
pub use stack::{Line, Stack};
pub(crate) use survey::Survey;
pub use survivors::survivors;
pub use thresholds::MIN_STEPS;
