//! What tells one rank's story from another's.

use crate::diagnose::{Line, Verdict};
use crate::report::Report;

#[derive(Clone, Debug, PartialEq)]
pub struct Digest {
    pub host: String,
    pub pid: u32,
    pub rank: Option<u32>,
    pub running: bool,
    pub written: Option<f64>,
    pub verdict: Verdict,
    /// The verdict, and the kinds of the other findings.
    pub kinds: Vec<Verdict>,
    pub line: Option<Line>,
    pub bytes_per_step: Option<f64>,
    pub peak: u64,
    pub steps: u64,
    /// The time and the step of the first error that it did not get over.
    pub failure: Option<(Option<f64>, u64)>,
}

impl Digest {
    pub fn of(report: &Report) -> Self {
        let findings = report.findings.iter().map(|entry| &entry.finding);
        let top = findings.clone().next().filter(|_| report.verdict != Verdict::Healthy);
        let mut kinds = vec![report.verdict];
        for kind in findings.map(|finding| finding.verdict()) {
            kinds.extend((kind != Verdict::Healthy && !kinds.contains(&kind)).then_some(kind));
        }
        let errors = report.devices.iter().filter_map(|device| device.fatal_error());
        let first = errors.min_by(|a, b| a.time.unwrap_or(0.0).total_cmp(&b.time.unwrap_or(0.0)));
        let placed = top.filter(|_| report.verdict != Verdict::Outside);
        Self {
            host: report.process.host.clone(),
            pid: report.process.pid,
            rank: report.process.rank,
            running: report.running,
            written: report.written,
            verdict: report.verdict,
            kinds,
            line: placed.and_then(|top| top.stack.own_line()).cloned(),
            bytes_per_step: top.and_then(|top| top.bytes_per_step),
            peak: report.main_device().map_or(0, |device| device.peak_allocated),
            steps: report.main_device().map_or(0, |device| device.steps),
            failure: first.map(|error| (error.time, error.step)),
        }
    }
}
