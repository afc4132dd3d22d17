//! One device's part of a report: its figures, errors and findings, copied from its history.

use super::SiteTable;
use crate::device::{Device, DeviceName, History};
use crate::diagnose::{
    self, CardLedger, Census, Failure, Finding, Fit, RescueAction, SegmentMap, Stack,
};
use crate::driver::Card;
use crate::pool::{Pool, Usage};
use crate::rescue::Rescue;
use crate::track::{Phase, Tracker};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The pool at the end of `step`. The peaks cover every step since the previous row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimelineRow {
    /// The step's number, counted from 1.
    pub step: u64,
    /// The epoch that the step belongs to.
    pub epoch: u64,
    /// The kind of step, such as `train` or `eval`.
    pub phase: String,
    /// How the reserved bytes were used. Its fields are serialised as the row's own.
    #[serde(flatten)]
    pub usage: Usage,
    /// The most bytes that were live at once.
    pub peak_allocated: u64,
    /// The most bytes that were reserved at once.
    pub peak_reserved: u64,
}

/// An out-of-memory error, as a report lists it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ErrorEntry {
    /// Whether the job went on after it. Only the last error can be fatal.
    pub recovered: bool,
    /// The error and its diagnosis, whose fields are serialised beside `recovered`.
    #[serde(flatten)]
    pub failure: Failure,
}

/// The step that a fatal error cut short, which has no row in the timeline.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct FailedStep {
    /// The most bytes that were live at once in it.
    pub peak_allocated: u64,
    /// The most bytes that were reserved at once in it.
    pub peak_reserved: u64,
    /// Pairs of an index into the device's `lines`, and the bytes that were live at the error from
    /// the stacks whose own line that is. It is empty if very many sites had live blocks.
    pub live_by_line: Vec<(u32, u64)>,
}

impl FailedStep {
    /// Each site's stack is looked up while the device is locked, so their number is bounded.
    const MAX_SITES: usize = 4096;

    fn new(error: &Failure, tracker: &Tracker, table: &SiteTable) -> Self {
        let numbers: FxHashMap<_, u32> = table.lines.iter().zip(0..).collect();
        let mut live = BTreeMap::<u32, u64>::new();
        let held = Vec::from_iter(error.held().filter(|&(_, bytes)| bytes > 0));
        for &(site, bytes) in held.iter().filter(|_| held.len() <= Self::MAX_SITES) {
            if let Some(&at) = Stack::of(site, tracker).own_line().and_then(|it| numbers.get(it)) {
                *live.entry(at).or_default() += bytes;
            }
        }
        let peaks = tracker.open_step_peaks();
        Self {
            peak_allocated: peaks.allocated,
            peak_reserved: peaks.reserved,
            live_by_line: live.into_iter().collect(),
        }
    }
}

