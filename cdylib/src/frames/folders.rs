//! Where this process has its Python code, which tells the user's functions from the rest.

use vramscope::track::{Function, roles};

/// The folders by which Python files are classified, each without a final slash.
pub struct Folders {
    pub torch: String,
    /// vramscope's own Python files.
    pub own: String,
    /// The standard library and the installed packages.
    pub libraries: Vec<String>,
}

impl Folders {
    /// Classifies a function. Returns `None` for those that stacks leave out: our own wrappers, and
    /// the trampoline that CPython puts under `__init__`.
    pub fn function(&self, file: String, name: String) -> Option<Function> {
        let is_hidden = file == "__init__" || roles::below(&file, &self.own).is_some();
        (!is_hidden).then(|| roles::python_function(file, name, Some(&self.torch), &self.libraries))
    }
}
