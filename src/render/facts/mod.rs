//! The facts that the text report and the HTML page both state, derived in one place so that the
//! two agree.
//!
//! A report may come from a damaged file, so nothing here trusts its numbers or its indices.

pub mod census;
pub mod inspection;
pub mod places;
pub mod sites;

use crate::diagnose::{CardLedger, Finding, Kind, Line, Purpose, RemedyKind, Stack, Verdict};
use crate::report::{DeviceFinding, DeviceReport, Report};
use crate::units::{count, grouped, size, total};
use std::collections::BTreeMap;

/// Shown in place of a line of code for an allocation that has no Python stack.
pub const NO_STACK: &str = "code with no Python stack";
/// A card is nearly full with less than one part in `FULL` free, and much of it is idle with more
/// than one part in `MUCH_IDLE` cached.
const FULL: u64 = 10;
const MUCH_IDLE: u64 = 4;

/// Splits a report's problems into the finding behind the verdict (`None` if the verdict is
/// healthy) and all the others.
pub fn problems(report: &Report) -> (Option<&DeviceFinding>, Vec<&DeviceFinding>) {
    let mut all = report.problems();
    (if report.verdict == Verdict::Healthy { None } else { all.next() }, all.collect())
}

/// The label that goes before a finding's line of code, such as `pinned by`. `None` for memory
/// outside the allocator, which has no line.
pub fn line_label(finding: &Finding) -> Option<&'static str> {
    use Verdict::*;
    match finding.verdict() {
        Outside => None,
        Capacity => Some(match finding.remedies.first().map(|it| it.kind) {
            Some(RemedyKind::NoGrad) => "recorded at",
            Some(RemedyKind::Release | RemedyKind::Chunk) => "allocated at",
            _ => "most is from",
        }),
        Fragmentation => Some("pinned by"),
        Leak | Garbage | Spike | StreamCache | Pending | Healthy => Some("allocated at"),
    }
}

/// The labelled lines around a stack's own line: first its nearest callers in the user's code, then
/// the library function that it called.
pub fn route(stack: &Stack) -> impl Iterator<Item = (&'static str, &Line)> {
    let callers = stack.callers().map(|line| ("called from", line));
    callers.chain(through(stack).map(|line| ("through", line)))
}

/// The innermost public function below the own line, or else the compiled code that ran there.
pub fn through(stack: &Stack) -> Option<&Line> {
    let marks = stack.landmarks();
    let mut called = stack.0[..marks.users.and(marks.own)?].iter();
    let compiled = called.clone().find(|line| crate::track::names::is_generated(&line.file));
    called.find(|line| line.view().is_public()).or(compiled)
}

/// Describes a finding's blocks, as in `1.0 MiB in 3 blocks, 7 steps old on average`. `None` if the
/// finding does not give their age.
pub fn holds(finding: &Finding) -> Option<String> {
    let steps = count(finding.age?.mean_steps.round() as u64, "step");
    let (bytes, blocks) = (size(finding.bytes), count(finding.blocks, "block"));
    Some(format!("{bytes} in {blocks}, {steps} old on average"))
}

/// Lists a device's harmless survivors by purpose, as in `40.0 MiB parameters, 1.0 MiB gradients`.
/// `None` if it has none, or has a census, which says more.
pub fn steady(report: &Report, device: &DeviceReport) -> Option<String> {
    device.census.is_none().then_some(())?;
    let mut bytes = BTreeMap::<Purpose, u64>::new();
    let here = report.findings.iter().filter(|entry| entry.device == device.name);
    for DeviceFinding { finding, .. } in here.filter(|it| it.finding.kind == Kind::Survivor) {
        let sum = bytes.entry(finding.purpose).or_default();
        *sum = total([*sum, finding.bytes]);
    }
    let parts = bytes.iter().map(|(purpose, &bytes)| format!("{} {}", size(bytes), purpose.name()));
    parts.reduce(|all, part| format!("{all}, {part}"))
}

/// Counts the errors that the job recovered from, as in `2 out-of-memory errors`. `None` if there
/// were none.
pub fn recovered(device: &DeviceReport) -> Option<String> {
    let errors = device.error_count.saturating_sub(device.fatal_error().is_some().into());
    (errors > 0).then(|| count(errors, "out-of-memory error"))
}

/// What each of the first and the latest rescue did, and then how many there were in all.
pub fn rescues(device: &DeviceReport) -> Vec<String> {
    let ends = device.rescues.iter().take(1).chain(device.rescues.iter().skip(1).next_back());
    let count = (device.rescue_count > 2).then(|| {
        format!("Those are the first and the latest of {}.", count(device.rescue_count, "rescue"))
    });
    ends.map(|it| it.account(&device.name)).chain(count).collect()
}

/// Words such as ` and 1.0 GiB of host memory` for the spilled bytes at an error, or else nothing.
pub fn beyond(card: &CardLedger) -> String {
    let spilled = Some(card.spilled()).filter(|&bytes| bytes > 0);
    spilled.map(|bytes| format!(" and {} of host memory", size(bytes))).unwrap_or_default()
}

/// Gives the number of steps and the name of each phase, as in `120 train`.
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

/// Writes `1.0 GiB live + 2.0 MiB cached`. Parts of 0 bytes are left out, except the first.
pub fn sum(parts: &[(u64, &str)]) -> String {
    let parts = parts.iter().enumerate().filter(|&(at, &(bytes, _))| at == 0 || bytes > 0);
    Vec::from_iter(parts.map(|(_, &(bytes, name))| format!("{} {name}", size(bytes)))).join(" + ")
}

/// One line on a device that the verdict is not about.
pub fn in_brief(device: &DeviceReport) -> String {
    let (allocated, reserved) = (size(device.peak_allocated), size(device.peak_reserved));
    let steps = count(device.steps, "step");
    format!("{}: peak {allocated} allocated, {reserved} reserved, in {steps}", device.name)
}

/// A warning if the card ends nearly full while much of it is idle cache. PyTorch would release that
/// for itself, but NCCL, cuBLAS and other processes fail instead.
pub fn idle_cache(device: &DeviceReport) -> Option<String> {
    let card = device
        .card
        .as_ref()
        .filter(|_| device.driver == "cuda" && device.fatal_error().is_none())?;
    (card.free < card.total / FULL && card.cached > card.total / MUCH_IDLE).then(|| {
        format!(
            "{} on {} is cached and unused, which leaves other libraries {}. If one of them fails for memory, call torch.cuda.empty_cache() before it.",
            size(card.cached),
            device.name,
            size(card.free),
        )
    })
}
