//! What a function means to PyTorch, and whether it is a library's or the user's own.
//!
//! Running jobs, snapshots and the holder search all judge by these tables.

use super::names;
use serde::{Deserialize, Serialize};

/// Where Python's installers put packages.
const PACKAGE_FOLDERS: [&str; 2] = ["/site-packages/", "/dist-packages/"];
/// Parts of the paths of the standard library.
const PYTHON_PARTS: [&str; 2] = ["/lib/python3.", "/lib64/python3."];
/// How the names of frozen modules begin.
const PYTHON_PREFIXES: [&str; 1] = ["<frozen "];
/// Parts and beginnings of the paths of installed native code.
const NATIVE_PARTS: [&str; 5] = ["/libtorch", "/libc10", "/libstdc++", "/libffi", "/lib-dynload/"];
const NATIVE_PREFIXES: [&str; 4] = ["/usr/include/", "/usr/lib", "/usr/local/cuda", "/lib"];
/// Libraries' namespaces. Their templates and inline functions are compiled into the user's own
/// program, so the path does not show whose they are.
const NAMESPACES: [&str; 6] = ["std::", "__gnu_cxx::", "at::", "c10::", "torch::", "__libc_"];

/// What a function means to the framework. Whoever reads the stack assigns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Calls a model or one of its layers.
    Model = 1,
    /// Runs a backward pass.
    Backward,
    /// Belongs to an optimizer.
    Optimizer,
    /// May be the job's own code, called back by an optimizer.
    Closure,
    /// Fetches a batch.
    Loader,
    /// Creates or moves parameters.
    Parameters,
    /// Anything else, and any role that a newer trace names.
    #[serde(other)]
    Plain = 0,
}

/// A function that appears in a call stack.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Function {
    /// The path of its source file or, for native code, possibly of its binary.
    pub file: String,
    /// The name that reports show for it.
    pub name: String,
    /// What it means to the framework.
    pub role: Role,
    /// Whether it is installed code rather than the user's own.
    pub library: bool,
}

/// What a Python function means to the framework. `in_torch` is its file's path within PyTorch.
pub fn role(in_torch: Option<&str>, name: &str) -> Role {
    match (in_torch.unwrap_or_default(), name) {
        ("nn/modules/module.py", "_wrapped_call_impl" | "_call_impl") => Role::Model,
        ("_tensor.py" | "autograd/__init__.py", "backward" | "grad") => Role::Backward,
        ("autograd/graph.py", "_engine_run_backward") => Role::Backward,
        ("utils/data/dataloader.py", "__next__" | "__iter__") => Role::Loader,
        ("nn/parameter.py" | "nn/init.py", _) => Role::Parameters,
        (file, "__init__" | "_apply" | "reset_parameters") if file.starts_with("nn/modules/") => {
            Role::Parameters
        }
        (file, _) if file.starts_with("optim/") && file != "optim/swa_utils.py" => Role::Optimizer,
        _ if in_torch.is_none() && (name.contains("closure") || name == "<lambda>") => {
            Role::Closure
        }
        _ => Role::Plain,
    }
}

/// The rest of the path of `file`, if it lies below `folder`, which must have no final slash.
pub fn below<'a>(file: &'a str, folder: &str) -> Option<&'a str> {
    file.strip_prefix(folder)?.strip_prefix('/')
}

fn is_installed(path: &str, prefixes: &[&str], parts: &[&str]) -> bool {
    prefixes.iter().any(|prefix| path.starts_with(prefix))
        || PACKAGE_FOLDERS.iter().chain(parts).any(|part| path.contains(part))
}

/// Whether a Python file is installed or generated, or lies below one of `folders`.
pub fn is_library_file(file: &str, folders: &[String]) -> bool {
    is_installed(file, &PYTHON_PREFIXES, &PYTHON_PARTS)
        || names::is_generated(file)
        || folders.iter().any(|folder| below(file, folder).is_some())
}

/// Whether a Python file is the standard library's, as far as its path shows.
pub(super) fn is_standard_library(file: &str) -> bool {
    let has = |parts: &[&str]| parts.iter().any(|part| file.contains(part));
    has(&PYTHON_PARTS) && !has(&PACKAGE_FOLDERS)
}

/// Whether a shared library, or a source file of C or C++, is installed.
pub fn is_native_library(path: &str) -> bool {
    is_installed(path, &NATIVE_PREFIXES, &NATIVE_PARTS)
}

/// Whether a native function, given without its parameters, is a library's or has no name.
pub fn is_library_symbol(name: &str) -> bool {
    let mut words = name.split(|it: char| !it.is_alphanumeric() && it != '_' && it != ':');
    ["_start", "??"].contains(&name)
        || words.any(|word| NAMESPACES.iter().any(|it| word.starts_with(it)))
}

/// Describes a Python function. `torch` is PyTorch's folder, if that is known, and `libraries` are
/// further folders of installed code.
pub fn python_function(
    file: String,
    name: String,
    torch: Option<&str>,
    libraries: &[String],
) -> Function {
    let installed = || Some(file.split_once("-packages/torch/")?.1);
    let in_torch = torch.and_then(|torch| below(&file, torch)).or_else(installed);
    let library = in_torch.is_some() || is_library_file(&file, libraries);
    Function { role: role(in_torch, &name), file, name, library }
}
