//! When a search for holders is asked for and afforded, and what errors share.

#[allow(dead_code)]
#[path = "../../cdylib/src/search/budget.rs"]
mod budget;

use super::*;
use budget::{Budget, Delay};
use std::time::Duration;
use vramscope::device::SearchReason::{Error, Grown, Unsearched};
use vramscope::util::host_memory::HostMemory;

fn leak(job: &mut Job, steps: u32) {
    for _ in 0..steps {
        job.train(MIB);
        job.take(line(40), MIB);
    }
}

#[test]
fn a_search_is_asked_for_at_a_new_leak_at_its_growth_and_at_an_error() {
    let mut job = Job::new(GIB);
    leak(&mut job, 20);
    assert_eq!(job.device.take_search_reason(), Some(Unsearched));
    leak(&mut job, 4);
    assert_eq!(job.device.take_search_reason(), None);
    leak(&mut job, 80);
    assert_eq!(job.device.take_search_reason(), Some(Grown));
    job.try_on(0, line(50), 2 * GIB).unwrap_err();
    assert_eq!(job.device.take_search_reason(), Some(Error));
}

#[test]
fn a_search_that_is_put_off_is_asked_for_again() {
    let mut job = Job::new(GIB);
    leak(&mut job, 20);
    let (reason, asked) = (job.device.take_search_reason().unwrap(), job.searches);
    job.device.postpone_search(reason);
    leak(&mut job, 4);
    assert_eq!((job.searches, job.device.take_search_reason()), (asked + 1, Some(Unsearched)));
}

#[test]
fn a_warning_gets_its_holder_once_when_the_answer_comes_later() {
    let mut job = Job::new(GIB);
    leak(&mut job, 40);
    let site = job.device.suspects()[0].site;
    job.device.note_unsearched("the search crashed");
    job.device.end_search([]);
    leak(&mut job, 1);
    assert_eq!(job.said.len(), 1);
    let holder = Holder { kind: HolderKind::Python, path: "kept".into(), advice: String::new() };
    for _ in 0..2 {
        job.device.end_search([(site, holder.clone())]);
        job.device.note_unsearched("the search crashed");
        leak(&mut job, 1);
    }
    let [_, (_, more)] = &job.said[..] else { panic!("{:?}", job.said) };
    assert_eq!(more, "more on the growth on cuda:0 at job.py:40 in main: Held by kept.");
    assert_eq!(job.report().findings[0].finding.holder, Some(holder));
}

#[test]
fn only_blocks_of_earlier_steps_are_settled() {
    let mut job = Job::new(GIB);
    leak(&mut job, 20);
    job.take(line(45), 8 * MIB);
    job.try_on(0, line(50), 2 * GIB).unwrap_err();
    let suspects = job.device.suspects();
    let settled = suspects.iter().map(|it| (it.addresses.len(), job.device.is_settled(it.site)));
    assert_eq!(Vec::from_iter(settled), [(20, true), (1, false)]);
}

/// Asks once a second for a day, and returns the shares of it that were paused and searched.
fn shares_of_a_day(reason: vramscope::device::SearchReason, resident: u64) -> [f64; 2] {
    let mut budget = Budget { resident, ..Budget::default() };
    for second in 0..86_400 {
        if budget.allows(reason, Duration::from_secs(second)).is_ok() {
            budget.paused += Duration::from_millis(20 * resident / GIB);
            budget.searched += Duration::from_secs(1);
        }
    }
    [budget.paused, budget.searched].map(|time| time.as_secs_f64() / 86_400.0)
}

#[test]
fn searches_keep_to_their_share_however_often_they_are_asked_for() {
    for (reason, resident) in [(Grown, GIB), (Unsearched, 200 * GIB), (Error, 20 * GIB)] {
        let [paused, searched] = shares_of_a_day(reason, resident);
        assert!(0.0 < paused && paused < 0.0045 && searched < 0.011, "{paused} {searched}");
    }
}

#[test]
fn a_large_job_waits_for_its_first_search_unless_it_is_failing() {
    let (budget, minute) =
        (Budget { resident: 100 * GIB, ..Budget::default() }, Duration::from_secs(60));
    assert_eq!(budget.allows(Unsearched, minute), Err(Delay::Costly));
    assert_eq!(budget.allows(Unsearched, 5 * minute), Ok(()));
    assert_eq!(budget.allows(Error, minute), Ok(()));
}

#[test]
fn running_searches_leave_room_for_more_urgent_ones() {
    let allowed = |running| {
        let budget = Budget { running, ..Budget::default() };
        [Grown, Unsearched, Error]
            .iter()
            .filter(|&&it| budget.allows(it, Duration::ZERO).is_ok())
            .count()
    };
    assert_eq!([0, 1, 2, 3].map(allowed), [3, 2, 1, 0]);
}

#[test]
fn copies_take_turns_and_stop_short_of_the_hosts_last_memory() {
    let host = |available| HostMemory { total: 50 * GIB, available };
    let turns = [GIB, 2 * GIB, 5 * GIB, 40 * GIB].map(|it| budget::turns(host(it)));
    assert_eq!(turns, [None, Some(1), Some(2), Some(4)]);
    assert_eq!([GIB - 1, GIB + 5].map(|it| budget::spare(host(it))), [None, Some(5)]);
}

/// The live bytes in the map of the error that the job meets now.
fn mapped_at_an_error(job: &mut Job) -> u64 {
    job.try_on(0, line(50), 2 * GIB).unwrap_err();
    let map = job.device.history().unwrap().errors.fatal_map().unwrap();
    map.segments.iter().flat_map(|it| &it.stretches).map(|it| it.bytes - it.free).sum()
}

#[test]
fn errors_in_a_large_pool_share_a_map_until_the_job_has_paid_for_another() {
    let mut job = Job::new(GIB);
    let mut after = |blocks| {
        (0..blocks).for_each(|_| _ = job.take(line(5), 512));
        mapped_at_an_error(&mut job) / 512
    };
    assert_eq!([100, 1, 8000, 10, 2000].map(&mut after), [100, 101, 8101, 8101, 10_111]);
}

#[test]
fn gaps_that_have_changed_are_measured_again_however_large_the_pool() {
    let mut job = Job::new(68 * MIB);
    // With a marked step, the loops that fill the card are not taken for steps that leak.
    job.device.signal(&vramscope::track::Signal::Step);
    (0..8192).for_each(|_| _ = job.take(line(5), 512));
    let blocks = Vec::from_iter((0..64).map(|_| job.take(line(6), MIB)));
    for (part, free) in blocks.chunks(48).zip(["24.0 MiB is free", "32.0 MiB is free"]) {
        job.free(part.iter().step_by(2).copied());
        let message = job.try_on(0, line(50), 12 * MIB).unwrap_err();
        assert!(message.contains(free), "{message}");
    }
}
