//! Reading reports, and the views of them. `cli/tests` and `test_reports.py` cover the commands.

mod diffs;
mod fuzzing;
mod input;
#[allow(dead_code)]
#[path = "../common/job.rs"]
mod job;
mod newer;
mod ranks;
mod text;

use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use unicode_width::UnicodeWidthStr;
use vramscope::load::{self, Choice, Fault, RunReader};
use vramscope::render::text::{Style, View};
use vramscope::report::Report;

/// A job that does not fit, with a small leak beside.
const SAMPLE: &str = include_str!("format1.json");
/// The same, with only the fields that format 1 began with.
const EARLIEST: &str = include_str!("format1-earliest.json");
const HERE: &str = "this-host";

fn sample() -> Value {
    serde_json::from_str(SAMPLE).unwrap()
}

fn parsed(json: &Value) -> Report {
    serde_json::from_value(json.clone()).unwrap()
}

/// A job of `steps` that keeps `leak` bytes in each, at line 40.
fn trained(steps: u32, leak: u64) -> Value {
    let mut job = job::Job::new(8 << 30);
    for _ in 0..steps {
        job.train(64 << 20);
        if leak > 0 {
            job.take(job::line(40), leak);
        }
    }
    json!(job.report())
}

fn save(folder: &Path, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(&path, contents).unwrap();
    path
}

fn view_of(path: &Path, choice: Choice) -> Result<View, Fault> {
    let found = load::locate(path).unwrap().unwrap();
    let mut reader = RunReader::new(choice, Some(HERE.into()));
    View::new(reader.run(&found, &mut |_, _| ())?, &mut reader, &mut |_, _| ())
}

fn view(path: &Path) -> View {
    view_of(path, Choice::default()).unwrap()
}

/// Checks what holds for everything that is printed.
fn checked(text: impl Into<String>) -> String {
    let text: String = text.into();
    for line in text.lines() {
        let columns: usize = line.chars().map(|letter| letter.to_string().width()).sum();
        assert!(columns <= 80, "{line}");
        let steers = |it: char| it.is_control() || "\u{202e}\u{2066}\u{200f}\u{2028}".contains(it);
        assert!(!line.contains(steers), "{line:?}");
    }
    text
}

fn text(view: &View) -> String {
    checked(view.text(Style::default()))
}

fn text_of(report: &Value) -> String {
    let folder = tempfile::tempdir().unwrap();
    text(&view(&save(folder.path(), "report.json", report.to_string())))
}

/// With the wrapping undone.
fn words(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

fn first_five(text: &str) -> String {
    words(&Vec::from_iter(text.lines().take(5)).join(" "))
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(words(text).contains(phrase), "{phrase:?} is not in:\n{text}");
    }
}

/// Calls `visit` on every value, innermost first.
fn each_value(value: &mut Value, visit: &mut impl FnMut(&str, &mut Value)) {
    fn walk(key: &str, value: &mut Value, visit: &mut impl FnMut(&str, &mut Value)) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| walk(key, item, visit)),
            Value::Object(fields) => fields.iter_mut().for_each(|(key, it)| walk(key, it, visit)),
            _ => {}
        }
        visit(key, value);
    }
    walk("", value, visit);
}

/// The keys whose text is the job's, and not one of a few words.
fn is_free_text(key: &str) -> bool {
    !["verdict", "kind", "purpose", "origin"].contains(&key)
}

#[test]
fn the_samples_of_format_1_open_whole() {
    for stored in [SAMPLE, EARLIEST] {
        fn contains(all: &Value, part: &Value) -> bool {
            match (all, part) {
                (Value::Object(all), Value::Object(part)) => {
                    part.iter().all(|(key, it)| all.get(key).is_some_and(|all| contains(all, it)))
                }
                (Value::Array(all), Value::Array(part)) => {
                    all.len() == part.len() && all.iter().zip(part).all(|(a, b)| contains(a, b))
                }
                _ => all == part,
            }
        }
        let stored_value: Value = serde_json::from_str(stored).unwrap();
        let report = load::read_report(stored.as_bytes()).unwrap().report;
        assert!(contains(&json!(report), &stored_value));
        assert_says(
            &text_of(&stored_value),
            &[
                "vramscope: CAPACITY on cuda:0. 702.0 MiB live and 400.0 MiB asked for",
                "held by table, local to capacity",
                "out of memory in step 20",
                "+512 B verdicts.py:71 in capacity",
                "700.0 MiB forking.py:16 in block",
            ],
        );
    }
}
