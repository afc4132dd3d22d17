//! Helpers that know nothing about allocators.

pub mod cells;
pub(crate) mod escape;
pub mod host_memory;
#[allow(unsafe_code)]
pub mod os;
pub(crate) mod source;
#[allow(unsafe_code)]
pub mod stderr;
#[allow(unsafe_code)]
pub mod timer;
pub(crate) mod unpack;

pub use unpack::unpacked_extension;
