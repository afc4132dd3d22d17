//! Adding up sites by line, so that a list which must drop some drops no large line.
//!
//! One line can have thousands of sites, each too small to be listed.

use super::finding::{Purpose, Share};
use super::stack::Stack;
use crate::track::{Amount, SiteId, Tracker};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// How many sums are made for each measure.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    /// Sums of sites that agree in the user's line and the library's.
    pub by_layer: usize,
    /// Sums of what is then left, by the user's line alone.
    pub by_line: usize,
}

/// Groups `sites`, each with its bytes by several measures, and returns the largest groups by each
/// measure as indices into `sites`, in that order. A group has one purpose.
pub(crate) fn groups<const MEASURES: usize>(
    sites: &[(SiteId, [u64; MEASURES])],
    room: Room,
    tracker: &Tracker,
) -> Vec<Vec<usize>> {
    let (mut chosen, mut left) = (Vec::new(), Vec::from_iter(0..sites.len()));
    for (has_layer, most) in [(true, room.by_layer), (false, room.by_line)] {
        let (mut index, mut groups) = (FxHashMap::default(), Vec::new());
        for at in std::mem::take(&mut left) {
            let (site, bytes) = sites[at];
            let keys = tracker.stacks().line_keys(site);
            let key = if has_layer { keys.layer } else { keys.users };
            let group =
                *index.entry((key, Purpose::of(site, tracker) as u8)).or_insert_with(|| {
                    groups.push((Vec::new(), [0u64; MEASURES], false));
                    groups.len() - 1
                });
            let (members, sums, _) = &mut groups[group];
            members.push(at);
            sums.iter_mut().zip(bytes).for_each(|(sum, bytes)| *sum = sum.saturating_add(bytes));
        }
        for measure in 0..MEASURES {
            groups.sort_by_key(|(_, sums, _)| Reverse(sums[measure]));
            for (_, sums, is_chosen) in groups.iter_mut().take(most) {
                *is_chosen |= sums[measure] > 0;
            }
        }
        for (members, _, is_chosen) in groups {
            if is_chosen { chosen.push(members) } else { left.extend(members) }
        }
        left.sort_unstable();
    }
    chosen
}

/// The largest sums of `sites`, largest first. Each has the id of its largest site.
pub(super) fn shares(
    mut sites: Vec<(SiteId, Amount)>,
    room: Room,
    tracker: &Tracker,
) -> Vec<Share> {
    sites.sort_by_key(|&(site, amount)| (Reverse(amount.bytes), site));
    let sizes = Vec::from_iter(sites.iter().map(|&(site, amount)| (site, [amount.bytes])));
    let share = |members: Vec<usize>| {
        let (ids, mut sum) =
            (Vec::from_iter(members.iter().map(|&at| sites[at].0)), Amount::default());
        members.iter().for_each(|&at| sum += sites[at].1);
        let stack = Stack::of_all(&ids, tracker);
        Share { bytes: sum.bytes, blocks: sum.blocks, stack, site: ids[0] }
    };
    let mut shares = Vec::from_iter(groups(&sizes, room, tracker).into_iter().map(share));
    shares.sort_by_key(|share| (Reverse(share.bytes), share.site));
    shares
}
