//! The figures that dashboards show. [`METRICS`] is the one list of them, for `vramscope.metrics()`
//! and for the Prometheus file.
//!
//! Reading them calls no driver and visits no block, and nothing is kept up for them as the job
//! allocates. The leaks are those of the watch's latest check.

use super::{Device, History};
use crate::diagnose::{self, Leak, ROLES, Tally, TensorRole};
use crate::pool::Pool;
use crate::track::SiteId;

/// What a figure measures, which decides its type and how those of several devices combine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Unit {
    Bytes,
    BytesPerStep,
    /// Events since the process began.
    Events,
    StepsDone,
    StepsLeft,
}

/// One quantity.
#[derive(Debug)]
pub struct Metric {
    /// Its name, without the prefix that each output adds.
    pub name: &'static str,
    /// One line about it. It should not change between releases, since node_exporter rejects files
    /// that disagree on it.
    pub help: &'static str,
    unit: Unit,
    /// Whether it has one figure for each role.
    is_by_role: bool,
}

impl Metric {
    /// Whether it counts events, and so never falls.
    pub fn is_counter(&self) -> bool {
        self.unit == Unit::Events
    }

    /// Whether its figures are whole numbers.
    pub fn is_whole(&self) -> bool {
        self.unit != Unit::BytesPerStep
    }
}

const fn metric(name: &'static str, unit: Unit, help: &'static str) -> Metric {
    Metric { name, help, unit, is_by_role: false }
}

/// Every metric.
pub static METRICS: [Metric; 13] = {
    use Unit::*;
    [
        metric("live_bytes", Bytes, "Bytes that the job has allocated and not freed."),
        metric("reserved_bytes", Bytes, "Bytes that the allocator has from the driver."),
        metric("gap_bytes", Bytes, "Free bytes that live blocks keep from being released."),
        metric("spilled_bytes", Bytes, "Reserved bytes that rescue has put in host memory."),
        metric("peak_bytes", Bytes, "The most bytes that have been live at once."),
        metric("step_peak_bytes", Bytes, "The most bytes that were live in the latest step."),
        metric("step_end_bytes", Bytes, "Bytes that were live at the end of the latest step."),
        metric("steps", StepsDone, "Steps that have ended."),
        metric("leak_bytes_per_step", BytesPerStep, "Growth of all leaks found, in bytes a step."),
        metric("steps_until_full", StepsLeft, "Steps until the leaks fill the card."),
        metric("errors", Events, "Out-of-memory errors, including those that the job caught."),
        metric("rescues", Events, "Shortages that rescue kept from being errors."),
        Metric { is_by_role: true, ..metric("role_bytes", Bytes, "Live bytes by role.") },
    ]
};

const FIGURES: usize = METRICS.len() - 1 + ROLES.len();

/// The figures of one device, or of several together, at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Metrics {
    /// In the order of [`Self::names`]. Each is finite, or `None` if it is not known.
    values: [Option<f64>; FIGURES],
}

impl Metrics {
    /// What each figure is: its metric and, if that is by role, the role as reports spell it.
    pub fn names() -> impl Iterator<Item = (&'static Metric, Option<String>)> {
        let spelt = |role: TensorRole| Some(serde_json::to_value(role).ok()?.as_str()?.into());
        Self::slots().map(move |(metric, role)| (metric, role.and_then(spelt)))
    }

    fn slots() -> impl Iterator<Item = (&'static Metric, Option<TensorRole>)> {
        METRICS.iter().flat_map(|metric| {
            let count = if metric.is_by_role { ROLES.len() } else { 1 };
            ROLES[..count].iter().map(move |&role| (metric, metric.is_by_role.then_some(role)))
        })
    }

    /// The figures, in the order of [`Self::names`]. Each is finite, or `None` if it is not known.
    pub fn values(&self) -> &[Option<f64>] {
        &self.values
    }

    /// Those of a device that the process has not used.
    pub fn unused() -> Self {
        let mut units = Self::slots().map(|(metric, _)| metric.unit);
        Self {
            values: std::array::from_fn(|_| (units.next() != Some(Unit::StepsLeft)).then_some(0.0)),
        }
    }

