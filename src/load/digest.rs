//! The few facts of a report by which the ranks of a run are compared and grouped.

use crate::diagnose::{Line, Verdict};
use crate::report::{NOT_JUDGED, Report, is_long_enough};

/// A summary of one process's report, small enough to keep for every rank.
#[derive(Clone, Debug, PartialEq)]
pub struct Digest {
    /// The name of the machine that the process ran on.
    pub host: String,
    /// Its process id on that machine.
    pub pid: u32,
    /// The rank that the report states.
    pub rank: Option<u32>,
    /// Whether the process had yet to exit when it wrote the report.
    pub running: bool,
    /// When a running job wrote the report, in seconds since 1970.
    pub written: Option<f64>,
    /// The report's verdict.
    pub verdict: Verdict,
    /// The verdict, then each other kind of problem among the findings, once.
    pub kinds: Vec<Verdict>,
    /// The own line of the finding behind the verdict. Healthy and `outside` verdicts have none.
    pub line: Option<Line>,
    /// The rate of the leak behind the verdict, if there is one.
    pub bytes_per_step: Option<f64>,
    /// The most bytes that were live at once on the report's main device.
    pub peak: u64,
    /// The number of steps on that device.
    pub steps: u64,
    /// The time, if known, and the step of the earliest error that the job did not recover from.
    pub failure: Option<(Option<f64>, u64)>,
}

impl Digest {
    /// The verdict's title, unless the run is too short to be called healthy.
    pub(crate) fn title(&self) -> &'static str {
        let is_unjudged = self.verdict == Verdict::Healthy && !is_long_enough(self.steps);
        if is_unjudged { NOT_JUDGED } else { self.verdict.title() }
    }

    /// Summarises `report`.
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
