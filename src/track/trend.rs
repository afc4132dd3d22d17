//! How one site's live bytes move from step to step, in constant space.
//!
//! A leak keeps setting high-water marks, so a trend keeps a downsampled series of those in place
//! of every sample. It also keeps the max drawdown and the rising lows, which tell a leak from
//! memory that is cleared now and then.

use super::steps::Time;

const MAX_RECORDS: usize = 64;
/// A pause between high-water marks that is over this many times as long as the others is a break:
/// the growth after it counts as a new beginning.
pub const BREAK: u64 = 4;

/// A sample of one site, taken at the end of a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Level {
    /// When the sample was taken.
    pub time: Time,
    /// The site's live bytes, as requested and rounded to the pool's grain.
    pub bytes: u64,
    /// How many live blocks it had.
    pub blocks: u64,
    /// In how many steps the site has allocated so far.
    pub active_steps: u64,
}

/// A high-water mark: a level above all before it in its series.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    /// The sample that set the mark.
    pub level: Level,
    /// How many records came before it, including those dropped by thinning.
    pub ordinal: u64,
    /// How many of those, and this one, were set in training steps.
    pub in_training: u64,
    /// The longest wait from one record to the next, since the previous record that was kept.
    pub pause: Time,
}

/// A series of high-water marks, thinned as it grows so that its size is bounded. The first and the
/// last are always kept, and those after a long pause are preferred.
#[derive(Clone, Debug, Default)]
pub struct HighWaterMarks {
    records: Vec<Record>,
    /// New records are kept about `1 << thinnings` ordinals apart.
    thinnings: u32,
}

/// The longer of two pauses, on each of the two clocks.
fn longer(a: Time, b: Time) -> Time {
    Time { steps: a.steps.max(b.steps), train_steps: a.train_steps.max(b.train_steps) }
}

impl HighWaterMarks {
    /// The records that have been kept, oldest first.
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

    /// Whether the series rose by gaining blocks, and `level` has no more blocks than its last
    /// record.
    fn has_stopped_piling_up(&self, level: Level) -> bool {
        matches!(self.records[..], [first, .., last] if last.level.blocks > first.level.blocks + 2 && level.blocks <= last.level.blocks)
    }

    /// Appends a record, and drops the previous one if that is too close to the one before it.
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

    /// Whether the record follows a pause far longer than the next, and so may be where growth
    /// began.
    fn is_landmark(&self, at: usize) -> bool {
        self.records[at].pause.steps > BREAK * self.records[at + 1].pause.steps
    }

    /// Drops a record. The next one takes over its pause, if that is the longer.
    fn merge_into_next(&mut self, at: usize) {
        let dropped = self.records.remove(at);
        self.records[at].pause = longer(self.records[at].pause, dropped.pause);
    }

    /// Drops every other record, but not the first, the last or the one after the longest pause.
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

/// An unbroken run of falls in a site's live bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Decline {
    /// How many samples in a row were lower than the one before.
    pub falls: u64,
    /// How many blocks the site lost in those falls.
    pub blocks: u64,
}

/// A summary of one site's samples, from which a leak can be diagnosed.
#[derive(Clone, Debug, Default)]
pub struct Trend {
    /// The level at the latest change.
    pub level: Level,
    /// The site's high-water marks.
    pub peaks: HighWaterMarks,
    /// The latest run of rising lows, each where a fall turned into a rise. It shows a leak
    /// beneath memory that is cleared now and then.
    pub troughs: HighWaterMarks,
    /// The max drawdown in bytes; use [`Self::max_drawdown`]. The field keeps its released name,
    /// because a field cannot be re-exported under another.
    #[doc(hidden)]
    pub swing: u64,
    /// The most bytes in any sample.
    high: u64,
    /// The falls since the latest rise. They show a site whose blocks another site is replacing.
    pub decline: Decline,
}

impl Trend {
    /// The most bytes by which the site ever fell below its high-water mark.
    pub fn max_drawdown(&self) -> u64 {
        self.swing
    }

    /// Adds a sample that differs from the previous one. Returns whether it was recorded as a
    /// high-water mark.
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
            // A full queue of mixed sizes reaches new highs by chance, so those are ignored. At
            // over 1.5 times the last mark, the blocks themselves are growing: start a new series.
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
