//! How what one spot holds has moved.
//!
//! A *turn* begins when the spot allocates after another has. What it holds is sampled then, so
//! always at the same point of whatever loop it is in. A *rise* is a sample with more blocks than
//! any before.

use crate::diagnose::MIN_STEPS;
use crate::track::{Amount, Work};

/// Two rises are a variable and the one that keeps its previous value.
pub const PILE: u64 = 3;
/// One operation may ask for several blocks in a row. More than this are a loop with one spot.
const MAX_OPERATION: u64 = 8;
/// One block that is replaced by a larger one: this often by equal amounts, or twice as often.
const EVEN_SIZE_GROWTHS: u64 = 4;
const MIN_SIZE_GROWTH: u64 = 512;

/// Counts of allocations, which tell what went on between two moments.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub all: u64,
    pub in_models: u64,
    pub in_backward: u64,
}

impl Counts {
    pub fn count(&mut self, work: Work) {
        self.all += 1;
        self.in_models += u64::from(work == Work::Model);
        self.in_backward += u64::from(work == Work::Backward);
    }

    pub fn since(self, earlier: Self) -> Self {
        Self {
            all: self.all - earlier.all,
            in_models: self.in_models - earlier.in_models,
            in_backward: self.in_backward - earlier.in_backward,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Series {
    /// `None` where there are no frames, and so no turns.
    pub work: Option<Work>,
    /// Whether the user's own code made the call.
    pub is_own: bool,
    pub live: Amount,
    pub high: Amount,
    /// The most blocks that it has given back from a high.
    max_drawdown: u64,
    pub collected: u64,

    pub turns: u64,
    run: u64,
    pub rises: u64,
    /// The rises in whose turn a backward pass ran.
    pub trained_rises: u64,
    /// The turn of the latest rise, and the most turns that one took.
    rose_in: u64,
    pause: u64,
    /// At its first allocation, its latest turn and its latest allocation.
    pub first: Counts,
    turn: Counts,
    pub last: Counts,
    /// Since its latest allocation, another was as large as all that it held.
    pub is_gathered: bool,
    /// Whether its growth has been considered for a search.
    pub is_noticed: bool,

    /// Its latest size; how often in a row that has grown, from what, and how often by `increase`.
    pub size: u64,
    pub size_growths: u64,
    grown_from: u64,
    even_growths: u64,
    pub increase: u64,
}

impl Series {
    pub fn new(work: Option<Work>, is_own: bool) -> Self {
        Self { work, is_own, ..Self::default() }
    }

    pub fn allocated(&mut self, size: u64, after_another: bool, now: Counts) {
        self.run = if after_another { 1 } else { self.run + 1 };
        let may_loop = self.is_own || self.work == Some(Work::Model);
        if self.turns == 0 {
            (self.first, self.turn, self.turns) = (now, now, 1);
        } else if self.work.is_some() && (after_another || may_loop && self.run > MAX_OPERATION) {
            self.sample(now);
            (self.turn, self.turns) = (now, self.turns + 1);
        }
        self.follow_size(size);
        (self.last, self.is_gathered) = (now, false);
        self.live += Amount { bytes: size, blocks: 1 };
    }

    pub fn freed(&mut self, size: u64, by_collector: bool) {
        self.live = Amount { bytes: self.live.bytes - size, blocks: self.live.blocks - 1 };
        self.collected += u64::from(by_collector);
    }

    /// Hears of another spot's allocation. Returns whether a later one could still gather its blocks.
    pub fn outlasts(&mut self, size: u64) -> bool {
        self.is_gathered = self.live.blocks > 1 && size >= self.live.bytes;
        self.live.blocks > 1 && !self.is_gathered
    }

    fn sample(&mut self, now: Counts) {
        if self.live.blocks > self.high.blocks {
            self.rises += 1;
            self.trained_rises += u64::from(now.since(self.turn).in_backward > 0);
            self.pause = self.pause.max(self.turns - self.rose_in);
            (self.high, self.rose_in) = (self.live, self.turns);
        }
        self.max_drawdown = self.max_drawdown.max(self.high.blocks - self.live.blocks);
    }

    fn follow_size(&mut self, size: u64) {
        if size > self.size && self.live.blocks > 0 {
            let increase = size - self.size;
            self.even_growths = if increase == self.increase { self.even_growths + 1 } else { 1 };
            (self.size_growths, self.increase) = (self.size_growths + 1, increase);
        } else {
            (self.size_growths, self.even_growths, self.increase, self.grown_from) =
                (0, 0, 0, size);
        }
        self.size = size;
    }

    /// Takes the last sample. If the blocks have gone, the last turn was never seen to end.
    pub fn ended(mut self, now: Counts) -> Self {
        if self.is_gone() {
            self.turns -= 1;
        } else {
            self.sample(now);
        }
        self
    }

    pub fn is_gone(&self) -> bool {
        2 * self.live.blocks < self.high.blocks
    }

    /// How far it has grown, if that would be a leak even once it is gone. Otherwise 0.
    pub fn pace(&self) -> u64 {
        let is_forward = matches!(self.work, Some(Work::Plain | Work::Model));
        match () {
            () if self.trained_rises >= PILE || is_forward && self.rises >= MIN_STEPS => self.rises,
            () if self.is_growing_in_size() && self.span().in_backward > 0 => self.size_growths,
            () => 0,
        }
    }

    /// Spots of one loop reach their pace a moment apart, and one search should serve them all.
    pub fn is_growing(&self) -> bool {
        self.pace() > 0 || self.rises + 1 >= PILE && self.turns - self.rose_in <= self.pause
    }

    /// Whether it has gone on turning with no rise, or has been emptied on the way.
    pub fn has_levelled_off(&self) -> bool {
        let max_pause = (2 * self.pause).saturating_sub(1).max(self.rises / 4).max(1);
        self.turns - self.rose_in >= max_pause || self.high.blocks <= 2 * self.max_drawdown
    }

    pub fn is_growing_in_size(&self) -> bool {
        (self.even_growths >= EVEN_SIZE_GROWTHS || self.size_growths >= 2 * EVEN_SIZE_GROWTHS)
            && self.size - self.grown_from >= MIN_SIZE_GROWTH
    }

    /// What went on from its first allocation to its last.
    pub fn span(&self) -> Counts {
        self.last.since(self.first)
    }
}
