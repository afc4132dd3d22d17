//! One device's part of a report.

use super::SiteTable;
use crate::device::{Device, DeviceName, History};
use crate::diagnose::{self, CardLedger, Failure, Finding, SegmentMap};
use crate::driver::Card;
use crate::pool::{Pool, Usage};
use crate::track::{Phase, Tracker};
use serde::{Deserialize, Serialize};

/// The pool at the end of `step`. The peaks cover every step since the previous row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimelineRow {
    pub step: u64,
    pub epoch: u64,
    pub phase: String,
    #[serde(flatten)]
    pub usage: Usage,
    pub peak_allocated: u64,
    pub peak_reserved: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ErrorEntry {
    pub recovered: bool,
    #[serde(flatten)]
    pub failure: Failure,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceReport {
    pub name: String,
    pub driver: String,
    /// False if tracking failed, which leaves only the pool's own figures.
    pub tracked: bool,
    pub steps: u64,
    pub manual_steps: bool,
    pub epochs: u64,
    pub phases: Vec<Phase>,
    pub peak_allocated: u64,
    pub peak_reserved: u64,
    /// When the report was made. `None` if the driver no longer answers, or has not been asked.
    pub card: Option<CardLedger>,
    pub error_count: u64,
    pub errors: Vec<ErrorEntry>,
    /// Spikes that the job survived with less than half of its usual room to spare.
    pub near_misses: Vec<Finding>,
    pub timeline: Vec<TimelineRow>,
    #[serde(flatten)]
    pub table: SiteTable,
    #[serde(skip)]
    pub(super) findings: Vec<Finding>,
    #[serde(skip)]
    pub(super) notes: Vec<String>,
}

impl DeviceReport {
    pub fn new(device: &mut Device) -> Self {
        let card = device.pool.card().ok();
        Self::with_card(device, card)
    }

    /// Without a call to the driver, so what lies outside the allocator is as it was last seen.
    pub fn quietly(device: &mut Device) -> Self {
        let reserved = device.pool.stats().reserved_bytes.now();
        let seen = device.history().and_then(|history| history.card_without_pool);
        let card = seen.map(|card| Card { free: card.free.saturating_sub(reserved), ..card });
        Self::with_card(device, card)
    }

    fn with_card(device: &Device, card: Option<Card>) -> Self {
        let card = card.map(|card| CardLedger::new(&device.pool, card));
        let stats = device.pool.stats();
        let mut report = Self {
            name: device.name.to_string(),
            driver: if device.name == DeviceName::Host { "host" } else { "cuda" }.into(),
            peak_allocated: stats.allocated_bytes.all.peak as u64,
            peak_reserved: stats.reserved_bytes.all.peak as u64,
            card,
            ..Self::default()
        };
        if device.name == DeviceName::Host {
            report.notes.push(
                "This run used the host driver: the figures are of CPU tensors, not of a GPU."
                    .into(),
            );
        }
        match device.history() {
            Some(history) => report.add_history(history, &device.pool),
            None => report.notes.push(format!(
                "Tracking on {} stopped at a fault in vramscope. The job was not affected.",
                device.name
            )),
        }
        report
    }

    fn add_history(&mut self, history: &History, pool: &Pool) {
        let History { tracker, errors, holders, watch, map, .. } = history;
        let clock = tracker.clock();
        self.tracked = true;
        (self.steps, self.epochs) = (clock.now().steps, clock.epochs());
        (self.manual_steps, self.phases) = (clock.has_manual_steps(), clock.phases().to_vec());
        (self.peak_allocated, self.peak_reserved) =
            (tracker.peaks().allocated, tracker.peaks().reserved);
        self.timeline = timeline(tracker);
        if tracker.stacks().has_overflowed() {
            self.notes.push(format!(
                "The job has too many distinct stacks on {}. The later ones are counted together, \
                 as \"(further stacks)\" below their outermost lines.",
                self.name
            ));
        }

        self.near_misses = watch.near_misses().to_vec();
        self.error_count = errors.count();
        let entry = |failure: &Failure| ErrorEntry {
            recovered: true,
            failure: failure.with_holders(tracker, holders).0,
        };
        self.errors = errors.kept().iter().map(entry).collect();
        if let Some(last) = self.errors.last_mut() {
            last.recovered = errors.fatal().is_none();
        }

        let headroom =
            self.card.as_ref().map(|card| card.room().saturating_sub(tracker.recent_peak()));
        let leaks = errors
            .fatal()
            .map_or_else(|| diagnose::leaks(tracker), |failure| failure.leaks.clone());
        self.findings = match errors.fatal() {
            Some(failure) => failure.findings(tracker, holders),
            None => {
                let stranded =
                    self.card.iter().flat_map(|card| diagnose::stranded(pool, tracker, card));
                diagnose::leak_findings(&leaks, tracker, holders, headroom)
                    .into_iter()
                    .chain(stranded)
                    .collect()
            }
        };
        self.findings.extend(diagnose::survivors(tracker, &leaks));
        let map = errors.fatal_map().or(map.as_ref()).cloned();
        let map = map.unwrap_or_else(|| SegmentMap::of(pool, self.steps, false));
        self.table = SiteTable::new(tracker, &self.findings, map);
    }

    pub fn fatal_error(&self) -> Option<&Failure> {
        self.errors.last().filter(|entry| !entry.recovered).map(|entry| &entry.failure)
    }
}

fn timeline(tracker: &Tracker) -> Vec<TimelineRow> {
    (tracker.timeline().iter())
        .map(|row| TimelineRow {
            step: row.step,
            epoch: row.epoch,
            phase: tracker.clock().phases()[row.phase].name.clone(),
            usage: row.usage,
            peak_allocated: row.peak_allocated,
            peak_reserved: row.peak_reserved,
        })
        .collect()
}
