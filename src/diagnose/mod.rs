//! Diagnosis: turning what the pool and the tracker know into findings.
//!
//! Everything here only reads the two, and never calls the driver. [`rank`] is the one place that
//! decides why a request failed. `census` says what each live byte is for, `remedy` what to do about
//! it, and `fit` which batch would fit.
#![forbid(unsafe_code)]

mod card;
mod causes;
mod census;
mod failure;
mod finding;
mod fit;
mod fragments;
mod garbage;
mod inspection;
mod leaks;
mod map;
mod modules;
mod moment;
mod remedy;
mod rise;
mod spike;
mod stack;
pub(crate) mod sums;
mod survey;
mod survivors;
mod tally;
mod working;

#[cfg(not(test))]
#[doc(hidden)]
pub use crate::compat::diagnose::*;
pub use crate::thresholds::MIN_STEPS;
pub use card::CardLedger;
pub use causes::{Cause, Evidence, rank};
pub use census::{Census, Inventory, ModuleShare, Roles, TensorEntry, TensorRole};
pub use failure::{Failure, RescueAction};
pub use finding::*;
pub use fit::{Bound, Fit};
pub use fragments::stranded;
pub(crate) use garbage::{collected, garbage_finding};
pub use inspection::{
    Cure, Holding, InspectedDevice, Inspection, LineShare, Memory, Observations, PoolState,
};
pub(crate) use leaks::leaks_given;
pub use leaks::{Leak, groups, leak_findings, leaks};
pub use map::{MappedSegment, SegmentMap, Stretch};
pub(crate) use modules::name_module;
pub use remedy::{Remedy, RemedyKind, advice_for_owner};
pub(crate) use remedy::{of_holder as remedy_of_holder, shape_text};
pub use spike::spike_finding;
pub use stack::{Line, Stack};
pub(crate) use survey::Survey;
pub use survivors::survivors;
pub(crate) use tally::{ROLES, Tally};
pub(crate) use working::growing_inputs;
