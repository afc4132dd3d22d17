//! Reports as text: one process, the ranks of a run, and the difference between two runs.
//!
//! A report may come from a damaged file, so no view trusts its numbers, indices or text.

mod answer;
mod chart;
mod details;
mod diff;
mod ranks;
mod sheet;
mod top;
mod view;
pub mod wide;

pub use diff::{Change, ChangeKind, Diff};
pub use ranks::{Group, Ranks, Reason};
pub use sheet::{Sheet, Style, WIDTH, portable_json, printable};
pub use view::View;

use crate::report::Report;

/// What a job prints at exit. `location` is not broken, so that it can be copied. An empty
/// one is left out.
pub fn brief(report: &Report, location: &str, style: Style) -> String {
    let mut sheet = Sheet::new(style);
    let tags = Vec::from_iter(report.process.rank.map(|rank| format!("rank {rank}")));
    answer::write(&mut sheet, report, &tags);
    details::write(&mut sheet, report);
    report.notes.iter().for_each(|note| sheet.row("note", note));
    if !location.is_empty() {
        sheet.unbroken_row("report", location);
    }
    sheet.into()
}

/// A message for stderr while the job runs.
pub fn render_alert(message: &str) -> String {
    let mut sheet = Sheet::new(Style::of_locale());
    sheet.paragraph(&format!("vramscope: {message}"));
    sheet.into()
}

/// The short report. `location` says where the file went, or why it did not.
pub fn render(report: &Report, location: &str) -> String {
    brief(report, location, Style::of_locale())
}
