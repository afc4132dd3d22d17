//! Symbolisation: from a return address to functions and source lines, cached by address.

use super::objects::Object;
use crate::sync::lock;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::ffi::CStr;
use std::sync::{Arc, Mutex};
use vramscope::track::{Frame, Function, Role, roles};

/// What one return address stands for.
pub struct Location {
    pub object: Option<Object>,
    /// The functions there, innermost first: more than one where calls were inlined. Never empty.
    pub frames: Vec<Frame>,
}

/// The known locations, by return address. This lock is also held while the `backtrace` crate holds
/// its own, so that a fork waits for that one too.
pub static LOCATIONS: Mutex<FxHashMap<usize, Arc<Location>>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

#[derive(Default)]
struct Symbol {
    name: Option<String>,
    source: Option<(String, u32)>,
}

/// Symbolises a return address. It may wait for the dynamic loader, so no lock may be held.
pub fn locate(address: usize) -> Arc<Location> {
    let mut symbols = Vec::new();
    {
        let locations = lock(&LOCATIONS);
        if let Some(known) = locations.get(&address) {
            return known.clone();
        }
        backtrace::resolve(address as *mut _, |symbol| {
            let file = symbol.filename().map(|file| file.display().to_string());
            let name = symbol.name().map(|name| readable(name.as_bytes()));
            symbols.push(Symbol { name, source: file.zip(symbol.lineno()) });
        });
    }
    if symbols.is_empty() {
        symbols.push(Symbol { name: exported_name(address), source: None });
    }
    let object = Object::at(address);
    let frames = symbols.into_iter().map(|symbol| frame(symbol, address, object.as_ref()));
    let location = Arc::new(Location { frames: frames.collect(), object });
    lock(&LOCATIONS).entry(address).or_insert(location).clone()
}

/// The name that `dladdr` gives a return address. It is the fallback for `backtrace`, which knows
/// only the libraries that were loaded when it was first asked. This waits for any `dlopen` that is
/// under way, so no lock may be held.
fn exported_name(address: usize) -> Option<String> {
    // SAFETY: a description of null pointers is valid. The name that `dladdr` stores is null or a
    // C string in a library that is on this thread's stack, and so stays loaded.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr((address - 1) as *const _, &mut info);
        (!info.dli_sname.is_null()).then(|| readable(CStr::from_ptr(info.dli_sname).to_bytes()))
    }
}

fn frame(Symbol { name, source }: Symbol, address: usize, object: Option<&Object>) -> Frame {
    let path = object.map(|object| object.path.display().to_string()).unwrap_or_default();
    let name = name.unwrap_or_else(|| "(no symbol)".into());
    let library = object.is_none_or(|object| !object.is_program && roles::is_native_library(&path))
        || source.as_ref().is_some_and(|(file, _)| roles::is_native_library(file))
        || roles::is_library_symbol(&name);
    let (file, line) = source.unwrap_or((path, 0));
    Frame {
        function: Arc::new(Function { file, name, role: Role::Plain, library }),
        line,
        offset: (address - object.map_or(0, |object| object.addresses.start)) as u32,
    }
}

/// Demangles a name, and drops its parameters and template arguments, which in PyTorch run to
/// kilobytes.
fn readable(name: &[u8]) -> String {
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let parsing = cpp_demangle::ParseOptions::default().recursion_limit(128);
    // Short C names, such as `f`, would be read as the codes of types.
    let symbol = (name.starts_with(b"_Z"))
        .then(|| cpp_demangle::Symbol::new_with_options(name, &parsing).ok())
        .flatten();
    let Some(full) = symbol.and_then(|symbol| symbol.demangle_with_options(&options).ok()) else {
        return backtrace::SymbolName::new(name).to_string();
    };
    let (mut short, mut depth) = (String::new(), 0);
    for character in full.chars() {
        match character {
            '<' if !short.trim_end_matches('<').ends_with("operator") => depth += 1,
            '>' if depth > 0 => depth -= 1,
            _ if depth == 0 => short.push(character),
            _ => {}
        }
    }
    short
}
