//! Recognising cuBLAS workspaces. PyTorch keeps one for each thread and stream, so they pile up at
//! an innocent line for a while. They are told by the native code that asks for them.

use crate::system;
use std::ops::Range;
use std::sync::OnceLock;

/// The first and nearly the last function of PyTorch's CublasHandlePool.cpp. Those between are not
/// all exported.
const FIRST: &std::ffi::CStr = c"_ZN2at4cuda33cublas_handle_stream_to_workspaceEv";
const LAST: &std::ffi::CStr = c"_ZN2at4cuda22getCUDABlasLtWorkspaceEv";
/// In PyTorch 2.8 the file ends earlier.
const LAST_OF_OLDEST: &std::ffi::CStr = c"_ZN2at4cuda26getCurrentCUDABlasLtHandleEv";
const AFTER_LAST: usize = 1 << 10;
/// A longer span means that the linker has moved them apart, and then nothing is recognised.
const MAX_SPAN: usize = 1 << 16;

static CODE: OnceLock<Range<usize>> = OnceLock::new();

pub fn locate() {
    let [first, last, oldest] =
        [FIRST, LAST, LAST_OF_OLDEST].map(|symbol| system::address_of(c"libtorch_cuda.so", symbol));
    let code = first.zip(last.or(oldest)).map(|(first, last)| first..last + AFTER_LAST);
    CODE.get_or_init(|| code.filter(|code| code.len() <= MAX_SPAN).unwrap_or_default());
}

#[inline]
pub fn contains(return_address: usize) -> bool {
    CODE.get().is_some_and(|code| code.contains(&return_address))
}
