//! What each site holds. An allocation or a free costs a few additions; the end of a step costs
//! a visit to the sites that it touched.

use super::sizes::Sizes;
use super::stack::SiteId;
use super::steps::Time;
use super::trend::{Level, Trend};
use crate::pool::{Allocation, Tag};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amount {
    pub bytes: u64,
    pub blocks: u64,
}

impl Amount {
    #[inline]
    fn add(&mut self, bytes: u64) {
        (self.bytes, self.blocks) = (self.bytes + bytes, self.blocks + 1);
    }

    #[inline]
    fn remove(&mut self, bytes: u64) {
        (self.bytes, self.blocks) = (self.bytes - bytes, self.blocks - 1);
    }
}

impl std::ops::AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        (self.bytes, self.blocks) = (self.bytes + other.bytes, self.blocks + other.blocks);
    }
}

/// The live blocks of a site.
#[derive(Clone, Copy, Debug, Default)]
pub struct Holding {
    pub all: Amount,
    /// The part born in the open step, or in the step that has just ended.
    pub this_step: Amount,
    /// Likewise for the epoch.
    pub this_epoch: Amount,
    /// The sum over the blocks of the step in which each was born.
    births: u128,
}

#[derive(Default)]
pub struct Site {
    pub live: Holding,
    /// `live` at the end of the latest step.
    pub settled: Holding,
    /// Follows `wanted`, since a block's size varies with what happened to be cached.
    pub trend: Trend,
    wanted: u64,
    allocations: u64,
    /// The largest block of the open step.
    pub largest_in_step: u64,
    /// Of each step's largest block, since one line often makes blocks of several sizes.
    sizes: Sizes,
    active_steps: u64,
    touched: bool,
    /// What it held when the ledger's total reached `peak`. It is noted at the next change.
    at_peak: Amount,
    peak: u64,
}

/// A site's largest block in one step, beside those of its earlier steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outlier {
    pub size: u64,
    pub step: u64,
    pub median: u64,
    pub percentile_99: u64,
}

impl Site {
    /// A block is an outlier at this many times the site's median.
    const OUTLIER: u64 = 3;
    /// How many earlier steps, or else earlier blocks, make a size usual.
    const MIN_HISTORY: u64 = 3;

    /// A block of `size` in the open step, numbered `step`, if that is far larger than usual.
    /// Earlier blocks of the same step are a guide only in `plain` code: one line of a model or a
    /// backward pass stands for many layers, each with its own size.
    pub fn outlier(&self, size: u64, step: u64, plain: impl FnOnce() -> bool) -> Option<Outlier> {
        let (median, percentile_99) = if self.sizes.count() >= Self::MIN_HISTORY {
            (self.sizes.percentile(50)?, self.sizes.percentile(99)?)
        } else if self.allocations >= Self::MIN_HISTORY && plain() {
            let usual = self.largest_in_step.max(self.sizes.percentile(100).unwrap_or(0));
            (usual, usual)
        } else {
            return None;
        };
        (1..=size / Self::OUTLIER).contains(&median).then_some(Outlier {
            size,
            step,
            median,
            percentile_99,
        })
    }
}

#[derive(Default)]
pub struct Ledger {
    /// By site. Most sites are inner nodes of the tree, and allocate nothing.
    sites: Vec<Option<Box<Site>>>,
    /// The sites whose `settled` may differ from `live`.
    touched: Vec<SiteId>,
    /// Stamps blocks with their step. It goes on when the clock starts again.
    stamp: u64,
    epoch_start: u64,
    /// The end of the latest step.
    now: Time,
    /// How often a site has reached a new high.
    records: u64,
    /// The live bytes of all sites, their highest, and the step that had it.
    total: u64,
    peak: u64,
    peak_step: u64,
    /// An error has cut the open step short, so its largest blocks are not the usual ones.
    pub(super) cut_short: bool,
}

impl Ledger {
    #[inline(always)]
    fn touch(&mut self, id: SiteId) -> &mut Site {
        if !self.site(id).is_some_and(|site| site.touched) {
            self.touch_first(id);
        }
        let site = self.sites[id.0 as usize].as_deref_mut().expect("a touched site exists");
        if site.peak != self.peak {
            (site.at_peak, site.peak) = (site.live.all, self.peak);
        }
        site
    }

    #[inline(never)]
    fn touch_first(&mut self, id: SiteId) {
        if self.sites.len() <= id.0 as usize {
            self.sites.resize_with(id.0 as usize + 1, || None);
        }
        self.sites[id.0 as usize].get_or_insert_default().touched = true;
        self.touched.push(id);
    }

