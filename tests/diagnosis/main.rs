//! From allocations to a verdict, with no Python.

mod census;
mod excuses;
mod generated;
mod growth;
mod inspecting;
#[path = "../common/job.rs"]
mod job;
mod ranking;
mod remedies;
mod searching;
mod stories;

use job::{At, Job, line};
use vramscope::diagnose::{Holder, HolderKind, Verdict};
use vramscope::driver::Stream;
use vramscope::pool::PoolId;
use vramscope::render::text::render;
use vramscope::report::Report;
use vramscope::track::{Caller, Context, Frame, Models, Role};
use vramscope::units::{GIB, MIB};

fn trained(capacity: u64, steps: u32) -> Job {
    let mut job = Job::new(capacity);
    (0..steps).for_each(|_| job.train(MIB));
    job
}

/// Checks what holds for every fatal error, and returns the report.
fn fails_with(verdict: Verdict, job: &mut Job, at: At, size: u64) -> Report {
    let message = job.try_on(0, at, size).unwrap_err();
    assert!(message.contains(&format!("vramscope: {}.", verdict.title())), "{message}");
    let report = job.report();
    assert_eq!(report.verdict, verdict);
    let card = &report.devices[0].fatal_error().unwrap().card;
    assert_eq!(card.reserved() + card.outside + card.free, card.total);
    report
}

fn top_line(report: &Report) -> u32 {
    report.findings[0].finding.stack.own_line().unwrap().line
}

fn hold_all(job: &mut Job, kind: HolderKind, path: impl Fn(usize) -> String) {
    for (at, suspect) in job.device.suspects().into_iter().enumerate() {
        job.device
            .set_holder(suspect.site, Holder { kind, path: path(at), advice: "Let go.".into() });
    }
}

#[test]
fn a_leak_is_announced_once_and_then_blamed() {
    let mut job = Job::new(GIB);
    for _ in 0..85 {
        job.train(MIB);
        job.take(line(40), 12 * MIB);
    }
    let [(step, warning)] = &job.said[..] else { panic!("{:?}", job.said) };
    assert!(*step < 40 && warning.contains("job.py:40 in main: +12.0 MiB a step since step 1."));
    let left: u64 = warning.split("about ").nth(1).unwrap()[..2].parse().unwrap();
    assert!((step + left).abs_diff(85) <= 1, "{warning}");
    assert_eq!(top_line(&fails_with(Verdict::Leak, &mut job, line(40), 12 * MIB)), 40);
}

#[test]
fn a_leak_that_fills_the_card_in_three_steps_is_a_leak() {
    let mut job = Job::new(GIB);
    for _ in 0..3 {
        job.train(MIB);
        job.take(line(40), 300 * MIB);
    }
    job.train(MIB);
    assert_eq!(top_line(&fails_with(Verdict::Leak, &mut job, line(40), 300 * MIB)), 40);
}

#[test]
fn a_warning_is_withdrawn_when_growth_stops() {
    let mut job = Job::new(GIB);
    for step in 0..200 {
        job.train(MIB);
        if step < 80 {
            job.take(line(40), MIB);
        }
    }
    assert_eq!(job.said.len(), 2);
    assert!(job.said[1].1.starts_with("warning withdrawn: growth on cuda:0 at job.py:40"));
    assert_eq!(job.report().verdict, Verdict::Healthy);
}

#[test]
fn lines_are_one_finding_unless_their_holders_differ() {
    let mut job = Job::new(GIB);
    for _ in 0..40 {
        job.train(MIB);
        (40..43).for_each(|number| _ = job.take(line(number), MIB));
    }
    let rates = |job: &mut Job| -> Vec<_> {
        job.report()
            .findings
            .iter()
            .filter_map(|entry| entry.finding.bytes_per_step)
            .map(|rate| rate as u64 / MIB)
            .collect()
    };
    assert_eq!(rates(&mut job), [3]);
    hold_all(&mut job, HolderKind::Python, |at| format!("list {}", at / 2));
    assert_eq!(rates(&mut job), [2, 1]);
    hold_all(&mut job, HolderKind::Cycle, |_| "garbage".into());
    assert_eq!(job.report().verdict, Verdict::Garbage);
}

