//! Diagnosing a snapshot: replaying each device, and adding notes on what the file cannot show.

use super::callers::Callers;
use super::contents::{Contents, OWN_KEY};
use super::replay::SnapshotReplayer;
use super::requests::Requests;
use super::start::Start;
use super::values::{Value, Values};
use super::{SnapshotError, steps};
use crate::device::DeviceName;
use crate::diagnose::Verdict;
use crate::pool::{Action, TieBreak};
use crate::replay::{ReplayDevice, report_of};
use crate::report::{DeviceReport, FORMAT, Origin, Report};
use crate::trace::Room;
use crate::units::{GIB, size};
use std::path::Path;

/// Stranded memory is weighed against a card of at least this size, where the file gives none.
const MIN_CARD: u64 = 8 * GIB;

const NO_HOLDERS: &str = "A snapshot cannot show what holds a tensor, or tell garbage from a leak. For that, run the job with PYTORCH_CUDA_ALLOC_CONF=backend:vramscope.";
const NO_HISTORY: &str = "The snapshot has no history, so it cannot show growth or an out-of-memory error. Call torch.cuda.memory._record_memory_history() before the job starts.";
const CONTRADICTORY: &str = "The history leaves out allocations or frees, as with skip_actions, so only the final state is used.";
const STARTS_LATE: &str = "The history starts in mid-run and cannot show what came before. Steps count from its start, and older blocks may have no stack.";
const NO_STACKS: &str = "The history has no Python stacks, so it cannot show which line allocated, and a small leak can hide among other blocks.";
const NO_CELL_NUMBERS: &str = "A snapshot does not give the numbers of a notebook's cells. For those, read it with vramscope.report(path) in the kernel that wrote it.";
const BY_ANNOTATIONS: &str =
    "Steps were found from the annotations of the optimizer or the profiler.";
const BY_SIZES: &str = "Steps were found from the order of the sizes.";
const NO_CARD: &str =
    "A snapshot does not give the card's size, so it cannot show when a leak would fill it.";
const CAPPED: &str = "The card had room for a request that failed, so a memory fraction probably refused it. The limit is taken to be the most that the job had reserved.";
const EXPORTED: &str =
    "This snapshot was exported by vramscope, and carries the report that it was made with.";

/// The report that a snapshot exported by vramscope carries, unless its format is too new. It is
/// preferred to a new diagnosis, since it says more than PyTorch's format can.
fn carried(top: Value, values: &Values) -> Option<Report> {
    let report: Report = serde_json::from_str(values.text(values.field(top, OWN_KEY)?)?).ok()?;
    let mut report = Report { origin: Origin::Snapshot, running: false, ..report };
    report.notes.retain(|note| note != EXPORTED);
    report.notes.push(EXPORTED.into());
    Some(report).filter(|report| report.format <= FORMAT)
}

/// Makes the report of the snapshot whose unpickled value is `top`. `path` only gives it a name.
pub fn diagnose(path: &Path, top: Value, values: &Values) -> Result<Report, SnapshotError> {
    let Contents { devices, policy } = Contents::of(top, values)?;
    if let Some(report) = carried(top, values) {
        return Ok(report);
    }
    let (mut callers, times) = (Callers::new(values), steps::annotated_times(top, values));
    let (mut reports, mut notes) = (Vec::new(), Vec::<String>::new());
    let mut note = |text: &str, applies: bool| {
        if applies && !notes.iter().any(|known| known == text) {
            notes.push(text.into());
        }
    };
    let mut has_history = false;
    for (&index, device) in &devices {
        let start = Start::of(device, values);
        let entries = || start.history.iter().map(|&at| &values.entries[at as usize]);
        // With enabled="state", PyTorch keeps one entry.
        let is_recorded =
            start.history.len() > 1 || start.blocks.is_empty() && !start.history.is_empty();
        let mut requests = entries().filter(|entry| entry.action == Action::Allocate).peekable();
        let lacks_stacks =
            requests.peek().is_some() && !requests.any(|it| callers.has_python(it.stack));
        let mut marks = Vec::new();
        if lacks_stacks {
            note(NO_STACKS, true);
            marks = steps::by_times(entries(), times.get(&index.into()).map_or(&[], |it| it));
            note(BY_ANNOTATIONS, !marks.is_empty());
            if marks.is_empty() {
                marks = steps::by_sizes(entries());
                note(BY_SIZES, !marks.is_empty());
            }
        }
        let requests = Requests::of(&start, values, &mut callers);
        let mut replayer = SnapshotReplayer {
            target: ReplayDevice::new(
                DeviceName::Cuda(index),
                policy.clone(),
                TieBreak::LowestAddress,
            ),
            values,
            calls: &callers.calls,
            requests,
            start: &start,
            is_expandable: device.is_expandable,
            state: Default::default(),
        };
        replayer.replay(&marks)?;
        let mut report = device_report(&mut replayer.target);
        (report.error_count, report.manual_steps) = (replayer.state.errors as u64, false);
        // The tracker sees the peak only when a block is allocated, and there may be none.
        report.peak_reserved = report.peak_reserved.max(replayer.state.peak_reserved);
        has_history |= is_recorded || start.is_contradictory;
        note(CONTRADICTORY, start.is_contradictory);
        note(STARTS_LATE, is_recorded && replayer.target.starts_late);
        note(CAPPED, replayer.state.was_capped);
        match report.errors.last().map(|error| error.failure.card.total) {
            Some(total) => note(
                &format!(
                    "A snapshot cannot show memory outside PyTorch's allocator. {} had {} for it; if the card is much larger, something else held the rest.",
                    report.name,
                    size(total)
                ),
                true,
            ),
            None => note(NO_CARD, is_recorded),
        }
        reports.push(report);
    }
    note(NO_HISTORY, !has_history);
    note(NO_CELL_NUMBERS, callers.has_unnumbered_cells());
    note(NO_HOLDERS, true);
    Ok(report_of(path, Origin::Snapshot, notes, reports))
}

/// The report of a replayed device. A job that did not fail can still have stranded memory, which
/// is judged against the card's size. So a healthy device whose card is unknown is judged again on
/// an assumed card, which the report does not show.
fn device_report(target: &mut ReplayDevice) -> DeviceReport {
    let unweighed = target.report();
    let verdict = |device: &DeviceReport| {
        Report::new(Default::default(), Vec::new(), vec![device.clone()]).verdict
    };
    if target.room.is_some() || verdict(&unweighed) != Verdict::Healthy {
        return unweighed;
    }
    target.room = Some(Room { total: unweighed.peak_reserved.max(MIN_CARD), ..Room::default() });
    let mut weighed = target.report();
    weighed.card = None;
    weighed
}
