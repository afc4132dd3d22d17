//! The executable and the shared libraries of this process.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// A loaded ELF object: the executable or a shared library.
pub struct Object {
    pub path: PathBuf,
    /// Whether it is the executable.
    pub is_program: bool,
    /// From the start of its first loaded segment to the end of its last.
    pub addresses: Range<usize>,
}

impl Object {
    /// The object that is loaded at `address`, if any.
    pub fn at(address: usize) -> Option<Self> {
        let mut search: Search = (address, None);
        // SAFETY: `visit` gets the pointer back, as the type that it is, before the call returns.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        let mut object = search.1?;
        if object.is_program {
            object.path = std::env::current_exe().unwrap_or_default();
        }
        Some(object)
    }

    /// This library.
    pub fn own() -> Option<Self> {
        Self::at(visit as *const () as usize)
    }

    /// Whether its file name, without the folder, starts with `prefix`.
    pub fn is_named(&self, prefix: &str) -> bool {
        self.path.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
    }
}

/// The address to look for, and the object once it is found.
type Search = (usize, Option<Object>);

/// The callback of `dl_iterate_phdr`. It ends the iteration, by returning 1, at the object that has
/// the address.
unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader passes a valid description, and `search` is the one from `Object::at`.
    let (info, (address, found)) = unsafe { (&*info, &mut *search.cast::<Search>()) };
    if info.dlpi_phdr.is_null() || info.dlpi_name.is_null() {
        return 0;
    }
    // SAFETY: the description has that many headers, and its name is a C string.
    let (headers, name) = unsafe {
        let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
        (headers, CStr::from_ptr(info.dlpi_name))
    };
    let segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD).map(|header| {
        let start = info.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
        start..start + header.p_memsz as usize
    });
    if segments.clone().any(|segment| segment.contains(address)) {
        let whole = segments.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        *found = whole.map(|addresses| Object {
            path: OsStr::from_bytes(name.to_bytes()).into(),
            is_program: name.is_empty(),
            addresses,
        });
    }
    found.is_some().into()
}