#[test]
fn two_million_tiny_blocks_are_counted_exactly() {
    let mut job = Job::new(4 * GIB);
    for _ in 0..2000 {
        job.train(MIB);
        (0..1000).for_each(|_| _ = job.take(At(40, Role::Backward), 4));
    }
    assert!(job.searches <= 6);
    assert_eq!(job.device.suspects()[0].addresses.len(), 2000);
    let report = job.report();
    assert_eq!(report.findings[0].finding.blocks, 2_000_000);
    assert!(report.devices[0].timeline.len() <= 1024);
}

#[test]
fn a_small_leak_is_listed_and_not_blamed() {
    let mut job = Job::new(GIB);
    job.take(line(1), 900 * MIB);
    for _ in 0..20 {
        job.train(MIB);
        job.take(line(40), 4);
    }
    let report = fails_with(Verdict::Capacity, &mut job, line(50), 200 * MIB);
    assert_eq!((top_line(&report), report.findings[1].finding.verdict()), (1, Verdict::Leak));
}

#[test]
fn garbage_that_would_have_made_room_is_the_cause() {
    let mut job = trained(GIB, 10);
    job.take(line(40), 900 * MIB);
    fails_with(Verdict::Capacity, &mut job, line(50), 200 * MIB);
    hold_all(&mut job, HolderKind::Cycle, |_| "garbage".into());
    assert_eq!(job.report().verdict, Verdict::Garbage);
}

#[test]
fn a_spike_has_its_figures_and_its_near_miss() {
    let mut job = Job::new(GIB);
    for step in 1..=300 {
        job.train(MIB);
        job.touch(line(40), if step == 100 { 800 * MIB } else { 20 * MIB });
    }
    let [(_, warning)] = &job.said[..] else { panic!("{:?}", job.said) };
    assert!(warning.contains("near miss on cuda:0 at job.py:40") && warning.contains("step 100"));
    job.train(MIB);
    let report = fails_with(Verdict::Spike, &mut job, line(40), 2 * GIB);
    let outlier = report.findings[0].finding.outlier.unwrap();
    assert_eq!(
        (outlier.size, outlier.step, outlier.median, outlier.percentile_99),
        (2 * GIB, 301, 20 * MIB, 20 * MIB)
    );
}

#[test]
fn a_spike_is_blamed_when_a_later_request_fails() {
    let mut job = Job::new(GIB);
    for size in [20, 20, 20, 20, 20, 1000] {
        job.train(MIB);
        let block = job.take(line(40), size * MIB);
        if size == 20 {
            job.touch(line(41), 100 * MIB);
            job.free([block]);
        }
    }
    assert_eq!(top_line(&fails_with(Verdict::Spike, &mut job, line(41), 100 * MIB)), 40);
}

/// Fills most of a 1 GiB card with segments of `segment` bytes, each pinned by one block.
fn pinned(stream: u64, segment: u64, pin: u64) -> Job {
    let mut job = Job::new(GIB);
    let (mut fillers, mut wholes) = (Vec::new(), Vec::new());
    (0..900 * MIB / segment)
        .for_each(|_| wholes.push(job.try_on(stream, At(1, Role::Parameters), segment).unwrap()));
    for whole in wholes {
        job.free([whole]);
        job.try_on(stream, At(2, Role::Parameters), pin).unwrap();
        fillers.push(job.try_on(stream, At(3, Role::Parameters), segment - pin).unwrap());
    }
    job.free(fillers);
    job
}

#[test]
fn cache_on_other_streams_is_named_with_or_without_an_error() {
    fails_with(Verdict::StreamCache, &mut pinned(7, 300 * MIB, 30 * MIB), line(9), 200 * MIB);
    let mut job = Job::new(GIB);
    for stream in 1..=8 {
        let block = job.try_on(stream, line(5), 100 * MIB).unwrap();
        job.free([block]);
    }
    let report = job.report();
    assert_eq!(
        (report.verdict, report.findings[0].finding.bytes),
        (Verdict::StreamCache, 700 * MIB)
    );
}

