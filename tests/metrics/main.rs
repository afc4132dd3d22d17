//! The figures for dashboards, against the report's and against what the job is known to hold.

mod file;
#[allow(dead_code)]
#[path = "../common/job.rs"]
mod job;

use job::{At, Job, line};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use std::collections::BTreeMap;
use vramscope::device::{Metrics, Occasion};
use vramscope::rescue::Host;
use vramscope::settings::Settings;
use vramscope::track::{Caller, Context, Frame, Models, Role, Signal};
use vramscope::units::{GIB, MIB};
use vramscope::util::host_memory::HostMemory;

/// The known figures, each by its role or else by its metric's name.
fn named(metrics: &Metrics) -> BTreeMap<String, u64> {
    let figures = Metrics::names().zip(metrics.values());
    let entries = figures.filter_map(|((metric, role), value)| {
        assert!(value.is_none_or(|it| it.is_finite() && it.is_sign_positive()), "{metric:?}");
        Some((role.unwrap_or(metric.name.into()), (*value)? as u64))
    });
    entries.collect()
}

fn figures(job: &mut Job) -> BTreeMap<String, u64> {
    named(&job.device.metrics())
}

/// The roles that have any bytes, as `role=MiB`. It checks that they add up to what is live.
fn roles(job: &mut Job) -> String {
    let all = figures(job);
    let roles = Vec::from_iter(Metrics::names().filter_map(|it| it.1).filter(|it| all[it] > 0));
    assert_eq!(roles.iter().map(|it| all[it]).sum::<u64>(), all["live_bytes"]);
    Vec::from_iter(roles.iter().map(|it| format!("{it}={}", all[it] / MIB))).join(" ")
}

fn leaking(capacity: u64, steps: u32, bytes: u64) -> Job {
    let mut job = Job::new(capacity);
    for _ in 0..steps {
        job.train(16 * MIB);
        job.take(line(40), bytes);
        job.device.metrics();
    }
    job
}

#[test]
fn a_leak_has_the_reports_rate_and_forecast() {
    let mut job = leaking(GIB, 60, MIB);
    let running = figures(&mut job);
    assert_eq!((running["leak_bytes_per_step"], running["live_bytes"]), (MIB, 60 * MIB));
    assert_eq!((running["step_end_bytes"], running["step_peak_bytes"]), (59 * MIB, 90 * MIB));
    assert_eq!(running["steps_until_full"], 1024 - 59 - 32);
    assert_eq!(running["held"], 59 * MIB);

    let report = job.report();
    let (last, device, leak) = (figures(&mut job), &report.devices[0], &report.findings[0].finding);
    assert_eq!(Some(last["leak_bytes_per_step"] as f64), leak.bytes_per_step);
    assert_eq!(Some(last["steps_until_full"]), leak.growth.as_ref().unwrap().steps_until_full);
    assert_eq!((last["steps"], last["peak_bytes"]), (device.steps, device.peak_allocated));
    assert_eq!(last["reserved_bytes"], device.card.as_ref().unwrap().reserved());
}

#[test]
fn there_is_no_forecast_without_a_leak_nor_once_it_has_stopped() {
    let mut job = leaking(GIB, 30, MIB);
    assert!(figures(&mut job).contains_key("steps_until_full"));
    (0..100).for_each(|_| job.train(16 * MIB));
    let all = figures(&mut job);
    assert_eq!((all["leak_bytes_per_step"], all.get("steps_until_full")), (0, None));
    assert_eq!(all.len(), Metrics::names().count() - 1);
    assert!(all.keys().eq(figures(&mut Job::new(GIB)).keys()));
}

#[test]
fn the_last_figures_of_a_job_that_fills_the_card_at_once_have_its_leak() {
    let mut job = leaking(GIB, 4, 220 * MIB);
    job.train(16 * MIB);
    job.try_on(0, line(40), 220 * MIB).unwrap_err();
    let rate = job.report().findings[0].finding.bytes_per_step;
    let all = figures(&mut job);
    assert_eq!((rate, all["leak_bytes_per_step"]), (Some((220 * MIB) as f64), 220 * MIB));
    assert_eq!((all["steps_until_full"], all["errors"]), (0, 1));
}

#[test]
fn roles_follow_the_passes_of_a_step_whatever_the_batch() {
    let mut job = Job::new(GIB);
    job.take(At(1, Role::Parameters), 40 * MIB);
    assert_eq!(roles(&mut job), "parameters=40");
    for step in 0..200 {
        let batch = [24, 12, 36][step % 3];
        let input = job.take(At(10, Role::Loader), MIB);
        let activations = job.take(At(20, Role::Model), batch * MIB);
        let forward = roles(&mut job);
        let gradients = job.take(At(30, Role::Backward), 40 * MIB);
        job.free([activations]);
        if step == 0 {
            job.take(At(40, Role::Optimizer), 80 * MIB);
        }
        job.touch(At(41, Role::Optimizer), MIB);
        let updated = roles(&mut job);
        job.free([input, gradients]);
        if step > 3 {
            let kept = "optimizer_state=80";
            assert_eq!(forward, format!("parameters=40 {kept} activations={batch} inputs=1"));
            assert_eq!(updated, format!("parameters=40 gradients=40 {kept} inputs=1"));
        }
        job.device.signal(&Signal::Step);
    }
}