/// What a report says about one device. Its findings are in the report's own list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceReport {
    /// The device's name: `host`, or one such as `cuda:0`.
    pub name: String,
    /// Where its memory came from: `cuda` or `host`.
    pub driver: String,
    /// False if tracking failed, which leaves only the pool's own figures.
    pub tracked: bool,
    /// How many steps have ended.
    pub steps: u64,
    /// Whether the job marked its steps itself, as with `vramscope.step()`.
    pub manual_steps: bool,
    /// How many epochs were seen.
    pub epochs: u64,
    /// Each kind of step, with how many there were.
    pub phases: Vec<Phase>,
    /// The most bytes that were live at once. While `tracked`, resetting PyTorch's peaks does not
    /// affect it.
    pub peak_allocated: u64,
    /// The most bytes that were reserved at once, counted in the same way.
    pub peak_reserved: u64,
    /// Where the card's bytes were when the report was made. `None` if the driver no longer
    /// answers, or has not been asked.
    pub card: Option<CardLedger>,
    /// How many out-of-memory errors there were in all.
    pub error_count: u64,
    /// The first four errors and the last four, oldest first.
    pub errors: Vec<ErrorEntry>,
    /// How many rescues there were in all.
    #[serde(default)]
    pub rescue_count: u64,
    /// The first four rescues and the last four, oldest first.
    #[serde(default)]
    pub rescues: Vec<Rescue>,
    /// Spikes that the job survived with less than half of its usual room to spare.
    pub near_misses: Vec<Finding>,
    /// A row for each step or, in a long job, for every second step, every fourth and so on.
    pub timeline: Vec<TimelineRow>,
    /// The step of the fatal error. `None` if there was none, or in a report of an early release.
    #[serde(default)]
    pub failed_step: Option<FailedStep>,
    /// Whether the run was long enough to judge leaks. `None` in a report of an early release.
    #[serde(default)]
    pub judged: Option<bool>,
    /// Every live byte at the fatal error, or else at the peak. `None` if tracking failed.
    #[serde(default)]
    pub census: Option<Census>,
    /// The largest batch that fits. `None` if the batch size could not be told.
    #[serde(default)]
    pub fit: Option<Fit>,
    /// The largest sites and the map of segments, serialised as the device's own fields.
    #[serde(flatten)]
    pub table: SiteTable,
    /// The findings and notes wait here until `Report::new` moves them into the report.
    #[serde(skip)]
    pub(super) findings: Vec<Finding>,
    #[serde(skip)]
    pub(super) notes: Vec<String>,
}

impl DeviceReport {
    /// Diagnoses the device as it is now. This asks the driver how full the card is.
    pub fn new(device: &mut Device) -> Self {
        let card = device.pool.card().ok();
        Self::with_card(device, card, false)
    }

    /// As [`Self::new`], but with no call to the driver. What lies outside the allocator is taken
    /// to be as it was last seen.
    pub fn quietly(device: &mut Device) -> Self {
        let reserved = device.pool.reserved_on_card();
        let seen = device.history().and_then(|history| history.card_without_pool);
        let card = seen.map(|card| Card { free: card.free.saturating_sub(reserved), ..card });
        Self::with_card(device, card, true)
    }

    fn with_card(device: &Device, card: Option<Card>, is_routine: bool) -> Self {
        let card = card.map(|card| CardLedger::new(&device.pool, card));
        let stats = device.pool.stats();
        let mut report = Self {
            name: device.name.to_string(),
            driver: if device.name == DeviceName::Host { "host" } else { "cuda" }.into(),
            peak_allocated: stats.allocated_bytes.all.peak as u64,
            peak_reserved: stats.reserved_bytes.all.peak as u64,
            card,
            judged: Some(false),
            ..Self::default()
        };
        if device.name == DeviceName::Host {
            report.notes.push(
                "This run used the host driver: the figures are of CPU tensors, not of a GPU. Memory-mapped weights, as from safetensors or torch.load(mmap=True), are not counted."
                    .into(),
            );
        }
        match device.history() {
            Some(history) => report.add_history(history, &device.pool, is_routine),
            None => report.notes.push(format!(
                "Tracking on {} stopped at a fault in vramscope. The job was not affected.",
                device.name
            )),
        }
        let mut remedies = report.findings.first().into_iter().flat_map(|it| &it.remedies);
        let offloads = |text: &str| {
            ["cpu", "CPU", "host memory", "offload"].iter().any(|it| text.contains(it))
        };
        if device.name == DeviceName::Host && remedies.any(|it| offloads(&it.text)) {
            report
                .notes
                .push("Moving tensors to the CPU saves nothing here, and does on a GPU.".into());
        }
        report
    }

