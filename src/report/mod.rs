//! One [`Report`] value. `report.json` and the terminal text are views of it.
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
pub use device::{DeviceReport, ErrorEntry, TimelineRow};
pub use dir::ReportDir;
pub use excerpts::{Excerpt, Sources};
pub use file::{FILE_NAME, claim_folder, write};
pub use headline::Headline;
pub use sites::{Holdings, SiteEntry, SiteTable};

use crate::diagnose::{Finding, Kind, Verdict};
use serde::{Deserialize, Serialize};

/// Fields may be added within a format. None is removed or changes its meaning.
pub const FORMAT: u32 = 1;

/// What a report was made from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    #[default]
    Job,
    Trace,
    Snapshot,
}

/// Which process a report is about. It holds no arguments, since they can be secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub program: String,
    pub host: String,
    pub pid: u32,
    pub rank: Option<u32>,
    pub python: String,
    pub pytorch: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceFinding {
    pub device: String,
    #[serde(flatten)]
    pub finding: Finding,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub format: u32,
    pub vramscope: String,
    #[serde(default)]
    pub origin: Origin,
    /// True until the process exits. A job that was killed leaves it so.
    #[serde(default)]
    pub running: bool,
    /// Seconds since 1970, if a running job wrote it.
    #[serde(default)]
    pub written: Option<f64>,
    pub verdict: Verdict,
    pub summary: String,
    pub notes: Vec<String>,
    pub process: Process,
    /// Most important first.
    pub findings: Vec<DeviceFinding>,
    pub devices: Vec<DeviceReport>,
    #[serde(default)]
    pub excerpts: Vec<Excerpt>,
}

impl Report {
    pub fn new(process: Process, mut notes: Vec<String>, mut devices: Vec<DeviceReport>) -> Self {
        let mut findings = Vec::new();
        for device in &mut devices {
            notes.append(&mut device.notes);
            let fatal = device.fatal_error().is_some();
            for (at, finding) in std::mem::take(&mut device.findings).into_iter().enumerate() {
                let rank =
                    (!(fatal && at == 0), finding.growth.is_none(), finding.kind == Kind::Survivor);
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

    fn busiest_device(&self) -> Option<&DeviceReport> {
        self.devices.iter().rev().max_by_key(|device| (device.steps, device.peak_allocated))
    }
}
