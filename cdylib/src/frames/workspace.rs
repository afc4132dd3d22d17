//! Recognising cuBLAS workspaces. PyTorch keeps one for each thread and stream, so they pile up at
//! an innocent line for a while. They are recognised by the return address of the native code that
//! asks for them.

use crate::system;
use std::ops::Range;
use std::sync::OnceLock;

/// The first and nearly the last function of PyTorch's CublasHandlePool.cpp. Those between are not
/// all exported.
const FIRST: &std::ffi::CStr = c"_ZN2at4cuda33cublas_handle_stream_to_workspaceEv";
const LAST: &std::ffi::CStr = c"_ZN2at4cuda22getCUDABlasLtWorkspaceEv";
/// Stands in for `LAST` in PyTorch 2.8, where the file ends earlier.
const LAST_OF_OLDEST: &std::ffi::CStr = c"_ZN2at4cuda26getCurrentCUDABlasLtHandleEv";
/// The bytes of code that are included from the start of the last function on.
const AFTER_LAST: usize = 1 << 10;
/// The most bytes that the functions may span. More means that the linker has moved them apart, and
/// then nothing is recognised.
const MAX_SPAN: usize = 1 << 16;

static CODE: OnceLock<Range<usize>> = OnceLock::new();

/// Finds the code that allocates workspaces. Only the first call counts, so PyTorch must be loaded
/// by then.
pub fn locate() {
    let [first, last, oldest] =
        [FIRST, LAST, LAST_OF_OLDEST].map(|symbol| system::address_of(c"libtorch_cuda.so", symbol));
    let code = first.zip(last.or(oldest)).map(|(first, last)| first..last + AFTER_LAST);
    CODE.get_or_init(|| code.filter(|code| code.len() <= MAX_SPAN).unwrap_or_default());
}

/// Whether `return_address` lies in the code that allocates workspaces.
#[inline]
pub fn contains(return_address: usize) -> bool {
    CODE.get().is_some_and(|code| code.contains(&return_address))
}
