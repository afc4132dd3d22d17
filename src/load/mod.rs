//! Finding and reading what the user points at: reports, traces, snapshots, and folders of them.
#![forbid(unsafe_code)]

mod digest;
mod folder;
mod input;
mod json;
mod life;
mod run;

pub use digest::Digest;
pub use folder::{Found, locate};
pub use json::{MAX_BYTES, MAX_DEPTH};
pub use life::{Life, USUAL_SILENCE};
pub use run::{Choice, Fault, Member, Run, RunReader};

use crate::report::Report;
use crate::{replay, snapshot};
use input::Input;
use std::io::{self, Read};
use std::path::Path;

/// Told how much of some work is done, and how much there is.
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64);

/// One line, which follows the file's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ReadError(pub String);

impl ReadError {
    fn of(why: impl ToString) -> Self {
        Self(why.to_string())
    }
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        Self(match error.raw_os_error() {
            Some(libc::ENOENT | libc::ENOTDIR) => "there is no such file or folder".into(),
            Some(libc::ELOOP) => "its symbolic links form a loop".into(),
            Some(libc::EACCES) => "you do not have permission to read it".into(),
            Some(_) => format!("it cannot be read: {error}"),
            None => error.to_string(),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Report,
    Trace,
    Snapshot,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Loaded {
    pub report: Report,
    /// The file's own JSON, which may have fields that `report` lacks.
    pub json: Option<String>,
}

impl Loaded {
    /// As if the process had used no other device.
    pub fn of_device(self, name: &str) -> Result<Self, ReadError> {
        let Some(report) = self.report.of_device(name) else {
            let names = Vec::from_iter(self.report.devices.iter().take(16).map(|it| &*it.name));
            return Err(ReadError(format!("it has no device {name}, only [{}]", names.join(", "))));
        };
        let narrowed = |text: String| {
            let mut json: serde_json::Value = serde_json::from_str(&text).ok()?;
            json["devices"].as_array_mut()?.retain(|device| device["name"] == name);
            json["findings"].as_array_mut()?.retain(|finding| finding["device"] == name);
            json["verdict"] = serde_json::json!(report.verdict);
            json["summary"] = report.summary.clone().into();
            Some(format!("{json:#}"))
        };
        Ok(Self { json: self.json.and_then(narrowed), report })
    }
}

/// What an ordinary file holds, going by its first bytes.
pub fn format(path: &Path) -> Result<Format, ReadError> {
    if !path.metadata()?.is_file() {
        return Err(ReadError::of("it is not an ordinary file"));
    }
    Input::open(path)?.format()
}

/// The report in a file or a pipe, or the one that a trace or a snapshot gives.
pub fn read(path: &Path, progress: Progress) -> Result<Loaded, ReadError> {
    let input = Input::open(path)?;
    let report = match input.format()? {
        Format::Report => return json::read(input),
        _ if input.length.is_none() => {
            return Err(ReadError::of("a trace or a snapshot cannot be read from a pipe; save it"));
        }
        Format::Trace => replay::report(path, progress).map_err(ReadError::of),
        Format::Snapshot => snapshot::report(path, progress).map_err(ReadError::of),
    };
    Ok(Loaded { report: report?, json: None })
}

/// As [`read`], for the bytes of a report.
pub fn read_report(bytes: impl Read) -> Result<Loaded, ReadError> {
    let input = Input::new(Box::new(bytes), None)?;
    match input.format()? {
        Format::Report => json::read(input),
        _ => Err(ReadError::of("it is a trace or a snapshot, and not a report")),
    }
}
