//! Finding steps in a history that has no Python stacks.
//!
//! The annotations of the profiler or the optimizer are used if there are any. Otherwise steps come
//! from the period in the sizes requested.

use super::values::{HistoryEntry, Value, ValueKind, Values};
use crate::pool::Action;
use rustc_hash::FxHashMap;

/// An annotation or a pair of sizes must come at least this often to mark steps.
const MIN_STEPS: usize = 4;
/// The annotations that come once a step, as the start of the name and PyTorch's `stage` field. The
/// first is preferred on a device that has both.
const MARKS: [(&str, &str); 2] = [("ProfilerStep#", "START"), ("Optimizer.step#", "END")];

/// The times at which each device's steps ended, by the annotations of PyTorch 2.5 and later.
pub fn annotated_times(top: Value, values: &Values) -> FxHashMap<u64, Vec<u64>> {
    let all = values.field(top, "external_annotations").and_then(|all| values.list(all));
    let (mut times, mut names) = (FxHashMap::<_, Vec<_>>::default(), FxHashMap::default());
    for (prefix, edge) in MARKS {
        for &annotation in all.unwrap_or_default() {
            let field = |name| values.field(annotation, name);
            let text = |name| values.text(field(name)?);
            let number = |name| field(name).and_then(Value::number);
            if text("stage") != Some(edge) || !text("name").is_some_and(|it| it.starts_with(prefix))
            {
                continue;
            }
            // Of several optimizers, only the first counts. The profiler's names are not compared,
            // because each has its step's number.
            let name =
                field("name").and_then(|it| it.of(ValueKind::Text)).filter(|_| edge == "END");
            let device = number("device").unwrap_or(0);
            if *names.entry(device).or_insert(name) == name {
                times.entry(device).or_default().extend(number("time_us"));
            }
        }
    }
    times.values_mut().for_each(|times| times.sort_unstable());
    times
}

/// The indices of the entries that begin a step: the first allocation after each of the sorted
/// `times`. Empty if there are fewer than [`MIN_STEPS`].
pub fn by_times<'a>(entries: impl Iterator<Item = &'a HistoryEntry>, times: &[u64]) -> Vec<usize> {
    let (mut places, mut passed) = (Vec::new(), None);
    for (at, entry) in entries.enumerate().filter(|(_, entry)| entry.action == Action::Allocate) {
        let now = times.partition_point(|&time| time <= entry.time);
        if passed.replace(now).is_some_and(|before| before < now) {
            places.push(at);
        }
    }
    if places.len() < MIN_STEPS { Vec::new() } else { places }
}

/// The indices of the entries that begin a step, found from the pair of successive sizes that
/// recurs most often at even intervals. Empty if no pair does.
pub fn by_sizes<'a>(entries: impl Iterator<Item = &'a HistoryEntry>) -> Vec<usize> {
    let requests: Vec<_> =
        entries.enumerate().filter(|(_, it)| it.action == Action::Allocate).collect();
    let mut turns = FxHashMap::<_, Vec<usize>>::default();
    for (turn, pair) in requests.windows(2).enumerate() {
        turns.entry((pair[0].1.size, pair[1].1.size)).or_default().push(turn + 1);
    }
    // Intervals within 10% of the median must cover 80% of the stretch in which the pair occurs,
    // and half of all requests.
    let is_even = |turns: &&Vec<usize>| {
        let mut gaps: Vec<_> = turns.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let median = *gaps.select_nth_unstable(turns.len() / 2 - 1).1;
        let usual: usize = gaps.iter().filter(|gap| 10 * gap.abs_diff(median) <= median).sum();
        10 * usual >= 8 * (turns[turns.len() - 1] - turns[0]) && 2 * usual >= requests.len()
    };
    let candidates = turns.values().filter(|turns| turns.len() >= MIN_STEPS).filter(is_even);
    let best = candidates.max_by_key(|turns| (turns.len(), std::cmp::Reverse(turns[0])));
    best.into_iter().flatten().skip(1).map(|&turn| requests[turn].0).collect()
}
