//! Which remedy comes first, and how much it promises.

use super::*;
use vramscope::diagnose::{Remedy, RemedyKind::*, TensorRole};
use vramscope::track::{Caller, Context, Frame, Function, Models};

fn first(report: &Report) -> &Remedy {
    &report.findings[0].finding.remedies[0]
}

#[test]
fn gaps_are_not_blamed_in_a_first_step_that_nearly_fills_the_card() {
    let report =
        fails_with(Verdict::Capacity, &mut pinned(0, 300 * MIB, 250 * MIB), line(9), 200 * MIB);
    let remedies = &report.findings[0].finding.remedies;
    assert_ne!(remedies[0].kind, Setting);
    assert!(remedies.iter().all(|it| it.enough != Some(true)));
    assert!(report.summary.starts_with("OUT OF MEMORY on cuda:0."));
    // The first requests of a model say little about the rest, so they need more room to spare.
    let half_full = || pinned(0, 300 * MIB, 180 * MIB);
    fails_with(Verdict::Fragmentation, &mut half_full(), line(9), 250 * MIB);
    fails_with(Verdict::Capacity, &mut half_full(), At(9, Role::Model), 250 * MIB);
}

#[test]
fn a_setting_is_promised_only_for_a_step_that_has_finished_before() {
    let report =
        fails_with(Verdict::Fragmentation, &mut pinned(0, 300 * MIB, 30 * MIB), line(9), 500 * MIB);
    assert_eq!((top_line(&report), first(&report).kind, first(&report).enough), (2, Setting, None));
    let settings = report.findings[0].finding.remedies.iter().filter(|it| it.kind == Setting);
    assert_eq!(settings.filter(|it| it.text.contains(" may ")).count(), 2);

    let mut job = Job::new(GIB);
    (0..5).for_each(|_| job.train(250 * MIB));
    job.touch(line(10), MIB);
    job.device.pool.empty_cache(None).unwrap();
    let wholes = Vec::from_iter((0..4).map(|_| job.take(At(2, Role::Parameters), 240 * MIB)));
    job.free(wholes);
    let mut fillers = Vec::new();
    for _ in 0..4 {
        job.take(At(3, Role::Parameters), 20 * MIB);
        fillers.push(job.take(At(4, Role::Parameters), 220 * MIB));
    }
    job.free(fillers);
    let report = fails_with(Verdict::Fragmentation, &mut job, At(20, Role::Model), 250 * MIB);
    assert_eq!((first(&report).kind, first(&report).enough), (Setting, Some(true)));
}

#[test]
fn a_growing_block_is_blamed_and_not_the_gaps_that_it_leaves() {
    let (mut job, mut kept) = (Job::new(GIB), None);
    for step in 1.. {
        job.evaluate(MIB);
        match job.try_on(0, line(80), step * 30 * MIB) {
            Ok(block) => job.free(kept.replace(block)),
            Err(_) => break,
        }
        job.take(At(90, Role::Parameters), 2 * MIB);
    }
    let report = job.report();
    assert!(report.devices[0].errors[0].failure.card.cached > 0);
    assert_eq!((report.verdict, first(&report).kind), (Verdict::Leak, Release));
}

#[test]
fn a_leak_that_has_been_freed_is_not_blamed() {
    let (mut job, mut kept) = (Job::new(GIB), Vec::new());
    for _ in 0..40 {
        job.train(MIB);
        kept.push(job.take(line(40), 20 * MIB));
    }
    job.free(kept);
    job.take(line(50), 700 * MIB);
    let report = fails_with(Verdict::Capacity, &mut job, line(51), 700 * MIB);
    assert!(report.problems().all(|it| it.finding.verdict() != Verdict::Leak));
}

