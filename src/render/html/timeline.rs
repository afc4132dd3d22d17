//! The data of the page's timeline: memory by step, marks for errors, rescues and near misses, and
//! a linear projection of when the leaks will fill the card.

use super::markup::{Html, exact, for_script, html};
use super::parts::{Page, Section, name};
use crate::diagnose::{CardLedger, Failure, Finding};
use crate::report::{DeviceReport, Origin, TimelineRow};
use crate::units::{count, grouped, size, two_figures};
use serde::Serialize;

/// The most phase names that a chart carries.
const MAX_PHASES: usize = 64;

/// A labelled point on the chart.
#[derive(Serialize)]
struct Mark {
    /// `fatal`, `recovered`, `rescued`, `miss` (a near miss) or `full` (the end of the projection).
    kind: &'static str,
    step: u64,
    bytes: u64,
    /// For a refused request, the bytes that were live. It reaches from there up to `bytes`.
    live: Option<u64>,
    text: String,
}

/// The step that a fatal error cut short.
#[derive(Serialize)]
struct Ending {
    step: u64,
    peak: u64,
    reserved: u64,
    /// False if the report tells only what was in use at the error, which the peak may have exceeded.
    is_exact: bool,
}

impl Ending {
    fn of(device: &DeviceReport, error: &Failure) -> Self {
        // A peak that no row has was reached in this step.
        let beyond = |peak: u64, of: fn(&TimelineRow) -> u64| {
            device.timeline.iter().all(|row| of(row) < peak).then_some(peak)
        };
        let (peak, reserved) = match &device.failed_step {
            Some(step) => (Some(step.peak_allocated), Some(step.peak_reserved)),
            None => (
                beyond(device.peak_allocated, |row| row.peak_allocated),
                beyond(device.peak_reserved, |row| row.peak_reserved),
            ),
        };
        Self {
            step: exact(error.step),
            peak: exact(peak.unwrap_or(0).max(error.card.live)),
            reserved: exact(reserved.unwrap_or(0).max(error.card.reserved())),
            is_exact: peak.is_some(),
        }
    }
}

/// The data that `assets/timeline.js` reads. The first seven fields have an item for each point.
#[derive(Default, Serialize)]
struct Chart {
    step: Vec<u64>,
    /// The bytes that were live at the end of the step.
    floor: Vec<u64>,
    peak: Vec<u64>,
    reserved: Vec<u64>,
    gaps: Vec<u64>,
    epoch: Vec<u64>,
    /// An index into `phases`. It is out of range for a phase that `MAX_PHASES` left out.
    phase: Vec<usize>,
    phases: Vec<String>,
    /// The most that the allocator could reserve on this card, if that is known.
    room: Option<u64>,
    marks: Vec<Mark>,
    ending: Option<Ending>,
    /// The step and bytes at each end of the line that projects the leaks.
    projection: Option<[[u64; 2]; 2]>,
}

impl Chart {
    /// Sorts the rows by step, and downsamples them to `most` points or fewer. A point keeps the
    /// highest peaks of its rows, and the other figures of the last.
    fn new(timeline: &[TimelineRow], most: usize) -> Self {
        let mut rows: Vec<_> = timeline.iter().collect();
        rows.sort_by_key(|row| row.step);
        rows.dedup_by_key(|row| exact(row.step));
        let (mut chart, mut phases) = (Self::default(), Vec::new());
        for rows in rows.chunks(rows.len().div_ceil(most).max(1)) {
            let last = rows[rows.len() - 1];
            let highest =
                |of: fn(&&TimelineRow) -> u64| exact(rows.iter().map(of).fold(0, u64::max));
            chart.step.push(exact(last.step));
            chart.floor.push(exact(last.usage.allocated));
            chart.peak.push(highest(|row| row.peak_allocated));
            chart.reserved.push(highest(|row| row.peak_reserved.max(row.usage.reserved)));
            chart.gaps.push(exact(last.usage.gaps));
            chart.epoch.push(exact(last.epoch));
            let known = phases.iter().position(|&phase| phase == &last.phase);
            chart.phase.push(known.unwrap_or(phases.len()));
            if known.is_none() && phases.len() < MAX_PHASES {
                phases.push(&last.phase);
                chart.phases.push(for_script(&last.phase));
            }
        }
        chart
    }

