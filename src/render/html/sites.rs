//! A device's table of sites, checked, and joined to its findings.

use crate::diagnose::{Finding, Line, Verdict};
use crate::report::{SiteEntry, SiteTable};
use rustc_hash::FxHashMap;

pub struct Site<'a> {
    pub entry: &'a SiteEntry,
    /// Indices that are in range, innermost first.
    pub stack: Vec<u32>,
    /// The user's innermost line, or failing that the library's.
    pub own: Option<u32>,
    /// The finding that blames it.
    pub blame: Option<Verdict>,
}

pub struct Sites<'a> {
    lines: &'a [Line],
    pub all: Vec<Site<'a>>,
}

impl<'a> Sites<'a> {
    pub fn new(table: &'a SiteTable, problems: &[&Finding]) -> Self {
        let lines = &table.lines[..];
        let numbers: FxHashMap<&Line, u32> = lines.iter().zip(0..).collect();
        let mut blamed = FxHashMap::default();
        // The sites of these two are merely the largest, or the last to use what is now free.
        let accuses =
            |it: &&&Finding| !matches!(it.verdict(), Verdict::Capacity | Verdict::StreamCache);
        for finding in problems.iter().filter(accuses) {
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
        Self { lines, all: table.sites.iter().map(site).collect() }
    }

    /// `at` comes from a [`Site`].
    pub fn line(&self, at: u32) -> &'a Line {
        &self.lines[at as usize]
    }

    pub fn stack(&self, site: &Site) -> impl ExactSizeIterator<Item = &'a Line> + Clone {
        site.stack.iter().map(|&at| self.line(at))
    }
}
