//! A device's sites, added up by line of code. A site is a whole stack, and many share a line.

use super::sites::{Site, Sites};
use crate::diagnose::{Finding, Kind, Line, Purpose};
use rustc_hash::FxHashMap;

/// A job's own report lists about 500 at most.
const MAX_SITES: usize = 2000;
/// Of a stack, how many of the innermost frames are searched for the operation.
const NEAR: usize = 64;

/// How finely sites are told apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Grain {
    /// By the user's line, which stays the same when the libraries change.
    Own,
    /// Also by the line of a library between that and PyTorch, such as a model's layer.
    Layer,
    /// By the user's line and by the finding that blames them.
    Blame,
}

/// The sites of one line of code, added up.
#[derive(Clone, Debug, Default)]
pub struct Place<'a> {
    /// `None` for allocations with no stack.
    pub line: Option<&'a Line>,
    /// The innermost line outside PyTorch, if that is another.
    pub layer: Option<&'a Line>,
    /// The innermost library function with a public name.
    pub operation: Option<&'a str>,
    pub purpose: Purpose,
    pub at_peak: u64,
    pub at_end: u64,
    /// At the error that ended the job.
    pub at_error: u64,
    /// The request that ended the job, if it came from here.
    pub refused: u64,
    pub bytes_per_step: f64,
    /// The fastest leak that it is part of.
    pub leak: Option<&'a Finding>,
    /// Indices into [`Sites::all`].
    pub sites: Vec<usize>,
}

pub struct Places<'a> {
    /// Leaks first, then the largest.
    pub listed: Vec<Place<'a>>,
    /// What the sites that the report does not list held at the peak and at the end.
    pub others: (u64, u64),
    /// A report from before the table of sites says nothing about the peak.
    pub has_peaks: bool,
}

/// The end of a name, so that a huge one costs no more to compare than another.
pub fn tail(name: &str) -> &str {
    let starts = name.len().saturating_sub(512)..;
    starts.into_iter().find_map(|start| name.get(start..)).unwrap_or_default()
}

type Key<'a> = Option<(&'a str, u32, &'a str)>;

fn key(line: Option<&Line>) -> Key<'_> {
    line.map(|line| (tail(&line.file), line.line, tail(&line.function)))
}

struct Table<'a> {
    grain: Grain,
    places: Vec<Place<'a>>,
    index: FxHashMap<(Key<'a>, Key<'a>, u8, Option<u8>), usize>,
    /// The purpose of each whole stack's site. A share does not say it.
    purposes: FxHashMap<u64, Purpose>,
}

impl<'a> Table<'a> {
    /// Without a `site`, the stack is part of a finding, and `purpose` is only that finding's.
    fn at(
        &mut self,
        stack: impl Iterator<Item = &'a Line> + Clone,
        purpose: Purpose,
        site: Option<&Site>,
    ) -> &mut Place<'a> {
        use std::hash::{Hash, Hasher};
        let mut hasher = rustc_hash::FxHasher::default();
        stack.clone().take(16 * NEAR).for_each(|line| key(Some(line)).hash(&mut hasher));
        let listed = *self.purposes.entry(hasher.finish()).or_insert(purpose);
        let purpose = if site.is_some() { purpose } else { listed };
        let blame = site.and_then(|site| site.blame).filter(|_| self.grain == Grain::Blame);

        let near = stack.clone().take(NEAR);
        let outside = near.clone().find(|it| !it.library || !tail(&it.file).contains("/torch/"));
        let line = stack.clone().find(|line| !line.library).or(outside).or(stack.clone().next());
        let layer = outside.filter(|&it| self.grain == Grain::Layer && key(Some(it)) != key(line));
        let operation = near.take_while(|it| it.library).find(|it| !it.function.starts_with('_'));
        let key = (key(line), key(layer), purpose as u8, blame.map(|it| it as u8));
        let at = *self.index.entry(key).or_insert(self.places.len());
        if at == self.places.len() {
            let operation = operation.map(|line| tail(&line.function));
            self.places.push(Place { line, layer, operation, purpose, ..Place::default() });
        }
        &mut self.places[at]
    }
}

pub fn add(sum: &mut u64, bytes: u64) {
    *sum = sum.saturating_add(bytes);
}

impl<'a> Places<'a> {
    pub fn of(sites: &Sites<'a>, grain: Grain) -> Self {
        let (report, device) = (sites.report, sites.device);
        let (index, purposes) = Default::default();
        let mut table = Table { grain, places: Vec::new(), index, purposes };
        let rest = device.table.other_sites;
        let mut others = (rest.at_peak.bytes, rest.at_end.bytes);
        for (at, site) in sites.all.iter().enumerate() {
            let (at_peak, at_end) = match at {
                ..MAX_SITES => {
                    let place = table.at(sites.stack(site), site.entry.purpose, Some(site));
                    place.sites.push(at);
                    (&mut place.at_peak, &mut place.at_end)
                }
                _ => (&mut others.0, &mut others.1),
            };
            add(at_peak, site.entry.held.at_peak.bytes);
            add(at_end, site.entry.held.at_end.bytes);
        }
        let has_peaks = !device.table.sites.is_empty();
        let findings = report.findings.iter().filter(|entry| entry.device == device.name);
        let shares = findings.flat_map(|it| it.finding.sites.iter().map(move |share| (it, share)));
        for (entry, share) in shares.take(MAX_SITES) {
            let finding = &entry.finding;
            let rate = finding.bytes_per_step.filter(|&rate| rate > 0.0);
            if rate.is_none() && (has_peaks || finding.kind != Kind::Survivor) {
                continue;
            }
            let place = table.at(share.stack.0.iter(), finding.purpose, None);
            if !has_peaks {
                add(&mut place.at_end, share.bytes);
            }
            if let Some(rate) = rate {
                let part = (share.bytes.max(1) as f64 / finding.bytes.max(1) as f64).min(1.0);
                place.bytes_per_step += rate.min(u64::MAX as f64) * part;
                place.leak.get_or_insert(finding);
            }
        }
        if let Some(error) = device.fatal_error() {
            table.at(error.stack.0.iter(), Purpose::Other, None).refused = error.requested;
            for share in error.live_by_site.iter().take(MAX_SITES) {
                add(
                    &mut table.at(share.stack.0.iter(), Purpose::Other, None).at_error,
                    share.bytes,
                );
            }
        }
        let mut listed = table.places;
        let held = |place: &Place| place.at_peak.saturating_add(place.refused).max(place.at_end);
        listed.retain(|place| held(place) > 0 || place.at_error > 0 || place.leak.is_some());
        listed.sort_by(|a, b| {
            b.bytes_per_step.total_cmp(&a.bytes_per_step).then(held(b).cmp(&held(a)))
        });
        Self { listed, others, has_peaks }
    }
}