    #[inline]
    pub(crate) fn tag(&self, site: SiteId) -> Tag {
        Tag { site: site.0, born: self.stamp }
    }

    #[inline]
    pub(super) fn add(&mut self, &Allocation { tag, size: bytes, wanted, .. }: &Allocation) {
        let site = self.touch(SiteId(tag.site));
        site.live.all.add(bytes);
        site.live.this_step.add(bytes);
        site.live.this_epoch.add(bytes);
        site.live.births += u128::from(tag.born);
        site.wanted += wanted;
        site.allocations += 1;
        site.largest_in_step = site.largest_in_step.max(bytes);
        self.total += bytes;
        if self.total > self.peak {
            (self.peak, self.peak_step) = (self.total, self.now.steps + 1);
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, &Allocation { tag, size: bytes, wanted, .. }: &Allocation) {
        let (this_step, this_epoch) = (tag.born == self.stamp, tag.born >= self.epoch_start);
        self.total -= bytes;
        let site = self.touch(SiteId(tag.site));
        site.wanted -= wanted;
        let live = &mut site.live;
        live.all.remove(bytes);
        live.births -= u128::from(tag.born);
        if this_step {
            live.this_step.remove(bytes);
        }
        if this_epoch {
            live.this_epoch.remove(bytes);
        }
    }

    pub(super) fn end_step(&mut self, now: Time, opens_epoch: bool, training: bool) {
        if opens_epoch && self.now.steps > 0 {
            self.epoch_start = self.stamp;
            for site in self.sites.iter_mut().flatten() {
                site.live.this_epoch = site.live.this_step;
                site.settled.this_epoch = site.live.this_step;
            }
        }
        let (sites, whole) = (&mut self.sites, !std::mem::take(&mut self.cut_short));
        self.touched.retain(|id| {
            let Some(site) = &mut sites[id.0 as usize] else { return false };
            if site.largest_in_step > 0 {
                let largest = std::mem::take(&mut site.largest_in_step);
                if whole {
                    site.sizes.add(largest);
                }
                site.active_steps += 1;
            }
            site.settled = site.live;
            let (bytes, blocks) = (site.wanted, site.live.all.blocks);
            if bytes != site.trend.level.bytes {
                let level = Level { time: now, bytes, blocks, active_steps: site.active_steps };
                self.records += u64::from(site.trend.push(level, training));
            }
            // Its young blocks are old at the end of the next step, even if nothing touches them.
            site.touched = std::mem::take(&mut site.live.this_step).blocks > 0;
            site.touched
        });
        self.stamp += now.steps - self.now.steps;
        self.now = now;
    }

    /// Forgets every trend. Live blocks stay on the books.
    pub(super) fn restart(&mut self) {
        (self.now, self.peak, self.peak_step) = (Time::default(), self.total, 1);
        for id in 0..self.sites.len() as u32 {
            if self.sites[id as usize].is_some() {
                let site = self.touch(SiteId(id));
                (site.trend, site.at_peak) = (Trend::default(), site.live.all);
            }
        }
    }

    pub fn sites(&self) -> impl Iterator<Item = (SiteId, &Site)> {
        (0..).map(SiteId).zip(&self.sites).filter_map(|(id, site)| Some((id, site.as_deref()?)))
    }

    /// Every site that has allocated in the open step, and a few more.
    pub(super) fn touched(&self) -> impl Iterator<Item = (SiteId, &Site)> {
        self.touched.iter().filter_map(|&id| Some((id, self.site(id)?)))
    }

    #[inline]
    pub fn site(&self, id: SiteId) -> Option<&Site> {
        self.sites.get(id.0 as usize)?.as_deref()
    }

    /// What the site held when all together held the most.
    pub fn at_peak(&self, site: &Site) -> Amount {
        if site.peak == self.peak { site.at_peak } else { site.live.all }
    }

    pub fn peak_step(&self) -> u64 {
        self.peak_step
    }

    pub fn records(&self) -> u64 {
        self.records
    }

    /// The end of the latest step that the trends have seen.
    pub fn now(&self) -> Time {
        self.now
    }

    /// How many step ends the blocks have lived through, on average.
    pub fn mean_age(&self, holding: &Holding) -> f64 {
        let mean_birth = holding.births as f64 / holding.all.blocks.max(1) as f64;
        (self.stamp as f64 - mean_birth).min(self.now.steps as f64)
    }
}
