//! Feeding the events of a trace or a snapshot to the tracker, for a pool that the caller drives.

use super::{Device, History};
use crate::diagnose::{self, Cause, Failure, Verdict};
use crate::pool::{Allocation, Refusal, Tag};
use crate::track::{Caller, SiteId};

impl Device {
    pub(crate) fn import_request(&mut self, size: u64, caller: &impl Caller) -> Tag {
        let tag = self.request(size, caller);
        self.take_alerts();
        tag
    }

    pub(crate) fn import_block(&mut self, block: &Allocation) {
        self.note_allocation(block);
    }

    pub(crate) fn import_free(&mut self, block: &Allocation) {
        self.tracking(|history, _| history.tracker.freed(block));
    }

    pub(crate) fn import_refusal(&mut self, refusal: &Refusal, site: SiteId, starts_late: bool) {
        self.tracking(|History { tracker, errors, .. }, pool| {
            let failure = diagnose::failure(pool, tracker, refusal, site);
            let earlier_leak = starts_late.then(|| with_earlier_leak(&failure)).flatten();
            errors.push(earlier_leak.unwrap_or(failure), site, pool);
            tracker.refused();
        });
    }
}

/// A history that starts late shows only the end of a leak. If all that the leaking sites hold
/// outweighs the other causes, this is the failure with the leak to blame.
fn with_earlier_leak(failure: &Failure) -> Option<Failure> {
    let bytes = failure.leaks.iter().map(|leak| leak.rise.last.bytes).sum();
    let outweighs = failure.verdict == Verdict::Capacity || bytes > failure.causes[0].bytes;
    if !outweighs || bytes < failure.shortfall {
        return None;
    }
    // The stored form leaves out the finding behind the former verdict.
    let mut blamed: Failure = serde_json::from_value(serde_json::to_value(failure).ok()?).ok()?;
    (blamed.verdict, blamed.leaks) = (Verdict::Leak, failure.leaks.clone());
    blamed.live_by_site.clone_from(&failure.live_by_site);
    blamed.causes.retain(|cause| !matches!(cause.kind, Verdict::Leak | Verdict::Capacity));
    blamed.causes.insert(0, Cause { kind: Verdict::Leak, bytes, sufficient: true });
    Some(blamed)
}
