//! What the fuzzing of snapshots and of traces shares.

use rand::prelude::*;
use vramscope::render::text::{Style, brief};
use vramscope::report::Report;

/// Set it to run more than the usual cases.
const SCALE: &str = "VRAMSCOPE_FUZZ_SCALE";

/// Each seed is printed, so that a test that fails shows the last.
pub fn seeds(usual: u64) -> impl Iterator<Item = SmallRng> {
    let scale = std::env::var(SCALE).map_or(1, |scale| scale.parse().unwrap());
    (0..usual * scale).inspect(|seed| print!("{seed} ")).map(SmallRng::seed_from_u64)
}

/// Changes, inserts, removes or repeats a few bytes. `letters` are those that mean something.
pub fn damage(bytes: &mut Vec<u8>, letters: &[u8], random: &mut SmallRng) {
    let Some(at) = (0..bytes.len()).choose(random) else { return };
    let end = (at + random.random_range(1..40)).min(bytes.len());
    match random.random_range(0..6) {
        0 => bytes[at] = random.random(),
        1 => bytes[at] ^= 1 << random.random_range(0..8),
        2 => bytes[at] = *letters.choose(random).unwrap(),
        3 => bytes.insert(at, *letters.choose(random).unwrap()),
        4 => drop(bytes.drain(at..end)),
        _ => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
    }
}

/// A number at or near an edge.
pub fn extreme(random: &mut SmallRng) -> u64 {
    let bits = *[0, 9, 20, 21, 31, 32, 40, 41, 48, 60, 62, 63].choose(random).unwrap();
    *[0, (1 << bits) - 1, 1 << bits, (1 << bits) + 1, u64::MAX].choose(random).unwrap()
}

/// The tracker survives its own panics, and only the report shows them.
pub fn check(report: &Report) {
    assert!(report.devices.iter().all(|device| device.tracked));
    assert!(brief(report, "here", Style::default()).contains("vramscope"));
    let stored = serde_json::to_vec(report).unwrap();
    assert_eq!(vramscope::load::read_report(&stored[..]).unwrap().report.verdict, report.verdict);
}

/// Counts the files that were refused and those that were read.
#[derive(Debug, Default)]
pub struct Outcomes([usize; 2]);

impl Outcomes {
    pub fn add(&mut self, outcome: &Result<Report, String>) {
        self.0[usize::from(outcome.is_ok())] += 1;
        outcome.iter().for_each(check);
    }

    /// Mutations that were all refused, or all harmless, would have tested little.
    pub fn expect_both(&self) {
        assert!(self.0.iter().all(|&count| count >= 10), "{self:?}");
    }
}
