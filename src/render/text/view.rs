//! A run as `vramscope report` and `vramscope watch` show it: one process in full, and the others
//! in groups.

use super::ranks::Ranks;
use super::sheet::{Sheet, Style, portable_json};
use super::{answer, chart, details, top};
use crate::load::{Fault, Life, Loaded, Member, Progress, Run, RunReader};
use crate::report::{Origin, Report};
use crate::units::{count, grouped, size};
use std::sync::Arc;

const MAX_NOTES: usize = 20;
const MAX_DEVICES: usize = 16;

/// A run, together with the whole report of the one process that is shown.
pub struct View {
    /// A digest of every process, and the files that could not be read.
    pub run: Run,
    /// How the processes are grouped, and which is shown.
    pub ranks: Ranks,
    loaded: Arc<Loaded>,
}

impl View {
    /// Chooses the process to show and gets its whole report from `reader`, which can fail.
    pub fn new(run: Run, reader: &mut RunReader, progress: Progress) -> Result<Self, Fault> {
        let ranks = Ranks::of(&run);
        Ok(Self { loaded: reader.whole(&run.members[ranks.shown].path, progress)?, run, ranks })
    }

    /// The report of the process that is shown.
    pub fn report(&self) -> &Report {
        &self.loaded.report
    }

    /// The process that is shown in full.
    pub fn shown(&self) -> &Member {
        &self.run.members[self.ranks.shown]
    }

    /// Whether the run has more than one file, counting unreadable ones.
    fn is_merged(&self) -> bool {
        self.run.members.len() + self.run.faults.len() > 1
    }

    /// The head of the report alone: the verdict and its fix, the state of a job that has not
    /// exited, and the groups of ranks.
    pub fn answer(&self, style: Style) -> Sheet {
        let mut tags = match self.is_merged() {
            true => self.ranks.tags(&self.run),
            false => Vec::from_iter(self.shown().rank.map(|rank| format!("rank {rank}"))),
        };
        tags.extend(self.shown().life.word().map(String::from));
        let mut sheet = Sheet::new(style);
        answer::write(&mut sheet, self.report(), &tags);
        self.state().iter().for_each(|state| sheet.row("state", state));
        if self.is_merged() {
            sheet.gap();
            self.ranks.rows(&self.run).iter().for_each(|(label, text)| sheet.row(label, text));
            sheet.gap();
        }
        sheet
    }

    /// The full report: the answer, the details, the chart, the top sites and the notes.
    pub fn text(&self, style: Style) -> Sheet {
        let (mut sheet, report) = (self.answer(style), self.report());
        details::write(&mut sheet, report);
        if let Some(device) = report.main_device() {
            chart::write(&mut sheet, device);
            top::write(&mut sheet, report, device);
        }
        sheet.gap();
        if let ([_, _, ..], Some(main)) = (&report.devices[..], report.main_device()) {
            let devices = report.devices.iter().take(MAX_DEVICES);
            let peaks = devices.map(|it| format!("{} {}", it.name, size(it.peak_allocated)));
            let (peaks, main) = (Vec::from_iter(peaks).join(", "), &main.name);
            sheet.row(
                "devices",
                &format!("peaks: {peaks}. This is {main}; --device picks another."),
            );
        }
        if self.run.members.len() > 1 && !self.run.has_ranks() {
            sheet.row("processes", "--process picks another, by its id or its folder's name.");
        }
        report.notes.iter().take(MAX_NOTES).for_each(|note| sheet.row("note", note));
        if self.run.runs > 1 {
            sheet.row("run", &format!("the latest of {}", grouped(self.run.runs as u64)));
        }
        let label = match (report.origin, &self.loaded.json) {
            (Origin::Trace, None) => "trace",
            (Origin::Snapshot, None) => "snapshot",
            _ => "report",
        };
        sheet.path_row(label, &self.shown().path);
        sheet
    }

    /// One frame of `watch` for a terminal of `lines` lines. The changing figures come early, and
    /// the chart is left out unless it fits whole. The caller cuts off any excess lines.
    pub fn screen(&self, style: Style, lines: usize) -> Sheet {
        let (mut sheet, report) = (self.answer(style), self.report());
        sheet.row("now", &self.status());
        if let Some(device) = report.main_device() {
            if sheet.height() + chart::LINES <= lines {
                chart::write(&mut sheet, device);
            }
            top::write(&mut sheet, report, device);
        }
        sheet
    }

