//! Which frames of a stack matter to a reader, and which of them leads. `docs/names.md` has the rules.
//!
//! They go by names and paths alone, so a stored report gets the same answer as a running job.

use super::names::{EXECUTED_TEXT, is_generated, is_placeholder, tail};
use super::roles::{self, Function};

/// How many frames are searched for a library's line. A report keeps no more of a stack.
const NEAR: usize = 256;
/// The functions with which a framework takes over the job's loop.
const LOOPS: [&str; 7] = ["train", "fit", "learn", "evaluate", "validate", "test", "predict"];
/// PyTorch's folders and files that only pass a call on to compiled code.
const COMPILER: [&str; 7] = [
    "_dynamo/",
    "_inductor/",
    "_functorch/",
    "fx/",
    "_ops.py",
    "_compile.py",
    "autograd/function.py",
];
/// The extensions of C++ sources. The interpreter and the C library are in C.
const CPP_ENDINGS: [&str; 4] = [".cpp", ".cc", ".cxx", ".cu"];
/// Parts of the paths at which PyTorch's and the C++ library's own sources were built.
const BUILT_IN: [&str; 5] = ["aten/", "c10/", "torch/csrc/", "libstdc++", "thread.cc"];

/// What the rules need to know of a frame.
#[derive(Clone, Copy, Debug)]
pub struct FrameView<'a> {
    /// The path of its file.
    pub file: &'a str,
    /// Its line, or 0.
    pub line: u32,
    /// The name of its function.
    pub function: &'a str,
    /// Whether it is not the user's own code.
    pub library: bool,
}

impl<'a> From<(&'a Function, u32)> for FrameView<'a> {
    fn from((Function { file, name, library, .. }, line): (&'a Function, u32)) -> Self {
        Self { file, line, function: name, library: *library }
    }
}

impl FrameView<'_> {
    /// Its file's path within PyTorch. An environment may be called `torch` too.
    fn in_torch(&self) -> Option<&str> {
        let file = tail(self.file);
        match file.rsplit_once("-packages/") {
            Some((_, installed)) => installed.strip_prefix("torch/"),
            None => file.rsplit_once("/torch/").map(|it| it.1).filter(|_| self.library),
        }
    }

    fn is_written_code(&self) -> bool {
        !is_generated(self.file) && !is_placeholder(self.file) && self.file != EXECUTED_TEXT
    }

    /// Whether it is a source line of something built on PyTorch.
    fn is_above_torch(&self) -> bool {
        let file = tail(self.file);
        if file.ends_with(".py") {
            self.is_written_code() && self.in_torch().is_none() && !roles::is_standard_library(file)
        } else {
            self.line > 0
                && CPP_ENDINGS.iter().any(|it| file.ends_with(it))
                && !BUILT_IN.iter().any(|it| file.contains(it))
                && !roles::is_native_library(file)
                && !roles::is_library_symbol(tail(self.function).split('(').next().unwrap_or(""))
        }
    }

    /// Whether it is the entry to one of PyTorch's operators in C++, or to a step of a backward pass.
    fn is_native_operator(&self) -> bool {
        ["at::_ops::", "torch::autograd::generated::"]
            .iter()
            .any(|it| self.function.starts_with(it))
    }

    /// Whether it is a function that people call by name, and no part of the compiler.
    pub(crate) fn is_public(&self) -> bool {
        let is_compilers = |file: &str| COMPILER.iter().any(|it| file.starts_with(it));
        !self.function.starts_with('_')
            && self.is_written_code()
            && !self.in_torch().is_some_and(is_compilers)
    }
}

/// The frames of one stack that matter, as indices from its innermost frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Landmarks {
    /// The frame that stands for the stack: the user's line or, under a framework or if there is
    /// none, the library's. Only an empty stack has none.
    pub own: Option<usize>,
    /// The user's innermost line.
    pub users: Option<usize>,
    /// The innermost line of a library between that and PyTorch, such as a layer of a model.
    pub layer: Option<usize>,
    /// The function, such as `Trainer.train`, to which the user's line has handed the whole loop.
    pub framework: Option<usize>,
}

impl Landmarks {
    /// Finds the landmarks of `frames`, which come innermost first.
    pub fn of<'a>(frames: impl Iterator<Item = FrameView<'a>> + Clone) -> Self {
        // Text that was executed gives way to a line of a file. With none, as under `python -c`, it is
        // all the code that the user has.
        let own_code = frames.clone().enumerate().filter(|(_, it)| !it.library);
        let users = (own_code.clone().find(|(_, it)| it.is_written_code()))
            .or_else(|| own_code.clone().find(|(_, it)| it.file == EXECUTED_TEXT))
            .map(|it| it.0);
        let inner = Vec::from_iter(frames.take(users.unwrap_or(NEAR).min(NEAR)));
        let layer = inner.iter().position(FrameView::is_above_torch);
        // A model may have a `predict` of its own, so the search ends where one is called.
        let model = inner.iter().rposition(|it| it.in_torch() == Some("nn/modules/module.py"));
        let framework = (inner.iter())
            .rposition(|it| LOOPS.contains(&it.function) && it.is_above_torch())
            .filter(|&at| users.is_some() && Some(at) > model);
        let own = (users.filter(|_| framework.is_none()).or(layer))
            .or_else(|| inner.iter().rposition(FrameView::is_native_operator))
            .or_else(|| inner.iter().position(FrameView::is_written_code))
            .or((!inner.is_empty()).then_some(0));
        Self { own, users, layer, framework }
    }
}
