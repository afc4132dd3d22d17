//! Helpers that know nothing about allocators.

pub(crate) mod escape;
#[allow(unsafe_code)]
pub mod os;
pub(crate) mod unpack;

pub use unpack::unpacked_extension;
