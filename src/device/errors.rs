//! The out-of-memory errors of one device, and whether the job got over the latest.

use crate::diagnose::{CardLedger, Failure, SegmentMap};
use crate::pool::{Pool, Refusal};
use crate::track::SiteId;

/// The first few errors and the latest few are kept.
const MAX_KEPT: usize = 8;
/// A caught error can be followed by one jump back without the job getting any further.
const STEPS_TO_RECOVER: u64 = 2;

struct LatestError {
    site: SiteId,
    bytes_since: u64,
    /// Allocating this much shows that the job has gone on.
    enough: u64,
    is_over: bool,
    map: SegmentMap,
}

/// The card as a refused request found it. Only the driver knows who else uses a crowded one.
pub(crate) fn card_at(refusal: &Refusal, pool: &mut Pool) -> CardLedger {
    let card = CardLedger::new(pool, refusal.card);
    if card.is_crowded() {
        CardLedger { other_processes: pool.other_processes(), ..card }
    } else {
        card
    }
}

#[derive(Default)]
pub struct Errors {
    count: u64,
    kept: Vec<Failure>,
    latest: Option<LatestError>,
}

impl Errors {
    pub(super) fn push(&mut self, failure: Failure, site: SiteId, pool: &Pool) {
        let map = SegmentMap::of(pool, failure.step, true);
        // A job that meets the same error at every step has shown how much work lies between two.
        // Half will do, since block sizes vary with the cache.
        let is_routine = self.kept.last().is_some_and(|last| last.step < failure.step);
        let earlier = self.latest.take().filter(|last| is_routine && last.site == site);
        let between = earlier.map(|last| last.bytes_since / 2).filter(|&bytes| bytes > 0);
        let enough = failure.requested.min(between.unwrap_or(u64::MAX));
        if self.kept.len() == MAX_KEPT {
            self.kept.remove(MAX_KEPT / 2);
        }
        self.kept.push(failure);
        self.count += 1;
        self.latest = Some(LatestError { site, bytes_since: 0, enough, is_over: false, map });
    }

    /// A job has recovered when it goes on stepping, or does the failed work again or in parts.
    /// Returns whether it has just done so.
    #[inline]
    pub(super) fn note_success(&mut self, site: SiteId, size: u64, steps: u64) -> bool {
        let (Some(latest), Some(failure)) = (&mut self.latest, self.kept.last()) else {
            return false;
        };
        latest.bytes_since = latest.bytes_since.saturating_add(size);
        let goes_on = site == latest.site
            || latest.bytes_since >= latest.enough
            || steps >= failure.step + STEPS_TO_RECOVER;
        goes_on && !std::mem::replace(&mut latest.is_over, true)
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    /// Oldest first.
    pub fn kept(&self) -> &[Failure] {
        &self.kept
    }

    /// The error that the job has not recovered from.
    pub fn fatal(&self) -> Option<&Failure> {
        self.latest.as_ref().filter(|latest| !latest.is_over).and(self.kept.last())
    }

    /// The segments at that error.
    pub fn fatal_map(&self) -> Option<&SegmentMap> {
        self.latest.as_ref().filter(|latest| !latest.is_over).map(|latest| &latest.map)
    }
}
