//! What the text and the page both say about a report, worked out once from its fields.
//!
//! A report may come from a damaged file, so nothing here trusts its numbers or its indices.

pub mod places;
pub mod sites;

use crate::diagnose::{CardLedger, Finding, Kind, Line, Purpose, Stack, Verdict};
use crate::report::{DeviceFinding, DeviceReport, Report};
use crate::units::{count, grouped, size, total};
use std::collections::BTreeMap;

/// Stands where a line of code would be named.
pub const NO_STACK: &str = "code with no Python stack";
const MAX_CALLERS: usize = 2;

/// The finding behind the verdict, unless that is healthy, and the other problems.
pub fn problems(report: &Report) -> (Option<&DeviceFinding>, Vec<&DeviceFinding>) {
    let mut all = report.problems();
    (if report.verdict == Verdict::Healthy { None } else { all.next() }, all.collect())
}

/// How a finding's line of code relates to it, as the label before that line. Memory outside the
/// allocator has no line.
pub fn line_label(finding: &Finding) -> Option<&'static str> {
    use Verdict::*;
    match finding.verdict() {
        Outside => None,
        Capacity => Some("most is from"),
        Fragmentation => Some("pinned by"),
        Leak | Garbage | Spike | StreamCache | Pending | Healthy => Some("allocated at"),
    }
}

/// The user's lines that called the stack's own line, then the library function that it called.
/// Each has its label.
pub fn route(stack: &Stack) -> impl Iterator<Item = (&'static str, &Line)> {
    let own = stack.own_line().map(|own| (&own.file, own.line));
    let callers = stack.0.iter().filter(move |it| !it.library && Some((&it.file, it.line)) != own);
    let callers = callers.take(MAX_CALLERS).map(|line| ("called from", line));
    callers.chain(through(stack).map(|line| ("through", line)))
}

/// The library's innermost public function, if the user's own code called the library.
pub fn through(stack: &Stack) -> Option<&Line> {
    let own = stack.0.iter().position(|line| !line.library)?;
    stack.0[..own].iter().find(|line| !line.function.starts_with('_'))
}

/// `1.0 MiB in 3 blocks, 7 steps old on average`, for a finding whose blocks have an age.
pub fn holds(finding: &Finding) -> Option<String> {
    let steps = count(finding.age?.mean_steps.round() as u64, "step");
    let (bytes, blocks) = (size(finding.bytes), count(finding.blocks, "block"));
    Some(format!("{bytes} in {blocks}, {steps} old on average"))
}

/// `40.0 MiB parameters, 1.0 MiB gradients`: what outlives steps and does no harm.
pub fn steady(report: &Report, device: &DeviceReport) -> Option<String> {
    let mut bytes = BTreeMap::<Purpose, u64>::new();
    let here = report.findings.iter().filter(|entry| entry.device == device.name);
    for DeviceFinding { finding, .. } in here.filter(|it| it.finding.kind == Kind::Survivor) {
        let sum = bytes.entry(finding.purpose).or_default();
        *sum = total([*sum, finding.bytes]);
    }
    let parts = bytes.iter().map(|(purpose, &bytes)| format!("{} {}", size(bytes), purpose.name()));
    parts.reduce(|all, part| format!("{all}, {part}"))
}

/// `2 out-of-memory errors`, if the job went on after any.
pub fn recovered(device: &DeviceReport) -> Option<String> {
    let errors = device.error_count.saturating_sub(device.fatal_error().is_some().into());
    (errors > 0).then(|| count(errors, "out-of-memory error"))
}

/// `120 train`, for each phase.
pub fn phases(device: &DeviceReport) -> impl Iterator<Item = String> {
    device.phases.iter().map(|phase| format!("{} {}", grouped(phase.steps), phase.name))
}

/// The bytes and the name of each part of a card.
pub fn card_parts(card: &CardLedger) -> [(u64, &'static str); 6] {
    [
        (card.live, "live"),
        (card.pending, "pending"),
        (card.cached, "cached"),
        (card.graph_pools, "graph pools"),
        (card.outside, "outside PyTorch"),
        (card.free, "free"),
    ]
}