    /// A key that changes with the verdicts, their lines, the failures or the kind of holder, but
    /// not with the figures. `watch` uses it to decide when to print the answer again.
    pub fn signature(&self) -> String {
        let groups =
            self.ranks.groups.iter().map(|group| &self.run.members[group.members[0]].digest);
        let mut signatures = Vec::from_iter(
            groups.map(|it| format!("{:?}", (it.verdict, &it.line, it.failure.is_some()))),
        );
        signatures.sort();
        signatures.dedup();
        let holder =
            self.report().problems().next().and_then(|it| Some(it.finding.holder.as_ref()?.kind));
        format!("{signatures:?} {holder:?}")
    }

    fn state(&self) -> Option<String> {
        self.run.state_of(self.shown())
    }

    /// One line on how far the job is.
    pub fn status(&self) -> String {
        let (report, members) = (self.report(), &self.run.members);
        let mut parts = vec![report.title().to_owned()];
        if let Some(device) = report.main_device() {
            parts.push(format!("step {}", grouped(device.steps)));
            parts.extend(device.timeline.last().map(|row| {
                format!("{} live, {} reserved", size(row.usage.allocated), size(row.usage.reserved))
            }));
        }
        if members.len() > 1 {
            let running = members.iter().filter(|member| member.life == Life::Running).count();
            parts.push(format!("{running} of {} running", members.len()));
        }
        parts.join(", ")
    }

    /// Sentences for the HTML page about what one report cannot know: the other ranks, and whether
    /// the job still runs.
    pub fn preface(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if self.is_merged() {
            lines.push(format!("This page shows: {}.", self.ranks.tags(&self.run).join("; ")));
            let rows = self.ranks.rows(&self.run).into_iter();
            lines.extend(rows.map(|(label, text)| match label.is_empty() {
                true => text,
                false => format!("{label} \u{2014} {text}"),
            }));
        }
        lines.extend(self.state());
        lines
    }

    /// The shown report as JSON, in the file's own text if it was read from JSON. A run of several
    /// files adds the field `ranks`.
    pub fn json(&self) -> String {
        let own = || serde_json::to_string_pretty(self.report()).unwrap_or_default();
        let json = portable_json(&self.loaded.json.clone().unwrap_or_else(own));
        match json.strip_suffix('}').filter(|_| self.is_merged()) {
            Some(fields) => {
                let ranks = portable_json(&format!("{:#}", self.ranks.json(&self.run)));
                format!("{},\n  \"ranks\": {}\n}}", fields.trim_end(), ranks.replace('\n', "\n  "))
            }
            None => json,
        }
    }
}

impl Run {
    /// Explains why a process's report is not the final one, and how old it is. `None` if it exited.
    pub(in crate::render) fn state_of(&self, member: &Member) -> Option<String> {
        let Member { life, digest, .. } = member;
        let age = digest.written.map(|written| format!(", {} ago", duration(self.now - written)));
        let last = format!("from step {}{}", grouped(digest.steps), age.unwrap_or_default());
        match life {
            Life::Ended => None,
            Life::Running => Some(format!("The job is still running. This report is {last}.")),
            Life::Killed => Some(format!(
                "The job was killed, crashed or called os._exit: process {} is gone, and wrote no \
                 final report. This one is {last}.",
                digest.pid
            )),
            Life::Silent => Some(format!(
                "The job on {} was killed or is idle: it wrote no final report, and its latest is \
                 {last}.",
                digest.host
            )),
        }
    }
}

/// Words such as `3 hours`, in the largest unit that gives at least 2, or else in seconds.
fn duration(seconds: f64) -> String {
    let seconds = seconds as u64;
    let units = [(86_400, "day"), (3600, "hour"), (60, "minute")];
    let (unit, name) =
        units.into_iter().find(|(unit, _)| seconds >= 2 * unit).unwrap_or((1, "second"));
    count(seconds / unit, name)
}
