//! `vramscope export`: writes a run as a PyTorch memory snapshot.
//!
//! A trace gives every event, so it is preferred. A report gives only a summary.

use crate::exit::{CommandResult, Stop, USAGE_ERROR};
use crate::installation::Installation;
use crate::layout;
use crate::output::{Target, with_progress};
use crate::source::{self, Selection};
use clap::Args;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use vramscope::load::{self, Format};
use vramscope::render::text::View;
use vramscope::report::FILE_NAME;
use vramscope::util::os::say;
use vramscope::{snapshot, trace};

#[derive(Args)]
pub struct Export {
    /// A run's folder, a report or a trace [default: the latest run in report_dir]
    path: Option<PathBuf>,
    /// The snapshot to write, such as snapshot.pickle
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    part: Selection,
}

impl Export {
    /// Writes the snapshot, and says on standard error what it was made from.
    pub fn run(self, _: &Installation) -> CommandResult {
        let found = source::find(self.path.as_slice())?;
        let target = Target::new(&self.output, &found.files, &[Format::Report, Format::Trace])?;
        if target.is_standard_output() && std::io::stdout().is_terminal() {
            return Err(Stop(USAGE_ERROR, "a snapshot is binary; name a file for it".into()));
        }
        let source = match &found.files[..] {
            [file] if load::format(file) == Ok(Format::Trace) => of_trace(file, &target)?,
            _ => of_run(&self.part.view(&found)?, &target)?,
        };
        let text = format!("wrote {} from {source}", self.output.display());
        say(&format!("vramscope: {}\n", layout::printable(&text)));
        Ok(())
    }
}

/// Exports a trace, and returns its name for the closing message.
fn of_trace(trace: &Path, target: &Target) -> Result<String, Stop> {
    target.write(|out| {
        let written = with_progress("exporting", |it| snapshot::export_trace(trace, out, it));
        written.map_err(|why| Stop::at(trace, why))
    })?;
    Ok(trace.display().to_string())
}

/// Exports the shown process from its main device's trace, or failing that from its report. It
/// returns words that say which, for the closing message.
fn of_run(view: &View, target: &Target) -> Result<String, Stop> {
    let (file, report) = (&view.shown().path, view.report());
    if load::format(file) == Ok(Format::Trace) {
        return of_trace(file, target);
    }
    let name = report.main_device().map(|it| it.name.replace([':', '/'], ""));
    let trace = name.map(|name| file.with_file_name(format!("{name}.{}", trace::EXTENSION)));
    if let Some(trace) = trace.filter(|trace| file.ends_with(FILE_NAME) && trace.is_file()) {
        // A job that was killed at once leaves a trace with nothing in it.
        match load::format(&trace) {
            Ok(Format::Trace) => return of_trace(&trace, target),
            _ => say("vramscope: the run's trace cannot be read, so its report is used\n"),
        }
    }
    target.write(|out| snapshot::export_report(report, out).map_err(|why| Stop::at(file, why)))?;
    Ok(format!("the summary in {}. For every event, run with trace:True", file.display()))
}
