//! A device's sites, added up by line of code.
//!
//! A site is a whole stack, and many share a line. The sum for one line and one purpose is called a
//! *place*. The tables of top sites and of growth list places, and a diff compares them.

use super::sites::{Site, Sites};
use crate::diagnose::{Finding, Kind, Line, Purpose};
use crate::track::Landmarks;
use crate::track::names::is_placeholder;
pub(crate) use crate::track::names::tail;
use rustc_hash::FxHashMap;

/// Bounds the work on an oversized file. A report that a job wrote lists about 800 sites at most.
const MAX_SITES: usize = 2000;
/// How many of a stack's innermost frames are searched for its operation.
const NEAR: usize = 64;

/// What sites must have in common, besides their purpose, to be added up into one place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Grain {
    /// The stack's own line alone. If it is the user's, it stays the same when the libraries change.
    Own,
    /// The own line, and a library's line between that and PyTorch, such as a model's layer.
    Layer,
    /// The own line, and the verdict of the finding that blames them.
    Blame,
}

/// The sites of one line of code, added up.
#[derive(Clone, Debug, Default)]
pub struct Place<'a> {
    /// The own line of its stacks. `None` for allocations with no stack.
    pub line: Option<&'a Line>,
    /// Under a framework, the user's line above the first of its stacks.
    pub under: Option<&'a Line>,
    /// Whether it is a sum of a framework's smaller lines, and `line` only where they all began.
    pub is_rest: bool,
    /// The innermost line outside PyTorch, if it differs from `line`. Only [`Grain::Layer`] sets
    /// it.
    pub layer: Option<&'a Line>,
    /// The innermost library function with a public name.
    pub operation: Option<&'a str>,
    /// What the memory is for, such as parameters or gradients.
    pub purpose: Purpose,
    /// The bytes held at the device's peak.
    pub at_peak: u64,
    /// The bytes held at the end of the latest step.
    pub at_end: u64,
    /// The bytes held at the error that ended the job.
    pub at_error: u64,
    /// The size of the request that ended the job if it came from here, and otherwise 0.
    pub refused: u64,
    /// Its share of the rates of the leaks that it is part of. A leak's rate is divided among its
    /// sites by their bytes.
    pub bytes_per_step: f64,
    /// The fastest leak that it is part of.
    pub leak: Option<&'a Finding>,
    /// Indices into [`Sites::all`].
    pub sites: Vec<usize>,
}

/// All the places of one device.
pub struct Places<'a> {
    /// The places that hold or leak anything: the fastest leaks first, then the largest.
    pub listed: Vec<Place<'a>>,
    /// The bytes that the sites outside `listed` held at the peak and at the end.
    pub others: (u64, u64),
    /// Whether the report has a table of sites. An older one without it says nothing about the
    /// peak.
    pub has_peaks: bool,
}

/// A line's file, number and function.
type Key<'a> = Option<(&'a str, u32, &'a str)>;

fn key(line: Option<&Line>) -> Key<'_> {
    line.map(|line| (tail(&line.file), line.line, tail(&line.function)))
}

/// The places while they are being added up.
struct Table<'a> {
    grain: Grain,
    places: Vec<Place<'a>>,
    /// Maps a line, a layer, a purpose and a blaming verdict to an index into `places`.
    index: FxHashMap<(Key<'a>, Key<'a>, u8, Option<u8>), usize>,
    /// The purpose first seen for each stack, by the stack's hash. The shares in findings and
    /// errors carry no purpose of their own, so they look it up here.
    purposes: FxHashMap<u64, Purpose>,
}

impl<'a> Table<'a> {
    /// Finds or creates the place of `stack`. Without a `site`, the stack comes from a finding or
    /// an error, and `purpose` is only used if the stack has not been seen before.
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

        let marks = Landmarks::of(stack.clone().map(Line::view));
        let [line, layer, under] = [
            marks.own,
            marks.layer.filter(|_| self.grain == Grain::Layer && marks.layer != marks.own),
            marks.framework.and(marks.users),
        ]
        .map(|at| stack.clone().nth(at?));
        let is_rest = marks.framework == Some(1)
            && stack.clone().next().is_some_and(|it| is_placeholder(&it.file));
        let mut called = stack.take(marks.users.unwrap_or(NEAR).min(NEAR));
        let operation = called.find(|it| it.view().is_public());
        let key = (key(line), key(layer), purpose as u8, blame.map(|it| it as u8));
        let at = *self.index.entry(key).or_insert(self.places.len());
        if at == self.places.len() {
            let operation = operation.map(|line| tail(&line.function));
            self.places.push(Place {
                line,
                under,
                is_rest,
                layer,
                operation,
                purpose,
                ..Place::default()
            });
        }
        &mut self.places[at]
    }
}

/// Adds to `sum` with saturation, since a damaged report's figures can overflow.
pub fn add(sum: &mut u64, bytes: u64) {
    *sum = sum.saturating_add(bytes);
}

impl<'a> Places<'a> {
    /// Adds up the sites by `grain`, then adds the figures of the device's leaks and fatal error.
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
            let purpose = share.stack.purpose_of_sum().unwrap_or(finding.purpose);
            let place = table.at(share.stack.0.iter(), purpose, None);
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
                let purpose = share.stack.purpose_of_sum().unwrap_or_default();
                add(&mut table.at(share.stack.0.iter(), purpose, None).at_error, share.bytes);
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
