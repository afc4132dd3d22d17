//! Telling which blocks of a step grow with the batch.
//!
//! All do, except those that belong to the weights: the weights themselves, their gradients, their
//! casts and what an optimizer makes. Where there is doubt a block is taken to grow, which can only
//! lower the estimate.

use crate::track::{Event, Input, Topic, Tracker, Work};
use rustc_hash::{FxHashMap, FxHashSet};

/// Sizes in the log are rounded up to this.
const GRAIN: u64 = 512;
/// Blocks of half a weight's size are casts only if one pass has them for this percentage of all
/// weights. Fewer are activations that have such a size by chance.
const MIN_CAST_PERCENT: u64 = 30;

/// Whether each event is the allocation of a block that grows with the batch. `frees` says where
/// each block is freed, and the first `set_up` events come before any model is called with `input`.
pub(super) fn scales(
    events: &[Event],
    frees: &[Option<usize>],
    set_up: usize,
    input: Input,
    tracker: &Tracker,
) -> Vec<bool> {
    let traits = |at: usize| tracker.stacks().traits(events[at].site);
    let site = |at: usize| tracker.ledger().site(events[at].site);
    let allocations = Vec::from_iter((0..events.len()).filter(|&at| events[at].bytes > 0));
    let is_fixed = |at: usize| {
        use Topic::*;
        let is_data = events[at].bytes == input.bytes().next_multiple_of(GRAIN)
            || site(at).is_some_and(|site| site.active_steps > 1);
        matches!(traits(at).work, Work::Parameters | Work::Optimizer)
            || matches!(traits(at).topic, Some(Weights | Checkpoint | Communication))
            || tracker.stacks().is_workspace(events[at].site)
            || at < set_up && !is_data
    };
    let mut weights = FxHashMap::<u64, u64>::default();
    for &at in allocations.iter().take_while(|&&at| at < set_up) {
        let is_weight = is_fixed(at) && traits(at).work != Work::Optimizer;
        if is_weight && frees[at].is_none_or(|freed| freed > set_up) {
            *weights.entry(events[at].bytes).or_default() += 1;
        }
    }
    let is_forward = |at: usize| traits(at).work == Work::Model || traits(at).is_recomputed;
    let casts = casts(events, &allocations, &weights, is_forward, |at| traits(at).work);

    let mut scaling = vec![false; events.len()];
    let mut forward_sizes = FxHashSet::default();
    for pass in allocations.chunk_by(|&a, &b| traits(a).work == traits(b).work) {
        let end = pass[pass.len() - 1];
        for &at in pass.iter().filter(|&&at| !is_fixed(at) && !casts.contains(&at)) {
            let bytes = events[at].bytes;
            let has_a_weights_size = weights.contains_key(&bytes)
                || !casts.is_empty() && weights.contains_key(&(2 * bytes));
            let precedes_backward = site(at).is_some_and(|it| it.habits.before_backward.is_some());
            scaling[at] = match traits(at).work {
                // An activation's gradient has the activation's size, and is gone before the pass
                // is.
                Work::Backward if !is_forward(at) => {
                    let is_passing = frees[at].is_some_and(|freed| freed < end);
                    !has_a_weights_size || forward_sizes.contains(&bytes) && is_passing
                }
                _ if is_forward(at) || precedes_backward || at < set_up => {
                    forward_sizes.insert(bytes);
                    true
                }
                _ => !has_a_weights_size || forward_sizes.contains(&bytes),
            };
        }
    }
    scaling
}

/// The allocations that are autocast's copies of weights. Such a copy has half a weight's size,
/// comes once in a pass, and is followed by another block at the same line: the operation's result.
fn casts(
    events: &[Event],
    allocations: &[usize],
    weights: &FxHashMap<u64, u64>,
    is_forward: impl Fn(usize) -> bool,
    work: impl Fn(usize) -> Work,
) -> FxHashSet<usize> {
    let all: u64 = weights.iter().map(|(bytes, count)| bytes * count).sum();
    let (mut casts, mut most) = (FxHashSet::default(), 0);
    let is_backward = |at| work(at) == Work::Backward;
    for pass in allocations.chunk_by(|&a, &b| is_backward(a) == is_backward(b)) {
        let (mut left, mut covered) = (weights.clone(), 0);
        for (&at, &next) in pass.iter().zip(&pass[1..]) {
            let weight = 2 * events[at].bytes;
            if let Some(count @ 1..) = left.get_mut(&weight)
                && is_forward(at)
                && events[next].site == events[at].site
            {
                *count -= 1;
                covered += weight;
                casts.insert(at);
            }
        }
        most = covered.max(most);
    }
    if most < all / 100 * MIN_CAST_PERCENT { FxHashSet::default() } else { casts }
}
