//! Helpers that know nothing about allocators.

pub(crate) mod unpack;
