//! Which of a scope's blocks have leaked. docs/python.md states these rules for users.

use super::series::{Counts, PILE, Series};
use super::{Group, Scope};
use crate::diagnose::{HolderKind, MIN_STEPS, Purpose};
use crate::driver::Address;
use crate::track::{Amount, SiteId, Work};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// How the scope's own variables lead to a block. One with no claim is in a hidden holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// A parameter, a gradient or an optimizer's state.
    State,
    /// A variable is the tensor itself, or got it from the statement that made it.
    Named,
    /// A variable is a list, set or dictionary that leads to it.
    Listed,
    /// Through another object.
    Inside,
    Graph,
}

pub type Claims = FxHashMap<Address, Claim>;

#[derive(Clone, Copy)]
pub(super) struct ScopeBlock {
    pub address: Address,
    pub size: u64,
    pub series: usize,
    /// The job's, which also knows the stack behind a backward pass.
    pub site: SiteId,
    pub purpose: Purpose,
    pub claim: Option<Claim>,
}

/// What one group has leaked.
#[derive(Default)]
pub(super) struct Leaked {
    pub held: Amount,
    pub addresses: Vec<Address>,
    pub job_site: Option<SiteId>,
    /// Where it grew in a loop: how often, and by how many bytes each time.
    pub rises: u64,
    pub bytes_per_rise: f64,
}

impl Leaked {
    pub fn take(&mut self, block: &ScopeBlock) {
        self.held += Amount { bytes: block.size, blocks: 1 };
        self.addresses.push(block.address);
        self.job_site = Some(block.site);
    }
}

/// Whether the blocks were collected for work that followed, as a data set or a model is.
fn was_preparing(series: &Series, now: Counts) -> bool {
    let (during, after) = (series.span(), now.since(series.last));
    let is_plain = during.in_models + during.in_backward == 0;
    let is_used = after.in_models + after.in_backward > 0 || after.all > 2 * (during.all + 1);
    is_plain && (is_used || series.is_gathered)
}

/// Growth that is a leak even in a variable of the scope's own, and even if it is gone by now.
fn keeps_growing(series: &Series, now: Counts, is_graph: bool) -> bool {
    let (during, after) = (series.span(), now.since(series.last));
    if series.has_levelled_off() {
        return false;
    }
    if series.trained_rises >= PILE {
        return true;
    }
    // A model's own loop over layers or time ends in its result, and a backward pass frees a graph.
    let is_one_call = during.in_models == during.all && (is_graph || series.is_gathered);
    let is_spent = series.is_gone() && after.in_backward > 0;
    let is_users = series.is_own || during.in_models > 0;
    series.rises >= if series.is_gone() { MIN_STEPS } else { 2 }
        && matches!(series.work, Some(Work::Plain | Work::Model))
        && is_users
        && !(is_one_call || is_spent || was_preparing(series, now))
}

fn keeps_growing_in_size(series: &Series) -> bool {
    let is_kept = series.live.blocks > 0 && series.work == Some(Work::Plain);
    series.is_growing_in_size() && (is_kept || series.span().in_backward > 0)
}

impl Scope {
    pub(super) fn group(&self, series: usize, job_site: SiteId) -> Group {
        match self.series[series].0 {
            SiteId::UNKNOWN => (false, job_site.0),
            own => (true, own.0),
        }
    }

