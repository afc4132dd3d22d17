//! The exact text and HTML of every verdict, pinned with insta.
//!
//! After a change that is meant, run this with `INSTA_UPDATE=always` and read the difference.

#[allow(dead_code)]
#[path = "../common/job.rs"]
mod job;
mod reports;

use std::path::Path;
use vramscope::load::{self, RunReader};
use vramscope::render::html;
use vramscope::render::text::{self, Diff, Style, View};
use vramscope::report::Report;

/// Saves each report as a rank of one run, and opens the run.
fn view(reports: &[Report], folder: &Path) -> View {
    for (rank, report) in reports.iter().enumerate() {
        let own = folder.join(if reports.len() > 1 { format!("rank{rank}") } else { "job".into() });
        std::fs::create_dir(&own).unwrap();
        std::fs::write(own.join("report.json"), serde_json::to_vec(report).unwrap()).unwrap();
    }
    let (found, mut reader) = (load::locate(folder).unwrap().unwrap(), RunReader::default());
    View::new(reader.run(&found, &mut |_, _| ()).unwrap(), &mut reader, &mut |_, _| ()).unwrap()
}

/// What `vramscope report` prints, without the last row, which has a temporary path.
fn full_text(reports: &[Report], style: Style) -> String {
    let folder = tempfile::tempdir().unwrap();
    let text = String::from(view(reports, folder.path()).text(style));
    text[..text.rfind("  report  ").unwrap()].to_owned()
}

/// The page's title and body, without its style sheets and code, and with a line for each item.
fn page_markup(report: &Report) -> String {
    let page = html::render(report, &[]);
    let between = |start: &str, end: &str| {
        let rest = &page[page.find(start).unwrap()..];
        rest[..rest.find(end).unwrap()].to_owned()
    };
    let mut markup = between("<title>", "</title>") + "\n" + &between("<header", "</main>");
    for tag in ["<section", "<details", "<figure", "<dt", "<tr", "<script", "<p "] {
        markup = markup.replace(tag, &format!("\n{tag}"));
    }
    markup.lines().filter(|line| !line.trim().is_empty()).collect::<Vec<_>>().join("\n")
}

#[test]
fn the_text_at_exit() {
    let texts = reports::all().into_iter().map(|(name, report)| {
        format!("== {name}\n{}", text::brief(&report, "report.json", Style::default()))
    });
    insta::assert_snapshot!(texts.collect::<Vec<_>>().join("\n"));
}

#[test]
fn the_text_of_the_report_command() {
    let texts = reports::all()
        .into_iter()
        .map(|(name, report)| format!("== {name}\n{}", full_text(&[report], Style::default())));
    insta::assert_snapshot!(texts.collect::<String>());
}

#[test]
fn the_text_in_colour_and_ascii() {
    let text = full_text(&[reports::leak()], Style { colour: true, ascii: true });
    insta::assert_snapshot!(text.replace('\x1b', "^["));
}

#[test]
fn the_text_of_several_ranks() {
    let ranks = [reports::healthy(), reports::leak(), reports::healthy(), reports::capacity()];
    insta::assert_snapshot!(full_text(&ranks, Style::default()));
}

#[test]
fn the_text_of_a_difference() {
    let (before, after) = (reports::healthy(), reports::leak());
    let paths = ["a.json", "b.json"].map(Path::new);
    insta::assert_snapshot!(Diff::new(&before, &after).text(paths, Style::default()));
}

#[test]
fn the_page() {
    for (name, report) in reports::all() {
        insta::assert_snapshot!(format!("page_{name}"), page_markup(&report));
    }
}

#[test]
fn the_text_and_the_page_escape_the_same_characters() {
    for (hidden, escape) in [
        ('\x1b', r"\x1b"),
        ('\u{202e}', r"\u202e"),
        ('\u{fff9}', r"\ufff9"),
        ('\u{e0041}', r"\U000e0041"),
    ] {
        let report = Report { notes: vec![format!("a{hidden}b")], ..reports::healthy() };
        for shown in [text::brief(&report, "", Style::default()), page_markup(&report)] {
            assert!(shown.contains(&format!("a{escape}b")) && !shown.contains(hidden), "{shown}");
        }
    }
}
