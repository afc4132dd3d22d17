//! Judging whether one site's trend is a leak: growth that is permanent, steady and still going on.
//!
//! The evidence is the site's high-water marks, each of which is a *record*. Every record after the
//! first is a *rise*, and the wait for it is a *pause*. docs/detection.md states the rules.

use super::thresholds::*;
use crate::track::{BREAK, HighWaterMarks, Level, Record, Time, Trend};

/// A site's growth from one record to a later one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rise {
    /// The site's level where the growth began.
    pub first: Level,
    /// Its level at the latest record.
    pub last: Level,
    /// How many records followed `first`.
    pub rises: u64,
    /// As `rises`, but including those before a long pause, which are otherwise ignored.
    pub rises_ever: u64,
    /// The steps from `first` to `last`, counting only those of the kind in which the site grows.
    pub steps: u64,
}

impl Rise {
    /// The bytes gained from `first` to `last`.
    pub fn bytes(&self) -> u64 {
        self.last.bytes - self.first.bytes
    }

    /// The mean rate of growth over `steps`.
    pub fn bytes_per_step(&self) -> f64 {
        self.bytes() as f64 / self.steps as f64
    }

    /// The blocks gained from `first` to `last`, or 0 if their number fell.
    pub fn blocks(&self) -> u64 {
        self.last.blocks.saturating_sub(self.first.blocks)
    }
}

/// The site's growth, if it is a leak that has lasted `min_steps` and is still going on at `now`.
///
/// If the peaks rise but fail the tests, the troughs are tried: rising lows show a leak beneath
/// memory that is cleared now and then.
pub(super) fn ongoing(trend: &Trend, now: Time, min_steps: u64) -> Option<Rise> {
    let peaks = Records::new(&trend.peaks)?;
    if !peaks.is_going_on(now) {
        return None;
    }
    let is_permanent = |rise: &Rise| {
        trend.level.bytes.saturating_sub(rise.first.bytes) > PERMANENCE * trend.max_drawdown()
    };
    peaks.rise(min_steps).filter(is_permanent).or_else(|| {
        let troughs = Records::new(&trend.troughs).filter(|troughs| troughs.is_going_on(now))?;
        // By chance, a few lows in a row rise at a site that holds a varying number of blocks.
        troughs
            .rise(min_steps)
            .filter(|rise| rise.rises >= MANY_RISES && rise.blocks() >= rise.rises)
    })
}

/// The records since growth began. The series is thinned, so rises are counted by `ordinal`.
struct Records<'a> {
    first: &'a Record,
    /// Every record after `first`, including `last`.
    rest: &'a [Record],
    last: &'a Record,
    /// Whether at least four fifths of the rises came in training steps.
    in_training: bool,
}

impl<'a> Records<'a> {
    /// Takes the records after any long pause. `None` if fewer than two are left.
    fn new(marks: &'a HighWaterMarks) -> Option<Self> {
        let mut records = marks.records();
        while let Some(at) = break_in(records) {
            records = &records[at..];
        }
        let (first, rest) = records.split_first()?;
        let last = rest.last()?;
        let in_training =
            5 * (last.in_training - first.in_training) >= 4 * (last.ordinal - first.ordinal);
        Some(Self { first, rest, last, in_training })
    }

    /// Reads `time` in the steps that this growth is timed by. Growth in training counts only
    /// training steps, so that a long evaluation does not look like a plateau.
    fn read(&self, time: Time) -> u64 {
        if self.in_training { time.train_steps } else { time.steps }
    }

    fn between(&self, earlier: &Record, later: &Record) -> u64 {
        self.read(later.level.time) - self.read(earlier.level.time)
    }

    fn rises(&self) -> u64 {
        self.last.ordinal - self.first.ordinal
    }

    fn longest_pause(&self) -> u64 {
        self.rest.iter().map(|record| self.read(record.pause)).max().unwrap_or(0)
    }

    /// Whether the wait since the last rise is within the grace steps, or within about twice the
    /// longest pause so far. With few rises, only one and a half times is allowed.
    fn is_going_on(&self, now: Time) -> bool {
        let pause = self.longest_pause();
        let max_pause = if self.rises() < MANY_RISES { pause + pause / 2 } else { 2 * pause };
        let grace_steps = MAX_GRACE_STEPS.min(self.between(self.first, self.last) / 20);
        self.read(now) - self.read(self.last.level.time) <= grace_steps.max(max_pause + 1)
    }

    /// Whether the growth keeps its pace. A few rises must come at regular intervals. Of many, the
    /// later half may be at most `SLOWDOWN` times as slow as the earlier.
    fn is_steady(&self) -> bool {
        let (rises, span) = (self.rises(), self.between(self.first, self.last));
        if rises < MANY_RISES {
            // The longest pause may be 1.1 to 1.5 times the mean. Two rises are regular by chance
            // quite often, so they get the least slack.
            return self.longest_pause() * rises * 10 <= span * (7 + 2 * rises.min(4));
        }
        let halfway = self.first.ordinal + rises / 2;
        let middle = self.rest.iter().find(|record| record.ordinal >= halfway).unwrap_or(self.last);
        let (early, late) =
            (middle.ordinal - self.first.ordinal, self.last.ordinal - middle.ordinal);
        // Growth in bursts, as in each evaluation, can have one pause more in its later half.
        let is_burst = self.longest_pause() * rises > 8 * span && self.has_equal_pauses();
        let late_steps = self.between(middle, self.last).saturating_sub(if is_burst {
            self.longest_pause()
        } else {
            0
        });
        u128::from(late_steps) * u128::from(early)
            <= u128::from(SLOWDOWN * self.between(self.first, middle)) * u128::from(late)
    }

    /// Whether a second pause is at least nine tenths as long as the longest.
    fn has_equal_pauses(&self) -> bool {
        let longest = self.longest_pause();
        self.rest.iter().filter(|record| 10 * self.read(record.pause) >= 9 * longest).count() > 1
    }

    /// The growth, if it has enough rises, spans `min_steps` and is steady.
    fn rise(&self, min_steps: u64) -> Option<Rise> {
        let (first, last, rises) = (self.first.level, self.last.level, self.rises());
        let (all, train) =
            (last.time.steps - first.time.steps, last.time.train_steps - first.time.train_steps);
        let in_most_evaluation_steps = !self.in_training && 2 * rises >= all - train && all > train;
        let steps = match () {
            () if in_most_evaluation_steps && rises >= MANY_RISES => all - train,
            () if train >= rises => train,
            () => all,
        };
        let rise = Rise { first, last, rises, rises_ever: self.last.ordinal, steps };
        let enough = if rise.blocks() >= MIN_RISES {
            rises >= MIN_RISES
        } else {
            // One block must grow in at least half of the steps that allocate it. Inputs that are
            // resized now and then stay the same for many steps in between.
            rises >= MIN_RISES_OF_ONE_BLOCK && 2 * rises >= last.active_steps - first.active_steps
        };
        (enough && all >= min_steps && self.is_steady()).then_some(rise)
    }
}

/// The index of the record after a pause that is over `BREAK` times as long as every other. Growth
/// is taken to begin anew there.
fn break_in(records: &[Record]) -> Option<usize> {
    let pauses = || records.iter().map(|record| record.pause.steps).enumerate().skip(1);
    let (at, longest) = pauses().max_by_key(|&(_, pause)| pause)?;
    let next = pauses().filter(|&(other, _)| other != at).map(|(_, pause)| pause).max()?;
    (longest > BREAK * next).then_some(at)
}
