//! The command as a program with no Python, for the tests. Users get it from the Python package.

use vramscope_cli::Installation;

fn main() {
    let library = std::env::var_os("TEST_LIBRARY").map(Into::into);
    let installation = Installation { python: "/nowhere/python".into(), library };
    std::process::exit(vramscope_cli::main(std::env::args_os().skip(1).collect(), &installation));
}
