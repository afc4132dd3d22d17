//! The largest batch that fits the card.
//!
//! Live bytes grow in proportion to the batch, and reserved bytes do not. So `scaling` picks out the
//! blocks that grow, and `workload` replays the job's first steps with those resized, through a pool
//! with the job's own rules.

mod scaling;
mod workload;

use crate::pool::Pool;
use crate::track::{Input, Tracker};
use serde::{Deserialize, Serialize};
use std::sync::PoisonError;
use workload::Workload;

/// No estimate is larger than this many times the job's batch. A model that hardly grows with its
/// batch gives too little to go on.
const MAX_FACTOR: u64 = 4096;
/// The percentage of the card that a replay must leave unused, and the same where the log does not
/// show how the job's older blocks lie.
const MARGIN: u64 = 1;
const MARGIN_AFTER_RESTART: u64 = 6;
/// A batch must also run if it is this much larger, so that it does not fit only by luck.
const SLACK: f64 = 1.02;
/// A later step counts as larger than those in the log if its peak is this much higher.
const LARGER: f64 = 1.03;
/// An estimate is cheap once the job has made this many allocations for each event in the log.
const WORK_PER_REPLAY: usize = 32;

/// How far [`Fit::largest_batch`] can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Bound {
    /// That batch is meant to run.
    Estimate,
    /// No step like the one that failed has finished, so only a ceiling is known.
    #[serde(other)]
    AtMost,
}

/// The job's batch size, and the largest that the card has room for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fit {
    /// The first dimension of `input`.
    pub batch: u64,
    /// It is 0 if not even one sample fits.
    pub largest_batch: u64,
    /// The most bytes that are live in a step of `batch`. `None` for a ceiling.
    pub need_bytes: Option<u64>,
    /// Whether `largest_batch` is an estimate or a ceiling.
    pub bound: Bound,
    /// The shape of the first tensor that the model was called with.
    #[serde(default)]
    pub input: Vec<u64>,
}

impl Fit {
    /// The ceiling for a step that needed `scaling` bytes that grow with its `input`, beside `fixed`
    /// bytes that do not, before it was even over.
    pub(crate) fn ceiling(input: Input, fixed: u64, scaling: u64, room: u64) -> Self {
        let batch = input.batch();
        let most =
            u128::from(batch) * u128::from(room.saturating_sub(fixed)) / u128::from(scaling.max(1));
        let largest_batch = most.min(u128::from(batch - 1)) as u64;
        Self {
            batch,
            largest_batch,
            need_bytes: None,
            bound: Bound::AtMost,
            input: input.shape().into(),
        }
    }

    /// Whether the job has done so much that the replays for an estimate are nothing beside it.
    pub(crate) fn is_cheap_by_now(pool: &Pool, tracker: &Tracker) -> bool {
        pool.stats().allocation.all.allocated as usize / WORK_PER_REPLAY
            > tracker.log().events().len()
    }

    /// The estimate for the job's highest step, on a card with this much `room`. `None` if no step
    /// with a known input is in the log.
    pub(crate) fn estimate(pool: &Pool, tracker: &Tracker, room: u64) -> Option<Self> {
        let log = tracker.log();
        let main = log.highest()?;
        let input = main.call?.input;
        let logged =
            log.steps().iter().filter(|it| it.training == main.training && it.call.is_some());
        let last = logged.clone().next_back()?;
        // What later steps have added between steps is taken to grow with the batch, as a cache
        // does.
        let growth = main.floor.saturating_sub(last.floor);
        let is_larger =
            logged.map(|it| it.peak).all(|it| (main.peak - growth) as f64 > LARGER * it as f64);
        let margin = if log.restarts() == 0 { MARGIN } else { MARGIN_AFTER_RESTART };
        let room = room - room / 100 * margin;

        // A report is made every few seconds, and the answer changes only with these.
        let coarse = |bytes: u64| bytes / (room / 256).max(1);
        let key = [
            u64::from(log.restarts()) << 32 | last.end as u64,
            room >> 24,
            coarse(main.peak),
            input.batch(),
        ];
        let mut memo = log.memo.lock().unwrap_or_else(PoisonError::into_inner);
        let largest_batch = match memo.filter(|(known, _)| *known == key) {
            Some((_, largest)) => largest,
            None => {
                let workload = Workload::new(tracker, &main)?;
                let batch = input.batch() as f64;
                // A larger step than any in the log weighs as much as a larger batch of those.
                let weight = match is_larger {
                    true => {
                        let reaches = |percent: u64| {
                            workload.peak(batch * percent as f64 / 100.0) < main.peak - growth
                        };
                        (last_true(100 * MAX_FACTOR, reaches) + 1).max(100) as f64 / 100.0
                    }
                    false => 1.0,
                };
                let room_at =
                    |tried: u64| room.saturating_sub((growth as f64 * tried as f64 / batch) as u64);
                let is_possible =
                    |tried: u64| workload.peak(tried as f64 * weight) <= room_at(tried);
                let runs = |tried: u64| {
                    [1.0, SLACK]
                        .iter()
                        .all(|it| workload.runs(tried as f64 * weight * it, room_at(tried), pool))
                };
                // Gaps make this far from monotonic, so it goes down from the limit on live bytes.
                let most = last_true(input.batch().saturating_mul(MAX_FACTOR), is_possible);
                let lower = |&tried: &u64| tried.checked_sub((most / 50).max(1));
                let found = std::iter::successors(Some(most), lower).find(|&it| it > 0 && runs(it));
                memo.insert((key, found.unwrap_or(0))).1
            }
        };
        Some(Self {
            batch: input.batch(),
            largest_batch,
            need_bytes: Some(main.peak),
            bound: Bound::Estimate,
            input: input.shape().into(),
        })
    }
}

/// The largest number up to `limit` of which `holds` is true, or 0, by bisection.
fn last_true(limit: u64, holds: impl Fn(u64) -> bool) -> u64 {
    let (mut low, mut high) = (0, limit.saturating_add(1));
    while high - low > 1 {
        let middle = low + (high - low) / 2;
        *(if holds(middle) { &mut low } else { &mut high }) = middle;
    }
    low
}
