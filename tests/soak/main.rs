//! Host memory and the report stay bounded. `SOAK=10` runs ten times as long.

mod heap;
#[allow(dead_code)]
#[path = "../common/job.rs"]
mod job;

use job::{At, Job, line};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use std::sync::Arc;
use vramscope::diagnose::Verdict;
use vramscope::report::{DeviceReport, Process, Report};
use vramscope::track::{Caller, Context, Frame, Function, Models, Role, Signal};
use vramscope::units::{GIB, KIB, MIB, size};

fn scale() -> u64 {
    std::env::var("SOAK").map_or(1, |scale| scale.parse().expect("SOAK is a whole number"))
}

/// The report so far, once its table is seen to add up; its size; and the host memory in use.
fn measure(job: &mut Job, label: &str) -> (Report, u64, u64) {
    let held = heap::held();
    let report = Report::new(Process::default(), vec![], vec![DeviceReport::new(&mut job.device)]);
    let device = &report.devices[0];
    let listed = device.table.sites.iter().map(|site| site.held);
    let all: Vec<_> = listed.chain([device.table.other_sites]).collect();
    assert_eq!(all.iter().map(|held| held.at_peak.bytes).sum::<u64>(), device.peak_allocated);
    let at_end = device.timeline.last().unwrap().usage.allocated;
    assert_eq!(all.iter().map(|held| held.at_end.bytes).sum::<u64>(), at_end);
    let map = device.table.map.as_ref().unwrap();
    for segment in &map.segments {
        assert_eq!(segment.stretches.iter().map(|part| part.bytes).sum::<u64>(), segment.bytes);
    }
    let file = serde_json::to_vec_pretty(&report).unwrap().len() as u64;
    println!("{label}: {} of host memory, a report of {}", size(held), size(file));
    (report, file, held)
}

/// 100 events a step, of random sizes, with evaluation, a bounded queue and errors that are caught.
#[test]
fn a_long_job_levels_off() {
    let (mut job, mut random) = (Job::new(8 * GIB), SmallRng::seed_from_u64(7));
    let (mut queue, steps) = (std::collections::VecDeque::new(), 100_000 * scale());
    let mut figures = Vec::new();
    for step in 1..=steps {
        let mut bytes = || 1 + (random.random_range(1..8 * MIB) >> random.random_range(0..12));
        let (first, role) =
            if step % 1000 < 900 { (10, Role::Backward) } else { (70, Role::Model) };
        let held: Vec<_> = (0..48).map(|at| job.take(line(first + at), bytes())).collect();
        job.touch(At(first + 50, role), bytes());
        job.free(held);
        queue.push_back(job.take(line(first + 55), 64 * KIB));
        job.free((queue.len() > 100).then(|| queue.pop_front().unwrap()));
        if step % 500 == 250 {
            job.try_on(0, line(first + 56), 9 * GIB).unwrap_err();
        }
        job.said.clear();
        if step == steps / 10 || step == steps {
            figures.push(measure(&mut job, &format!("{step} steps")));
        }
    }
    let [(_, short_file, short_heap), (report, file, heap)] = &figures[..] else { unreachable!() };
    assert_eq!((report.verdict, report.devices[0].steps), (Verdict::Healthy, steps - 1));
    // The timeline holds between 512 and 1,024 rows. The first report is on the heap too.
    assert!(*file < 2 * short_file && *heap < short_heap + short_file + 256 * KIB);
}

/// A stack that no other number gives: `depth` lines of generated code, called from line 5.
struct Generated {
    number: u64,
    depth: u32,
}

impl Caller for Generated {
    fn fingerprint(&self) -> u64 {
        !self.number
    }

    fn models(&self) -> Models {
        Models::default()
    }

    fn frames(&self) -> Vec<Frame> {
        let file = format!("<generated {}>", self.number);
        let function =
            Arc::new(Function { file, name: "f".into(), role: Role::Plain, library: true });
        let inner =
            (1..=self.depth).map(|line| Frame { function: function.clone(), line, offset: 0 });
        line(5).frames().into_iter().chain(inner).collect()
    }

    fn context(&self) -> Context {
        Context::default()
    }
}

/// One stack in a hundred keeps its block.
fn endless_stacks(depth: u32, count: u64) -> Report {
    let mut job = Job::new(8 * GIB);
    let mut run = |numbers: std::ops::Range<u64>| {
        for number in numbers.clone() {
            let block = job.device.allocate(512, 0, &Generated { number, depth }).unwrap();
            if number % 100 == 99 {
                job.device.signal(&Signal::Step);
            } else {
                job.free([block.address]);
            }
        }
        measure(&mut job, &format!("{} stacks of depth {depth}", numbers.end))
    };
    let (_, short_file, short_heap) = run(0..count);
    let (report, file, heap) = run(count..count * scale().max(2));
    assert!(file < 2 * short_file && heap < short_heap + short_heap / 4 && heap < 160 * MIB);
    assert!(report.notes[0].contains("too many distinct stacks"));
    report
}

#[test]
fn endless_functions_fold_below_the_line_that_calls_them() {
    let report = endless_stacks(2, 150_000);
    let stack = &report.findings[0].finding.stack;
    let lines: Vec<_> = stack.0.iter().map(ToString::to_string).collect();
    assert_eq!(report.verdict, Verdict::Leak);
    assert_eq!(lines, ["(further stacks)", "job.py:5 in main"]);
}

#[test]
fn deep_stacks_lose_their_middle() {
    let report = endless_stacks(1000, 2000);
    let stacks = report.findings.iter().map(|entry| &entry.finding.stack.0);
    let longest = stacks.max_by_key(|stack| stack.len()).unwrap();
    assert_eq!((longest.len(), longest[0].line, longest[255].line), (256, 1000, 5));
    assert_eq!(longest[192].function, "(746 frames left out)");
}