#[test]
fn what_a_copy_saw_of_lasting_blocks_counts_at_once() {
    let mut job = Job::new(GIB);
    let site = job.device.allocate(30 * MIB, 0, &line(1)).unwrap().tag.site;
    (0..20).for_each(|_| job.train(MIB));
    assert_eq!(roles(&mut job), "other=30");
    let group = |role, mib| serde_json::json!({"site": site, "bytes": mib * MIB, "role": role, "is_old": true});
    let seen = serde_json::json!({"groups": [group("parameters", 20), group("buffers", 10)]});
    job.device.set_inventory(Occasion::Peak, serde_json::from_value(seen).unwrap());
    assert_eq!(roles(&mut job), "parameters=20 buffers=10");
}

#[test]
fn roles_add_up_to_what_is_live_at_any_moment() {
    let kinds = [Role::Plain, Role::Model, Role::Backward, Role::Optimizer, Role::Parameters];
    let (mut random, mut job, mut live) = (SmallRng::seed_from_u64(1), Job::new(GIB), Vec::new());
    for _ in 0..3000 {
        match random.random_range(0..20) {
            0 => job.device.signal(&Signal::Step),
            1..10 if !live.is_empty() => {
                job.free([live.swap_remove(random.random_range(0..live.len()))]);
            }
            _ => {
                let at = At(random.random_range(1..9), kinds[random.random_range(0..kinds.len())]);
                live.push(job.take(at, random.random_range(1..2 * MIB)));
            }
        }
        roles(&mut job);
    }
}

#[test]
fn changes_that_cancel_out_are_seen_in_a_large_job() {
    let mut job = Job::new(GIB);
    let weights = Vec::from_iter((1..=300).map(|it| job.take(At(it, Role::Parameters), MIB)));
    (0..100).for_each(|_| job.device.signal(&Signal::Step));
    assert_eq!(roles(&mut job), "parameters=300");
    job.free([weights[299]]);
    assert_eq!(roles(&mut job), "parameters=299");
    job.free([weights[200]]);
    job.take(At(400, Role::Loader), MIB);
    (0..2).for_each(|_| _ = roles(&mut job));
    assert_eq!(roles(&mut job), "parameters=298 inputs=1");
}

#[test]
fn the_forecast_follows_another_process() {
    let mut job = leaking(GIB, 400, MIB);
    job.card.occupy(GIB / 4);
    for _ in 0..10 {
        job.train(16 * MIB);
        job.take(line(40), MIB);
    }
    assert_eq!(figures(&mut job)["steps_until_full"], 768 - 409 - 32);
}

#[test]
fn gaps_errors_and_rescues_are_counted_and_outlast_a_reset_of_pytorchs_statistics() {
    let mut job = Job::new(GIB);
    let host =
        || Some(Host { memory: HostMemory { total: 16 * GIB, available: 8 * GIB }, ranks: 1 });
    job.take(line(1), 4 * MIB);
    job.try_on(0, line(2), 2 * GIB).unwrap_err();
    job.try_on(0, line(2), 2 * GIB).unwrap_err();
    job.device.set_rescue(&Settings::default().with("rescue:always").unwrap(), host);
    job.take(line(3), 900 * MIB);
    job.touch(line(4), 200 * MIB);
    job.device.pool.reset_peak_stats();
    job.device.pool.reset_accumulated_stats();
    let all = figures(&mut job);
    assert_eq!((all["errors"], all["rescues"]), (2, 1));
    let sizes = ["live_bytes", "reserved_bytes", "gap_bytes", "spilled_bytes", "peak_bytes"];
    assert_eq!(sizes.map(|name| all[name] / MIB), [904, 1120, 16, 200, 1104]);
}

#[test]
fn devices_add_up_and_the_first_to_fill_gives_the_forecast() {
    let mut jobs = [leaking(GIB, 60, MIB), leaking(GIB / 2, 40, MIB), Job::new(GIB)];
    let each = jobs.each_mut().map(|job| job.device.metrics());
    let all = named(&each.iter().cloned().reduce(Metrics::and).unwrap());
    assert_eq!((all["live_bytes"], all["leak_bytes_per_step"]), (100 * MIB, 2 * MIB));
    assert_eq!((all["steps"], all["steps_until_full"]), (59, 512 - 39 - 32));
}

#[test]
fn a_forked_child_does_not_show_its_parents_figures() {
    let mut job = leaking(GIB, 30, MIB);
    job.device.restart();
    assert!(figures(&mut job).values().all(|&it| it == 0));
    job.take(line(1), MIB);
    let all = figures(&mut job);
    assert_eq!((all["live_bytes"], all["leak_bytes_per_step"]), (31 * MIB, 0));
}

#[test]
fn without_tracking_only_the_pools_figures_are_known() {
    struct Faulty;
    impl Caller for Faulty {
        fn fingerprint(&self) -> u64 {
            std::panic::resume_unwind(Box::new(()))
        }
        fn models(&self) -> Models {
            Models::default()
        }
        fn frames(&self) -> Vec<Frame> {
            Vec::new()
        }
        fn context(&self) -> Context {
            Context::default()
        }
    }
    let mut job = leaking(GIB, 30, MIB);
    job.device.allocate(MIB, 0, &Faulty).unwrap();
    let all = named(&job.device.metrics().and(Metrics::unused()));
    assert!(all.keys().eq(["gap_bytes", "live_bytes", "reserved_bytes", "spilled_bytes"]));
    assert_eq!(all["live_bytes"], 31 * MIB);
}
