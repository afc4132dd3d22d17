//! Two runs compared.

use super::job::{At, Job, line};
use super::*;
use vramscope::render::text::ChangeKind::{self, *};
use vramscope::render::text::Diff;
use vramscope::track::Role;
use vramscope::units::{GIB, MIB};

/// Keeps `buffers` for good, and `leaks` in every step. Each is a line and a size in MiB.
fn job(steps: u32, buffers: &[(u32, u64)], leaks: &[(u32, u64)]) -> Value {
    let mut job = Job::new(8 * GIB);
    buffers.iter().for_each(|&(at, size)| _ = job.take(At(at, Role::Parameters), size * MIB));
    for _ in 0..steps {
        job.train(64 * MIB);
        leaks.iter().for_each(|&(at, size)| _ = job.take(line(at), size * MIB));
    }
    json!(job.report())
}

fn changes(a: &Value, b: &Value) -> Vec<(ChangeKind, [Option<u32>; 2])> {
    let (a, b) = (parsed(a), parsed(b));
    Diff::new(&a, &b).changes.iter().map(|change| (change.kind, change.lines())).collect()
}

fn said(a: &Value, b: &Value) -> String {
    let paths = ["a", "b"].map(Path::new);
    checked(Diff::new(&parsed(a), &parsed(b)).text(paths, Style::default()))
}

/// The same job under another name and PyTorch, with `shift` lines added above it.
fn moved(mut report: Value, shift: u64, name: &str) -> Value {
    each_value(&mut report, &mut |_, value| {
        if let Some(number) = value.get("file").and(value["line"].as_u64()) {
            let is_library = value["library"] == true;
            value["line"] = (number + if is_library { 700 } else { shift }).into();
            value["file"] = if is_library { "/new/torch/other.py" } else { name }.into();
            if is_library {
                value["function"] = "renamed".into();
            }
        }
    });
    report
}

fn with_source(mut report: Value, lines: &[(u32, &str)]) -> Value {
    let excerpt = |&(line, text): &(u32, &str)| json!({"file": "job.py", "line": line, "first_line": line, "text": [text]});
    report["excerpts"] = lines.iter().map(excerpt).collect();
    report
}

#[test]
fn length_line_numbers_paths_and_libraries_change_nothing() {
    let (buffers, leaks) = ([(1, 100), (2, 100), (3, 50)], [(40, 2), (41, 4)]);
    let before = job(40, &buffers, &leaks);
    for (shift, name) in [(0, "job.py"), (1, "/other/place/job.py"), (10, "fixed.py")] {
        let after = moved(job(400, &buffers, &leaks), shift.into(), name);
        let same = [41, 40].map(|line| (SameLeak, [Some(line), Some(line + shift)]));
        assert_eq!(changes(&before, &after), same);
        assert_says(&said(&before, &after), &["LEAK in both: no site changed", "differ in length"]);
    }
}

#[test]
fn a_leak_that_comes_goes_or_changes_pace_is_the_answer() {
    let (healthy, leaky) = (job(100, &[], &[]), moved(job(40, &[], &[(40, 2)]), 3, "job.py"));
    assert_eq!(changes(&healthy, &leaky), [(NewLeak, [None, Some(43)])]);
    assert_eq!(changes(&leaky, &healthy), [(LeakGone, [Some(43), None])]);
    let answer = ["LEAK in A, HEALTHY in B", "job.py:43 in main", "+2.0 MiB in A, none in B"];
    assert_says(&first_five(&said(&leaky, &healthy)), &answer);
    // It has leaked the same in all, in a tenth of the steps.
    let (slow, fast) = (job(400, &[], &[(40, 2)]), job(40, &[], &[(42, 20)]));
    assert_eq!(changes(&slow, &fast), [(FasterLeak, [Some(40), Some(42)])]);
    assert_eq!(changes(&fast, &slow), [(SlowerLeak, [Some(42), Some(40)])]);
    assert_says(&said(&leaky, &job(3, &[], &[])), &["But B is too short to judge"]);
}

#[test]
fn source_text_tells_lines_apart_that_have_swapped_numbers() {
    let before = job(20, &[(1, 100), (2, 200), (3, 300)], &[]);
    let before = with_source(before, &[(1, "keys = f(n)"), (2, "mask = g()"), (3, "table = h(8)")]);
    let after = job(20, &[(1, 600), (2, 200), (3, 100), (4, 80)], &[]);
    let lines = [(1, "table = h(16)"), (2, "bias = zeros(m)"), (3, "keys = f(n)"), (4, "y = 1")];
    assert_eq!(
        changes(&before, &with_source(after, &lines)),
        [
            (Larger, [Some(3), Some(1)]),
            (Gone, [Some(2), None]),
            (New, [None, Some(2)]),
            (New, [None, Some(4)])
        ]
    );
}

#[test]
fn a_spike_elsewhere_in_the_step_is_the_only_change() {
    let spiked = |size| {
        let mut job = Job::new(GIB);
        for step in 0..30 {
            job.train(64 * MIB);
            let block = job.try_on(0, line(50), if step == 29 { size } else { MIB });
            job.free(block);
        }
        json!(job.report())
    };
    assert_eq!(changes(&spiked(MIB), &spiked(500 * MIB)), [(New, [None, Some(50)])]);
    assert_says(&said(&spiked(2 * GIB), &spiked(MIB)), &["with the request: 2.0 GiB in A"]);
}

#[test]
fn a_report_with_no_table_is_compared_as_far_as_it_goes() {
    let earliest = serde_json::from_str(EARLIEST).unwrap();
    assert_eq!(changes(&earliest, &sample()), [(SameLeak, [Some(71); 2])]);
    assert_says(&said(&earliest, &sample()), &["no table of sites"]);
}
