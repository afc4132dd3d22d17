//! Iterations of a loop whose body allocates at one position only, such as `for x in xs: model(x)`.
//!
//! The position never changes, so the sign of a new call is that its first allocation, the
//! *marker*, comes again: the same stack in the same layer. Two things can mislead. The first call
//! may begin with allocations that no later call makes, and a call may begin with a loop of its
//! own, such as one over the images of a batch. So returns are trusted only after a few, and the
//! count is then made good.

/// How many of a call's first allocations may stand in for the very first.
const CANDIDATES: usize = 16;
/// Returns that prove the marker, and that prove a later candidate in its place.
const PROOF: u64 = 8;
const PROOF_OF_SUBSTITUTE: u64 = 24;
/// A run of allocations this many times the gap between returns shows that those were not calls.
const TAIL: u64 = 4;

/// A batch is at most this long, and at most one in this many of the iterations so far.
const MAX_BATCH: u64 = 512;
const BATCHES_SO_FAR: u64 = 64;

/// Iterations of a loop that runs no model, ended together. Each may be a single allocation, which
/// costs much less than ending a step.
#[derive(Default)]
pub(super) struct IterationBatch {
    pub held: u64,
    pub size: u64,
    ended: u64,
}

impl IterationBatch {
    /// Sizes vary, so that they cannot fall in step with a pattern in the loop.
    pub(super) fn grow(&mut self, ended: u64) {
        self.ended += ended;
        let longest = (self.ended / BATCHES_SO_FAR).min(MAX_BATCH);
        let jitter = self.ended.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48;
        self.size = longest - jitter % (longest / 4 + 1);
    }
}

struct Candidate {
    key: u64,
    size: u64,
    returns: u64,
}

#[derive(Default)]
pub(super) struct Repeats {
    /// Distinct allocations in the order first seen. The first is the marker.
    candidates: Vec<Candidate>,
    previous: u64,
    proven: bool,
    /// Allocations since the marker, and between its latest two returns.
    since: u64,
    period: u64,
    /// A marker known to lie in a loop within the call, and the shortest gap that is a call.
    inner_loop: (u64, u64),
}

impl Repeats {
    /// The job has moved on. Returns the iterations not yet counted. One operation can make several
    /// equal blocks, so a short run of a single key is none.
    #[inline]
    pub(super) fn leave(&mut self) -> u64 {
        self.discount_inner_loop();
        let uncounted =
            self.candidates.first().filter(|_| self.period > 1).map_or(0, |marker| marker.returns);
        self.candidates.clear();
        (self.proven, self.since, self.period) = (false, 0, 0);
        uncounted
    }

    fn discount_inner_loop(&mut self) {
        let shortest_call = TAIL * self.period;
        if let Some(marker) =
            self.candidates.first_mut().filter(|_| (1..self.since).contains(&shortest_call))
        {
            (self.inner_loop, marker.returns) = ((marker.key, shortest_call), 0);
        }
    }

    /// How many iterations this allocation shows to have ended. Where one operation is all that a
    /// model does, a block below `1 / by_product` of its first is not a new call.
    #[inline]
    pub(super) fn observe(&mut self, key: u64, size: u64, by_product: u64) -> u64 {
        let directly_again = std::mem::replace(&mut self.previous, key) == key;
        self.since += u64::from(!self.candidates.is_empty());
        let Some(at) = self.candidates.iter().position(|candidate| candidate.key == key) else {
            if let [marker] = &mut self.candidates[..]
                && !self.proven
            {
                // Its returns so far were the further blocks of one operation.
                (marker.returns, self.period) = (0, 0);
            }
            if self.candidates.len() < CANDIDATES {
                self.candidates.push(Candidate { key, size, returns: 0 });
            }
            return 0;
        };
        if directly_again
            && (at + 1 < self.candidates.len() || size < self.candidates[at].size / by_product)
        {
            return 0;
        }
        if at == 0 {
            return self.marker_returned();
        }
        self.candidates[at].returns += 1;
        if self.period > 0 || self.candidates[at].returns < PROOF_OF_SUBSTITUTE {
            return 0;
        }
        let first = self.candidates.iter().position(|candidate| candidate.returns > 0);
        self.candidates.drain(..first.unwrap_or(0));
        (self.proven, self.period, self.since) = (true, self.since, 0);
        std::mem::take(&mut self.candidates[0].returns)
    }

    fn marker_returned(&mut self) -> u64 {
        self.discount_inner_loop();
        let (gap, marker) = (std::mem::take(&mut self.since), &mut self.candidates[0]);
        if marker.key == self.inner_loop.0 && gap <= self.inner_loop.1 {
            return 0;
        }
        self.period = gap;
        marker.returns += 1;
        self.proven |= marker.returns >= PROOF;

        if self.proven { std::mem::take(&mut marker.returns) } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In PyTorch 2.8, each linear layer takes a scratch block after its output.
    #[test]
    fn a_first_operation_with_two_blocks_is_not_two_calls() {
        let call = [(1, 8192), (1, 1 << 20), (2, 8192), (3, 8192), (3, 1 << 20)];
        let mut repeats = Repeats::default();
        let blocks = call.repeat(50).into_iter();
        let ended: u64 = blocks.map(|(key, size)| repeats.observe(key, size, 8)).sum();
        assert_eq!(ended + repeats.leave(), 49);
    }
}
