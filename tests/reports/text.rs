//! One process's report as text.

use super::*;
use vramscope::render::text::{render, render_alert};
use vramscope::units::{MIB, now};

#[test]
fn five_lines_hold_the_answer_however_long_its_parts_are() {
    for length in [0, 10, 30, 200] {
        let (mut report, padding) = (sample(), " \u{5b57}x".repeat(length));
        each_value(&mut report, &mut |key, value| match (key, value) {
            ("file", Value::String(file)) => *file = file.replace(".py", &format!("{padding}.py")),
            ("function" | "path" | "advice" | "text", Value::String(text)) => *text += &padding,
            _ => {}
        });
        report["process"]["rank"] = 511.into();
        report["findings"][0]["holder"]["path"] = format!("table{padding} at last").into();
        let text = text_of(&report);
        let answer =
            ["CAPACITY", "400.0 MiB asked", "forking", ":16 in block", "by table", "fix Use"];
        assert_says(&first_five(&text), &answer);
        assert_says(&text, &["at last", "return torch.empty(", "too small to be the cause"]);
    }
}

#[test]
fn the_jobs_text_never_steers_the_terminal() {
    let hostile = "\x1b]0;x\x07\x1b[2J\u{9b}1m\r\u{202e}\u{2066}\u{200f}\u{2028}\0\u{7f}\u{e9}";
    let mut report = sample();
    each_value(&mut report, &mut |key, value| match value {
        Value::String(text) if is_free_text(key) => *text += hostile,
        _ => {}
    });
    report["notes"] = json!([hostile]);
    let folder = tempfile::tempdir().unwrap();
    let view = view(&save(folder.path(), "\x1b[2J.json", report.to_string()));
    assert_says(&text(&view), &[r"\x1b]0;x\x07\x1b[2J\x9b1m\x0d\u202e", "\u{e9}", r"\x1b[2J.json"]);
    assert!(checked(view.text(Style { ascii: true, colour: false })).is_ascii());
    assert_says(&checked(render(view.report(), hostile)), &[r"\u202e"]);
    assert_says(&checked(render_alert(hostile)), &[r"\u202e"]);

    let json = view.json();
    assert!(json.bytes().all(|byte| byte == b'\n' || (b' '..=b'~').contains(&byte)));
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), report);
}

#[test]
fn colour_changes_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let view = view(&save(folder.path(), "report.json", SAMPLE));
    let coloured = String::from(view.text(Style { colour: true, ascii: false }));
    assert!(coloured.starts_with("vramscope: \x1b[1;31mCAPACITY\x1b[0m on"));
    let mut parts = coloured.split('\x1b');
    let start = parts.next().unwrap().to_owned();
    let plain = parts.fold(start, |text, part| text + part.split_once('m').unwrap().1);
    assert_eq!(words(&plain), words(&text(&view)));
}

#[test]
fn the_chart_rises_with_a_leak_and_is_flat_without() {
    let heights = |report: &Value| {
        let text = text_of(report);
        let rows = Vec::from_iter(text.lines().filter_map(|line| Some(line.split_once('│')?.1)));
        let is_live = |row: &str, column| row.chars().nth(column) == Some('█');
        [0, 32, 63].map(|column| rows.iter().filter(|row| is_live(row, column)).count())
    };
    assert_eq!(heights(&trained(200, 32 * MIB)), [1, 4, 8]);
    assert_eq!(heights(&trained(200, 0)), [0, 0, 0]);
}

#[test]
fn top_sites_give_each_lines_bytes_and_rate() {
    let text = text_of(&trained(41, 2 * MIB));
    assert_says(&text, &["at peak at end a step top sites", "+2.0 MiB job.py:40 in main"]);
    assert_says(&text, &["64.0 MiB - job.py:20 in main", "job.py:30 in main (gradients)"]);
}

#[test]
fn a_report_left_running_says_what_became_of_the_job() {
    let mut dead = std::process::Command::new("true").spawn().unwrap();
    dead.wait().unwrap();
    let own = std::process::id();
    for (host, pid, age, tag, sentence) in [
        (HERE, own, 0.0, "(running)", "is still running"),
        (HERE, dead.id(), 0.0, "(killed)", "was killed, crashed or called os._exit"),
        // The number has been given to another process since.
        (HERE, own, 3e5, "(killed)", "from step 40, 3 days ago"),
        ("another", dead.id(), 10.0, "(running)", "is still running"),
        ("another", own, 7300.0, "(killed or idle)", "on another was killed or is idle"),
    ] {
        let mut report = trained(40, 0);
        (report["running"], report["written"]) = (true.into(), (now() - age).into());
        (report["process"]["host"], report["process"]["pid"]) = (host.into(), pid.into());
        assert_says(
            &first_five(&text_of(&report)),
            &[&format!("vramscope {tag}: HEALTHY"), sentence],
        );
    }
}

#[test]
fn one_device_is_shown_with_its_own_verdict() {
    let (mut report, mut other) = (sample(), trained(40, 0)["devices"][0].take());
    (other["name"], other["later"]) = ("cuda:1".into(), 7.into());
    report["devices"].as_array_mut().unwrap().push(other);
    let folder = tempfile::tempdir().unwrap();
    let path = save(folder.path(), "report.json", report.to_string());
    let of = |name: &str| view_of(&path, Choice { device: Some(name.into()), rank: None });
    let second = of("cuda:1").unwrap();
    assert!(text(&second).starts_with("vramscope: HEALTHY on cuda:1. No leak in 40 steps"));
    let json: Value = serde_json::from_str(&second.json()).unwrap();
    assert_eq!((&json["verdict"], &json["findings"]), (&json!("healthy"), &json!([])));
    assert_eq!(json["devices"], json!([report["devices"][1]]));
    assert_eq!(of("cuda:0").unwrap().report().summary, report["summary"]);
    assert_says(&of("cuda:2").err().unwrap().why.0, &["no device cuda:2, only [cuda:0, cuda:1]"]);
}
