//! Diagnosing a trace: replaying it, and adding notes on what the file cannot show.

use super::ROOMY;
use super::device::{ReplayDevice, add_excerpts, report_of};
use super::replayer::{ERRORS_AT_EACH_END, TraceReplayer};
use crate::report::{Origin, Report};
use crate::trace::{Room, Sink, TraceError, feed, nothing_in_it, too_many_events};
use crate::util::unpack;
use std::path::Path;

/// Diagnoses the trace at `path`, and returns the report that the job would have written, as far as
/// the trace shows it. `progress` is called with the file's bytes read so far, and its size.
pub fn report(path: &Path, progress: &mut dyn FnMut(u64, u64)) -> Result<Report, TraceError> {
    let (mut report, _) = replay_trace(path, false, progress)?;
    add_excerpts(&mut report);
    Ok(report)
}

/// Replays the trace at `path`. Returns its report, without source lines, and the device as the
/// trace leaves it. With `logs`, the device's pool has a [`super::Log`].
pub fn replay_trace(
    path: &Path,
    logs: bool,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<(Report, ReplayDevice), TraceError> {
    let mut replayer = TraceReplayer::new(None, logs);
    let mut ending = feed(unpack::open(path, progress)?, &mut replayer)?;
    // Only the end shows which errors are the last and, with no notes, how much room the job had.
    // If either matters, the trace is replayed a second time.
    let room = ending.as_ref().ok().and_then(|ending| ending.out_of_memory_in);
    let room = room.filter(|total| (1..=ROOMY).contains(total) && !replayer.has_notes);
    if (room.is_some() || replayer.errors > ERRORS_AT_EACH_END) && path.is_file() {
        let errors = replayer.errors;
        replayer = TraceReplayer::new(room.map(|total| Room { total, ..Room::default() }), logs);
        replayer.errors_in_all = Some(errors);
        ending = feed(unpack::open(path, progress)?, &mut replayer)?;
    }
    let partial = if replayer.is_full() {
        Some(too_many_events())
    } else {
        ending.map_or_else(Some, |it| it.stopped)
    };
    replayer.begin_event();
    let mut device = replayer.target.report();
    device.error_count = replayer.errors;
    if replayer.allocations + device.error_count == 0 {
        return Err(nothing_in_it(partial));
    }
    let has_stacks = !replayer.definitions.calls.calls.is_empty();
    let notes = [
        partial.map(|why| format!("The trace covers only the start of the job, because {why}.")),
        replayer.target.starts_late.then(|| "The job was under way when the trace began. Steps count from there.".into()),
        (!has_stacks).then(|| "This trace has no stacks or holders, so all of its blocks count as one site, and a small leak can hide among them.".into()),
        (!has_stacks && device.card.is_none()).then(|| "It does not give the card's size.".into()),
        (!has_stacks && device.card.is_some()).then(|| "It does not say what else was on the card, which is taken to be the room that the job had.".into()),
    ];
    let notes = notes.into_iter().flatten().collect();
    Ok((report_of(path, Origin::Trace, notes, vec![device]), replayer.target))
}
