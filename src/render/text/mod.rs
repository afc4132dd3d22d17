//! Reports as text: one process, the ranks of a run, and the difference between two runs.
//!
//! A report may come from a damaged file, so no view trusts its numbers, indices or text.

mod answer;
mod chart;
mod details;
mod diff;
mod inspection;
mod ranks;
mod sheet;
mod top;
mod view;
pub mod wide;

pub use diff::{Change, ChangeKind, Diff};
pub use inspection::inspection;
pub use ranks::{Group, Ranks, Reason};
pub use sheet::{Sheet, Style, WIDTH, portable_json, printable};
pub use view::View;

use crate::report::Report;

/// The short report that a job prints at exit. `location`, the file's path, is not broken across
/// lines, so that it can be copied. An empty one is left out.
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

/// Wraps and escapes a message for stderr while the job runs, with `vramscope:` before it.
pub fn render_alert(message: &str) -> String {
    let mut sheet = Sheet::new(Style::of_locale());
    sheet.paragraph(&format!("vramscope: {message}"));
    sheet.into()
}

/// [`brief`] in the locale's style. `location` says where the file went, or why none was written.
pub fn render(report: &Report, location: &str) -> String {
    brief(report, location, Style::of_locale())
}