#[test]
fn idle_memory_of_graphs_is_a_cause() {
    let mut job = Job::new(GIB);
    for graph in 1..=4 {
        job.device.pool.begin_capture(PoolId(graph, 0), Box::new(|_| Ok(true))).unwrap();
        job.touch(line(5), 200 * MIB);
        job.device.pool.end_capture(PoolId(graph, 0)).unwrap();
    }
    let report = fails_with(Verdict::Fragmentation, &mut job, line(9), 400 * MIB);
    assert_eq!((top_line(&report), first(&report).bytes), (5, Some(800 * MIB)));
    assert!(first(&report).text.contains("one pool"));
}

#[test]
fn the_line_that_holds_most_leads_though_each_of_its_stacks_is_smaller() {
    let mut job = Job::new(GIB);
    job.device.signal(&vramscope::track::Signal::Step);
    (0..30).for_each(|_| _ = job.take(line(1), 12 * MIB));
    for role in [Role::Plain, Role::Closure] {
        (0..25).for_each(|_| _ = job.take(At(2, role), 12 * MIB));
    }
    assert_eq!(top_line(&fails_with(Verdict::Capacity, &mut job, line(3), 70 * MIB)), 2);
}

#[test]
fn weights_that_do_not_fit_are_not_told_to_use_a_smaller_batch() {
    let mut job = Job::new(GIB);
    (0..10).for_each(|_| _ = job.take(At(1, Role::Parameters), 100 * MIB));
    let report = fails_with(Verdict::Capacity, &mut job, At(1, Role::Parameters), 100 * MIB);
    assert_eq!(
        Vec::from_iter(report.findings[0].finding.remedies.iter().map(|it| it.kind)),
        [Weights]
    );
}

#[test]
fn the_error_has_the_first_remedy_of_a_search_that_answers_in_time() {
    let mut job = trained(GIB, 10);
    job.take(line(40), 900 * MIB);
    let message = job.try_on(0, line(50), 200 * MIB).unwrap_err();
    assert_eq!(job.device.revise(&message), None);
    let blocks = job.device.blocks(true).unwrap();
    for (name, is_shown) in [("table", true), ("illegal_moves", false)] {
        let keeper =
            serde_json::json!({"names": [name], "sites": [[blocks.live[0].2, 900 * MIB, 1]]});
        let inventory = serde_json::from_value(serde_json::json!({"keepers": [keeper]})).unwrap();
        job.device.set_inventory(blocks.occasion, inventory);
        let revised = job.device.revise(&message).unwrap();
        assert_eq!(revised.split(" vramscope: ").next(), message.split(" vramscope: ").next());
        assert_eq!(revised.contains(&format!("Fix: Add del {name}")), is_shown, "{revised}");
        assert!(!revised.contains("illegal") && job.report().summary.contains(name));
    }
}

#[test]
fn a_graph_with_a_backward_pass_ahead_is_no_leak_however_often_the_copy_answers() {
    for (ahead, verdict) in [(vec!["backward"], Verdict::Capacity), (vec![], Verdict::Leak)] {
        let mut job = Job::new(GIB);
        for _ in 0..20 {
            job.touch(line(10), MIB);
            job.take(At(20, Role::Model), 50 * MIB);
        }
        job.try_on(0, At(20, Role::Model), 50 * MIB).unwrap_err();
        let blocks = job.device.blocks(true).unwrap();
        let group = serde_json::json!(
            {"site": blocks.live[0].2, "bytes": 1000 * MIB, "role": "held", "is_old": true}
        );
        let inventory = serde_json::json!({"groups": [group], "ahead": ahead});
        for _ in 0..2 {
            let inventory = serde_json::from_value(inventory.clone()).unwrap();
            job.device.set_inventory(blocks.occasion, inventory);
        }
        let report = job.report();
        let roles = &report.devices[0].census.as_ref().unwrap().roles;
        assert_eq!(report.verdict, verdict);
        assert_eq!(roles.contains_key(&TensorRole::Held), verdict == Verdict::Leak, "{roles:?}");
    }
}

/// The line of transformers that extends a key-value cache.
struct CacheUpdate;

