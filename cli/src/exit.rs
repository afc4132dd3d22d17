//! How a command ends: its exit code, and the reason for it.

use crate::layout::printable;
use std::path::Path;

/// The exit code of a command that could not do its work, or of `doctor` with a problem to fix.
pub const FAILED: i32 = 1;
/// The exit code for bad arguments or settings.
pub const USAGE_ERROR: i32 = 2;
/// The exit code when the report was read, and has a finding that `--fail-on` names.
pub const FOUND: i32 = 3;

/// Why a command ends without success: the exit code, and the message for standard error.
pub struct Stop(pub i32, pub String);
/// What every subcommand returns. `Ok` is exit code 0.
pub type CommandResult = Result<(), Stop>;

impl Stop {
    /// A failure that concerns the file at `path`. The path and the reason are escaped, since both
    /// may hold text from the job.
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
