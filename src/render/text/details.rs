//! The rows of a text report that follow the answer: other findings, and how the job ran.

use super::sheet::Sheet;
use crate::render::facts;
use crate::report::{DeviceFinding, DeviceReport, Report};
use crate::units::{count, size};

const MAX_OTHER_PROBLEMS: usize = 3;

/// Appends more about the verdict's finding, then the other problems, then the main device's rows.
pub(super) fn write(sheet: &mut Sheet, report: &Report) {
    let (reason, others) = facts::problems(report);
    if let Some(DeviceFinding { finding, .. }) = reason {
        let route = facts::route(&finding.stack).filter(|_| facts::line_label(finding).is_some());
        route.for_each(|(label, line)| sheet.row(label, &line.to_string()));
        facts::holds(finding).inspect(|text| sheet.row("holds", text));
    }
    for DeviceFinding { device, finding } in others.iter().take(MAX_OTHER_PROBLEMS) {
        let (kind, place) = (finding.verdict().title().to_lowercase(), finding.stack.at());
        sheet.row("also", &format!("{kind} on {device}{place}: {}", finding.summary));
    }
    if let more @ 1.. = others.len().saturating_sub(MAX_OTHER_PROBLEMS) {
        sheet.row("", &format!("and {more} more"));
    }
    if let Some(device) = report.main_device() {
        facts::steady(report, device).inspect(|text| sheet.row("steady", text));
        course(sheet, device);
        ending(sheet, device);
    }
}

/// Appends how the job ran: its steps, its latest near miss and the errors that it recovered from.
fn course(sheet: &mut Sheet, device: &DeviceReport) {
    if device.steps > 0 {
        let phases = format!(" ({})", Vec::from_iter(facts::phases(device)).join(", "));
        let phases = if device.phases.is_empty() { "" } else { &phases };
        let (steps, epochs) = (count(device.steps, "step"), count(device.epochs, "epoch"));
        sheet.row("ran", &format!("{steps}{phases} in {epochs}"));
    }
    if let Some(miss) = device.near_misses.last() {
        sheet.row("near miss", &format!("{}: {}", miss.stack.at().trim_start(), miss.summary));
    }
    facts::recovered(device).inspect(|text| sheet.row("got over", text));
}

/// Appends the fatal request and the card at that moment, or else the peaks and the last step.
fn ending(sheet: &mut Sheet, device: &DeviceReport) {
    if let Some(error) = device.fatal_error() {
        sheet.row("failed", &format!("asking for {}{}", size(error.requested), error.stack.at()));
        let parts = sum(&facts::card_parts(&error.card));
        return sheet.row("card", &format!("{} = {parts}", size(error.card.total)));
    }
    let (allocated, reserved) = (size(device.peak_allocated), size(device.peak_reserved));
    sheet.row("peak", &format!("{allocated} allocated, {reserved} reserved"));
    if let Some(usage) = device.timeline.last().map(|row| row.usage) {
        let in_use = usage.allocated.saturating_add(usage.pending).saturating_sub(usage.rounding);
        let parts = sum(&[
            (in_use, "in use"),
            (usage.rounding, "rounding"),
            (usage.gaps, "gaps"),
            (usage.idle_segments, "idle"),
        ]);
        let (reserved, largest) = (size(usage.reserved), size(usage.largest_free_block));
        let text = format!("{reserved} reserved = {parts}; largest free block {largest}");
        sheet.row("last step", &text);
    }
}

/// Writes `1.0 GiB live + 2.0 MiB cached`. Parts of 0 bytes are left out, except the first.
fn sum(parts: &[(u64, &str)]) -> String {
    let parts = parts.iter().enumerate().filter(|&(at, &(bytes, _))| at == 0 || bytes > 0);
    Vec::from_iter(parts.map(|(_, &(bytes, name))| format!("{} {name}", size(bytes)))).join(" + ")
}
