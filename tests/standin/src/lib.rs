//! A stand-in GPU: the CUDA driver and runtime APIs over a model that refuses misuse.
//!
//! `api` turns C calls into calls on `model`, which makes every decision and touches no memory.
//! It returns effects, which `backing` carries out.

// The layers, lowest first. Each imports only those above it in this list.
#[forbid(unsafe_code)]
mod model;
mod files;
mod backing;
mod api;
