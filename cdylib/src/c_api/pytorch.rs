//! What the C interface needs of PyTorch's C++, found by symbol name if PyTorch is in the process.
//!
//! Linking to it, or to any C++ library, would keep C programs from loading this one. So an
//! exception is built and thrown through the functions that the Itanium C++ ABI lays down.

use super::{ApiError, Status};
use crate::messages::say;
use crate::system;
use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::OnceLock;

/// Where symbols are looked for. The search includes the libraries that these need, such as
/// libstdc++.
const LIBRARIES: [&CStr; 2] = [c"libc10_cuda.so", c"libc10.so"];
/// The bytes to allocate for an exception: several times the size of `c10::Error`.
const ERROR_SIZE: usize = 4096;

/// The layout of `c10::SourceLocation`.
#[repr(C)]
struct SourceLocation {
    function: *const c_char,
    file: *const c_char,
    line: u32,
}

/// Room for a `std::string`, which must not move once it is built.
type CxxString = [usize; 4];
type Destructor = unsafe extern "C" fn(*mut c_void);

/// The address of the symbol `name` as an `F`, or `None` if PyTorch is not loaded or lacks it.
///
/// # Safety
/// `F` must be the type of a pointer to what `name` stands for.
unsafe fn find<F>(name: &CStr) -> Option<F> {
    let address = LIBRARIES.iter().find_map(|library| system::address_of(library, name))?;
    // SAFETY: the caller's promise.
    Some(unsafe { std::mem::transmute_copy(&address) })
}

/// Whether PyTorch's grad mode is on in this thread. Always false if PyTorch was not loaded at the
/// first call.
pub fn is_grad_mode() -> bool {
    static IS_ENABLED: OnceLock<Option<extern "C" fn() -> bool>> = OnceLock::new();
    // SAFETY: `static bool c10::GradMode::is_enabled()` only reads a thread-local flag.
    let is_enabled = IS_ENABLED.get_or_init(|| unsafe { find(c"_ZN3c108GradMode10is_enabledEv") });
    is_enabled.is_some_and(|is_enabled| is_enabled())
}

/// Throws `c10::OutOfMemoryError` or `c10::Error`. No `catch_unwind` may be on the stack.
pub fn throw(ApiError(status, text): ApiError) -> ! {
    let is_full = status == Status::OutOfMemory;
    let text = if is_full { text } else { format!("vramscope: {text}") };
    let message = CString::new(text.replace('\0', " ")).unwrap_or_default();
    if is_full {
        throw_out_of_memory(&message);
    }
    type Fail = unsafe extern "C-unwind" fn(*const c_char, *const c_char, u32, *const c_char);
    // SAFETY: the mangled name spells out the type, the first two strings are static, and the last
    // is copied.
    unsafe {
        if let Some(fail) = find::<Fail>(c"_ZN3c106detail14torchCheckFailEPKcS2_jS2_") {
            fail(c"vramscope_malloc".as_ptr(), c"vramscope.h".as_ptr(), 0, message.as_ptr());
        }
    }
    say(&format!("{text}\nvramscope: this PyTorch cannot be given an exception; stopping.\n"));
    crate::messages::flush();
    std::process::abort()
}

/// Builds and throws a `c10::OutOfMemoryError`. It returns only if a symbol is missing.
fn throw_out_of_memory(message: &CStr) -> Option<()> {
    type Allocate = unsafe extern "C" fn(usize) -> *mut c_void;
    type Throw = unsafe extern "C-unwind" fn(*mut c_void, *const c_void, Destructor) -> !;
    type NewString = unsafe extern "C-unwind" fn(*mut CxxString, *const c_char, *const u8);
    type NewError = unsafe extern "C-unwind" fn(*mut c_void, SourceLocation, *mut CxxString);
    // SAFETY: the mangled names spell out the types. A string is passed by value as a pointer to a
    // temporary, which the caller destroys. OutOfMemoryError adds no field to Error, so building
    // it is building an Error and then storing its own virtual table, whose functions start after
    // two words, with the destructor first.
    unsafe {
        let allocate: Allocate = find(c"__cxa_allocate_exception")?;
        let throw: Throw = find(c"__cxa_throw")?;
        let new_string: NewString =
            find(c"_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEC1EPKcRKS3_")?;
        let drop_string: Destructor =
            find(c"_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEED1Ev")?;
        let new_error: NewError = find(
            c"_ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
        )?;
        let class: *const c_void = find(c"_ZTIN3c1016OutOfMemoryErrorE")?;
        let functions = find::<*const Destructor>(c"_ZTVN3c1016OutOfMemoryErrorE")?.add(2);

        let mut room: CxxString = [0; 4];
        let string = &raw mut room;
        new_string(string, message.as_ptr(), &0);
        let (function, file) = (c"vramscope_malloc".as_ptr(), c"vramscope.h".as_ptr());
        let error = allocate(ERROR_SIZE);
        new_error(error, SourceLocation { function, file, line: 0 }, string);
        drop_string(string.cast());
        error.cast::<*const Destructor>().write(functions);
        throw(error, class, functions.read())
    }
}
