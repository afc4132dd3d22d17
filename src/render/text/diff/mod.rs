//! Works out what changed between two runs, which are called A (before) and B (after).
//!
//! What a leak holds depends on how long the job ran, so leaks are compared by their rate, and only
//! the other lines by their size. Every array of two holds A's value and then B's.

mod matching;
mod text;

use crate::diagnose::{MIN_STEPS, Verdict};
use crate::render::facts::places::{Grain, Places};
use crate::render::facts::sites::Sites;
use crate::report::{DeviceReport, Report};
use matching::Marks;
use serde::Serialize;

/// Two figures count as the same if they differ by no more than this fraction of the larger.
const TOLERANCE: f64 = 0.1;
/// A change of size is listed only if it is at least this fraction of the lower peak.
const NOTABLE: f64 = 0.005;
/// Two peaks count as the same point of a step if the temporaries that they share are at least this
/// fraction of the smaller set.
const SHARED: f64 = 0.25;
/// The most places that are taken from each run, since matching compares every pair.
const MAX_PLACES: usize = 500;

/// How a line of code differs between run A and run B. The variants are in order of importance,
/// with all the leaks before `New`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    /// It leaks in B only.
    NewLeak,
    /// It leaks in A only.
    LeakGone,
    /// It leaks in both, and faster in B.
    FasterLeak,
    /// It leaks in both, and more slowly in B.
    SlowerLeak,
    /// It leaks at about the same rate in both.
    SameLeak,
    /// It does not leak, and holds memory in B only.
    New,
    /// It does not leak, and holds memory in A only.
    Gone,
    /// It does not leak, and holds more in B.
    Larger,
    /// It does not leak, and holds less in B.
    Smaller,
}

/// A line of code that leaks in either run, or whose size differs between them.
pub struct Change<'a> {
    /// How the line differs.
    pub kind: ChangeKind,
    /// The line in each run that has it.
    sides: [Option<Marks<'a>>; 2],
    /// The size of the change, for sorting: in bytes a step for a leak, and otherwise in bytes.
    weight: f64,
}