    fn mark(&mut self, kind: &'static str, step: u64, bytes: u64, text: String) {
        self.marks.push(Mark { kind, step: exact(step), bytes: exact(bytes), live: None, text });
    }

    /// Marks a refused request, as a bar on top of the bytes that were live.
    fn add_request(&mut self, kind: &'static str, error: &Failure) {
        let (live, cause) = (error.card.live, name(error.verdict).to_lowercase());
        let (asked, held) = (size(error.requested), size(live));
        self.marks.push(Mark {
            kind,
            step: exact(error.step),
            bytes: exact(live.saturating_add(error.requested)),
            live: Some(exact(live)),
            text: format!("{asked} refused with {held} live ({cause}, {kind})"),
        });
    }

    /// Marks up to `most` of the latest errors, and as many rescues and near misses.
    fn add_errors(&mut self, device: &DeviceReport, most: usize) {
        for entry in device.errors.iter().rev().take(most) {
            self.add_request(if entry.recovered { "recovered" } else { "fatal" }, &entry.failure);
        }
        for rescue in device.rescues.iter().rev().take(most) {
            self.add_request("rescued", &rescue.failure);
        }
        for outlier in device.near_misses.iter().filter_map(|miss| miss.outlier).take(most) {
            let row = self.step.partition_point(|&step| step < outlier.step);
            let peak = self.peak.get(row).copied().unwrap_or(outlier.size);
            let text = format!("near miss: a block of {}", size(outlier.size));
            self.mark("miss", outlier.step, peak, text);
        }
    }

    /// Draws the projection: a line that rises at the rate of all the device's leaks together, and
    /// reaches `room` at the step that the findings forecast. `None` if it cannot be drawn.
    fn project(&mut self, problems: &[&Finding]) -> Option<()> {
        let steps =
            problems.iter().find_map(|finding| finding.growth.as_ref()?.steps_until_full)?;
        let rate: f64 = problems.iter().filter_map(|finding| finding.bytes_per_step).sum();
        let (&now, room) = (self.step.last()?, self.room?);
        let start = room.saturating_sub((rate * steps as f64) as u64);
        let end = now + exact(steps.max(1));
        self.projection = Some([[now, start], [end, room]]);
        let text = format!("out of memory in about {}", count(two_figures(steps), "step"));
        self.mark("full", end, room, text);
        Some(())
    }
}

/// The timeline of a device whose findings are `problems`, or the reason why it has none.
pub fn section(page: Page, device: &DeviceReport, problems: &[&Finding]) -> Section {
    let mut chart = Chart::new(&device.timeline, page.detail.most(4096));
    let Some(&last) = chart.step.last() else {
        return Err(match page.report.origin {
            _ if !device.tracked => "Tracking failed on this device, so there is no timeline.",
            Origin::Snapshot => "The snapshot shows no steps, so there is no timeline.",
            _ => "No step had ended, so there is no timeline.",
        });
    };
    let card = device.fatal_error().map(|error| &error.card).or(device.card.as_ref());
    chart.room = card.map(CardLedger::room).filter(|&room| room > 0).map(exact);
    chart.add_errors(device, page.detail.most_of_vital(32));
    chart.ending = device.fatal_error().map(|error| Ending::of(device, error));
    chart.project(problems);
    let stride = ((last - chart.step[0]) as f64 / (chart.step.len() - 1).max(1) as f64).round();
    let thinned = (stride > 1.0).then(|| {
        format!(
            " A point stands for about {} steps, and keeps their highest peak.",
            grouped(stride as u64)
        )
    });
    Ok(html!(include_str!("assets/timeline.html"), thinned, Html::data(&chart)))
}
