//! A device's table of sites, with its indices checked and each site linked to the finding that
//! blames it.

use crate::diagnose::{Finding, Line, Share, Verdict};
use crate::report::{DeviceReport, Report, SiteEntry};
use crate::track::Amount;
use crate::units::total;
use rustc_hash::FxHashMap;

/// Code with less than one part in this many of the bytes of a finding's largest is a bystander.
const BYSTANDER: u64 = 5;

/// One entry of the table of sites, with a stack that is safe to look up.
pub struct Site<'a> {
    /// The entry as the report has it, unchecked.
    pub entry: &'a SiteEntry,
    /// Indices into the table's lines, innermost first. Any that were out of range are dropped.
    pub stack: Vec<u32>,
    /// The index of its own line.
    pub own: Option<u32>,
    /// The index of the user's nearest line that led to `own`.
    pub caller: Option<u32>,
    /// The verdict of the first finding that blames this site.
    pub blame: Option<Verdict>,
    /// The gaps that a finding of fragmentation charges to it, and its blocks that pin them.
    pub pins: Amount,
}

/// One device's sites.
pub struct Sites<'a> {
    /// The report that `device` is part of.
    pub report: &'a Report,
    /// The device whose table was read.
    pub device: &'a DeviceReport,
    /// The device's findings, except those about harmless survivors.
    pub problems: Vec<&'a Finding>,
    /// Every site, in the order of the report's table.
    pub all: Vec<Site<'a>>,
}

/// The sites of a finding that are at fault. The others are merely the largest, the last to use what
/// is now free, or too small a part of it to matter.
fn culprits(finding: &Finding) -> Vec<&Share> {
    use Verdict::*;
    match finding.verdict() {
        Leak | Garbage => return finding.sites.iter().collect(),
        Capacity | StreamCache | Healthy => return Vec::new(),
        Spike | Fragmentation | Pending | Outside => {}
    }
    // One helper can serve both the culprit and a bystander, so its caller counts too.
    let code = finding.sites.iter().map(|it| (it.stack.own_line(), it.stack.callers().next()));
    let code = Vec::from_iter(code);
    let mut sums = FxHashMap::<_, u64>::default();
    for (code, share) in code.iter().zip(&finding.sites) {
        let sum = sums.entry(code).or_default();
        *sum = total([*sum, share.bytes]);
    }
    let least = sums.values().max().map_or(0, |most| most / BYSTANDER);
    let shares = finding.sites.iter().zip(&code);
    shares.filter(|&(_, it)| *it == code[0] || sums[it] >= least).map(|it| it.0).collect()
}

/// The first of `problems` that is about fragmentation.
fn fragmentation<'a>(problems: &[&'a Finding]) -> Option<&'a Finding> {
    problems.iter().copied().find(|it| it.verdict() == Verdict::Fragmentation)
}

impl<'a> Sites<'a> {
    /// Checks the table of `device`, and matches its sites to findings by their whole stacks.
    pub fn of(report: &'a Report, device: &'a DeviceReport) -> Self {
        let problems = report.problems().filter(|entry| entry.device == device.name);
        let (problems, lines) =
            (Vec::from_iter(problems.map(|it| &it.finding)), &device.table.lines);
        let numbers: FxHashMap<&Line, u32> = lines.iter().zip(0..).collect();
        let numbered = |share: &Share| {
            Option::<Vec<u32>>::from_iter(share.stack.0.iter().map(|it| numbers.get(it).copied()))
        };
        let mut blamed = FxHashMap::default();
        for finding in &problems {
            for stack in culprits(finding).into_iter().filter_map(numbered) {
                blamed.entry(stack).or_insert(finding.verdict());
            }
        }
        let mut pins = FxHashMap::<_, Amount>::default();
        for share in fragmentation(&problems).iter().flat_map(|it| &it.sites) {
            let sum = pins.entry(numbered(share)).or_default();
            sum.bytes = total([sum.bytes, share.bytes]);
            sum.blocks = total([sum.blocks, share.blocks]);
        }
        let site = |entry: &'a SiteEntry| {
            let stack: Vec<_> =
                entry.stack.iter().copied().filter(|&at| (at as usize) < lines.len()).collect();
            let frames = stack.iter().map(|&at| lines[at as usize].view());
            let own = crate::track::Landmarks::of(frames).own.map(|at| &stack[at]);
            let mut users = stack.iter().filter(|&&at| !lines[at as usize].library);
            let (own, caller) = (own.copied(), users.find(|&at| Some(at) != own).copied());
            let pins = pins.remove(&Some(stack.clone())).unwrap_or_default();
            Site { entry, own, caller, blame: blamed.get(&stack).copied(), pins, stack }
        };
        Self { report, device, all: device.table.sites.iter().map(site).collect(), problems }
    }

    /// The device's finding of fragmentation, which each site's `pins` are a part of.
    pub fn fragmentation(&self) -> Option<&'a Finding> {
        fragmentation(&self.problems)
    }

    /// Whether a site's caller says something that its own line does not: a finding points there, or
    /// the line is a helper's, which other lines call too.
    pub fn caller_matters(&self, site: &Site) -> bool {
        site.blame.is_some()
            || self.all.iter().any(|other| other.own == site.own && other.caller != site.caller)
    }

    /// Looks up a line of the table. `at` must come from a [`Site`], so that it is in range.
    pub fn line(&self, at: u32) -> &'a Line {
        &self.device.table.lines[at as usize]
    }

    /// The lines of a site's stack, innermost first.
    pub fn stack(&self, site: &Site) -> impl ExactSizeIterator<Item = &'a Line> + Clone {
        site.stack.iter().map(|&at| self.line(at))
    }
}
