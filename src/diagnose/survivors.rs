//! Survivors: blocks that outlive steps at sites that do not leak, such as parameters.

use super::finding::{Age, Finding, Kind};
use super::leaks::Leak;
use crate::track::{Holding, SiteId, Tracker};
use crate::units::{count, size};
use rustc_hash::FxHashSet;

const MAX_FINDINGS: usize = 50;

/// One finding for each site that is not in `leaks` and has blocks that lived through a whole step,
/// largest first. In a job of fewer than two steps, any block that is live now counts.
pub fn survivors(tracker: &Tracker, leaks: &[Leak]) -> Vec<Finding> {
    let ledger = tracker.ledger();
    let has_steps = ledger.now().steps > 1;
    let leaking: FxHashSet<_> = leaks.iter().map(|leak| leak.site).collect();
    let mut held: Vec<_> = (ledger.sites())
        .map(|(id, site)| (id, if has_steps { &site.settled } else { &site.live }))
        .filter(|(_, holding)| {
            holding.all.blocks > if has_steps { holding.this_step.blocks } else { 0 }
        })
        .filter(|(id, _)| !leaking.contains(id))
        .collect();
    held.sort_by_key(|(_, holding)| std::cmp::Reverse(holding.all.bytes));
    let survivor = |&(id, holding): &(SiteId, &Holding)| {
        let finding = Finding::about(Kind::Survivor, vec![(id, holding.all)], tracker);
        Finding {
            summary: format!(
                "{} of {} in {}, not growing.",
                size(finding.bytes),
                finding.purpose.name(),
                count(finding.blocks, "block")
            ),
            advice: "Nothing to fix.".into(),
            age: Some(Age::of(holding, ledger)),
            ..finding
        }
    };
    held.iter().take(MAX_FINDINGS).map(survivor).collect()
}