#[test]
fn pending_blocks_are_the_cause_during_a_capture() {
    let mut job = Job::new(GIB);
    job.device.pool.begin_capture(PoolId(1, 0), Box::new(|_| Ok(true))).unwrap();
    let block = job.take(line(5), 800 * MIB);
    job.device.pool.record_stream(block, Stream { device: 0, handle: 7 }).unwrap();
    job.free([block]);
    assert_eq!(top_line(&fails_with(Verdict::Pending, &mut job, line(6), 800 * MIB)), 5);
}

#[test]
fn another_process_is_blamed_but_a_context_is_not() {
    for (outside, verdict) in [(600, Verdict::Outside), (100, Verdict::Capacity)] {
        let mut job = trained(GIB, 10);
        job.card.occupy(outside * MIB);
        fails_with(verdict, &mut job, line(40), 1000 * MIB);
    }
}

#[test]
fn a_thousand_caught_errors_are_quiet_and_bounded() {
    let mut job = Job::new(GIB);
    for _ in 0..1000 {
        job.try_on(0, line(5), 2 * GIB).unwrap_err();
        job.touch(line(5), MIB);
        job.train(MIB);
    }
    let report = job.report();
    assert_eq!((report.verdict, job.said.len(), job.searches), (Verdict::Healthy, 0, 1));
    assert_eq!((report.devices[0].error_count, report.devices[0].errors.len()), (1000, 8));
    assert!(report.devices[0].errors.iter().all(|error| error.recovered));
}

#[test]
fn a_short_run_says_so() {
    assert!(trained(GIB, 4).report().summary.contains("4 steps is too short to judge"));
    assert!(trained(GIB, 40).report().summary.contains("No leak in 40 steps"));
}

#[test]
fn a_fault_in_tracking_leaves_the_job_running() {
    struct Faulty;
    impl Caller for Faulty {
        fn fingerprint(&self) -> u64 {
            0
        }
        fn models(&self) -> Models {
            Models::default()
        }
        fn frames(&self) -> Vec<Frame> {
            panic!("a fault")
        }
        fn context(&self) -> Context {
            Context::default()
        }
    }
    let mut job = trained(GIB, 10);
    let before = job.take(line(40), MIB);
    let during = job.device.allocate(MIB, 0, &Faulty).unwrap().address;
    job.free([before, during]);
    assert!(job.try_on(0, line(41), 2 * GIB).unwrap_err().starts_with("CUDA out of memory."));
    assert_eq!(job.device.pool.validate(), Ok(()));
    assert!(render(&job.report(), "nowhere").contains("Tracking failed"));
}

#[test]
fn a_loop_at_one_line_is_counted_exactly_and_its_sawtooth_is_no_leak() {
    for period in [100, 127, 511, 512, 513, 3000] {
        let (mut job, mut held) = (Job::new(GIB), Vec::new());
        for _ in 0..100_000 {
            if held.len() == period {
                held.drain(..).for_each(|address| _ = job.device.free(address).unwrap());
            }
            held.push(job.take(line(10), 512));
        }
        let report = job.report();
        assert_eq!((report.verdict, report.devices[0].steps), (Verdict::Healthy, 100_000));
    }
}

#[test]
fn a_job_that_fails_at_every_step_has_recovered_only_if_it_went_on() {
    for (errors, goes_on) in [(30, true), (31, true), (30, false), (31, false)] {
        let verdict = if goes_on { Verdict::Healthy } else { Verdict::Capacity };
        let mut job = trained(GIB, 0);
        for _ in 0..errors {
            job.train(MIB);
            job.try_on(0, line(40), 2 * GIB).unwrap_err();
        }
        if goes_on {
            job.train(MIB);
        }
        assert_eq!(job.report().verdict, verdict);
    }
}