/// The comparison of two reports, on one device of each, by line of code.
pub struct Diff<'a> {
    reports: [&'a Report; 2],
    devices: [Option<&'a DeviceReport>; 2],
    /// The changes, most important first: leaks by their kind, then the largest changes of size.
    pub changes: Vec<Change<'a>>,
    /// How many lines neither leak nor changed notably in size.
    pub unchanged: usize,
    /// Whether both reports say what each site held at the peak.
    has_peaks: bool,
    /// Whether the peaks fall at different points of a step, where different temporaries are live.
    peak_has_moved: bool,
}

fn differ(a: f64, b: f64) -> bool {
    (a - b).abs() > TOLERANCE * a.max(b)
}

impl<'a> Change<'a> {
    /// One figure of the line in each run, or 0 in a run that lacks the line.
    fn figures(&self, figure: impl Fn(&Marks) -> f64) -> [f64; 2] {
        self.sides.each_ref().map(|side| side.as_ref().map_or(0.0, &figure))
    }

    fn rates(&self) -> [f64; 2] {
        self.figures(|it| it.place.bytes_per_step)
    }

    /// The line's bytes at each run's peak, plus any refused request, which would have been part of
    /// that peak.
    fn peaks(&self) -> [f64; 2] {
        self.figures(|it| it.place.at_peak as f64 + it.place.refused as f64)
    }

    fn ends(&self) -> [f64; 2] {
        self.figures(|it| it.place.at_end as f64)
    }

    /// The line's number in each run that has it.
    pub fn lines(&self) -> [Option<u32>; 2] {
        self.sides.each_ref().map(|side| Some(side.as_ref()?.place.line?.line))
    }

    /// Fills in the kind and the weight, or gives `None` if the line does not leak and has not
    /// changed notably. `notable` is the least such change in bytes, and `counts` says whether a
    /// change at the peak is to be considered.
    fn judged(self, notable: f64, counts: impl Fn([f64; 2]) -> bool) -> Option<Self> {
        use ChangeKind::*;
        let change = self;
        let [a, b] = change.rates();
        if a > 0.0 || b > 0.0 {
            let kind = match (a > 0.0, b > 0.0) {
                (false, _) => NewLeak,
                (_, false) => LeakGone,
                _ if !differ(a, b) => SameLeak,
                _ if b > a => FasterLeak,
                _ => SlowerLeak,
            };
            let weight = if kind == SameLeak { a } else { (b - a).abs() };
            return Some(Self { kind, weight, ..change });
        }
        let sizes =
            [change.ends()].into_iter().chain(Some(change.peaks()).filter(|&it| counts(it)));
        let sizes = sizes.filter(|&[a, b]| differ(a, b) && (b - a).abs() >= notable);
        let growth = sizes.map(|[a, b]| b - a).max_by(|x, y| x.abs().total_cmp(&y.abs()))?;
        let kind = match &change.sides {
            [None, _] => New,
            [_, None] => Gone,
            _ if growth > 0.0 => Larger,
            _ => Smaller,
        };
        Some(Self { kind, weight: growth.abs(), ..change })
    }
}

/// The bytes at each run's peak that do not last to the end of a step, and how many of those bytes
/// the two runs share, line by line.
fn temporaries(pairs: &[Change]) -> ([f64; 2], f64) {
    pairs.iter().fold(([0.0; 2], 0.0), |([ours, theirs], shared), pair| {
        let [a, b] = [0, 1].map(|side| (pair.peaks()[side] - pair.ends()[side]).max(0.0));
        ([ours + a, theirs + b], shared + a.min(b))
    })
}

impl<'a> Diff<'a> {
    /// Compares the earlier report `a` with the later report `b`.
    pub fn new(a: &'a Report, b: &'a Report) -> Self {
        // A healthy run is looked at on the device where the other has its problem.
        let device = |report: &'a Report, other: &Report| {
            let troubled = other.main_device().filter(|_| other.verdict != Verdict::Healthy);
            let troubled = troubled.filter(|_| report.verdict == Verdict::Healthy);
            troubled.and_then(|it| report.device(&it.name)).or(report.main_device())
        };
        let (reports, devices) = ([a, b], [device(a, b), device(b, a)]);
        let mut has_peaks = true;
        let [ours, theirs] = [0, 1].map(|side| {
            let Some(device) = devices[side] else { return Vec::new() };
            let mut places = Places::of(&Sites::of(reports[side], device), Grain::Own);
            has_peaks &= places.has_peaks;
            places.listed.truncate(MAX_PLACES);
            Marks::of(places.listed, reports[side])
        });
        let partners = matching::pair(&ours, &theirs);
        let mut theirs = Vec::from_iter(theirs.into_iter().map(Some));
        let with_partner =
            |(ours, at): (_, Option<usize>)| [Some(ours), at.and_then(|at| theirs[at].take())];
        let mut pairs = Vec::from_iter(ours.into_iter().zip(partners).map(with_partner));
        pairs.extend(theirs.into_iter().flatten().map(|theirs| [None, Some(theirs)]));

        let lower_peak = devices.iter().flatten().map(|device| device.peak_allocated).min();
        let (notable, all) = (NOTABLE * lower_peak.unwrap_or(0) as f64, pairs.len());
        let unjudged = |sides| Change { kind: ChangeKind::SameLeak, sides, weight: 0.0 };
        let pairs = Vec::from_iter(pairs.into_iter().map(unjudged));
        let ([ours, theirs], shared) = temporaries(&pairs);
        let peak_has_moved = has_peaks && shared < SHARED * ours.min(theirs);
        // If the peak has moved, a line that is missing from the higher peak has not shrunk: it is
        // just not live there. So only changes in the same direction as the total count.
        let explains = |[a, b]: [f64; 2]| differ(ours, theirs) && (b > a) == (theirs > ours);
        let counts = |peaks| has_peaks && (!peak_has_moved || explains(peaks));
        let changes = pairs.into_iter().filter_map(|change| change.judged(notable, counts));
        let mut changes = Vec::from_iter(changes);
        let class = |change: &Change| change.kind.min(ChangeKind::New);
        changes.sort_by(|x, y| class(x).cmp(&class(y)).then(y.weight.total_cmp(&x.weight)));
        Self {
            reports,
            devices,
            unchanged: all - changes.len(),
            changes,
            has_peaks,
            peak_has_moved,
        }
    }

    /// Whether that run shows no leak, but was untracked or too short to have found one.
    fn is_too_short(&self, side: usize) -> bool {
        let is_long = self.devices[side].is_some_and(|it| it.tracked && it.steps > MIN_STEPS + 1);
        !is_long && self.growth(side) == 0.0
    }

    /// The rate of all of one run's leaks on the compared device, in bytes a step.
    fn growth(&self, side: usize) -> f64 {
        let name = self.devices[side].map(|device| &device.name);
        let findings = self.reports[side].findings.iter().filter(|it| Some(&it.device) == name);
        findings.filter_map(|it| it.finding.bytes_per_step).fold(0.0, |sum, rate| sum + rate)
    }
}
