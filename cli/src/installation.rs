//! What the commands need to know about the process that runs them.

use std::path::PathBuf;

/// Where this copy of vramscope is installed.
pub struct Installation {
    /// The interpreter that has the `vramscope` package.
    pub python: PathBuf,
    /// The shared library, if the loader says where it is.
    pub library: Option<PathBuf>,
}
