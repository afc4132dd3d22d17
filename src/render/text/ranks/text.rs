//! Describes the groups of a run's processes, in words and as JSON.

use super::{Group, Ranks, Reason};
use crate::load::{Digest, Member, Run};
use crate::units::{count, grouped, rate, size};
use serde_json::{Value, json};
use std::ops::RangeInclusive;
use std::path::Path;

const MAX_GROUPS: usize = 8;
const MAX_FAULTS: usize = 4;
const MAX_RANGES: usize = 12;
const MAX_NAMES: usize = 3;
/// A longer name keeps about this many characters of its end, which says the most. Names go into
/// the headline, which has few lines.
const MAX_NAME: usize = 40;

/// Names processes by their ranks if each has its own, and otherwise by their folders.
struct Names<'a> {
    run: &'a Run,
    are_ranks: bool,
}

impl<'a> Names<'a> {
    fn of(run: &'a Run) -> Self {
        Self { run, are_ranks: run.has_ranks() }
    }

    fn count(&self, number: usize) -> String {
        match (self.are_ranks, number) {
            (true, _) => count(number as u64, "rank"),
            (false, 1) => "1 process".into(),
            (false, _) => format!("{} processes", grouped(number as u64)),
        }
    }

    /// A short name for a file.
    fn file(&self, path: &Path) -> String {
        let name = self.run.name_of(path);
        match name.char_indices().rev().nth(MAX_NAME) {
            Some((at, _)) => format!("...{}", &name[at..]),
            None => name,
        }
    }

    /// Names the members at these indices, as ranges of ranks or as a list of folders.
    fn list(&self, members: &[usize]) -> String {
        let members = members.iter().map(|&at| &self.run.members[at]);
        if !self.are_ranks {
            return some(members.map(|member| self.file(&member.path)).collect(), MAX_NAMES);
        }
        let ranks = Vec::from_iter(members.filter_map(|member| member.rank));
        let runs = ranks.chunk_by(|a, b| a.checked_add(1) == Some(*b));
        ranges(&Vec::from_iter(runs.map(|run| run[0]..=run[run.len() - 1])))
    }
}

/// Writes ranges of ranks, as in `ranks 0-3, 7`.
fn ranges(ranges: &[RangeInclusive<u32>]) -> String {
    let words = ranges.iter().map(|range| match (range.start(), range.end()) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    });
    let is_one = matches!(ranges, [only] if only.start() == only.end());
    format!("rank{} {}", if is_one { "" } else { "s" }, some(words.collect(), MAX_RANGES))
}

/// Joins the first `most` words with commas, and adds `and more` if there are others.
fn some(mut words: Vec<String>, most: usize) -> String {
    let more = if words.len() > most { " and more" } else { "" };
    words.truncate(most);
    words.join(", ") + more
}

/// Writes the range of `values` as `3 to 5`, or as `3` if both ends read the same. `None` if there
/// are no values.
fn span(
    values: impl Iterator<Item = f64> + Clone,
    words: impl Fn(f64) -> String,
) -> Option<String> {
    let (least, most) = (words(values.clone().reduce(f64::min)?), words(values.reduce(f64::max)?));
    Some(if least == most { least } else { format!("{least} to {most}") })
}

