//! What frames are called, which of them leads, and how the sites of a line are added up.

use serde_json::{from_value, json};
use std::hash::BuildHasher;
use std::sync::Arc;
use vramscope::device::{Device, DeviceName};
use vramscope::diagnose::{Line, Stack};
use vramscope::driver::model::ModelDriver;
use vramscope::load::{self, RunReader};
use vramscope::pool::{Policy, Pool, TieBreak};
use vramscope::render::text::{Style, View};
use vramscope::report::{DeviceReport, Process, Report, Sources};
use vramscope::track::roles::python_function;
use vramscope::track::{Caller, Context, Frame, Function, Models, Signal};
use vramscope::units::{GIB, MIB};
use vramscope::util::cells;

/// An environment's name must not make its packages PyTorch's.
const PACKAGES: &str = "/envs/torch/lib/python3.11/site-packages";
const INDUCTOR: &str = "/cache/xy/cxyabcdefghijklmnopqrstuvwxyz234567abcdefghijklmnopq.py";

/// Frames as `file:line:function`, innermost first and with commas between. `@` is [`PACKAGES`].
#[derive(Hash)]
struct Calls(String);

impl Calls {
    fn parsed(&self) -> impl DoubleEndedIterator<Item = (Function, u32)> {
        Vec::from_iter(self.0.split(", ")).into_iter().map(|frame| {
            let [file, line, name] = Vec::from_iter(frame.splitn(3, ':'))[..] else { panic!() };
            let function = python_function(file.replace('@', PACKAGES), name.into(), None, &[]);
            (function, line.parse().unwrap())
        })
    }
}

impl Caller for Calls {
    fn fingerprint(&self) -> u64 {
        rustc_hash::FxBuildHasher.hash_one(self)
    }

    fn models(&self) -> Models {
        Models::default()
    }

    fn frames(&self) -> Vec<Frame> {
        let frame = |(function, line)| Frame { function: Arc::new(function), line, offset: line };
        self.parsed().rev().map(frame).collect()
    }

    fn context(&self) -> Context {
        Context::default()
    }
}

fn stack(frames: &str) -> Stack {
    let line =
        |(Function { file, name, library, .. }, line)| Line { file, line, function: name, library };
    Stack(Calls(frames.into()).parsed().map(line).collect())
}

fn device(capacity: u64) -> Device {
    let driver = Box::new(ModelDriver::new(capacity));
    Device::new(
        DeviceName::Cuda(0),
        Pool::new(0, driver, Policy::default(), TieBreak::OldestSegment),
    )
}

fn report_of(mut device: Device) -> Report {
    device.finish();
    let mut report = Report::new(Process::default(), vec![], vec![DeviceReport::new(&mut device)]);
    Sources::default().add_excerpts(&mut report);
    report
}

/// The rows of `vramscope report`, with single spaces.
fn rows(report: &Report) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.json");
    std::fs::write(&path, serde_json::to_string(report).unwrap()).unwrap();
    let mut reader = RunReader::default();
    let run = reader.run(&load::locate(&path).unwrap().unwrap(), &mut |_, _| ()).unwrap();
    let text =
        String::from(View::new(run, &mut reader, &mut |_, _| ()).unwrap().text(Style::default()));
    text.lines().map(|row| Vec::from_iter(row.split_whitespace()).join(" ")).collect()
}

#[track_caller]
fn assert_row(report: &Report, row: &str) {
    let rows = rows(report);
    assert!(rows.iter().any(|it| it == row), "no row {row:?} in\n{}", rows.join("\n"));
}

#[test]
fn frames_are_called_what_people_know_them_by() {
    for (frame, label) in [
        ("/work/train.py:12:<module>", "train.py:12 in <module>"),
        ("/work/2623963198.py:12:main", "2623963198.py:12 in main"),
        ("/work/ipykernel_tools/12.py:1:main", "12.py:1 in main"),
        ("<ipython-input-7-0a1b2c3d4e5f>:3:train", "Cell 7, line 3 in train"),
        ("<ipython-input-7-0a1b2c3d4e5f>:3:<cell line: 1>", "Cell 7, line 3"),
        ("/tmp/ipython-input-12-2623963198.py:3:<module>", "Cell 12, line 3"),
        ("/tmp/ipython-input-2623963198.py:3:<module>", "Cell ? (id 2623), line 3"),
        ("/tmp/ipykernel_1/2623963198.py:3:train", "Cell ? (id 2623), line 3 in train"),
        ("<timed exec>:2:<module>", "the timed code, line 2"),
        (&format!("{INDUCTOR}:88:call"), "compiled code, line 88 in call"),
        ("<eval_with_key>.3:5:forward", "compiled code, line 5 in forward"),
        ("net.py:9:torch_dynamo_resume_in_forward_at_8", "net.py:9 in forward"),
        (
            "thread48.o:0:execute_native_thread_routine",
            "thread48.o in execute_native_thread_routine",
        ),
        ("??:0:at::(anonymous namespace)::mm(at::Tensor const&)", "at::(anonymous namespace)::mm"),
    ] {
        assert_eq!(stack(frame).0[0].to_string(), label);
    }
}