impl Caller for CacheUpdate {
    fn fingerprint(&self) -> u64 {
        line(40).fingerprint()
    }

    fn models(&self) -> Models {
        line(40).models()
    }

    fn frames(&self) -> Vec<Frame> {
        let (file, name) = ("/env/transformers/cache_utils.py".into(), "update".into());
        let function = Function { file, name, role: Role::Plain, library: true }.into();
        [line(40).frames(), vec![Frame { function, line: 1, offset: 1 }]].concat()
    }

    fn context(&self) -> Context {
        Context::default()
    }
}

#[test]
fn with_no_holder_a_library_is_blamed_only_for_a_buffer_that_it_enlarges() {
    for is_replaced in [true, false] {
        let (mut job, mut kept) = (Job::new(GIB), None);
        let message = (1..).find_map(|step| {
            job.train(MIB);
            let size = 20 * MIB * if is_replaced { step } else { 1 };
            let block = job.device.allocate(size, 0, &CacheUpdate);
            let address = block.as_ref().ok().map(|it| it.address);
            job.free(address.filter(|_| is_replaced).and_then(|it| kept.replace(it)));
            block.err().map(|error| error.to_string())
        });
        let message = message.unwrap();
        assert!(message.contains("vramscope: LEAK."), "{message}");
        assert_eq!(message.contains("Lower max_new_tokens"), is_replaced, "{message}");
    }
}

#[test]
fn a_storm_of_unlike_errors_is_searched_only_at_its_start() {
    let mut job = Job::new(GIB);
    (0..500).for_each(|turn| _ = job.try_on(0, line(5), 2 * GIB + turn * MIB).unwrap_err());
    assert_eq!(job.searches, 8);
    (0..20).for_each(|_| job.train(MIB));
    job.try_on(0, line(40), 2 * GIB).unwrap_err();
    assert_eq!(job.searches, 9);
}

#[test]
fn a_ceiling_is_shown_only_for_a_job_that_is_too_large() {
    for (verdict, steps, is_shown) in [(Verdict::Capacity, 0, true), (Verdict::Leak, 80, false)] {
        let mut job = Job::new(GIB);
        for _ in 0..steps {
            job.train(MIB);
            job.take(line(40), 12 * MIB);
        }
        let size = if is_shown { GIB + MIB } else { 100 * MIB };
        let mut report = fails_with(verdict, &mut job, At(20, Role::Model), size);
        let fit = serde_json::json!({"batch": 8, "largest_batch": 7, "bound": "at_most"});
        report.devices[0].fit = serde_json::from_value(fit).unwrap();
        assert_eq!(render(&report, "").contains("At most 7 can fit"), is_shown);
    }
}

#[test]
fn a_short_run_is_not_headed_healthy() {
    for (steps, title, judged) in [(4, "NOT JUDGED", false), (40, "HEALTHY", true)] {
        let report = trained(GIB, steps).report();
        assert_eq!((report.verdict, report.devices[0].judged), (Verdict::Healthy, Some(judged)));
        assert!(render(&report, "").starts_with(&format!("vramscope: {title} on cuda:0.")));
    }
}

#[test]
fn the_exit_text_has_every_device_and_a_cache_that_leaves_no_room() {
    let (mut main, mut other) = (trained(GIB, 40), Job::new(GIB));
    other.device.name = vramscope::device::DeviceName::Cuda(1);
    other.touch(line(5), 1000 * MIB);
    let devices =
        [&mut main, &mut other].map(|it| vramscope::report::DeviceReport::new(&mut it.device));
    let text = render(&Report::new(Default::default(), Vec::new(), devices.into()), "");
    let text = Vec::from_iter(text.split_whitespace()).join(" ");
    assert!(text.contains("also used cuda:1: peak 1000.0 MiB"), "{text}");
    assert!(text.contains(
        "1000.0 MiB on cuda:1 is cached and unused, which leaves other libraries 24.0 MiB"
    ));
    assert!(!text.contains("on cuda:0 is cached"));
}
