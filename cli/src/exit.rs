//! How a command ends: its exit code, and the reason for it.

use crate::layout::printable;
use std::path::Path;

pub const FAILED: i32 = 1;
pub const USAGE_ERROR: i32 = 2;
/// The report was read, and has what `--fail-on` names.
pub const FOUND: i32 = 3;

/// An exit code, and the reason for it.
pub struct Stop(pub i32, pub String);
pub type CommandResult = Result<(), Stop>;

impl Stop {
    /// The name and the reason may both hold text from the job.
    pub fn at(path: &Path, why: impl std::fmt::Display) -> Self {
        Self(
            FAILED,
            format!("{}: {}", printable(&path.to_string_lossy()), printable(&why.to_string())),
        )
    }
}

impl From<vramscope::load::Fault> for Stop {
    fn from(fault: vramscope::load::Fault) -> Self {
        Self::at(&fault.path, fault.why)
    }
}