#[test]
fn the_line_that_leads_is_the_one_that_says_most() {
    let call = "@/torch/nn/modules/module.py:1:_call_impl";
    let model =
        format!("@/torch/nn/modules/linear.py:2:forward, {call}, @/hub/gpt.py:90:forward, {call}");
    let trainer = "@/hub/trainer.py:40:step, @/hub/trainer.py:20:train, job.py:5:main";
    for (frames, at) in [
        (format!("{model}, job.py:5:main"), "job.py:5 in main"),
        (format!("{model}, {trainer}"), "gpt.py:90 in forward (under job.py:5)"),
        (format!("{model}, job.py:30:loss, {trainer}"), "job.py:30 in loss"),
        (format!("{model}, @/hub/text.py:3:generate, job.py:5:main"), "job.py:5 in main"),
        (format!("@/hub/yolo.py:7:predict, {call}, job.py:5:main"), "job.py:5 in main"),
        (format!("{model}, @/hub/cli.py:1:train"), "gpt.py:90 in forward"),
        (
            format!(
                "@/torch/optim/adam.py:1:step, /usr/lib/python3.11/contextlib.py:8:inner, {trainer}"
            ),
            "trainer.py:40 in step (under job.py:5)",
        ),
        (format!("{INDUCTOR}:88:call, net.py:9:forward, job.py:5:main"), "net.py:9 in forward"),
        (
            format!("{INDUCTOR}:88:call, {model}, {trainer}"),
            "gpt.py:90 in forward (under job.py:5)",
        ),
        ("<eval_with_key>.3:5:forward, job.py:5:main".into(), "job.py:5 in main"),
        ("/x/fx_generated_abc.py:5:forward, job.py:5:main".into(), "job.py:5 in main"),
        ("<attrs generated methods a.B>:3:__init__, job.py:5:main".into(), "job.py:5 in main"),
        ("<string>:3:__init__, job.py:5:main, <string>:1:<module>".into(), "job.py:5 in main"),
        ("<string>:3:train, <string>:9:<module>".into(), "<string>:3 in train"),
    ] {
        assert_eq!(stack(&frames).at(), format!(" at {at}"), "{frames}");
    }
}

