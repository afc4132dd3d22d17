//! The [`Report`] of one process: how it is built and written. `report.json`, the terminal text and
//! the HTML page are all views of this one value.
#![forbid(unsafe_code)]

mod device;
mod dir;
mod excerpts;
mod file;
mod headline;
mod sites;

#[cfg(not(test))]
#[doc(hidden)]
pub use crate::compat::report::*;
pub use device::{DeviceReport, ErrorEntry, FailedStep, TimelineRow};
pub use dir::ReportDir;
pub use excerpts::{Excerpt, Sources};
pub use file::{FILE_NAME, claim_folder, write};
pub use headline::Headline;
pub(crate) use headline::{NOT_JUDGED, is_long_enough};
pub use sites::{Holdings, SiteEntry, SiteTable};

use crate::diagnose::{Finding, Kind, Verdict};
use serde::{Deserialize, Serialize};

/// The version of the report format. Within one, fields may be added, but none is removed or
/// changes its meaning.
pub const FORMAT: u32 = 1;

/// What a report was made from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// A running job, which wrote the report itself.
    #[default]
    Job,
    /// The replay of a vramscope trace.
    Trace,
    /// A PyTorch memory snapshot.
    Snapshot,
}

/// Which process a report is about. It holds no arguments, since they can be secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// The script or program. For a trace or a snapshot, the name of that file.
    pub program: String,
    /// The name of the machine that it ran on.
    pub host: String,
    /// Its process id on that machine.
    pub pid: u32,
    /// Its rank in a distributed run, from its process group or its launcher.
    pub rank: Option<u32>,
    /// Python's version, or empty if that is not known.
    pub python: String,
    /// PyTorch's version, or empty if that is not known.
    pub pytorch: String,
}

/// A finding, with the device that it is about.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceFinding {
    /// The device's name, such as `cuda:0`.
    pub device: String,
    /// The finding, whose fields are serialised beside `device`.
    #[serde(flatten)]
    pub finding: Finding,
}

/// All that vramscope has to say about one process. docs/formats.md describes its JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The [`FORMAT`] that it was written in.
    pub format: u32,
    /// The version of vramscope that wrote it.
    pub vramscope: String,
    /// Whether it was made from a job, a trace or a snapshot.
    #[serde(default)]
    pub origin: Origin,
    /// True until the process exits. A job that was killed leaves it so.
    #[serde(default)]
    pub running: bool,
    /// When a running job wrote it, in seconds since 1970. Other reports have no time.
    #[serde(default)]
    pub written: Option<f64>,
    /// The verdict of the first finding, or healthy if there is no problem.
    pub verdict: Verdict,
    /// The answer in one line. [`Self::headline`] gives its parts.
    pub summary: String,
    /// Remarks on how the report was made, such as that tracking failed.
    pub notes: Vec<String>,
    /// The process that it is about.
    pub process: Process,
    /// The findings of all devices: the causes of fatal errors first, then of rescued ones, then
    /// leaks, other problems
    /// and survivors. Within each of these, the fastest or largest comes first.
    pub findings: Vec<DeviceFinding>,
    /// The figures of each device that was used.
    pub devices: Vec<DeviceReport>,
    /// The source text around the most important lines. [`Sources::add_excerpts`] fills it in.
    #[serde(default)]
    pub excerpts: Vec<Excerpt>,
}

impl Report {
    /// Gathers the devices' findings and notes, orders the findings, and derives the verdict.
    pub fn new(process: Process, mut notes: Vec<String>, mut devices: Vec<DeviceReport>) -> Self {
        let mut findings = Vec::new();
        for device in &mut devices {
            notes.append(&mut device.notes);
            let (fatal, rescued) = (device.fatal_error().is_some(), !device.rescues.is_empty());
            for (at, finding) in std::mem::take(&mut device.findings).into_iter().enumerate() {
                let rank = (
                    !(fatal && at == 0),
                    !(rescued && at == 0),
                    finding.growth.is_none(),
                    finding.kind == Kind::Survivor,
                );
                findings.push((rank, DeviceFinding { device: device.name.clone(), finding }));
            }
        }
        let weight = |finding: &Finding| finding.bytes_per_step.unwrap_or(finding.bytes as f64);
        findings.sort_by(|(a, first), (b, second)| {
            a.cmp(b).then(weight(&second.finding).total_cmp(&weight(&first.finding)))
        });
        let findings = findings.into_iter().map(|(_, finding)| finding).collect();
        let (format, vramscope) = (FORMAT, env!("CARGO_PKG_VERSION").into());
        Self { format, vramscope, notes, process, findings, devices, ..Self::default() }
            .summarised()
    }

    /// The report as if the process had used no other device. `None` if it has none of that name.
    pub fn of_device(&self, name: &str) -> Option<Self> {
        let mut report = self.device(name).map(|_| self.clone())?;
        report.devices.retain(|device| device.name == name);
        report.findings.retain(|finding| finding.device == name);
        Some(report.summarised())
    }

    /// The device that the summary is about.
    pub fn main_device(&self) -> Option<&DeviceReport> {
        let top = self.findings.first().filter(|_| self.verdict != Verdict::Healthy);
        top.map_or_else(|| self.busiest_device(), |top| self.device(&top.device))
    }

    /// The device with a name such as `cuda:0`.
    pub fn device(&self, name: &str) -> Option<&DeviceReport> {
        self.devices.iter().find(|device| device.name == name)
    }

    /// The device with the most steps, and then the highest peak. The first wins a tie.
    fn busiest_device(&self) -> Option<&DeviceReport> {
        self.devices.iter().rev().max_by_key(|device| (device.steps, device.peak_allocated))
    }
}
