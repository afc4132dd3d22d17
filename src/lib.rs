//! A caching allocator for GPU memory that explains where the memory went.
#![deny(unsafe_code)]

// The layers, lowest first. Each imports only those above it in this list.
pub mod units;
pub mod util;
pub mod driver;
pub mod pool;
pub mod settings;
pub mod track;
pub mod diagnose;
pub mod trace;
pub mod device;
pub mod report;
pub mod guard;
pub mod replay;
pub mod snapshot;
pub mod load;
pub mod render;
#[cfg(not(test))]
mod compat;

#[cfg(not(test))]
#[doc(hidden)]
pub use compat::root::*;
