//! The live bytes by role, cheaply enough to ask for at every step.
//!
//! A census works out the role of every site. A tally remembers the outcome, and afterwards only
//! reads what those sites hold, so its bytes are always those of the moment. If they fall short of
//! the ledger's total, some other site holds memory, and the roles are worked out again.

use super::census::{Inventory, Part, Stock, TensorRole, parts};
use crate::track::{Amount, Ledger, SiteId, Tracker};
use rustc_hash::FxHashSet;

/// The most steps for which roles are remembered.
const MAX_WAIT: u64 = 1024;

/// Every role, in the order of its declaration.
pub(crate) const ROLES: [TensorRole; 12] = {
    use TensorRole::*;
    [
        Parameters,
        Buffers,
        Gradients,
        OptimizerState,
        Activations,
        Temporaries,
        Inputs,
        KvCache,
        Communication,
        Workspace,
        Held,
        Other,
    ]
};
const _: () = assert!(TensorRole::Other as usize + 1 == ROLES.len());

/// The role of a range of one site's bytes, counted either among those from earlier steps or among
/// those of the open step. The last range has no end.
struct Range {
    site: SiteId,
    is_old: bool,
    role: TensorRole,
    start: u64,
    end: u64,
}

/// The roles of the sites that have been seen to hold memory.
#[derive(Default)]
pub(crate) struct Tally {
    ranges: Vec<Range>,
    /// The ledger's stamp at which they are forgotten.
    expires: u64,
}

impl Tally {
    /// The live bytes of each of the [`ROLES`]. They add up to the ledger's total. Whoever changes
    /// `inventory` or `leaking` must start a new tally.
    pub fn count(
        &mut self,
        tracker: &Tracker,
        inventory: Option<&Inventory>,
        leaking: &[SiteId],
    ) -> [u64; ROLES.len()] {
        let (ledger, now) = (tracker.ledger(), tracker.ledger().tag(SiteId::UNKNOWN).born);
        if now >= self.expires {
            *self = Self { ranges: Vec::new(), expires: now + MAX_WAIT };
        }
        let bytes = self.read(ledger);
        if bytes.iter().sum::<u64>() == ledger.total() {
            return bytes;
        }
        let fresh = ranges(tracker, inventory, leaking);
        // A site's habits show in its first steps, so roles last until the newest is twice as old.
        let sites = fresh.iter().filter_map(|range| ledger.site(range.site));
        let newest = sites.map(|site| site.first_active).max().unwrap_or(0);
        self.expires = self.expires.min(now + (now - newest).max(1));
        // The others stay, for a job that asks at several points of its step.
        let renewed = FxHashSet::from_iter(fresh.iter().map(|it| (it.site, it.is_old)));
        self.ranges.retain(|it| !renewed.contains(&(it.site, it.is_old)));
        self.ranges.extend(fresh);
        self.read(ledger)
    }

    fn read(&self, ledger: &Ledger) -> [u64; ROLES.len()] {
        let mut bytes = [0; ROLES.len()];
        for range in &self.ranges {
            let Some(site) = ledger.site(range.site) else { continue };
            let young = site.live.this_step.bytes;
            let held = if range.is_old { site.live.all.bytes - young } else { young };
            bytes[range.role as usize] += held.min(range.end).saturating_sub(range.start);
        }
        bytes
    }
}

/// Ranges that cover all that is live. `inventory` is from another point of another step, so only
/// what it saw of lasting blocks is used.
fn ranges(tracker: &Tracker, inventory: Option<&Inventory>, leaking: &[SiteId]) -> Vec<Range> {
    let (mut stocks, mut young) = (Vec::new(), Vec::new());
    for stock in Stock::all_now(tracker) {
        let with =
            |bytes, old, slack| Stock { held: Amount { bytes, ..stock.held }, old, slack, ..stock };
        let slack = stock.slack.min(stock.old);
        stocks.extend((stock.old > 0).then(|| with(stock.old, stock.old, slack)));
        young.extend((stock.young() > 0).then(|| with(stock.young(), 0, stock.slack - slack)));
    }
    let old = stocks.len();
    stocks.append(&mut young);
    let groups = inventory.iter().flat_map(|it| &it.groups).filter(|it| it.is_old).cloned();
    let lasting = Inventory { groups: groups.collect(), ..Inventory::default() };
    let steps = tracker.clock().now().steps;
    let mut all = parts(&stocks[..old], Some(&lasting), steps, leaking);
    // The role of a new gradient depends on the old weights, so those are passed again.
    all.extend(parts(&stocks, None, steps, leaking).into_iter().filter(|it| it.stock.old == 0));

    let mut ranges = Vec::with_capacity(all.len());
    for of_stock in all.chunk_by(|a, b| std::ptr::eq(a.stock, b.stock)) {
        let mut start = 0;
        for &Part { stock, role, bytes, .. } in of_stock {
            let end = if start + bytes < stock.held.bytes { start + bytes } else { u64::MAX };
            ranges.push(Range { site: stock.site, is_old: stock.old > 0, role, start, end });
            start = end;
        }
    }
    ranges
}
