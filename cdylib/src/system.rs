//! Safe wrappers around the few calls into the C library: symbol look-up, thread names, and the
//! exit and fork handlers.

use std::ffi::CStr;
use std::ops::Range;

/// The address of `symbol` in `library`, if that is already loaded.
pub fn address_of(library: &CStr, symbol: &CStr) -> Option<usize> {
    // SAFETY: both are C strings, and RTLD_NOLOAD runs no code. The handle is kept for good.
    let address = unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() { handle } else { libc::dlsym(handle, symbol.as_ptr()) }
    };
    (!address.is_null()).then_some(address as usize)
}

/// The addresses that a global `symbol` of the process takes up.
pub fn extent_of(symbol: &CStr) -> Option<Range<usize>> {
    const RTLD_DL_SYMENT: i32 = 1;
    let (mut place, mut entry) = (std::mem::MaybeUninit::uninit(), std::ptr::null_mut());
    // SAFETY: the name is a C string. With this flag, `entry` becomes null or points to the
    // symbol's entry in a loaded table.
    unsafe {
        let start = libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr());
        libc::dladdr1(start, place.as_mut_ptr(), &mut entry, RTLD_DL_SYMENT);
        let size = entry.cast::<libc::Elf64_Sym>().as_ref()?.st_size;
        Some(start as usize..start as usize + size as usize)
    }
}

/// Whether `library` is already in the process. Asking does not load it.
pub fn is_loaded(library: &CStr) -> bool {
    // SAFETY: it is a C string, and RTLD_NOLOAD runs no code. The handle is kept for good.
    !unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_null()
}

/// The calling thread's name.
pub fn thread_name() -> String {
    let mut name = [0u8; 16];
    // SAFETY: the kernel writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
}

/// Runs `handler` when the process exits normally, before any handler that was registered earlier.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function of this library, which is never unloaded.
    unsafe { libc::atexit(handler) };
}

/// Runs `before` ahead of every fork, and one of the others after it, on the forking thread.
pub fn around_fork(before: extern "C" fn(), in_parent: extern "C" fn(), in_child: extern "C" fn()) {
    // SAFETY: the handlers are safe functions of this library, which is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// The calling thread's id, which is the one that Python's `threading.get_ident` gives.
pub fn thread_id() -> u64 {
    // SAFETY: the call cannot fail.
    unsafe { libc::pthread_self() }
}
