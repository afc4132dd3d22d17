//! What each site held at one moment. The tracker moves on, and an error is judged again later.

use crate::pool::{Pool, State};
use crate::track::{Amount, Habits, Site, SiteId, Tracker, Traits};
use rustc_hash::FxHashMap;

/// One site's live blocks, and all that is known about the site.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stock {
    pub site: SiteId,
    pub held: Amount,
    /// The part of those bytes that is from earlier steps.
    pub old: u64,
    /// The part that nobody asked for, and that was too small to split off.
    pub slack: u64,
    /// The size of its largest live block of the step, as far as the ledger can tell.
    pub largest: u64,
    /// In how many earlier steps it has allocated.
    pub steps: u64,
    pub traits: Traits,
    pub habits: Habits,
    pub grad_mode: bool,
    pub is_workspace: bool,
}

impl Stock {
    /// What `id` holds now, which may be nothing.
    pub fn now(id: SiteId, tracker: &Tracker) -> Self {
        let site = tracker.ledger().site(id);
        let live = site.map(|site| site.live).unwrap_or_default();
        Self {
            site: id,
            held: live.all,
            old: live.all.bytes - live.this_step.bytes,
            slack: site.map_or(0, |site| live.all.bytes.saturating_sub(site.wanted)),
            largest: site.map_or(0, |site| site.largest_in_step.min(live.this_step.bytes)),
            steps: site.map_or(0, |site| site.active_steps),
            traits: tracker.stacks().traits(id),
            habits: site.map(|site| site.habits).unwrap_or_default(),
            grad_mode: tracker.stacks().ran_in_grad_mode(id),
            is_workspace: tracker.stacks().is_workspace(id),
        }
    }

    /// Every site that holds something now.
    pub fn all_now(tracker: &Tracker) -> Vec<Self> {
        let sites = tracker.ledger().sites().filter(|(_, site)| site.live.all.blocks > 0);
        sites.map(|(id, _)| Self::now(id, tracker)).collect()
    }

    /// Every site that held something at the job's peak. What it has carried from step to step since
    /// is taken to have been old then.
    pub fn all_at_peak(tracker: &Tracker) -> Vec<Self> {
        let stock = |(id, site): (SiteId, &Site)| {
            let held = Some(tracker.ledger().at_peak(site)).filter(|held| held.blocks > 0)?;
            let (stock, settled) = (Self::now(id, tracker), site.settled);
            let renewed = if stock.steps > 1 { settled.this_step.bytes } else { 0 };
            let slack = settled.all.bytes.saturating_sub(site.trend.level.bytes);
            Some(Self { held, slack, old: held.bytes.min(settled.all.bytes - renewed), ..stock })
        };
        tracker.ledger().sites().filter_map(stock).collect()
    }

    /// The bytes of its blocks from the open step.
    pub fn young(&self) -> u64 {
        self.held.bytes - self.old
    }
}

/// Takes `bytes` that are not on the card from the sites whose blocks lie in pools with their own
/// allocators, in proportion.
pub(crate) fn leave_out_unmapped(stocks: &mut [Stock], bytes: u64, pool: &Pool) {
    if bytes == 0 {
        return;
    }
    let mut in_pools = FxHashMap::<SiteId, u64>::default();
    let segments = pool.segments().filter(|it| it.pool.is_some_and(|id| pool.has_upstream(id)));
    for block in segments.flat_map(|it| it.blocks).filter(|it| it.state == State::Live) {
        *in_pools.entry(SiteId(block.tag.site)).or_default() += block.size;
    }
    let (mut bytes, mut among) = (bytes, in_pools.values().sum::<u64>());
    for stock in stocks {
        let Some(&own) = in_pools.get(&stock.site) else { continue };
        let share = super::share(own, bytes, among).min(stock.held.bytes);
        (bytes, among) = (bytes.saturating_sub(share), among - own);
        stock.held.bytes -= share;
        stock.old = stock.old.min(stock.held.bytes);
    }
}
