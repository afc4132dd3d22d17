//! A device's table of sites, with its indices checked and each site linked to the finding that
//! blames it.

use crate::diagnose::{Finding, Line, Verdict};
use crate::report::{DeviceReport, Report, SiteEntry};
use rustc_hash::FxHashMap;

/// One entry of the table of sites, with a stack that is safe to look up.
pub struct Site<'a> {
    /// The entry as the report has it, unchecked.
    pub entry: &'a SiteEntry,
    /// Indices into the table's lines, innermost first. Any that were out of range are dropped.
    pub stack: Vec<u32>,
    /// The index of the user's innermost line, or failing that of the innermost line of all.
    pub own: Option<u32>,
    /// The verdict of the first finding that blames this site.
    pub blame: Option<Verdict>,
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

/// Whether a finding's sites are at fault. Otherwise they are merely the largest, or the last to
/// use what is now free.
fn blames_its_sites(finding: &Finding) -> bool {
    use Verdict::*;
    match finding.verdict() {
        Leak | Garbage | Spike | Fragmentation | Pending | Outside => true,
        Capacity | StreamCache | Healthy => false,
    }
}

impl<'a> Sites<'a> {
    /// Checks the table of `device`, and matches its sites to findings by their whole stacks.
    pub fn of(report: &'a Report, device: &'a DeviceReport) -> Self {
        let problems = report.problems().filter(|entry| entry.device == device.name);
        let (problems, lines) =
            (Vec::from_iter(problems.map(|it| &it.finding)), &device.table.lines);
        let numbers: FxHashMap<&Line, u32> = lines.iter().zip(0..).collect();
        let mut blamed = FxHashMap::default();
        for finding in problems.iter().filter(|finding| blames_its_sites(finding)) {
            for share in &finding.sites {
                let stack = share.stack.0.iter().map(|line| numbers.get(line).copied());
                if let Some(stack) = stack.collect::<Option<Vec<u32>>>() {
                    blamed.entry(stack).or_insert(finding.verdict());
                }
            }
        }
        let site = |entry: &'a SiteEntry| {
            let stack: Vec<_> =
                entry.stack.iter().copied().filter(|&at| (at as usize) < lines.len()).collect();
            let own = stack.iter().find(|&&at| !lines[at as usize].library).or(stack.first());
            Site { entry, own: own.copied(), blame: blamed.get(&stack).copied(), stack }
        };
        Self { report, device, all: device.table.sites.iter().map(site).collect(), problems }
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
