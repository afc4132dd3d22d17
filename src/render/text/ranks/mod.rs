//! Groups the processes of a run by their outcome, and chooses the one to show in full.
//!
//! Processes are alike if they have the same signature: the verdict, its line, whether they ran out
//! of memory and how they ended.

mod text;

use crate::diagnose::Verdict;
use crate::load::{Life, Member, Run};
use crate::report::FILE_NAME;
use serde::Serialize;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;

/// Among ranks with one signature, those above this many times the median leak rate or peak form a
/// group of their own.
const FAR_ABOVE: f64 = 1.5;

/// Why one process is shown, and not another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// It ended at an out-of-memory error before any other did.
    FailedFirst,
    /// It is alone in its group, while others agree.
    OddOneOut,
    /// Nothing singles it out, and it stands for its group.
    Example,
}

/// Processes that had the same outcome.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    /// Indices into the run's members, in order.
    pub members: Vec<usize>,
    /// Whether they leak much faster or peak much higher than the rest with their signature.
    pub is_far_above: bool,
}

/// The comparison of a run's processes. Each is identified by its index into the run's members.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ranks {
    /// The groups: that of the shown process first, then the most serious, then the smallest.
    pub groups: Vec<Group>,
    /// The process to show in full.
    pub shown: usize,
    /// Why that process was chosen.
    pub reason: Reason,
    /// The process that is alone in its group while others agree. Of several such, one counts only
    /// if its outcome is more serious than all of theirs.
    pub odd_one_out: Option<usize>,
    /// The members that ended at an error, earliest first.
    pub failures: Vec<usize>,
    /// The ranges of rank numbers, below the highest, that left no file.
    pub missing: Vec<RangeInclusive<u32>>,
}

/// The key that processes are grouped by. Install paths may differ between hosts, so only the
/// file's name counts in the line.
fn signature(member: &Member) -> impl Ord {
    let digest = &member.digest;
    let line = digest.line.as_ref().map(ToString::to_string);
    (digest.verdict.title(), line, digest.failure.is_some(), member.life)
}

/// The figure that alike processes are compared by: the leak's rate, or else the peak.
fn measure(member: &Member) -> f64 {
    member.digest.bytes_per_step.unwrap_or(member.digest.peak as f64)
}

impl Run {
    /// Whether each process has a rank of its own, by which it can be named.
    pub(in crate::render) fn has_ranks(&self) -> bool {
        let ranks = || self.members.iter().map(|member| member.rank);
        ranks().all(|rank| rank.is_some()) && ranks().is_sorted_by(|a, b| a < b)
    }

    /// The path of a file within the run, without the usual `report.json`.
    pub(in crate::render) fn name_of(&self, path: &Path) -> String {
        let path = path.strip_prefix(&self.folder).unwrap_or(path);
        let folder = path.parent().filter(|it| path.ends_with(FILE_NAME) && *it != Path::new(""));
        folder.unwrap_or(path).to_string_lossy().into()
    }
}

impl Ranks {
    /// Groups the members of `run`, and chooses the first to fail, or else one of the first group.
    pub fn of(run: &Run) -> Self {
        let members = &run.members;
        let groups = groups(members);
        let mut failures =
            Vec::from_iter((0..members.len()).filter(|&at| members[at].digest.failure.is_some()));
        let when = |at: usize| {
            let (time, step) = members[at].digest.failure.unwrap_or_default();
            (time.unwrap_or(f64::INFINITY), step)
        };
        failures.sort_by(|&a, &b| when(a).0.total_cmp(&when(b).0).then(when(a).1.cmp(&when(b).1)));

        let lone = Vec::from_iter(groups.iter().filter(|group| group.members.len() == 1));
        let weighs_most = |one: &Group| {
            let is_above = |other: &Group| weight(one, members) > weight(other, members);
            lone.iter().all(|&other| other == one || is_above(other))
        };
        let odd = lone.first().filter(|one| lone.len() < groups.len() && weighs_most(one));
        let odd_one_out = odd.map(|group| group.members[0]);
        let (shown, reason) = match (&failures[..], groups.first().map_or(0, |it| it.members[0])) {
            (&[first, second, ..], _) if when(first) == when(second) => (first, Reason::Example),
            (&[first, ..], _) => (first, Reason::FailedFirst),
            (_, top) if odd_one_out == Some(top) => (top, Reason::OddOneOut),
            (_, top) => (top, Reason::Example),
        };
        let mut ranks =
            Self { groups, shown, reason, odd_one_out, failures, missing: missing(run) };
        ranks.groups.sort_by_key(|group| !group.members.contains(&shown));
        ranks
    }
}

/// How serious a group's outcome is. A fatal error outranks any other problem, and that outranks a
/// mere difference in size or in how the process ended.
fn weight(group: &Group, members: &[Member]) -> (bool, bool) {
    let digest = &members[group.members[0]].digest;
    (digest.failure.is_some(), digest.verdict != Verdict::Healthy)
}

/// Groups the members by signature and splits off those far above the median. The most serious
/// groups come first, and among equals the smallest.
fn groups(members: &[Member]) -> Vec<Group> {
    let mut signatures = BTreeMap::<_, Vec<usize>>::new();
    for (at, member) in members.iter().enumerate() {
        signatures.entry(signature(member)).or_default().push(at);
    }
    let mut groups = Vec::new();
    for alike in signatures.into_values() {
        let mut sizes = Vec::from_iter(alike.iter().map(|&at| measure(&members[at])));
        sizes.sort_by(f64::total_cmp);
        let limit = FAR_ABOVE * sizes[(sizes.len() - 1) / 2].max(0.0);
        let (above, usual) = alike.into_iter().partition(|&at| measure(&members[at]) > limit);
        groups.push(Group { members: above, is_far_above: true });
        groups.push(Group { members: usual, is_far_above: false });
    }
    groups.retain(|group| !group.members.is_empty());
    groups.sort_by_key(|group| {
        let weight = std::cmp::Reverse(weight(group, members));
        let is_cut_short = matches!(members[group.members[0]].life, Life::Killed | Life::Silent);
        (weight, group.members.len(), !is_cut_short, !group.is_far_above, group.members[0])
    });
    groups
}

/// The gaps in the run's rank numbers. A lone report gives none, since the user may have picked it
/// out from the rest.
fn missing(run: &Run) -> Vec<RangeInclusive<u32>> {
    let ranks = run.members.iter().map(|member| member.rank);
    let mut ranks = Vec::from_iter(ranks.chain(run.faults.iter().map(|it| it.rank())).flatten());
    ranks.sort_unstable();
    ranks.dedup();
    let starts = [0].into_iter().chain(ranks.iter().map(|rank| rank.saturating_add(1)));
    let gaps = starts.zip(&ranks).filter(|&(start, &end)| ranks.len() > 1 && start < end);
    gaps.map(|(start, end)| start..=end - 1).collect()
}