    /// The figures of two devices together. Bytes and events add up, and are not known unless both
    /// are. The steps left are those of the card that fills first.
    pub fn and(mut self, other: Self) -> Self {
        for (((metric, _), ours), theirs) in Self::slots().zip(&mut self.values).zip(other.values) {
            *ours = match metric.unit {
                Unit::Bytes | Unit::BytesPerStep | Unit::Events => {
                    ours.zip(theirs).map(|(a, b)| a + b)
                }
                Unit::StepsDone => ours.zip(theirs).map(|(a, b)| a.max(b)),
                Unit::StepsLeft => ours.iter().copied().chain(theirs).reduce(f64::min),
            };
        }
        self
    }
}

/// What the watch keeps for the metrics.
#[derive(Default)]
pub(super) struct Gauges {
    /// The leaks' combined growth in bytes a step, and their sites in order.
    rate: f64,
    leaking: Vec<SiteId>,
    /// The most that the pool could reserve, at the latest check that found leaks.
    pub room: Option<u64>,
    pub tally: Tally,
}

impl Gauges {
    /// Notes the outcome of a check for leaks.
    pub fn set_leaks(&mut self, leaks: &[Leak]) {
        self.rate = leaks.iter().fold(0.0, |sum, leak| sum + leak.rise.bytes_per_step());
        let mut leaking = Vec::from_iter(leaks.iter().map(|leak| leak.site));
        leaking.sort_unstable();
        if leaking != self.leaking {
            (self.leaking, self.tally) = (leaking, Tally::default());
        }
    }
}

impl Device {
    /// The device's figures now. If tracking has failed, only the pool's own are known. Any thread
    /// may call this, since it does not call the driver.
    pub fn metrics(&mut self) -> Metrics {
        // A forked child has a copy of its parent's pool.
        if !self.used {
            return Metrics::unused();
        }
        let stats = self.pool.stats();
        let (live, reserved) = (stats.allocated_bytes.now(), stats.reserved_bytes.now());
        let spilled = reserved - self.pool.reserved_on_card();
        let of_pool = [live, reserved, stats.inactive_split_bytes.now(), spilled];
        let tracked = self.tracking(|history, _| history.figures());
        let mut all = of_pool.map(whole).into_iter().chain(tracked.into_iter().flatten());
        Metrics { values: std::array::from_fn(|_| all.next().flatten()) }
    }
}

fn whole(number: u64) -> Option<f64> {
    Some(number as f64)
}

impl History {
    /// Judges the leaks of a job that is over as its last report does.
    pub(super) fn finish_gauges(&mut self, pool: &mut Pool) {
        let at_error = self.errors.fatal().map(|failure| failure.leaks.clone());
        let leaks = at_error.unwrap_or_else(|| diagnose::leaks_given(&self.holders, &self.tracker));
        self.watch.gauges.set_leaks(&leaks);
        self.watch.gauges.room = leaks.first().and_then(|_| super::watch::room(pool));
    }

    /// The figures that need tracking, in the order of [`METRICS`].
    fn figures(&mut self) -> impl Iterator<Item = Option<f64>> + use<> {
        let Self { tracker, errors, watch, .. } = self;
        let Gauges { rate, leaking, room, tally } = &mut watch.gauges;
        let steps_left = room
            .filter(|_| *rate > 0.0)
            .map(|room| (room.saturating_sub(tracker.recent_peak()) as f64 / *rate).floor());
        let peak = tracker.peaks().allocated;
        let (step_peak, step_end) = match tracker.ledger().now().steps {
            0 => (peak, tracker.ledger().total()),
            _ => tracker.last_step(),
        };
        let figures = [
            whole(peak),
            whole(step_peak),
            whole(step_end),
            whole(tracker.clock().now().steps),
            Some(*rate),
            steps_left,
            whole(errors.count()),
            whole(watch.rescues.count()),
        ];
        figures.into_iter().chain(tally.count(tracker, watch.peak.inventory(), leaking).map(whole))
    }
}
