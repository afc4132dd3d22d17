//! One [`Report`] value. `report.json` and the terminal text are views of it.
#![forbid(unsafe_code)]

mod device;
mod dir;
mod excerpts;
mod file;
mod sites;

#[cfg(not(test))]
#[doc(hidden)]
pub use crate::compat::report::*;
pub use device::{DeviceReport, ErrorEntry, TimelineRow};
pub use dir::ReportDir;
pub use excerpts::{Excerpt, Sources};
pub use file::{FILE_NAME, claim_folder, write};
pub use sites::{Holdings, SiteEntry, SiteTable};

use crate::diagnose::{Finding, Kind, MIN_STEPS, Verdict};
use crate::units::{count, grouped, size, two_figures};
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
        let findings: Vec<_> = findings.into_iter().map(|(_, finding)| finding).collect();
        let top = findings.first().filter(|top| top.finding.kind != Kind::Survivor);
        Self {
            format: FORMAT,
            vramscope: env!("CARGO_PKG_VERSION").into(),
            origin: Origin::Job,
            running: false,
            written: None,
            excerpts: Vec::new(),
            verdict: top.map_or(Verdict::Healthy, |top| top.finding.verdict()),
            summary: top
                .map_or_else(|| healthy_summary(&devices), |top| problem_summary(top, &devices)),
            notes,
            process,
            findings,
            devices,
        }
    }

    /// As if the process had used no other device.
    pub fn of_device(&self, name: &str) -> Option<Self> {
        let mut report = self.clone();
        report.devices.retain(|device| device.name == name);
        report.findings.retain(|finding| finding.device == name);
        let top = report.findings.first().filter(|top| top.finding.kind != Kind::Survivor);
        report.verdict = top.map_or(Verdict::Healthy, |top| top.finding.verdict());
        report.summary = match top {
            Some(top) => problem_summary(top, &report.devices),
            None => healthy_summary(&report.devices),
        };
        (!report.devices.is_empty()).then_some(report)
    }

    /// The device that the summary is about.
    pub fn main_device(&self) -> Option<&DeviceReport> {
        let top = self.findings.first().filter(|_| self.verdict != Verdict::Healthy);
        top.map_or_else(|| busiest(&self.devices), |top| device_of(top, &self.devices))
    }
}

fn busiest(devices: &[DeviceReport]) -> Option<&DeviceReport> {
    devices.iter().rev().max_by_key(|device| (device.steps, device.peak_allocated))
}

fn device_of<'a>(finding: &DeviceFinding, devices: &'a [DeviceReport]) -> Option<&'a DeviceReport> {
    devices.iter().find(|device| device.name == finding.device)
}

fn problem_summary(top: &DeviceFinding, devices: &[DeviceReport]) -> String {
    let error = device_of(top, devices).and_then(DeviceReport::fatal_error);
    let steps_left = top.finding.growth.as_ref().and_then(|growth| growth.steps_until_full);
    let outlook = match (error, steps_left) {
        (Some(error), _) => {
            format!(" Out of memory in step {}.", grouped(error.step))
        }
        (None, Some(steps)) => {
            format!(" Out of memory in about {}.", count(two_figures(steps), "step"))
        }
        (None, None) => String::new(),
    };
    format!("{} on {}. {}{outlook}", top.finding.verdict().title(), top.device, top.finding.summary)
}

fn healthy_summary(devices: &[DeviceReport]) -> String {
    let Some(device) = busiest(devices) else { return "Nothing was allocated.".into() };
    let judgement = match device.steps {
        _ if devices.iter().any(|device| !device.tracked) => {
            "Tracking failed, so a leak would not show".into()
        }
        0 => "No steps were found, so the run is too short to judge leaks".into(),
        steps if steps <= MIN_STEPS + 1 => {
            format!("{} is too short to judge leaks", count(steps, "step"))
        }
        steps => format!("No leak in {}", count(steps, "step")),
    };
    format!("HEALTHY on {}. {judgement}; peak {}.", device.name, size(device.peak_allocated))
}
