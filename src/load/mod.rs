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

/// A callback that is given how much of some work is done, and how much there is in all.
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64);

/// Why a file cannot be read, as one line that is printed after the file's name.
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

/// The kinds of file that can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// A `report.json`.
    Report,
    /// A recording of a job, in vramscope's binary format or as text.
    Trace,
    /// A PyTorch memory snapshot.
    Snapshot,
}

/// The result of reading one file.
#[derive(Clone, Debug, PartialEq)]
pub struct Loaded {
    /// The report that the file holds, or that replaying it gave.
    pub report: Report,
    /// The file's own JSON, which may have fields that `report` lacks. `None` for a trace or a
    /// snapshot.
    pub json: Option<String>,
}

impl Loaded {
    /// Narrows the report and its JSON to one device, as if the process had used no other. It fails
    /// if there is no device of that name.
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

/// Recognises what an ordinary file holds by its first bytes.
pub fn format(path: &Path) -> Result<Format, ReadError> {
    if !path.metadata()?.is_file() {
        return Err(ReadError::of("it is not an ordinary file"));
    }
    Input::open(path)?.format()
}

/// Reads a report from a file or a pipe, or makes one by replaying a trace or a snapshot.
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

/// As [`read`], but from any reader. It accepts only a report.
pub fn read_report(bytes: impl Read) -> Result<Loaded, ReadError> {
    let input = Input::new(Box::new(bytes), None)?;
    match input.format()? {
        Format::Report => json::read(input),
        _ => Err(ReadError::of("it is a trace or a snapshot, and not a report")),
    }
}

/// As [`locate`], where a folder with nothing to read is a fault.
pub fn find(path: &Path) -> Result<Found, Fault> {
    let nothing = || ReadError::of("this folder holds no report, trace or snapshot");
    let found = locate(path).and_then(|found| found.ok_or_else(nothing));
    found.map_err(|why| Fault { path: path.into(), why })
}