/// Sums up a group: its verdict and line, its rate or peak, how far it got and how it ended.
fn describe(group: &Group, run: &Run) -> String {
    let digests = group.members.iter().map(|&at| &run.members[at].digest);
    let Member { digest: first @ Digest { line, .. }, life, .. } = &run.members[group.members[0]];
    let whole = |number: f64| grouped(number as u64);
    let rates = span(digests.clone().filter_map(|it| it.bytes_per_step), rate);
    let peaks = span(digests.clone().map(|it| it.peak as f64), |bytes| size(bytes as u64));
    let failed = span(digests.clone().filter_map(|it| Some(it.failure?.1 as f64)), whole);
    let steps = span(digests.map(|it| it.steps as f64), whole);
    let above = if group.is_far_above { " (far above the rest)" } else { "" };
    let parts = [
        Some(first.title().to_owned() + &line.as_ref().map_or("".into(), |it| format!(" at {it}"))),
        rates
            .map(|it| format!("+{it} a step{above}"))
            .or(peaks.map(|it| format!("peak {it}{above}"))),
        failed.map(|it| format!("out of memory in step {it}")).or(steps.map(|it| it + " steps")),
        life.word().map(String::from),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

impl Group {
    /// Its outcome in words, such as `HEALTHY, peak 1.0 GiB, 40 steps`.
    pub(in crate::render) fn outcome(&self, run: &Run) -> String {
        describe(self, run)
    }
}

impl Ranks {
    /// What a group is called: the odd one out, or else the number of its processes.
    pub(in crate::render) fn label(&self, group: &Group, run: &Run) -> String {
        let is_odd = self.odd_one_out == Some(group.members[0]);
        if is_odd { "odd one out".into() } else { Names::of(run).count(group.members.len()) }
    }

    /// The rows on which process failed first, and on the ranks that left no report.
    pub(in crate::render) fn remarks(&self, run: &Run) -> Vec<(String, String)> {
        let first = self.order_of_failure(&Names::of(run));
        let missing = (!self.missing.is_empty())
            .then(|| ("missing".into(), format!("{} left no report", ranges(&self.missing))));
        first.map(|text| ("failed first".into(), text)).into_iter().chain(missing).collect()
    }

    /// The headline's tags, which say whose report follows and why, and what else is amiss.
    pub(in crate::render) fn tags(&self, run: &Run) -> Vec<String> {
        let names = Names::of(run);
        let (all, alike) = (run.members.len(), self.groups[0].members.len());
        let (name, total) = (names.list(&[self.shown]), names.count(all));
        let mut tags = vec![match self.reason {
            _ if all == 1 => name,
            Reason::FailedFirst if self.failures.len() == 1 => {
                format!("{name}, the only one of {all} that failed")
            }
            Reason::FailedFirst => format!("{name}, which failed first of {all}"),
            Reason::OddOneOut => format!("{name}, the odd one out of {all}"),
            Reason::Example if alike == all => format!("all {total} alike"),
            Reason::Example if alike == 1 => format!("{name} of {total}"),
            Reason::Example => format!("{alike} of {total}, such as {name}"),
        }];
        let odd = self.odd_one_out.filter(|&odd| odd != self.shown);
        tags.extend(odd.map(|odd| format!("{} differs", names.list(&[odd]))));
        tags.extend((!run.faults.is_empty()).then(|| format!("{} unreadable", run.faults.len())));
        let missing =
            self.missing.iter().map(|it| u64::from(it.end() - it.start()) + 1).sum::<u64>();
        tags.extend((missing > 0).then(|| format!("{} missing", grouped(missing))));
        tags
    }

    /// The label and text of each row about the whole run: the groups, the first failure, and the
    /// missing and unreadable reports.
    pub(in crate::render::text) fn rows(&self, run: &Run) -> Vec<(String, String)> {
        let names = Names::of(run);
        let mut rows = Vec::from_iter(self.groups.iter().take(MAX_GROUPS).map(|group| {
            let members = names.list(&group.members);
            (self.label(group, run), format!("{members}: {}", describe(group, run)))
        }));
        if let Some(rest @ [_, ..]) = self.groups.get(MAX_GROUPS..) {
            let label = names.count(rest.iter().map(|group| group.members.len()).sum());
            rows.push((
                label,
                format!("in {}, which --json lists", count(rest.len() as u64, "more group")),
            ));
        }
        rows.extend(self.remarks(run));
        for fault in run.faults.iter().take(MAX_FAULTS) {
            rows.push(("unreadable".into(), format!("{}: {}", names.file(&fault.path), fault.why)));
        }
        if let more @ 1.. = run.faults.len().saturating_sub(MAX_FAULTS) {
            rows.push((String::new(), format!("and {more} more")));
        }
        rows
    }

    /// Says how far the first failure was ahead of the second, in seconds or else in steps. `None`
    /// unless several processes failed and one was first.
    fn order_of_failure(&self, names: &Names) -> Option<String> {
        let (&[first, second, ..], Reason::FailedFirst) = (&self.failures[..], self.reason) else {
            return None;
        };
        let [ours, theirs] = [first, second].map(|at| &names.run.members[at].digest);
        let (name, next) = (names.list(&[first]), names.list(&[second]));
        Some(match (ours.failure?, theirs.failure?) {
            ((Some(early), _), (Some(late), _)) if early < late => {
                let clocks = if ours.host == theirs.host { "" } else { ", if their clocks agree" };
                format!("{name}, {:.3} s before {next}{clocks}", late - early)
            }
            ((_, early), (_, late)) => {
                format!("{name} in step {}, then {next} in step {}", grouped(early), grouped(late))
            }
        })
    }

    /// The `ranks` field of `report --json`. Unlike the rows, it lists every group and member.
    pub(in crate::render::text) fn json(&self, run: &Run) -> Value {
        let member = |at: usize| {
            let Member { path, rank, digest, .. } = &run.members[at];
            json!({
                "rank": rank, "path": path.to_string_lossy(), "steps": digest.steps,
                "peak_allocated": digest.peak, "bytes_per_step": digest.bytes_per_step,
            })
        };
        let groups = self.groups.iter().map(|group| {
            let Member { digest, life, .. } = &run.members[group.members[0]];
            json!({
                "verdict": digest.verdict, "line": digest.line, "state": life,
                "out_of_memory": digest.failure.is_some(), "far_above": group.is_far_above,
                "members": Vec::from_iter(group.members.iter().map(|&at| member(at))),
            })
        });
        let faults = (run.faults.iter()).map(
            |it| json!({"rank": it.rank(), "path": it.path.to_string_lossy(), "why": it.why.0}),
        );
        json!({
            "shown": member(self.shown),
            "reason": self.reason,
            "odd_one_out": self.odd_one_out.map(member),
            "groups": Vec::from_iter(groups),
            "missing": Vec::from_iter(self.missing.iter().map(|it| [it.start(), it.end()])),
            "unreadable": Vec::from_iter(faults),
        })
    }
}
