//! What a snapshot's frames mean. They come from another machine, so only their paths can tell.

use super::values::Values;
use crate::track::{Function, Role};

/// C++ names reach many kilobytes.
const MAX_NAME: usize = 1024;
const NATIVE_ENDINGS: [&str; 14] =
    ["c", "cc", "cpp", "cxx", "h", "hpp", "cu", "cuh", "S", "inc", "tcc", "so", "dll", "pyd"];
const LIBRARY_PARTS: [&str; 5] =
    ["/site-packages/", "/dist-packages/", "/torchinductor_", "/lib/python3.", "/lib64/python3."];
/// Files that show where PyTorch is installed.
const LANDMARKS: [&str; 4] =
    ["nn/modules/module.py", "nn/functional.py", "_tensor.py", "autograd/__init__.py"];

/// What a function means to the framework. `in_torch` is its file's path within PyTorch.
pub fn role(in_torch: Option<&str>, name: &str) -> Role {
    let file = in_torch.unwrap_or_default();
    let is_module = file.starts_with("nn/modules/");
    match name {
        "_wrapped_call_impl" | "_call_impl" if file == "nn/modules/module.py" => Role::Model,
        "backward" | "grad" if ["_tensor.py", "autograd/__init__.py"].contains(&file) => {
            Role::Backward
        }
        "_engine_run_backward" if file == "autograd/graph.py" => Role::Backward,
        "__next__" | "__iter__" if file == "utils/data/dataloader.py" => Role::Loader,
        "__init__" | "_apply" | "reset_parameters" if is_module => Role::Parameters,
        _ if ["nn/parameter.py", "nn/init.py"].contains(&file) => Role::Parameters,
        _ if file.starts_with("optim/") && file != "optim/swa_utils.py" => Role::Optimizer,
        _ if in_torch.is_none() && (name.contains("closure") || name == "<lambda>") => {
            Role::Closure
        }
        _ => Role::Plain,
    }
}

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

pub struct Places {
    /// PyTorch's folder, with its final slash, where it is not among the installed packages.
    torch: Option<String>,
}

impl Places {
    pub fn of(values: &Values) -> Self {
        let folder = |frame: &[u32]| {
            let file = path(&values.texts.all[frame[0] as usize]);
            let folder = LANDMARKS.iter().find_map(|landmark| file.strip_suffix(landmark))?;
            (folder == "torch/" || folder.ends_with("/torch/")).then(|| folder.to_owned())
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
                    library: has(&["at::", "c10::", "torch::", "std::", "??", "__libc_"], own)
                        || name == "_start",
                    role: Role::Plain,
                    file,
                    name,
                },
            };
        }
        let installed = || Some(file.split_once("-packages/torch/")?.1);
        let in_torch = self.torch.as_ref().and_then(|it| file.strip_prefix(it)).or_else(installed);
        let library = in_torch.is_some()
            || has(&LIBRARY_PARTS, &file)
            || ["<frozen ", "<eval_with_key>"].iter().any(|prefix| file.starts_with(prefix));
        Meaning::Python(Function { role: role(in_torch, &name), library, file, name })
    }
}
