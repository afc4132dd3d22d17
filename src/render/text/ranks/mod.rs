//! The processes of a run, grouped by their story, and the one to look at.

mod text;

use crate::diagnose::Verdict;
use crate::load::{Life, Member, Run};
use serde::Serialize;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// With the same story, a rank stands apart at this many times the median rate or peak.
const FAR_ABOVE: f64 = 1.5;

/// Why one process is shown, and not another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    FailedFirst,
    OddOneOut,
    /// It stands for its group.
    Example,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    /// Indices into the run's members, in order.
    pub members: Vec<usize>,
    /// They share a story with more ranks, but leak much faster or peak much higher.
    pub is_far_above: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ranks {
    /// The most telling first.
    pub groups: Vec<Group>,
    pub shown: usize,
    pub reason: Reason,
    pub odd_one_out: Option<usize>,
    /// The members that ended at an error, earliest first.
    pub failures: Vec<usize>,
    /// Ranks below the highest that left no file.
    pub missing: Vec<RangeInclusive<u32>>,
}

/// Install paths may differ between hosts, so only the file's name counts.
fn signature(member: &Member) -> impl Ord {
    let digest = &member.digest;
    let line = digest.line.as_ref().map(ToString::to_string);
    (digest.verdict.title(), line, digest.failure.is_some(), member.life)
}

fn measure(member: &Member) -> f64 {
    member.digest.bytes_per_step.unwrap_or(member.digest.peak as f64)
}

impl Ranks {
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

/// An error says more than a problem, and that more than a difference in size or in ending.
fn weight(group: &Group, members: &[Member]) -> (bool, bool) {
    let digest = &members[group.members[0]].digest;
    (digest.failure.is_some(), digest.verdict != Verdict::Healthy)
}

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

/// A lone report says nothing about its neighbours, since it may have been picked out.
fn missing(run: &Run) -> Vec<RangeInclusive<u32>> {
    let ranks = run.members.iter().map(|member| member.rank);
    let mut ranks = Vec::from_iter(ranks.chain(run.faults.iter().map(|it| it.rank())).flatten());
    ranks.sort_unstable();
    ranks.dedup();
    let starts = [0].into_iter().chain(ranks.iter().map(|rank| rank.saturating_add(1)));
    let gaps = starts.zip(&ranks).filter(|&(start, &end)| ranks.len() > 1 && start < end);
    gaps.map(|(start, end)| start..=end - 1).collect()
}
