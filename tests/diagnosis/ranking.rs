//! The order of an error's causes, from evidence alone and in whole reports.

use super::*;
use vramscope::diagnose::Verdict::*;
use vramscope::diagnose::{Evidence, rank};

/// The causes of a request that was 100 bytes short, with 1,000 live.
fn ranked(change: impl FnOnce(&mut Evidence)) -> Vec<(Verdict, u64, bool)> {
    let mut evidence = Evidence::default();
    (evidence.shortfall, evidence.live) = (100, 1000);
    change(&mut evidence);
    rank(&evidence).iter().map(|cause| (cause.kind, cause.bytes, cause.sufficient)).collect()
}

#[test]
fn the_largest_cause_that_covers_the_shortfall_is_blamed() {
    assert_eq!(ranked(|_| ()), [(Capacity, 1000, true)]);
    assert_eq!(ranked(|it| it.pending = 99), [(Capacity, 1000, true), (Pending, 99, false)]);
    assert_eq!(ranked(|it| it.pending = 100), [(Pending, 100, true)]);
    assert_eq!(
        ranked(|it| (it.leaked, it.spike, it.outside) = (5, 200, 300)),
        [(Outside, 300, true), (Spike, 200, true), (Leak, 5, false)]
    );
    assert_eq!(ranked(|it| (it.cached, it.cached_elsewhere) = (200, 100))[0].0, Fragmentation);
    assert_eq!(ranked(|it| (it.cached, it.cached_elsewhere) = (200, 101))[0].0, StreamCache);
}

#[test]
fn what_only_covers_the_request_is_not_blamed_where_the_step_needs_more() {
    let first = |change: fn(&mut Evidence)| ranked(change)[0].0;
    assert_eq!(first(|it| (it.leaked, it.least) = (110, 120)), Capacity);
    assert_eq!(first(|it| (it.leaked, it.least) = (120, 120)), Leak);
    assert_eq!(first(|it| (it.cached, it.outgrows_gaps) = (200, true)), Capacity);
    assert_eq!(first(|it| (it.cached, it.leaked, it.wasted) = (200, 150, 400)), Fragmentation);
    assert_eq!(first(|it| (it.cached, it.leaked, it.wasted) = (200, 150, 402)), Capacity);
}

#[test]
fn garbage_and_an_unseen_leak_are_listed_only_where_they_are_blamed() {
    let cached = (Fragmentation, 200, true);
    assert_eq!(ranked(|it| (it.cached, it.garbage) = (200, 200)), [cached]);
    assert_eq!(ranked(|it| (it.cached, it.garbage) = (200, 201)), [(Garbage, 201, true), cached]);
    assert_eq!(ranked(|it| it.garbage = 99), [(Capacity, 1000, true)]);
    assert_eq!(
        ranked(|it| (it.cached, it.leaked, it.held_by_leaks) = (200, 10, 500)),
        [(Leak, 500, true), cached]
    );
    assert_eq!(
        ranked(|it| (it.cached, it.leaked, it.held_by_leaks) = (200, 10, 150)),
        [cached, (Leak, 10, false)]
    );
}

#[test]
fn a_leak_that_is_blamed_becomes_garbage_only_if_cycles_hold_the_leak_itself() {
    assert_eq!(ranked(|it| (it.leaked, it.garbage) = (200, 900)), [(Leak, 200, true)]);
    assert_eq!(ranked(|it| (it.leaked, it.leak_is_garbage) = (200, true)), [(Garbage, 200, true)]);
}

fn causes_once_cycles_hold_everything(job: &mut Job) -> Vec<Verdict> {
    hold_all(job, HolderKind::Cycle, |_| "garbage".into());
    let report = job.report();
    let error = report.devices[0].fatal_error().unwrap();
    assert_eq!([report.verdict, error.verdict, report.findings[0].finding.verdict()], [Garbage; 3]);
    error.causes.iter().map(|cause| cause.kind).collect()
}

#[test]
fn the_causes_agree_with_a_verdict_that_holders_change() {
    let mut job = pinned(0, 300 * MIB, 200 * MIB);
    fails_with(Fragmentation, &mut job, line(9), 300 * MIB);
    assert_eq!(causes_once_cycles_hold_everything(&mut job), [Garbage, Fragmentation]);

    let mut job = Job::new(GIB);
    for _ in 0..10 {
        job.train(MIB);
        job.take(line(40), 100 * MIB);
    }
    job.train(MIB);
    fails_with(Leak, &mut job, line(40), 100 * MIB);
    assert_eq!(causes_once_cycles_hold_everything(&mut job)[0], Garbage);
}
