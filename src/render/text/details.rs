//! The rows after the answer: other findings, and how the job ran.

use super::answer;
use super::sheet::Sheet;
use crate::diagnose::{CardLedger, Kind, Purpose};
use crate::report::{DeviceReport, Report};
use crate::units::{count, grouped, size};
use std::collections::BTreeMap;

const MAX_OTHER_PROBLEMS: usize = 3;

pub(super) fn write(sheet: &mut Sheet, report: &Report) {
    let mut problems = report.findings.iter().filter(|entry| entry.finding.kind != Kind::Survivor);
    if let Some(top) = problems.next() {
        answer::more(sheet, &top.finding);
    }
    for other in problems.by_ref().take(MAX_OTHER_PROBLEMS) {
        let (finding, device) = (&other.finding, &other.device);
        let (kind, place) = (finding.verdict().title().to_lowercase(), finding.stack.at());
        sheet.row("also", &format!("{kind} on {device}{place}: {}", finding.summary));
    }
    if let more @ 1.. = problems.count() {
        sheet.row("", &format!("and {more} more"));
    }
    if let Some(device) = report.main_device() {
        residents(sheet, report, device);
        course(sheet, device);
        ending(sheet, device);
    }
}

fn residents(sheet: &mut Sheet, report: &Report, device: &DeviceReport) {
    let mut bytes = BTreeMap::<Purpose, u64>::new();
    for entry in report.findings.iter().filter(|entry| entry.device == device.name) {
        if entry.finding.kind == Kind::Survivor {
            let sum = bytes.entry(entry.finding.purpose).or_default();
            *sum = sum.saturating_add(entry.finding.bytes);
        }
    }
    let parts = bytes.iter().map(|(purpose, &bytes)| format!("{} {}", size(bytes), purpose.name()));
    if !bytes.is_empty() {
        sheet.row("steady", &Vec::from_iter(parts).join(", "));
    }
}

fn course(sheet: &mut Sheet, device: &DeviceReport) {
    if device.steps > 0 {
        let phases = device.phases.iter().map(|it| format!("{} {}", grouped(it.steps), it.name));
        let phases = format!(" ({})", Vec::from_iter(phases).join(", "));
        let phases = if device.phases.is_empty() { "" } else { &phases };
        let (steps, epochs) = (count(device.steps, "step"), count(device.epochs, "epoch"));
        sheet.row("ran", &format!("{steps}{phases} in {epochs}"));
    }
    if let Some(miss) = device.near_misses.last() {
        sheet.row("near miss", &format!("{}: {}", miss.stack.at().trim_start(), miss.summary));
    }
    let recovered = device.error_count.saturating_sub(device.fatal_error().is_some().into());
    if recovered > 0 {
        sheet.row("got over", &count(recovered, "out-of-memory error"));
    }
}

fn ending(sheet: &mut Sheet, device: &DeviceReport) {
    if let Some(error) = device.fatal_error() {
        sheet.row("failed", &format!("asking for {}{}", size(error.requested), error.stack.at()));
        return sheet.row("card", &card(&error.card));
    }
    let (allocated, reserved) = (size(device.peak_allocated), size(device.peak_reserved));
    sheet.row("peak", &format!("{allocated} allocated, {reserved} reserved"));
    if let Some(usage) = device.timeline.last().map(|row| row.usage) {
        let parts = sum(&[
            (
                usage.allocated.saturating_add(usage.pending).saturating_sub(usage.rounding),
                "in use",
            ),
            (usage.rounding, "rounding"),
            (usage.gaps, "gaps"),
            (usage.idle_segments, "idle"),
        ]);
        let (reserved, largest) = (size(usage.reserved), size(usage.largest_free_block));
        let text = format!("{reserved} reserved = {parts}; largest free block {largest}");
        sheet.row("last step", &text);
    }
}

fn sum(parts: &[(u64, &str)]) -> String {
    let parts = parts.iter().enumerate().filter(|&(at, &(bytes, _))| at == 0 || bytes > 0);
    Vec::from_iter(parts.map(|(_, &(bytes, name))| format!("{} {name}", size(bytes)))).join(" + ")
}

fn card(card: &CardLedger) -> String {
    let parts = [
        (card.live, "live"),
        (card.pending, "pending"),
        (card.cached, "cached"),
        (card.graph_pools, "graph pools"),
        (card.outside, "outside PyTorch"),
        (card.free, "free"),
    ];
    format!("{} = {}", size(card.total), sum(&parts))
}
