//! A report's table of the sites that hold the most. Each source line is stored once, and stacks
//! refer to it by index.

use crate::diagnose::{Finding, Line, Purpose, SegmentMap, Stack};
use crate::track::{Amount, Ledger, Site, SiteId, Tracker};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;

/// How many sites are listed for each of the measures in [`Holdings`], and for the map.
const MAX_BY_MEASURE: usize = 100;
/// The sites of this many leading findings are listed whatever their size.
const MAX_FINDINGS: usize = 8;

/// What a site holds, by three measures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holdings {
    /// What it held when the most was allocated on the device.
    pub at_peak: Amount,
    /// What it held at the end of the latest step. With fewer than two steps, what it holds now.
    pub at_end: Amount,
    /// The part of `at_end` that was born before that step.
    pub survivors: Amount,
}

impl Holdings {
    fn of(site: &Site, ledger: &Ledger) -> Self {
        let (at_end, young) = match ledger.now().steps {
            0 | 1 => (site.live.all, Amount::default()),
            _ => (site.settled.all, site.settled.this_step),
        };
        let survivors =
            Amount { bytes: at_end.bytes - young.bytes, blocks: at_end.blocks - young.blocks };
        Self { at_peak: ledger.at_peak(site), at_end, survivors }
    }

    fn add(&mut self, other: Self) {
        self.at_peak += other.at_peak;
        self.at_end += other.at_end;
        self.survivors += other.survivors;
    }
}

/// One row of a [`SiteTable`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteEntry {
    /// Its stack, as indices into the table's `lines`, innermost first.
    pub stack: Vec<u32>,
    /// What its blocks are for.
    pub purpose: Purpose,
    /// What it holds. The three measures are serialised as fields of the row.
    #[serde(flatten)]
    pub held: Holdings,
    /// Pairs of a step and bytes: some of its high-water marks, then its latest level.
    pub growth: Vec<(u64, u64)>,
}

/// A device's largest sites, and the map that refers to them. `sites` and `other_sites` add up to
/// the device's totals.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SiteTable {
    /// Every distinct line in the stacks of `sites`.
    pub lines: Vec<Line>,
    /// The listed sites, ordered by what they held at the peak, largest first.
    pub sites: Vec<SiteEntry>,
    /// The sum of the sites that are not listed.
    pub other_sites: Holdings,
    /// The step in which the most was allocated.
    pub peak_step: u64,
    /// The segments at a fatal error, or else at a recent step. `None` if tracking failed, or the
    /// report was written by an early release.
    pub map: Option<SegmentMap>,
}

impl SiteTable {
    /// Lists the largest sites by each measure, and those in `map` and the leading `findings`. The
    /// map's site ids are replaced by indices into the table.
    pub(super) fn new(tracker: &Tracker, findings: &[Finding], mut map: SegmentMap) -> Self {
        let ledger = tracker.ledger();
        let mut held: Vec<_> =
            (ledger.sites()).map(|(id, site)| (id, site, Holdings::of(site, ledger))).collect();
        let mut wanted = pins(&map);
        let named = findings.iter().take(MAX_FINDINGS).flat_map(|finding| &finding.sites);
        wanted.extend(named.map(|share| share.site));
        let measures: [fn(&Holdings) -> u64; 3] =
            [|it| it.survivors.bytes, |it| it.at_end.bytes, |it| it.at_peak.bytes];
        for measure in measures {
            held.sort_by_key(|(_, _, holdings)| Reverse(measure(holdings)));
            let largest = held.iter().take(MAX_BY_MEASURE).filter(|(.., it)| measure(it) > 0);
            wanted.extend(largest.map(|&(id, ..)| id));
        }
        wanted.sort();

        let mut table = Self { peak_step: ledger.peak_step(), ..Self::default() };
        let (mut places, mut lines) = (FxHashMap::default(), FxHashMap::default());
        for (id, site, held) in held {
            if wanted.binary_search(&id).is_err() {
                table.other_sites.add(held);
                continue;
            }
            let number = |line: Line| {
                *lines.entry(line).or_insert_with_key(|line| {
                    table.lines.push(line.clone());
                    table.lines.len() as u32 - 1
                })
            };
            let stack = Stack::of(id, tracker).0.into_iter().map(number).collect();
            places.insert(id.0, table.sites.len() as u32);
            let purpose = Purpose::of(id, tracker);
            table.sites.push(SiteEntry { stack, purpose, held, growth: growth(site) });
        }
        for stretch in map.segments.iter_mut().flat_map(|segment| &mut segment.stretches) {
            stretch.site = stretch.site.and_then(|site| places.get(&site).copied());
        }
        Self { map: Some(map), ..table }
    }

    /// Looks up the lines of a site's stack. An index out of range, as in a damaged report, is
    /// skipped.
    pub fn stack(&self, site: &SiteEntry) -> Stack {
        Stack(site.stack.iter().filter_map(|&at| self.lines.get(at as usize).cloned()).collect())
    }
}

/// The first sites to appear in the map, which begins with the segments that pin the most.
fn pins(map: &SegmentMap) -> Vec<SiteId> {
    let mut sites = Vec::new();
    let stretches = map.segments.iter().flat_map(|segment| &segment.stretches);
    for site in stretches.filter_map(|stretch| stretch.site.map(SiteId)) {
        if sites.len() < MAX_BY_MEASURE && !sites.contains(&site) {
            sites.push(site);
        }
    }
    sites
}

/// The points of [`SiteEntry::growth`].
fn growth(site: &Site) -> Vec<(u64, u64)> {
    let highs = site.trend.peaks.records().iter().map(|record| record.level);
    let mut points: Vec<_> =
        highs.chain([site.trend.level]).map(|level| (level.time.steps, level.bytes)).collect();
    points.dedup();
    points
}
