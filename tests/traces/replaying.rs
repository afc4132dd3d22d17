//! Replays on the model driver, and the search for the smallest card.

use crate::{Disk, read};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use vramscope::driver::Stream;
use vramscope::pool::Tag;
use vramscope::replay::{Fit, ROOMY, Run, replay, smallest_card};
use vramscope::settings::Settings;
use vramscope::units::MIB;

fn settings(text: &str) -> Settings {
    Settings::default().with(text).unwrap()
}

#[test]
fn a_replay_reserves_what_the_job_did() {
    for settings in ["", "max_split_size_mb:32", "expandable_segments:True"].map(settings) {
        let (disk, mut random, mut live) = (Disk::default(), SmallRng::seed_from_u64(2), vec![]);
        let pool = &mut disk.pool(ROOMY, settings.policy.clone());
        for _ in 0..4000 {
            let (handle, at) = (random.random_range(0..3) * 77, random.random_range(0..60));
            match random.random_range(0..100) {
                0 => pool.empty_cache(None).unwrap(),
                1..10 if at < live.len() => {
                    pool.record_stream(live[at], Stream { device: 0, handle }).unwrap()
                }
                _ if at < live.len() => _ = pool.free(live.swap_remove(at)).unwrap(),
                _ => {
                    let size = 2f64.powf(random.random_range(8.0..27.0)) as u64;
                    live.push(pool.allocate(size, handle, Tag::default()).unwrap().address)
                }
            }
        }
        let trace = read(disk.finish(pool, None)).unwrap();
        let (run, stats) = (replay(&trace, &settings, ROOMY).unwrap().unwrap(), pool.stats());
        assert_eq!(run.reserved, stats.reserved_bytes.all.peak as u64);
        if !settings.policy.paged {
            assert_eq!(run.driver_calls, (stats.num_device_alloc + stats.num_device_free) as u64);
        }
    }
}

#[test]
fn a_pinned_segment_costs_the_default_a_larger_card() {
    let [large, small, larger] = [100 * MIB, 12 * MIB, 120 * MIB];
    let trace = read(format!("a 0 {large} 0\nf 0\na 1 {small} 0\na 2 {larger} 0\n")).unwrap();
    let card = |text| {
        let play = |card| replay(&trace, &settings(text), card);
        let reserved = play(ROOMY).unwrap().unwrap().reserved;
        let fit = smallest_card(trace.peak_live, reserved, 1024 * MIB, play).unwrap();
        fit.map(|fit| fit.card / MIB)
    };
    assert_eq!(card(""), Some(220));
    assert_eq!(card("max_split_size_mb:64"), Some(132));
    assert_eq!(card("expandable_segments:True"), Some(132));
    assert_eq!(card("per_process_memory_fraction:0.5"), Some(440));
    assert_eq!(card("per_process_memory_fraction:0.1"), None);
}

/// Searches from 1,000 to 3,000 MiB. Gives the card, the failure above it and the safe card.
fn search(fits: impl Fn(u64) -> bool) -> (u64, Option<u64>, u64) {
    let run = Run { reserved: 0, driver_calls: 0, retries: 0, seconds: 0.0 };
    let play = |card| Ok::<_, ()>(fits(card / MIB).then_some(run));
    let Fit { card, fails_at, safe, .. } =
        smallest_card(1000 * MIB, 3000 * MIB, ROOMY, play).unwrap().unwrap();
    (card / MIB, fails_at.map(|card| card / MIB), safe / MIB)
}

#[test]
fn the_search_finds_the_edge_and_reports_failures_above_it() {
    for edge in (1000..=3100).step_by(2) {
        assert_eq!(search(|card| card >= edge), (edge, None, edge));
    }
    let (card, fails_at, safe) = search(|card| card >= 1024 && card != 1088);
    assert_eq!((card, fails_at), (1024, Some(1088)));
    assert!((1090..=1152).contains(&safe), "{safe}");
}
