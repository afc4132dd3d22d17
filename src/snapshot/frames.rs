//! What a snapshot's frames mean. They come from another machine, so only their paths can tell.

use super::values::Values;
use crate::track::{Function, Role, roles};

/// C++ names reach many kilobytes.
const MAX_NAME: usize = 1024;
const NATIVE_ENDINGS: [&str; 14] =
    ["c", "cc", "cpp", "cxx", "h", "hpp", "cu", "cuh", "S", "inc", "tcc", "so", "dll", "pyd"];
/// Files that show where PyTorch is installed.
const LANDMARKS: [&str; 4] =
    ["nn/modules/module.py", "nn/functional.py", "_tensor.py", "autograd/__init__.py"];

pub enum Meaning {
    Python(Function),
    /// A frame of C or C++, and whether it is the autograd engine's or makes a cuBLAS workspace.
    Native {
        function: Function,
        is_engine: bool,
        is_workspace: bool,
    },
    /// vramscope's own wrappers, and the frames that gather the stack.
    Hidden,
}

fn shortened(text: &str) -> String {
    text.chars().take(MAX_NAME).collect()
}

fn path(file: &str) -> String {
    let file = shortened(file);
    if file.starts_with('/') { file } else { file.replace('\\', "/") }
}

fn is_native(file: &str, name: &str) -> bool {
    let base = file.rsplit('/').next().unwrap_or_default();
    let ending = base.rsplit_once('.').map_or("", |(_, ending)| ending);
    ending != "py"
        && (NATIVE_ENDINGS.contains(&ending)
            || base.contains(".so.")
            || base.starts_with("python")
            || base.trim_matches('?').is_empty()
            || ["??", "_start"].contains(&name)
            || name.contains("::"))
}

pub struct TorchFolder {
    /// PyTorch's folder, where it is not among the installed packages.
    torch: Option<String>,
}

impl TorchFolder {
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

    pub fn meaning(&self, file: &str, name: &str) -> Meaning {
        let (file, name) = (path(file), shortened(name));
        let has = |parts: &[&str], text: &str| parts.iter().any(|part| text.contains(part));
        let gathers =
            ["unwind::unwind", "CapturedTraceback::", "gather_with_cpp", "CachingAllocator::"];
        if file == "__init__" || file.contains("/vramscope/_") || has(&gathers, &name) {
            return Meaning::Hidden;
        }
        if is_native(&file, &name) {
            let own = name.split('(').next().unwrap_or_default();
            return Meaning::Native {
                is_engine: own.contains("autograd::Engine::"),
                is_workspace: own.starts_with("at::cuda::")
                    && has(&["Workspace", "BlasHandle"], own),
                function: Function {
                    library: roles::is_library_symbol(own),
                    role: Role::Plain,
                    file,
                    name,
                },
            };
        }
        Meaning::Python(roles::python_function(file, name, self.torch.as_deref(), &[]))
    }
}
