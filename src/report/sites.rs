//! A report's table of the sites that hold the most. Each source line is stored once, and stacks
//! refer to it by index.

use crate::diagnose::sums::{self, Room};
use crate::diagnose::{Finding, Line, Purpose, SegmentMap, Stack};
use crate::track::{Amount, Ledger, Site, SiteId, Tracker};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;

/// How many sites are listed for each of the measures in [`Holdings`], and for the map.
const MAX_BY_MEASURE: usize = 100;
/// How many sums of the other sites are listed for each measure.
const SUMS_BY_MEASURE: Room = Room { by_layer: 50, by_line: 50 };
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

    fn sum<'a>(sites: impl IntoIterator<Item = &'a HeldBy<'a>>) -> Self {
        let mut sum = Self::default();
        for (.., held) in sites {
            sum.at_peak += held.at_peak;
            sum.at_end += held.at_end;
            sum.survivors += held.survivors;
        }
        sum
    }
}

/// A site, with its id and what it holds.
type HeldBy<'a> = (SiteId, &'a Site, Holdings);

/// One row of a [`SiteTable`]: a site, or the sum of a line's smaller sites.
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
    /// others are added up by line before any is dropped. The map's site ids are replaced by indices
    /// into the table.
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

        // Each row is one site that is wanted, or a sum of others.
        let (mut rows, mut rest) = (Vec::new(), Vec::new());
        for entry in held {
            match wanted.binary_search(&entry.0) {
                Ok(_) => rows.push(vec![entry]),
                Err(_) if entry.2 != Holdings::default() => rest.push(entry),
                Err(_) => {}
            }
        }
        let sizes =
            Vec::from_iter(rest.iter().map(|(id, _, held)| (*id, measures.map(|of| of(held)))));
        let mut rest = Vec::from_iter(rest.into_iter().map(Some));
        for members in sums::groups(&sizes, SUMS_BY_MEASURE, tracker) {
            rows.push(members.into_iter().filter_map(|at| rest[at].take()).collect());
        }
        rows.sort_by_cached_key(|row| Reverse(Holdings::sum(row).at_peak.bytes));

        let other_sites = Holdings::sum(rest.iter().flatten());
        let mut table = Self { peak_step: ledger.peak_step(), other_sites, ..Self::default() };
        let (mut places, mut lines) = (FxHashMap::default(), FxHashMap::default());
        for row in rows {
            let number = |line: Line| {
                *lines.entry(line).or_insert_with_key(|line| {
                    table.lines.push(line.clone());
                    table.lines.len() as u32 - 1
                })
            };
            let ids = Vec::from_iter(row.iter().map(|&(id, ..)| id));
            let stack = Stack::of_all(&ids, tracker).0.into_iter().map(number).collect();
            places.extend(ids.iter().map(|id| (id.0, table.sites.len() as u32)));
            let (purpose, held) = (Purpose::of(ids[0], tracker), Holdings::sum(&row));
            table.sites.push(SiteEntry { stack, purpose, held, growth: growth(&row) });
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

/// The points of [`SiteEntry::growth`]. Sites reach their high-water marks at different times, so a
/// sum has only its latest level.
fn growth(row: &[HeldBy]) -> Vec<(u64, u64)> {
    let [(_, site, _)] = row else {
        let levels = row.iter().map(|(_, site, _)| site.trend.level);
        let step = levels.clone().map(|level| level.time.steps).max().unwrap_or(0);
        return vec![(step, levels.map(|level| level.bytes).sum())];
    };
    let highs = site.trend.peaks.records().iter().map(|record| record.level);
    let mut points: Vec<_> =
        highs.chain([site.trend.level]).map(|level| (level.time.steps, level.bytes)).collect();
    points.dedup();
    points
}
