//! Recognising the caller of `vramscope_malloc` from the native stack. The function's signature is
//! PyTorch's and does not identify the caller, yet each needs its own kind of free and its own kind
//! of failure.

use super::objects::Object;
use super::symbols::Location;
use crate::system;
use std::sync::Arc;

const WRAPPER: &str = "torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator::";

/// Who is calling `vramscope_malloc`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    /// Code that was written for `vramscope.h`. PyTorch may have called that code.
    Program { under_pytorch: bool },
    /// `CUDAPluggableAllocator` as the process's allocator. The call is `direct` if nothing but
    /// `std::` functions lies between it and this library.
    Wrapper { direct: bool },
    /// PyTorch's own allocator, which wants a segment for a `MemPool`.
    MemPool,
    /// vramscope itself, which wants a segment for a `MemPool`. It may hold a device's lock.
    Itself,
}

impl Client {
    /// Classifies a native stack, given innermost first, by the libraries and functions on it.
    pub(super) fn of(locations: &[Arc<Location>]) -> Self {
        if locations.is_empty() {
            return Self::safest();
        }
        let names = |location: &Arc<Location>, prefix: &str| {
            location.frames.iter().any(|frame| frame.function.name.starts_with(prefix))
        };
        let objects = || locations.iter().filter_map(|location| location.object.as_ref());
        let own = Object::own().map(|own| own.addresses);
        match locations.iter().position(|location| names(location, WRAPPER)) {
            _ if objects().any(|object| Some(&object.addresses) == own.as_ref()) => Self::Itself,
            Some(_) if objects().any(|object| object.is_named("libc10_cuda")) => Self::MemPool,
            Some(at) => {
                Self::Wrapper { direct: locations[..at].iter().all(|inner| names(inner, "std::")) }
            }
            None => {
                Self::Program { under_pytorch: objects().any(|object| object.is_named("libtorch")) }
            }
        }
    }

    /// The client to assume when the stack cannot be read: the wrapper if PyTorch's CUDA library is
    /// loaded, and otherwise a program.
    pub(super) fn safest() -> Self {
        if system::is_loaded(c"libtorch_cuda.so") {
            Self::Wrapper { direct: false }
        } else {
            Self::Program { under_pytorch: false }
        }
    }
}
