//! What the frames of a snapshot are called, and the blocks that have none.

use super::making::{Job, history, pickle};
use super::{has_note, read};
use serde_json::{Value, json};
use vramscope::report::Report;
use vramscope::units::MIB;

/// The ends of a thread of autograd's, as a wheel built for manylinux shows them.
fn engine_thread() -> Vec<Value> {
    let frames = [
        ("??", 0, "at::detail::empty_cuda(c10::ArrayRef<long>)"),
        ("", 0, "at::_ops::mm::call(at::Tensor const&, at::Tensor const&)"),
        ("engine.cpp", 0, "torch::autograd::Engine::thread_main(int)"),
        ("thread48.o", 0, "execute_native_thread_routine"),
        ("<artificial>", 0, "method_vectorcall"),
        ("./nptl/pthread_create.c", 442, "start_thread"),
        ("./misc/../sysdeps/unix/sysv/linux/x86_64/clone3.S", 81, "__clone3"),
    ];
    frames.map(|(file, line, name)| json!({"filename": file, "line": line, "name": name})).into()
}

/// The report of a job that leaks at line 40, after `change` has had each request's frames.
fn leak_with(change: impl Fn(&mut Vec<Value>, bool)) -> Report {
    let mut snapshot = Job::trained(MIB).snapshot();
    for entry in history(&mut snapshot) {
        let frames = entry["frames"].as_array_mut().unwrap();
        change(frames, frames[0]["line"] == 40);
    }
    for segment in snapshot["segments"].as_array_mut().unwrap() {
        let blocks = segment["blocks"].as_array_mut().unwrap();
        blocks.iter_mut().for_each(|block| block["frames"] = json!([]));
    }
    read(pickle(&snapshot)).unwrap()
}

fn users_files(report: &Report) -> Vec<&str> {
    let lines = report.devices[0].table.lines.iter().filter(|line| !line.library);
    let mut files = Vec::from_iter(lines.map(|line| &*line.file));
    files.dedup();
    files
}

#[test]
fn native_frames_are_never_the_users() {
    let mixed = leak_with(|frames, _| drop(frames.splice(..0, engine_thread())));
    assert_eq!(mixed.findings[0].finding.stack.at(), " at job.py:40 in main");
    let in_backward = leak_with(|frames, leaks| {
        frames.splice(..usize::from(leaks), engine_thread()).for_each(drop)
    });
    assert_eq!(in_backward.findings[0].finding.stack.at(), " at job.py:30 in main");
    assert_eq!([users_files(&mixed), users_files(&in_backward)], [["job.py"]; 2]);

    let alone = leak_with(|frames, _| *frames = engine_thread());
    assert_eq!(alone.findings[0].finding.stack.at(), " at at::_ops::mm::call");
    let program = leak_with(|frames, _| {
        *frames = engine_thread();
        frames[2] = json!({"filename": "/work/main.cpp", "line": 12, "name": "train(int)"});
    });
    assert_eq!(program.findings[0].finding.stack.at(), " at main.cpp:12 in train");
    assert!(users_files(&alone).is_empty() && users_files(&program).is_empty());
}

#[test]
fn a_notebooks_snapshot_says_that_it_lacks_the_cells_numbers() {
    for (file, at, is_noted) in [
        ("C:\\Temp\\ipykernel_9\\2623963198.py", " at Cell ? (id 2623), line 40 in main", true),
        ("<ipython-input-7-0a1b2c3d4e5f>", " at Cell 7, line 40 in main", false),
    ] {
        let report = leak_with(|frames, _| frames.last_mut().unwrap()["filename"] = json!(file));
        assert_eq!(report.findings[0].finding.stack.at(), at);
        assert_eq!(has_note(&report, "numbers of a notebook's cells"), is_noted);
    }
}

#[test]
fn blocks_from_before_the_recording_are_called_that() {
    let mut job = Job::new(1024 * MIB, "");
    job.take(1, 600 * MIB, 0).unwrap();
    let unrecorded = history(&mut job.snapshot()).len();
    job.take(2, 100 * MIB, 0).unwrap();
    assert_eq!(job.take(2, 400 * MIB, 0), None);
    let mut snapshot = job.snapshot();
    history(&mut snapshot).drain(..unrecorded);
    for segment in snapshot["segments"].as_array_mut().unwrap() {
        segment["blocks"][0]["frames"] = json!([]);
    }
    let largest = |snapshot: &Value| {
        let report = read(pickle(snapshot)).unwrap();
        let share = &report.devices[0].fatal_error().unwrap().live_by_site[0];
        (share.bytes / MIB, share.stack.at())
    };
    assert_eq!(largest(&snapshot), (600, " at code from before the recording".into()));
    history(&mut snapshot).iter_mut().for_each(|entry| entry["frames"] = json!([]));
    assert_eq!(largest(&snapshot), (700, String::new()));
}
