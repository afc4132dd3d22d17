//! The live bytes by role, cheaply enough to ask for at every step.
//!
//! A census works out the role of every site. A tally remembers the outcome, and then reads only
//! the sites whose bytes have been seen to vary, since each read is likely to miss the CPU's cache.
//! The ledger's total is its checksum. If that disagrees, it reads the other sites too, and if it
//! still does, a new site holds memory and the roles are worked out again.

use super::census::{Inventory, Part, Stock, TensorRole, parts};
use crate::track::{Amount, Ledger, SiteId, Tracker};
use rustc_hash::FxHashSet;
use std::ops::RangeBounds;

/// The most steps for which roles are remembered.
const MAX_WAIT: u64 = 1024;
/// Changes that cancel out escape the checksum, so each count also reads this many of the ranges
/// that have not varied, in turn.
const SPOT_CHECKS: usize = 128;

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

/// Bytes for each of the [`ROLES`].
type Bytes = [u64; ROLES.len()];

/// The role of a range of one site's bytes, counted either among those from earlier steps or among
/// those of the open step. The last range has no end.
struct Range {
    site: SiteId,
    is_old: bool,
    role: TensorRole,
    start: u64,
    end: u64,
    /// How much of it was live when it was last read.
    live: u64,
}

impl Range {
    /// Brings the range and its part of `bytes` up to date. Returns whether it had changed.
    fn read(&mut self, ledger: &Ledger, bytes: &mut Bytes) -> bool {
        let Some(site) = ledger.site(self.site) else { return false };
        let young = site.live.this_step.bytes;
        let held = if self.is_old { site.live.all.bytes - young } else { young };
        let before =
            std::mem::replace(&mut self.live, held.min(self.end).saturating_sub(self.start));
        bytes[self.role as usize] = bytes[self.role as usize] - before + self.live;
        before != self.live
    }
}

/// The roles of the sites that have been seen to hold memory.
#[derive(Default)]
pub(crate) struct Tally {
    /// The ranges that have differed between two counts, and those that have not.
    moving: Vec<Range>,
    still: Vec<Range>,
    /// Where in `still` the next spot check begins.
    cursor: usize,
    /// The sums of all ranges.
    bytes: Bytes,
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
    ) -> Bytes {
        let (ledger, now) = (tracker.ledger(), tracker.ledger().tag(SiteId::UNKNOWN).born);
        if now >= self.expires {
            *self = Self { expires: now + MAX_WAIT, ..Self::default() };
        }
        for range in &mut self.moving {
            range.read(ledger, &mut self.bytes);
        }
        let start = if self.cursor < self.still.len() { self.cursor } else { 0 };
        self.cursor = self.still.len().min(start + SPOT_CHECKS);
        let is_whole = self.check(start..self.cursor, ledger) || self.check(.., ledger);
        if !is_whole {
            self.adopt(ranges(tracker, inventory, leaking), ledger, now);
        }
        self.bytes
    }

    /// Reads some of the still ranges. Returns whether the sums then account for all that is live.
    fn check(&mut self, among: impl RangeBounds<usize>, ledger: &Ledger) -> bool {
        self.moving.extend(self.still.extract_if(among, |it| it.read(ledger, &mut self.bytes)));
        self.bytes.iter().sum::<u64>() == ledger.total()
    }

    /// Takes `fresh` for all that is live. Sites that hold nothing now keep their ranges, for a job
    /// that asks at several points of its step.
    #[cold]
    fn adopt(&mut self, fresh: Vec<Range>, ledger: &Ledger, now: u64) {
        // A site's habits show in its first steps, so roles last until the newest is twice as old.
        let sites = fresh.iter().filter_map(|range| ledger.site(range.site));
        let newest = sites.map(|site| site.first_active).max().unwrap_or(0);
        self.expires = self.expires.min(now + (now - newest).max(1));
        let renewed = FxHashSet::from_iter(fresh.iter().map(|it| (it.site, it.is_old)));
        for ranges in [&mut self.moving, &mut self.still] {
            ranges.retain(|it| !renewed.contains(&(it.site, it.is_old)));
        }
        self.bytes = Bytes::default();
        fresh.iter().for_each(|range| self.bytes[range.role as usize] += range.live);
        self.still.extend(fresh);
    }
}

/// Ranges that cover all that is live. `inventory` is from another point of another step, so only
/// what it saw of lasting blocks is used.
#[cold]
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
            let is_old = stock.old > 0;
            ranges.push(Range { site: stock.site, is_old, role, start, end, live: bytes });
            start = end;
        }
    }
    ranges
}