    pub(super) fn leaks(&self, blocks: &[ScopeBlock]) -> BTreeMap<Group, Leaked> {
        let mut by_series = vec![Vec::new(); self.series.len()];
        blocks.iter().for_each(|block| by_series[block.series].push(block));
        let (mut leaks, mut rest) = (BTreeMap::<Group, Leaked>::new(), Vec::new());
        for (at, blocks) in by_series.into_iter().enumerate() {
            let series = self.series[at].1.ended(self.counts);
            let group = self.group(at, SiteId::UNKNOWN);
            let (rises, lost, each) = match self.growth(&series, group, &blocks) {
                Some(growth) => growth,
                None => {
                    let is_bounded = series.turns > 1 && series.has_levelled_off();
                    rest.extend(blocks.into_iter().map(|block| (block, is_bounded)));
                    continue;
                }
            };
            let leaked = leaks.entry(group).or_default();
            (leaked.rises, leaked.bytes_per_rise) =
                (leaked.rises.max(rises), leaked.bytes_per_rise + each);
            match lost {
                Some(amount) => leaked.held += amount,
                None => blocks.into_iter().for_each(|block| leaked.take(block)),
            }
        }
        for block in self.leftovers(rest) {
            leaks.entry(self.group(block.series, block.site)).or_default().take(block);
        }
        leaks
    }

    /// How often it rose, what it held if that is gone, and the bytes of one rise.
    fn growth(
        &self,
        series: &Series,
        group: Group,
        blocks: &[&ScopeBlock],
    ) -> Option<(u64, Option<Amount>, f64)> {
        let holder = self.holders.get(&group).map(|holder| holder.kind);
        let is_garbage = match holder {
            Some(HolderKind::Cycle) => true,
            Some(HolderKind::Unknown) | None => 2 * series.collected >= series.high.blocks,
            Some(_) => false,
        };
        let count = |claim| blocks.iter().filter(|block| block.claim == Some(claim)).count();
        let is_graph = count(Claim::Graph) > 0 || holder == Some(HolderKind::Autograd);
        let is_gone = series.is_gone();
        let is_accounted = !is_gone
            && series.trained_rises < PILE
            && blocks.len() <= count(Claim::State) + count(Claim::Named);
        if group.0 && keeps_growing_in_size(series) {
            let lost = Amount { bytes: series.size, blocks: 1 };
            Some((series.size_growths, blocks.is_empty().then_some(lost), series.increase as f64))
        } else if is_accounted || is_gone && is_garbage {
            None
        } else {
            let each = series.high.bytes as f64 / series.rises.max(1) as f64;
            keeps_growing(series, self.counts, is_graph).then_some((
                series.rises,
                is_gone.then_some(series.high),
                each,
            ))
        }
    }

    /// Of blocks that did not grow: those in hidden holders, and piles that one line made at once.
    fn leftovers<'a>(&self, mut rest: Vec<(&'a ScopeBlock, bool)>) -> Vec<&'a ScopeBlock> {
        let is_state = |block: &ScopeBlock| {
            matches!(block.purpose, Purpose::Parameters | Purpose::OptimizerState)
        };
        let is_loose = |block: &ScopeBlock, is_bounded: bool| !is_bounded && !is_state(block);
        let is_piled = |block: &ScopeBlock| {
            let series = &self.series[block.series].1;
            let is_kept = block.claim == Some(Claim::Listed)
                || block.claim == Some(Claim::Inside) && series.is_own;
            let is_call = series.is_own || series.work == Some(Work::Model);
            is_kept && is_call && !was_preparing(series, self.counts)
        };
        let mut piles = FxHashMap::<usize, u64>::default();
        for (block, _) in rest.iter().filter(|(block, _)| is_piled(block)) {
            *piles.entry(block.series).or_default() += 1;
        }
        // An innocent block is the likelier replacement for an older one of its size.
        rest.sort_by_key(|&(block, is_bounded)| {
            block.claim.is_none() && is_loose(block, is_bounded)
        });
        let mut released = self.released.clone();
        rest.retain(|&(block, is_bounded)| {
            let older = released.get_mut(&block.size).filter(|count| **count > 0);
            let is_replacement = older.map(|count| *count -= 1).is_some();
            let is_kept = block.claim.is_none() || piles.get(&block.series) >= Some(&PILE);
            is_kept && !is_replacement && is_loose(block, is_bounded)
        });
        rest.into_iter().map(|(block, _)| block).collect()
    }
}
