//! The logged steps as a function of the batch size, and their replay on a model of the card.

use super::scaling::scales;
use crate::driver::model::ModelDriver;
use crate::pool::{Pool, Tag};
use crate::track::{LoggedStep, Topic, Tracker, Work};
use rustc_hash::{FxHashMap, FxHashSet};

/// One block of the log.
#[derive(Clone, Copy)]
struct Block {
    bytes: u64,
    /// The batch size that `bytes` is for, or 0 if it is the same at every size.
    batch: u64,
}

impl Block {
    fn at(self, batch: f64) -> u64 {
        match self.batch {
            0 => self.bytes,
            own => (self.bytes as f64 * batch / own as f64).ceil() as u64,
        }
    }
}

/// The blocks of the logged steps, and the order in which they come and go.
pub(super) struct Workload {
    blocks: Vec<Block>,
    /// Indices into `blocks`, each with whether the block is allocated there or freed.
    order: Vec<(usize, bool)>,
    /// Where the last step begins in `order`.
    last_step: usize,
}

impl Workload {
    /// The log's steps up to the last of the same kind as `main`. Those of that kind are given the
    /// batch size that is tried. The last is run again, twice if it is the only one, since a job's
    /// first step finds no optimizer state.
    pub fn new(tracker: &Tracker, main: &LoggedStep) -> Option<Self> {
        let steps = tracker.log().steps();
        let steps = &steps[..=steps.iter().rposition(|step| step.training == main.training)?];
        let (last, earlier) = steps.split_last()?;
        let events = &tracker.log().events()[..last.end];
        let traits = |at: usize| tracker.stacks().traits(events[at].site);
        let first_call = steps.iter().find_map(|step| step.call)?;
        let set_up = (0..events.len()).find(|&at| traits(at).work == Work::Model)?;
        let last_allocation = events.iter().rposition(|event| event.bytes > 0)?;

        let (mut frees, mut live) = (vec![None; events.len()], FxHashMap::default());
        for (at, event) in events.iter().enumerate() {
            if event.bytes > 0 {
                live.insert(event.address, at);
            } else if let Some(born) = live.remove(&event.address) {
                // A job that ends drops its model and its optimizer, which another step would need.
                let is_state = traits(born).work == Work::Optimizer
                    && traits(born).topic != Some(Topic::Update);
                let is_lasting =
                    at > last_allocation && earlier.is_empty() && (born < set_up || is_state);
                frees[born] = (!is_lasting).then_some(at);
            }
        }
        let scaling = scales(events, &frees, set_up, first_call.input, tracker);
        // In the first step, cuDNN may try workspaces that it then does without.
        let later: FxHashSet<_> = events[steps[0].end..].iter().map(|event| event.bytes).collect();
        let is_trial = |at: usize| {
            (set_up..steps[0].end).contains(&at)
                && frees[at] == Some(at + 1)
                && !later.is_empty()
                && !later.contains(&events[at].bytes)
        };

        let (mut blocks, mut timed) = (Vec::new(), Vec::new());
        for (at, event) in
            events.iter().enumerate().filter(|&(at, it)| it.bytes > 0 && !is_trial(at))
        {
            let step = &steps[steps.partition_point(|step| step.end <= at)];
            let batch =
                step.call.or(main.call).filter(|_| scaling[at] && step.training == main.training);
            timed.push((at, blocks.len(), true));
            timed.extend(frees[at].map(|freed| (freed, blocks.len(), false)));
            blocks
                .push(Block { bytes: event.bytes, batch: batch.map_or(0, |it| it.input.batch()) });
        }
        timed.sort_unstable();
        let start = earlier.last().map_or(set_up, |step| step.end);
        let mut order = Vec::from_iter(timed.iter().map(|&(_, block, is_new)| (block, is_new)));
        let last_step = timed.partition_point(|&(at, ..)| at < start);
        // What the step made and freed is made again. A first step's input is among its set-up.
        let is_again = |&&(at, _, is_new): &&(usize, usize, bool)| {
            is_new
                && frees[at].is_some_and(|freed| freed >= start)
                && (at >= start || earlier.is_empty() && scaling[at])
        };
        let made: FxHashSet<_> = timed.iter().filter(is_again).map(|it| it.1).collect();
        let again = timed
            .iter()
            .filter(|it| made.contains(&it.1))
            .map(|&(_, block, is_new)| (block, is_new));
        order.extend(again.clone().chain(again.filter(|_| earlier.is_empty())));
        Some(Self { blocks, order, last_step })
    }

    /// The most bytes that are live in the last step, at this batch size.
    pub fn peak(&self, batch: f64) -> u64 {
        let (mut live, mut peak) = (0u128, 0);
        for (at, &(block, is_new)) in self.order.iter().enumerate() {
            let bytes = u128::from(self.blocks[block].at(batch));
            live = if is_new { live + bytes } else { live - bytes };
            peak = if at < self.last_step { 0 } else { live.max(peak) };
        }
        u64::try_from(peak).unwrap_or(u64::MAX)
    }

    /// Whether a pool with the rules of `like` meets every request on a card with this much `room`.
    pub fn runs(&self, batch: f64, room: u64, like: &Pool) -> bool {
        let driver = Box::new(ModelDriver::prompt(room));
        let policy = crate::pool::Policy { reject_above: None, ..like.policy().clone() };
        let mut pool = Pool::new(0, driver, policy, like.tie_break());
        let mut addresses = vec![0; self.blocks.len()];
        self.order.iter().all(|&(block, is_new)| match is_new {
            true => (pool.allocate(self.blocks[block].at(batch), 0, Tag::default()))
                .map(|made| addresses[block] = made.address)
                .is_ok(),
            false => pool.free(addresses[block]).is_ok(),
        })
    }
}
