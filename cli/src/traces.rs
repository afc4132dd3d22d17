//! Finding the trace that a path means for `whatif` and `bench`, and summarising what it holds.

use crate::exit::Stop;
use serde::Serialize;
use std::path::{Path, PathBuf};
use vramscope::trace::{self, EXTENSION, Fatal, Trace};
use vramscope::units::{count, size};

/// How many levels of folders are searched. A folder of runs holds runs, which hold processes,
/// which hold traces.
const DEPTH: u32 = 3;

/// A trace's main figures: the first line of the text output, and the `trace` field of the JSON.
#[derive(Serialize)]
pub struct Summary {
    path: String,
    steps: u64,
    allocations: u64,
    peak_live: u64,
    out_of_memory: Option<Fatal>,
    complete: bool,
}

/// A trace that has been read, with what is to be said about it.
pub struct OpenedTrace {
    /// The operations to replay.
    pub trace: Trace,
    /// The figures that head the results.
    pub summary: Summary,
    /// Sentences on what limits the meaning of a replay, and on how the trace was chosen.
    pub notes: Vec<String>,
}

impl std::fmt::Display for Summary {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (steps, allocations) =
            (count(self.steps, "step"), count(self.allocations, "allocation"));
        let peak = size(self.peak_live);
        write!(f, "{}: {steps}, {allocations}, {peak} live at the peak.", self.path)
    }
}

/// Reads the trace at `path`. Of a folder's traces it prefers those that ran out of memory, and
/// then takes the one with the highest peak of live bytes.
pub fn open(path: &Path) -> Result<OpenedTrace, Stop> {
    let files = if path.is_dir() { traces_in(path, DEPTH) } else { vec![path.into()] };
    let need = |trace: &Trace| (trace.fatal.is_some(), trace.peak_live);
    let (mut best, mut faults) = (None, Vec::new());
    for file in &files {
        match trace::read(file) {
            Ok(trace) if best.as_ref().is_some_and(|(_, best)| need(best) >= need(&trace)) => {}
            Ok(trace) => best = Some((file, trace)),
            Err(error) => faults.push(Stop::at(file, &error.0)),
        }
    }
    let Some((file, trace)) = best else {
        let none = || Stop::at(path, "this folder holds no trace; run the job with trace:True");
        return Err(faults.into_iter().next().unwrap_or_else(none));
    };
    let mut notes = limits_of(&trace);
    if files.len() > 1 {
        let why = if trace.fatal.is_some() { "ran out of memory" } else { "has the highest peak" };
        notes.push(format!("Of the folder's {} traces, this one {why}.", files.len()));
    }
    if let Some(Stop(_, first)) = faults.first() {
        notes.push(format!("{} could not be read, such as {first}.", faults.len()));
    }
    let here = std::env::current_dir().unwrap_or_default();
    let summary = Summary {
        path: file.strip_prefix(here).unwrap_or(file).display().to_string(),
        steps: trace.steps,
        allocations: trace.allocations,
        peak_live: trace.peak_live,
        out_of_memory: trace.fatal,
        complete: trace.partial.is_none(),
    };
    Ok(OpenedTrace { trace, summary, notes })
}

fn traces_in(folder: &Path, depth: u32) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        if path.is_dir() && depth > 1 {
            found.extend(traces_in(&path, depth - 1));
        } else if vramscope::util::unpacked_extension(&path) == Some(EXTENSION) {
            found.push(path);
        }
    }
    found.sort();
    found
}

/// The caveats for a trace that ended at an error, is incomplete, or has recovered errors.
fn limits_of(trace: &Trace) -> Vec<String> {
    let fatal = trace.fatal.map(|Fatal { requested, .. }| {
        format!(
            "The job ran out of memory asking for {}. The figures include that request, but the \
             job may need more beyond it.",
            size(requested)
        )
    });
    let partial = (trace.partial.as_ref())
        .map(|why| format!("The trace may miss the end of the job, because {why}."));
    let survived = (trace.survived > 0).then(|| {
        format!(
            "The job got over {}. The figures leave the refused requests out. A job that adapts \
             to its card would ask for other sizes on another.",
            count(trace.survived, "out-of-memory error")
        )
    });
    [fatal, partial, survived].into_iter().flatten().collect()
}
