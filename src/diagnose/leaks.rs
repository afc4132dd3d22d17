//! Finding the sites that leak, and grouping them into findings.
//!
//! `rise.rs` judges each site's trend by itself. This file adds the rules that need other sites, or
//! the purpose of the blocks.

use super::finding::{Age, Finding, Growth, HolderKind, Holders, Kind, Purpose, Verdict};
use super::rise::{self, Rise};
use super::thresholds::{MIN_RISES_OF_TRAINING_STATE, MIN_STEPS};
use crate::track::{Amount, Ledger, Site, SiteId, Tracker};
use crate::units::{count, grouped, rate};

const MAX_FINDINGS: usize = 50;

/// One leaking site at one moment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Leak {
    /// The site that allocates the leaked blocks.
    pub site: SiteId,
    /// The growth that makes it a leak.
    pub rise: Rise,
    /// The site's live blocks, now or at the end of the latest step, whichever is more bytes.
    held: Amount,
    age: Age,
}

impl Leak {
    fn new(id: SiteId, site: &Site, rise: Rise, ledger: &Ledger) -> Self {
        // A job's variables are often gone by the time it is judged, so the last step may show
        // more.
        let holding =
            if site.live.all.bytes > site.settled.all.bytes { &site.live } else { &site.settled };
        Self { site: id, rise, held: holding.all, age: Age::of(holding, ledger) }
    }

    /// How much of its growth the site still holds.
    pub(super) fn standing(&self, ledger: &Ledger) -> u64 {
        let live = ledger.site(self.site).map_or(0, |site| site.live.all.bytes);
        self.rise.bytes().min(live.saturating_sub(self.rise.first.bytes))
    }

    /// Whether the two leaks began at about the same step and have risen about equally often.
    fn keeps_time_with(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.rise, other.rise);
        let slack = 1 + ours.rises / 20;
        ours.rises.abs_diff(theirs.rises) <= slack
            && ours.first.time.steps.abs_diff(theirs.first.time.steps) <= 1 + slack
    }
}

/// The sites that are leaking now, fastest first.
pub fn leaks(tracker: &Tracker) -> Vec<Leak> {
    leaks_over(MIN_STEPS, tracker)
}

/// As [`leaks`], for growth over at least `min_steps`.
pub(super) fn leaks_over(min_steps: u64, tracker: &Tracker) -> Vec<Leak> {
    let ledger = tracker.ledger();
    let mut leaks: Vec<_> = (ledger.sites())
        .filter_map(|(id, site)| {
            Some(Leak::new(id, site, rise::ongoing(&site.trend, ledger.now(), min_steps)?, ledger))
        })
        .collect();
    if leaks.is_empty() {
        return leaks;
    }
    // Growth is no leak while another site steadily loses about as many blocks. That happens when a
    // full queue gets a new producer.
    let falling: Vec<_> = ledger
        .sites()
        .map(|(_, site)| &site.trend)
        .filter(|trend| trend.decline.falls >= MIN_STEPS)
        .collect();
    leaks.retain(|Leak { rise, .. }| {
        !falling.iter().any(|other| {
            other.level.time.steps + 1 >= rise.last.time.steps
                && 2 * other.decline.falls >= rise.rises
                && rise.blocks() > 0
                && 10 * other.decline.blocks >= 9 * rise.blocks()
        })
    });
    // Workspaces never leak. Gradients and optimizer state need more evidence than other blocks.
    let models_pile_up =
        leaks.iter().any(|leak| Purpose::of(leak.site, tracker) == Purpose::Parameters);
    leaks.retain(|leak| match Purpose::of(leak.site, tracker) {
        Purpose::Workspace => false,
        Purpose::Gradients | Purpose::OptimizerState => {
            models_pile_up
                || leak.rise.rises >= MIN_RISES_OF_TRAINING_STATE.min(leak.rise.steps / 2)
        }
        Purpose::Parameters | Purpose::Other => true,
    });
    leaks.sort_by(|a, b| b.rise.bytes_per_step().total_cmp(&a.rise.bytes_per_step()));
    leaks
}

/// The combined growth, in bytes a step.
fn total_rate(leaks: &[Leak]) -> f64 {
    leaks.iter().map(|leak| leak.rise.bytes_per_step()).sum()
}

/// Groups the leaks that share a holder or, where that is not known, rise in the same steps. The
/// fastest group comes first.
pub fn groups(leaks: &[Leak], holders: &Holders) -> Vec<Vec<Leak>> {
    let holder = |leak: &Leak| holders.get(&leak.site).filter(|it| it.is_known());
    let mut groups: Vec<Vec<Leak>> = Vec::new();
    for leak in leaks {
        let belongs = |group: &&mut Vec<Leak>| match holder(leak) {
            Some(known) => holder(&group[0]) == Some(known),
            None => leak.keeps_time_with(&group[0]),
        };
        match groups.iter_mut().filter(belongs).max_by_key(|group| group.len()) {
            Some(group) => group.push(*leak),
            None => groups.push(vec![*leak]),
        }
    }
    groups.sort_by(|a, b| total_rate(b).total_cmp(&total_rate(a)));
    groups
}

/// One finding for each of the [`groups`], fastest first. `headroom` is how many more bytes the
/// card has room for at the job's peak. Without it there is no forecast.
pub fn leak_findings(
    leaks: &[Leak],
    tracker: &Tracker,
    holders: &Holders,
    headroom: Option<u64>,
) -> Vec<Finding> {
    let steps_until_full = headroom.map(|bytes| (bytes as f64 / total_rate(leaks)) as u64);
    let finding = |group: &Vec<Leak>| {
        let (lead, bytes_per_step) = (group[0].rise, total_rate(group));
        let interval = lead.steps as f64 / lead.rises as f64;
        let growth = Growth {
            since_step: lead.first.time.steps,
            bytes: group.iter().map(|leak| leak.rise.bytes()).sum(),
            blocks_per_step: group
                .iter()
                .map(|leak| leak.rise.blocks() as f64 / leak.rise.steps as f64)
                .sum(),
            every_steps: (interval >= 1.5).then_some(interval),
            steps_until_full,
        };
        let holder = holders.get(&group[0].site);
        let is_garbage = holder.is_some_and(|holder| holder.kind == HolderKind::Cycle);
        let kind = Kind::Problem(if is_garbage { Verdict::Garbage } else { Verdict::Leak });
        let remedy = super::remedy::of_leak(holder, &growth, group[0].site, tracker);
        Finding {
            summary: summary(bytes_per_step, &growth, group.len()),
            holder: holder.cloned(),
            bytes_per_step: Some(bytes_per_step),
            age: Some(Age::merge(group.iter().map(|leak| (leak.age, leak.held.blocks)))),
            growth: Some(growth),
            ..Finding::about(
                kind,
                group.iter().map(|leak| (leak.site, leak.held)).collect(),
                tracker,
            )
        }
        .with_remedies(vec![remedy])
    };
    groups(leaks, holders).iter().take(MAX_FINDINGS).map(finding).collect()
}

/// A sentence such as `+4.0 MiB a step since step 1, from 2 sites.`
fn summary(bytes_per_step: f64, growth: &Growth, sites: usize) -> String {
    let pace = match growth.every_steps {
        Some(steps) => format!(
            "{} every {}",
            rate(bytes_per_step * steps),
            count(steps.round() as u64, "step")
        ),
        None => format!("{} a step", rate(bytes_per_step)),
    };
    let spread =
        if sites > 1 { format!(", from {}", count(sites as u64, "site")) } else { String::new() };
    format!("+{pace} since step {}{spread}.", grouped(growth.since_step))
}
