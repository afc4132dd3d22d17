//! How one site's live bytes move from step to step, in constant space.

use super::steps::Time;

const MAX_RECORDS: usize = 64;
/// A pause this many times longer than those around it marks a new beginning.
pub const BREAK: u64 = 4;

/// A site at the end of a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Level {
    pub time: Time,
    pub bytes: u64,
    pub blocks: u64,
    /// In how many steps the site has allocated so far.
    pub active_steps: u64,
}

/// A level above all before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub level: Level,
    /// How many records came before.
    pub ordinal: u64,
    /// How many of those, and this one, were set in training steps.
    pub in_training: u64,
    /// The longest wait for a record since the previous one kept.
    pub pause: Time,
}

/// A thinned series of records. The first, the last, and those after a long pause are kept.
#[derive(Clone, Debug, Default)]
pub struct HighWaterMarks {
    records: Vec<Record>,
    thinnings: u32,
}

fn longer(a: Time, b: Time) -> Time {
    Time { steps: a.steps.max(b.steps), train_steps: a.train_steps.max(b.train_steps) }
}

impl HighWaterMarks {
    pub fn records(&self) -> &[Record] {
        &self.records
    }

    fn high(&self) -> u64 {
        self.records.last().map_or(0, |record| record.level.bytes)
    }

    fn clear(&mut self) {
        self.records.clear();
        self.thinnings = 0;
    }

    /// Whether the climb was one of ever more blocks, and `level` adds none.
    fn has_stopped_piling_up(&self, level: Level) -> bool {
        matches!(self.records[..], [first, .., last] if last.level.blocks > first.level.blocks + 2 && level.blocks <= last.level.blocks)
    }

    fn push(&mut self, level: Level, training: bool) {
        let mut record =
            Record { level, ordinal: 0, in_training: training.into(), pause: Time::default() };
        if let Some(&last) = self.records.last() {
            record.ordinal = last.ordinal + 1;
            record.in_training += last.in_training;
            record.pause = Time {
                steps: level.time.steps - last.level.time.steps,
                train_steps: level.time.train_steps - last.level.time.train_steps,
            };
        }
        self.records.push(record);
        if let [.., before, _, _] = self.records[..] {
            let at = self.records.len() - 2;
            if self.records[at].ordinal - before.ordinal < 1 << self.thinnings
                && !self.is_landmark(at)
            {
                self.merge_into_next(at);
            }
        }
        if self.records.len() >= MAX_RECORDS {
            self.thin();
        }
    }

    fn is_landmark(&self, at: usize) -> bool {
        self.records[at].pause.steps > BREAK * self.records[at + 1].pause.steps
    }

    fn merge_into_next(&mut self, at: usize) {
        let dropped = self.records.remove(at);
        self.records[at].pause = longer(self.records[at].pause, dropped.pause);
    }

    fn thin(&mut self) {
        self.thinnings =
            (self.records[MAX_RECORDS - 1].ordinal / (MAX_RECORDS as u64 / 2)).max(1).ilog2() + 1;
        let longest = self.records.iter().map(|record| record.pause.steps).max();
        let spared = self.records.iter().position(|record| Some(record.pause.steps) == longest);
        for at in (1..self.records.len() - 1).step_by(2).rev() {
            if Some(at) != spared {
                self.merge_into_next(at);
            }
        }
    }
}

/// An unbroken run of falls.
#[derive(Clone, Copy, Debug, Default)]
pub struct Decline {
    pub falls: u64,
    pub blocks: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Trend {
    /// The level at the latest change.
    pub level: Level,
    pub peaks: HighWaterMarks,
    /// The latest run of rising lows, each where a fall turned into a rise. It shows a leak
    /// beneath memory that is cleared now and then.
    pub troughs: HighWaterMarks,
    /// The released name of [`Self::max_drawdown`]. A field cannot be re-exported.
    #[doc(hidden)]
    pub swing: u64,
    high: u64,
    pub decline: Decline,
}

impl Trend {
    /// The most bytes by which the site ever fell below its high-water mark.
    pub fn max_drawdown(&self) -> u64 {
        self.swing
    }

    /// Notes a level that differs from the previous one. Returns whether it is a new high.
    pub(super) fn push(&mut self, level: Level, training: bool) -> bool {
        let previous = std::mem::replace(&mut self.level, level);
        if level.bytes < previous.bytes {
            self.decline.falls += 1;
            self.decline.blocks += previous.blocks.saturating_sub(level.blocks);
            self.swing = self.swing.max(self.high - level.bytes);
            return false;
        }
        if std::mem::take(&mut self.decline).falls > 0 {
            if previous.bytes <= self.troughs.high() {
                self.troughs.clear();
            }
            self.troughs.push(previous, training);
        }
        if level.bytes <= self.high {
            return false;
        }
        self.high = level.bytes;
        if self.peaks.has_stopped_piling_up(level) {
            // A full queue of mixed sizes wanders. Well beyond that, its blocks themselves are growing.
            if 2 * level.bytes <= 3 * self.peaks.high() {
                return false;
            }
            self.peaks.clear();
        }
        self.peaks.push(level, training);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_rise_stays_small_and_keeps_its_beginning() {
        let mut trend = Trend::default();
        for (bytes, steps) in (1..).zip([1].into_iter().chain(500..1_000_000)) {
            let time = Time { steps, train_steps: 0 };
            trend.push(Level { time, bytes, ..Level::default() }, false);
            assert!(trend.peaks.records.len() < MAX_RECORDS);
        }
        let steps: Vec<u64> =
            trend.peaks.records.iter().map(|record| record.level.time.steps).collect();
        assert_eq!((&steps[..2], steps.last()), (&[1, 500][..], Some(&999_999)));
        assert!(steps.windows(2).all(|pair| pair[1] - pair[0] < 150_000));
    }
}