#[test]
fn a_cell_that_runs_again_is_one_site_with_its_latest_number() {
    let (file, mut device) = ("/tmp/ipykernel_2/1111.py", device(GIB));
    for number in [2, 7] {
        cells::note_run(file, Some(number), "for _ in range(20):\n    kept.append(work())\n");
        for _ in 0..20 {
            device.allocate(MIB, 0, &Calls(format!("{file}:2:<module>"))).unwrap();
            device.signal(&Signal::Step);
        }
    }
    let report = report_of(device);
    assert_row(&report, "allocated at Cell 7, line 2");
    assert_row(&report, "kept.append(work())");
    assert_row(&report, "40.0 MiB 40.0 MiB +1.0 MiB Cell 7, line 2");

    // Under a name that this process has never seen, only the file can give the number.
    let json = serde_json::to_string(&report).unwrap();
    assert!(json.contains(&format!(r#""file":"{file}","line":2"#)));
    let stored: Report = serde_json::from_str(&json.replace("ipykernel_2", "ipykernel_3")).unwrap();
    assert_row(&stored, "allocated at Cell 7, line 2");

    cells::note_run(file, Some(9), "for _ in range(20):\n    kept.append(work())\n");
    assert_row(&serde_json::from_str(&json).unwrap(), "allocated at Cell 9, line 2");
}

#[test]
fn a_narrow_row_keeps_the_cell_and_its_line() {
    let mut device = device(GIB);
    let frames = "@/torch/optim/adam.py:1:step, /tmp/ipykernel_4/2412.py:3:train_for_one_epoch";
    device.allocate(MIB, 0, &Calls(frames.into())).unwrap();
    assert_row(&report_of(device), "1.0 MiB 1.0 MiB Cell ? (id 2412), line 3 (optimizer state)");
}

#[test]
fn cells_that_share_one_name_get_no_number() {
    cells::note_run("shared-name", Some(1), "a = 1");
    assert_eq!(stack("shared-name:1:f").0[0].to_string(), "Cell 1, line 1 in f");
    for number in [2, 3] {
        cells::note_run("shared-name", Some(number), "b = 2");
        assert_eq!(stack("shared-name:1:f").0[0].to_string(), "shared-name:1 in f");
    }
}

/// 150 lines with 4 MiB each, and three with 1,000 stacks of 1 MiB each: by their callers, by the
/// library's lines below them, and in a backward pass.
fn crowded() -> Device {
    let mut device = device(4 * GIB);
    // Marking a step stops the search for loops, so all that follows is one step.
    device.signal(&Signal::Step);
    for at in 0..150 {
        device.allocate(4 * MIB, 0, &Calls(format!("job.py:{}:main", 100 + at))).unwrap();
    }
    for at in 1..=1000 {
        for frames in [
            format!("job.py:1:helper, job.py:{at}:caller, job.py:2:main"),
            format!("@/hub/gpt.py:{at}:forward, job.py:3:main"),
            format!(
                "@/torch/x.py:{at}:f, @/torch/_tensor.py:1:backward, job.py:4:f, job.py:{at}:main"
            ),
        ] {
            device.allocate(MIB, 0, &Calls(frames)).unwrap();
        }
    }
    device
}

#[test]
fn a_line_with_a_thousand_small_sites_is_listed_whole() {
    let mut failing = crowded();
    failing.allocate(GIB, 0, &Calls("job.py:9:main".into())).unwrap_err();
    for report in [report_of(crowded()), report_of(failing)] {
        for line in ["job.py:1 in helper", "job.py:3 in main", "job.py:4 in f (gradients)"] {
            assert_row(&report, &format!("1000.0 MiB 1000.0 MiB {line}"));
        }
        let table = &report.devices[0].table;
        let listed: u64 = table.sites.iter().map(|site| site.held.at_peak.bytes).sum();
        assert_eq!(listed + table.other_sites.at_peak.bytes, 3600 * MIB);
        assert!(table.sites.is_sorted_by_key(|site| std::cmp::Reverse(site.held.at_peak.bytes)));
        let mut stacks = table.sites.iter().map(|site| table.stack(site).0);
        let sum = stacks.find(|stack| stack[0].function == "helper").unwrap();
        let sum = Vec::from_iter(sum.iter().map(Line::to_string));
        assert_eq!(sum, ["job.py:1 in helper", "(various calls)", "job.py:2 in main"]);
    }
}

#[test]
fn a_frameworks_lines_lead_and_the_rest_of_them_stay_under_the_users() {
    let mut device = device(GIB);
    let frames =
        |at| Calls(format!("@/hub/gpt.py:{at}:forward, @/hub/loop.py:2:fit, job.py:5:main"));
    for at in 1..=40 {
        device.allocate(if at == 7 { 400 * MIB } else { 2 * MIB }, 0, &frames(at)).unwrap();
    }
    let error = device.allocate(600 * MIB, 0, &frames(7)).unwrap_err().to_string();
    assert!(error.contains("See gpt.py:7 in forward (under job.py:5)."), "{error}");
    let report = report_of(device);
    assert_row(&report, "called from job.py:5 in main");
    assert_row(&report, "400.0 MiB 400.0 MiB gpt.py:7 in forward");
    assert_row(&report, "64.0 MiB 64.0 MiB other lines under job.py:5");
}

#[test]
fn the_module_is_named_under_a_framework_once_a_census_has_seen_it() {
    for (callers, is_named) in
        [("@/hub/loop.py:2:fit, job.py:5:main", true), ("job.py:5:main", false)]
    {
        let (mut device, frames) =
            (device(GIB), Calls(format!("@/hub/gpt.py:7:forward, {callers}")));
        device.allocate(600 * MIB, 0, &frames).unwrap();
        device.allocate(600 * MIB, 0, &frames).unwrap_err();
        let blocks = device.blocks(true).unwrap();
        let group =
            json!({"site": blocks.live[0].2, "bytes": 600 * MIB, "module": "model.lm_head"});
        device.set_inventory(blocks.occasion, from_value(json!({"groups": [group]})).unwrap());
        let summary = &report_of(device).findings[0].finding.summary;
        assert_eq!(summary.ends_with(" Most is in model.lm_head."), is_named, "{summary}");
    }
}

#[test]
fn a_line_that_was_compiled_says_so() {
    let mut device = device(GIB);
    for _ in 0..20 {
        device.allocate(MIB, 0, &Calls(format!("{INDUCTOR}:88:call, net.py:9:forward"))).unwrap();
        device.signal(&Signal::Step);
    }
    let report = report_of(device);
    assert_row(&report, "allocated at net.py:9 in forward");
    assert_row(&report, "through compiled code, line 88 in call");
}
