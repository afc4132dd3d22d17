//! A history that is acted out must end where the allocator did, however much of it is missing.

use crate::making::{Job, history, pickle};
use crate::{REAL, has_note, read};
use rand::prelude::*;
use serde_json::{Value, json};
use vramscope::diagnose::Verdict;
use vramscope::report::{Origin, Report};
use vramscope::units::{GIB, MIB};

fn diagnosis(snapshot: &Value) -> Report {
    read(pickle(snapshot)).unwrap()
}

fn leak_of(report: &Report) -> (Verdict, u32, Option<f64>) {
    let top = &report.findings[0].finding;
    (report.verdict, top.stack.own_line().unwrap().line, top.bytes_per_step)
}

const LEAK: (Verdict, u32, Option<f64>) = (Verdict::Leak, 40, Some(2.0 * MIB as f64));

#[test]
fn a_real_snapshot_stays_readable() {
    let report = read(REAL).unwrap();
    let (top, error) = (&report.findings[0].finding, report.devices[0].fatal_error().unwrap());
    assert_eq!((report.origin, report.verdict), (Origin::Snapshot, Verdict::Leak));
    assert_eq!(top.stack.own_line().unwrap().function, "fatal_leak");
    assert_eq!(top.bytes_per_step, Some(24.0 * MIB as f64));
    assert_eq!((error.requested, error.card.total), (2 * MIB, GIB));
    assert!(top.stack.0.iter().all(|line| line.file.ends_with(".py")), "{:?}", top.stack);
    assert!(has_note(&report, "cannot show what holds") && top.holder.is_none());
}

#[test]
fn any_part_of_a_history_leads_to_the_allocators_own_figures() {
    for seed in 0..60 {
        let random = &mut SmallRng::seed_from_u64(seed);
        let settings = ["", "expandable_segments:True", "max_split_size_mb:32"][seed as usize % 3];
        let mut job = Job::at_random(random, settings, 150);
        assert_eq!(job.take(50, GIB, 0), None);
        let (mut snapshot, usage, stats) = (job.snapshot(), job.pool.usage(), job.pool.stats());
        snapshot["allocator_settings"] = json!({"PYTORCH_CUDA_ALLOC_CONF": settings});
        for is_whole in [true, false, false] {
            let entries = history(&mut snapshot);
            entries.drain(..if is_whole { 0 } else { random.random_range(0..entries.len()) });
            let errors = entries.iter().filter(|entry| entry["action"] == "oom").count();
            let device = &diagnosis(&snapshot).devices[0];
            let card = &device.errors.last().unwrap().failure.card;
            assert_eq!(
                (card.live, card.pending, card.reserved(), card.total, device.error_count),
                (usage.allocated, usage.pending, usage.reserved, 512 * MIB, errors as u64),
                "seed {seed}, whole: {is_whole}"
            );
            if is_whole {
                assert_eq!(device.peak_allocated, stats.allocated_bytes.all.peak as u64, "{seed}");
                assert_eq!(device.peak_reserved, stats.reserved_bytes.all.peak as u64, "{seed}");
            }
        }
    }
}

#[test]
fn a_history_that_starts_late_says_so_and_finds_the_leak() {
    for (leak, verdict) in [(0, Verdict::Healthy), (2 * MIB, Verdict::Leak)] {
        let mut snapshot = Job::trained(leak).snapshot();
        assert!(!has_note(&diagnosis(&snapshot), "mid-run"));
        history(&mut snapshot).drain(..100);
        for _ in 0..12 {
            history(&mut snapshot).remove(0);
            let report = diagnosis(&snapshot);
            assert_eq!(report.verdict, verdict);
            assert!(leak == 0 || (leak_of(&report) == LEAK && has_note(&report, "mid-run")));
        }
    }
}

#[test]
fn with_no_history_the_final_state_is_shown() {
    let whole = Job::trained(2 * MIB).snapshot();
    let segments = &whole["segments"];
    let empty = json!({"segments": segments, "device_traces": [[], []]});
    for snapshot in [&empty, &json!({"segments": segments}), segments] {
        let report = diagnosis(snapshot);
        let [device] = &report.devices[..] else { panic!("{:?}", report.devices) };
        let top = &device.table.sites[0];
        assert_eq!((top.held.at_end.bytes, device.table.stack(top).0[0].line), (80 * MIB, 40));
        assert!(report.verdict == Verdict::Healthy && has_note(&report, "has no history"));
    }
    let unused = diagnosis(&json!({"segments": [], "device_traces": []}));
    assert_eq!(unused.summary, "Nothing was allocated.");
}

#[test]
fn skipped_actions_are_done_without_or_named() {
    let without = |skipped: &[&str]| {
        let mut snapshot = Job::trained(2 * MIB).snapshot();
        history(&mut snapshot).retain(|entry| !skipped.iter().any(|it| entry["action"] == *it));
        diagnosis(&snapshot)
    };
    for skipped in ["free_requested", "free_completed", "segment_alloc"] {
        assert_eq!(leak_of(&without(&[skipped])), LEAK, "{skipped}");
    }
    for skipped in [&["alloc"][..], &["free_requested", "free_completed"]] {
        let report = without(skipped);
        assert!(has_note(&report, "only the final state"), "{skipped:?}");
        assert_eq!(report.devices[0].peak_allocated, 80 * MIB);
    }
}

#[test]
fn each_device_has_its_own_report() {
    let [mut fine, mut leaky] = [0, 2 * MIB].map(|leak| Job::trained(leak).snapshot());
    let mut segments = fine["segments"].as_array().unwrap().clone();
    for segment in leaky["segments"].as_array_mut().unwrap() {
        segment["device"] = 2.into();
        segments.push(segment.take());
    }
    let histories = json!([history(&mut fine), [], history(&mut leaky), []]);
    let report = diagnosis(&json!({"segments": segments, "device_traces": histories}));
    let names = Vec::from_iter(report.devices.iter().map(|device| (&*device.name, device.steps)));
    assert_eq!(names, [("cuda:0", 40), ("cuda:2", 40)]);
    assert_eq!((leak_of(&report), &*report.findings[0].device), (LEAK, "cuda:2"));
    assert_eq!(report.of_device("cuda:0").unwrap().verdict, Verdict::Healthy);
}

#[test]
fn fields_and_actions_of_later_releases_are_passed_over() {
    let mut snapshot = Job::trained(2 * MIB).snapshot();
    let before = diagnosis(&snapshot);
    snapshot["later"] = json!([{"more": [null, true, "text"]}]);
    snapshot["segments"][0]["later"] = json!({});
    let entries = history(&mut snapshot);
    entries.iter_mut().for_each(|entry| entry["later"] = json!([1, 2, 3]));
    entries.insert(50, json!({"action": "later", "size": 1}));
    assert_eq!(diagnosis(&snapshot), before);
}

#[test]
fn only_python_files_are_opened_for_source_lines() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    for name in ["job.py", "secret.txt"] {
        std::fs::write(path(name), "text\n".repeat(50)).unwrap();
    }
    std::os::unix::fs::symlink(path("secret.txt"), path("link.py")).unwrap();
    let text = Job::trained(2 * MIB).snapshot().to_string();
    for (name, is_shown) in [("job.py", true), ("secret.txt", false), ("link.py", false)] {
        let renamed = text.replace("job.py", path(name).to_str().unwrap());
        let report = diagnosis(&serde_json::from_str(&renamed).unwrap());
        assert_eq!((leak_of(&report), !report.excerpts.is_empty()), (LEAK, is_shown), "{name}");
    }
}
