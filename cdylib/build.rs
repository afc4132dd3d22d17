//! Generates the C++ adapter's header, and links the library so that it also loads in a program
//! that has no CPython.
//!
//! PyO3 leaves CPython's symbols for the interpreter to supply, and the loader refuses a library
//! whose symbols are missing unless they are weak. Neither rustc nor the usual linkers can weaken
//! another crate's imports. So GCC is told to run the linker through this program, which then marks
//! them weak in the output. `frames::interpreter` says at run time whether they may be called.

use object::elf::{FileHeader64, SHT_DYNSYM, STB_WEAK, Sym64};
use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{Endianness, read};
use std::ffi::OsString;
use std::mem::offset_of;
use std::process::{Command, ExitCode};

/// With no arguments this is Cargo's build script. With some, GCC has called it as the wrapper of
/// the linker, and they are the linker's command line.
fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let Some((linker, arguments)) = arguments.split_first() else {
        generate_header()?;
        instruct_cargo()?;
        return Ok(ExitCode::SUCCESS);
    };
    if !Command::new(linker).args(arguments).status()?.success() {
        return Ok(ExitCode::FAILURE);
    }
    let output = arguments.iter().skip_while(|argument| *argument != "-o").nth(1);
    let output = output.ok_or("the linker was given no -o")?;
    let mut library = std::fs::read(output)?;
    for (at, info) in weak_imports(&library).map_err(|error| error.to_string())? {
        library[at] = info;
    }
    std::fs::write(output, library)?;
    Ok(ExitCode::SUCCESS)
}

/// Writes `abi.h` from the Rust definitions, so that no size, offset or signature can differ.
fn generate_header() -> Result<(), Box<dyn std::error::Error>> {
    let pool = ["stats", "listeners", "private"].map(|name| format!("../src/pool/{name}.rs"));
    let config = cbindgen::Config::from_file("cbindgen.toml")?;
    let mut builder =
        cbindgen::Builder::new().with_config(config).with_src("src/adapter_abi/mod.rs");
    for path in pool {
        println!("cargo::rerun-if-changed={path}");
        builder = builder.with_src(path);
    }
    println!("cargo::rerun-if-changed=src/adapter_abi\ncargo::rerun-if-changed=cbindgen.toml");
    builder.generate()?.write_to_file(std::env::var("OUT_DIR")? + "/abi.h");
    Ok(())
}

/// Prints the link arguments. This program becomes the linker's wrapper only if the compiler
/// honours `-wrapper`, which splits its value at commas.
fn instruct_cargo() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    // The exit and fork handlers must outlive a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    let this = std::env::current_exe()?.display().to_string();
    let driver = std::env::var_os("RUSTC_LINKER").unwrap_or("cc".into());
    let trial = Command::new(driver).args(["-wrapper", "true", "-E", "-xc", "/dev/null"]).output();
    if trial.is_ok_and(|trial| trial.status.success() && trial.stdout.is_empty())
        && !this.contains(',')
    {
        println!("cargo::rustc-link-arg-cdylib=-wrapper");
        println!("cargo::rustc-link-arg-cdylib={this}");
    } else {
        println!(
            "cargo::warning=this library will load only under Python; for C programs, link it \
             with GCC in a folder whose path has no comma"
        );
    }
    Ok(())
}

/// The position and the new value of the `st_info` byte of each symbol that CPython supplies.
fn weak_imports(library: &[u8]) -> read::Result<Vec<(usize, u8)>> {
    type Symbol = Sym64<Endianness>;
    let header = FileHeader64::<Endianness>::parse(library)?;
    let endian = header.endian()?;
    let sections = header.sections(endian, library)?;
    let symbols = sections.symbols(endian, library, SHT_DYNSYM)?;
    let table = sections.section(symbols.section())?.sh_offset(endian) as usize;
    let mut changes = Vec::new();
    for (index, symbol) in symbols.iter().enumerate() {
        let name = symbols.symbol_name(endian, symbol)?;
        if symbol.is_undefined(endian) && (name.starts_with(b"Py") || name.starts_with(b"_Py")) {
            let at = table + index * size_of::<Symbol>() + offset_of!(Symbol, st_info);
            changes.push((at, STB_WEAK.0 << 4 | symbol.st_type().0));
        }
    }
    Ok(changes)
}