    /// Adds all that needs tracking. After a fatal error, the problems and the map are those of
    /// that moment. `is_routine` says that the job has not asked for this report, and waits for it.
    fn add_history(&mut self, history: &History, pool: &Pool, is_routine: bool) {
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
        let leaks = errors.fatal().map_or_else(
            || diagnose::leaks_given(holders, tracker),
            |failure| failure.leaks.clone(),
        );
        self.findings = match errors.fatal() {
            Some(failure) => failure.findings(tracker, holders),
            None => {
                let stranded =
                    self.card.iter().flat_map(|card| diagnose::stranded(pool, tracker, card));
                let mut found = diagnose::leak_findings(&leaks, tracker, holders, headroom);
                if let Some(garbage) = diagnose::garbage_finding(tracker, holders) {
                    found.retain(|it| it.kind != garbage.kind || it.bytes > garbage.bytes);
                    let is_listed = found.iter().any(|it| it.kind == garbage.kind);
                    found.extend((!is_listed).then_some(garbage));
                }
                let inventory = watch.inventory_at_peak();
                found.iter_mut().for_each(|finding| diagnose::name_module(finding, inventory));
                found.into_iter().chain(stranded).collect()
            }
        };
        if leaks.is_empty() {
            let note = |growth| format!("{growth} That raises the peak, but is no leak.");
            self.notes.extend(diagnose::growing_inputs(tracker).map(note));
        }
        self.judged = Some(super::is_long_enough(self.steps));
        let room = self.card.as_ref().map(CardLedger::room);
        // The estimate costs a replay, and a leak changes it at every report.
        let is_cheap = leaks.is_empty() && Fit::is_cheap_by_now(pool, tracker);
        let room_for_fit = room.filter(|_| !is_routine || is_cheap);
        (self.census, self.fit) = match errors.fatal().and_then(|it| it.census(tracker, holders)) {
            Some((census, fit)) => (Some(census), fit),
            None => (
                Some(Census::at_peak(pool, tracker, watch.inventory_at_peak(), &leaks, room)),
                room_for_fit.and_then(|room| Fit::estimate(pool, tracker, room)),
            ),
        };
        self.add_rescues(history);
        self.findings.extend(diagnose::survivors(tracker, &leaks));
        let map = errors.fatal_map().or(map.as_ref()).cloned();
        let map = map.unwrap_or_else(|| SegmentMap::of(pool, self.steps, false));
        self.table = SiteTable::new(tracker, &self.findings, map);
        self.failed_step = errors.fatal().map(|it| FailedStep::new(it, tracker, &self.table));
    }

    /// Lists the rescues. Unless an error was fatal, the findings then begin with that of the first
    /// error that was prevented, and of the first with each other verdict.
    fn add_rescues(&mut self, History { tracker, errors, holders, watch, .. }: &History) {
        self.notes.extend(errors.fatal().and(errors.excuse.clone()));
        self.rescue_count = watch.rescues.count();
        // The estimate takes the job's peak to grow with the batch.
        let is_apart = |it: &Rescue| {
            it.action == RescueAction::Spill && it.failure.is_apart_from_the_batch(tracker, holders)
        };
        if errors.fatal().is_none() && watch.rescues.kept().iter().any(|it| is_apart(&it.rescue)) {
            self.fit = None;
        }
        let mut reasons = Vec::<Finding>::new();
        for logged in watch.rescues.kept() {
            let known =
                logged.peak.map(|it| logged.rescue.failure.in_hindsight(it, self.fit.clone()));
            let (failure, mut findings) =
                known.as_ref().unwrap_or(&logged.rescue.failure).with_holders(tracker, holders);
            let reason = findings.swap_remove(0);
            self.rescues.push(Rescue {
                failure,
                advice: reason.advice.clone(),
                ..logged.rescue.clone()
            });
            reasons.extend(reasons.iter().all(|it| it.kind != reason.kind).then_some(reason));
        }
        if errors.fatal().is_none() {
            let is_told = |found: &Finding| {
                let is_about = |it: &Finding| it.sites.iter().any(|it| it.stack == found.stack);
                reasons.iter().any(|it| it.kind == found.kind && is_about(it))
            };
            self.findings.retain(|found| !is_told(found));
            self.findings.splice(..0, reasons);
        }
    }

    /// The last error, if the job did not recover from it.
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
