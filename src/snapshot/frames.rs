//! Classifying a snapshot's frames as Python, native or hidden, and finding their roles.
//!
//! The file may come from another machine, so only the frames' paths and names can be used.

use super::values::Values;
use crate::track::{Function, Role, names, roles};

/// Names and paths are cut to this many characters. C++ names can reach many kilobytes.
const MAX_NAME: usize = 1024;
/// The extensions of native source files, objects and libraries.
const NATIVE_ENDINGS: [&str; 21] = [
    "c", "cc", "cpp", "cxx", "h", "hh", "hpp", "cu", "cuh", "S", "s", "asm", "inc", "inl", "tcc",
    "rs", "o", "a", "so", "dll", "pyd",
];
/// Files that show where PyTorch is installed.
const LANDMARKS: [&str; 4] =
    ["nn/modules/module.py", "nn/functional.py", "_tensor.py", "autograd/__init__.py"];

/// What kind of code a frame belongs to.
pub enum Meaning {
    /// A frame of Python.
    Python(Function),
    /// A frame of C or C++, and whether it is the autograd engine's or makes a cuBLAS workspace.
    Native { function: Function, is_engine: bool, is_workspace: bool },
    /// A frame that is left out of stacks: vramscope's own wrappers, and the code that gathers the
    /// stack.
    Hidden,
}

fn shortened(text: &str) -> String {
    text.chars().take(MAX_NAME).collect()
}

/// Shortens a path, and turns its backslashes into slashes unless it starts with a slash.
fn path(file: &str) -> String {
    let file = shortened(file);
    if file.starts_with('/') { file } else { file.replace('\\', "/") }
}

/// Guesses whether a frame is of native code. The snapshot gives both sorts the same fields, but
/// only native code lacks line numbers.
fn is_native(file: &str, name: &str, has_line: bool) -> bool {
    let base = file.rsplit('/').next().unwrap_or_default();
    let ending = base.rsplit_once('.').map_or("", |(_, ending)| ending);
    ending != "py"
        && !names::is_generated(file)
        && (!has_line
            || NATIVE_ENDINGS.contains(&ending)
            || base.contains(".so.")
            || base.starts_with("python")
            || base.trim_matches('?').is_empty()
            || ["??", "_start"].contains(&name)
            || name.contains("::"))
}

/// Whether a Python file is a command that a package has installed, such as `torchrun`.
fn is_installed_command(file: &str) -> bool {
    file.rsplit_once("/bin/").is_some_and(|(_, name)| !name.contains(['/', '.']))
}

/// Where PyTorch was installed on the job's machine, as far as the frames show.
pub struct TorchFolder {
    /// PyTorch's folder, if it was found. It is needed where it is not among the installed
    /// packages.
    torch: Option<String>,
}

impl TorchFolder {
    /// Finds the folder from the first frame in one of PyTorch's [`LANDMARKS`].
    pub fn of(values: &Values) -> Self {
        let folder = |frame: &[u32]| {
            let file = path(&values.texts.all[frame[0] as usize]);
            let folder = LANDMARKS.iter().find_map(|landmark| file.strip_suffix(landmark))?;
            folder
                .strip_suffix('/')
                .filter(|it| it.rsplit('/').next() == Some("torch"))
                .map(String::from)
        };
        Self { torch: values.frames.all.iter().find_map(|frame| folder(frame)) }
    }

    /// Classifies a frame of the function `name` in `file`. A native one is never taken for the
    /// user's, since a snapshot does not say which program or library it is in.
    pub fn meaning(&self, file: &str, name: &str, has_line: bool) -> Meaning {
        let (file, name) = (path(file), shortened(name));
        let has = |parts: &[&str], text: &str| parts.iter().any(|part| text.contains(part));
        let gathers =
            ["unwind::unwind", "CapturedTraceback::", "gather_with_cpp", "CachingAllocator::"];
        if file == "__init__" || file.contains("/vramscope/_") || has(&gathers, &name) {
            return Meaning::Hidden;
        }
        if is_native(&file, &name, has_line) {
            let own = name.split('(').next().unwrap_or_default();
            return Meaning::Native {
                is_engine: own.contains("autograd::Engine::"),
                is_workspace: own.starts_with("at::cuda::")
                    && has(&["Workspace", "BlasHandle"], own),
                function: Function { library: true, role: Role::Plain, file, name },
            };
        }
        let mut function = roles::python_function(file, name, self.torch.as_deref(), &[]);
        function.library |= is_installed_command(&function.file);
        Meaning::Python(function)
    }
}
