//! The job's steps, epochs and phases: found by its lanes, unless the job says otherwise.

use super::detector::{EndedSteps, LoopDetector, LoopEvent, StepKind, Visit};
use crate::track::stack::{Call, Models};
use serde::{Deserialize, Serialize};

const MAX_DETECTORS: usize = 64;
const MAX_PHASES: usize = 256;
/// Another lane takes over once it has made this many steps while the leader did nothing.
const TAKEOVER_STEPS: u64 = 8;

/// What the job or its framework says about its progress.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Signal {
    /// From the first of these on, steps are no longer looked for.
    Step,
    /// Likewise for epochs.
    Epoch,
    /// Names the phase, or goes back to finding it.
    Phase(Option<String>),
    /// A variable that counts epochs is in sight of the backward pass; whether it has changed.
    EpochCounter { changed: bool },
    /// A data loader was started from the place that this number stands for.
    LoaderPass(u64),
}

/// A moment in the job, by two clocks. Growth during training is judged by the second, so that a
/// long evaluation does not look like a plateau.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Time {
    pub steps: u64,
    pub train_steps: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    pub steps: u64,
}

/// The stronger source silences the weaker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum EpochSource {
    #[default]
    Loops,
    Loader,
    Counter,
    Job,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tick {
    Step {
        now: Time,
        epoch: u64,
        opens_epoch: bool,
        training: bool,
        phase: usize,
    },
    /// The count starts again from zero.
    Restart,
}

#[derive(Default)]
struct Count {
    now: Time,
    epochs: u64,
    phases: Vec<Phase>,
    last_kind: StepKind,
    /// The strongest kind of step so far. Only such a step opens an epoch that was found.
    top_kind: StepKind,
    /// A new epoch begins with the first suitable step from this one on.
    epoch_due: Option<u64>,
}

#[derive(Default)]
pub struct Clock {
    count: Count,
    /// The first leads: its steps are the job's.
    detectors: Vec<(u32, LoopDetector)>,
    follower_steps: u64,
    events: Vec<LoopEvent>,
    pub(crate) ticks: Vec<Tick>,

    manual_steps: bool,
    phase_names: Vec<String>,
    phase: Option<u32>,
    epoch_source: EpochSource,
    has_epoch_counter: bool,
    latest_pass: Option<u64>,
    /// The loader pass that fed the first step of the top kind.
    feeder: Option<u64>,
}

impl Clock {
    #[inline]
    pub(crate) fn observe(&mut self, call: &Call, models: Models, size: u64) {
        let Some(position) = &call.position else { return };
        let index = match self.detectors.iter().position(|(key, _)| *key == position.entry_point())
        {
            Some(index) => index,
            None => self.open_detector(position.entry_point()),
        };
        let visit = Visit { position, exact: call.exact, models, size, phase: self.phase };
        self.detectors[index].1.observe(&visit, &mut self.events);
        if index == 0 {
            self.follower_steps = 0;
        }
        if !self.events.is_empty() {
            self.apply_events(index);
        }
    }

    #[cold]
    fn open_detector(&mut self, key: u32) -> usize {
        if self.detectors.len() == MAX_DETECTORS {
            self.detectors.remove(1);
        }
        self.detectors.push((key, LoopDetector::default()));
        self.detectors.len() - 1
    }

    #[cold]
    fn apply_events(&mut self, mut index: usize) {
        let mut events = std::mem::take(&mut self.events);
        for event in events.drain(..) {
            match event {
                _ if self.manual_steps => {}
                LoopEvent::Steps(ended) if index == 0 => self.end(ended),
                LoopEvent::Steps(ended) => {
                    self.follower_steps += ended.count;
                    if ended.kind > self.detectors[0].1.strongest()
                        || self.follower_steps >= TAKEOVER_STEPS
                    {
                        self.hand_over(std::mem::take(&mut index), ended);
                    }
                }
                LoopEvent::FalseStart if index == 0 && self.count.now.train_steps <= 1 => {
                    self.restart()
                }
                LoopEvent::OuterLoop if index == 0 && self.count.top_kind == StepKind::Eval => {
                    self.suggest_epoch(EpochSource::Loops, 0);
                }
                _ => {}
            }
        }
        self.events = events;
    }

    fn hand_over(&mut self, index: usize, ended: EndedSteps) {
        if let Some(unfinished) =
            self.detectors[0].1.open_step().filter(|_| self.count.now.steps > 0)
        {
            self.end(unfinished);
            self.detectors[0].1.begin_step();
        }
        self.detectors.swap(0, index);
        let count = std::mem::take(&mut self.follower_steps);
        self.end(EndedSteps { count, ..ended });
    }

    pub(crate) fn restart(&mut self) {
        self.count = Count::default();
        self.ticks.push(Tick::Restart);
    }

    fn end(&mut self, EndedSteps { kind, count, phase }: EndedSteps) {
        let training = kind == StepKind::Train;
        let resumes = training
            && self.count.last_kind == StepKind::Eval
            && self.count.top_kind == StepKind::Train;
        // Validation can come in mid-epoch, so it counts only for want of a better sign.
        if resumes && !self.has_epoch_counter && self.feeder.is_none() {
            self.suggest_epoch(EpochSource::Loops, 0);
        }
        let by_job = self.epoch_source == EpochSource::Job;
        if kind > self.count.top_kind || self.count.now.steps == 0 {
            self.feeder = self.latest_pass;
            self.count.epoch_due = self.count.epoch_due.filter(|_| by_job);
        }
        let phase = self.phase_slot(kind, phase);
        let state = &mut self.count;
        (state.last_kind, state.top_kind) = (kind, state.top_kind.max(kind));
        let is_due =
            |due: &mut u64| state.now.steps + count > *due && (by_job || kind == state.top_kind);
        let opens_epoch = state.epoch_due.take_if(is_due).is_some() || state.epochs == 0;
        state.epochs += u64::from(opens_epoch);
        state.now.steps += count;
        state.now.train_steps += if training { count } else { 0 };
        state.phases[phase].steps += count;
        self.ticks.push(Tick::Step {
            now: state.now,
            epoch: state.epochs,
            opens_epoch,
            training,
            phase,
        });
    }

    fn phase_slot(&mut self, kind: StepKind, named: Option<u32>) -> usize {
        let name = match (named, kind) {
            (Some(named), _) => &self.phase_names[named as usize],
            (None, StepKind::Train) => "train",
            (None, StepKind::Eval) => "eval",
            (None, StepKind::Other) => "other",
        };
        let phases = &mut self.count.phases;
        phases.iter().position(|phase| phase.name == name).unwrap_or_else(|| {
            phases.push(Phase { name: name.into(), steps: 0 });
            phases.len() - 1
        })
    }

    fn suggest_epoch(&mut self, source: EpochSource, after_steps: u64) {
        if source > self.epoch_source {
            self.count.epochs = self.count.epochs.min(1);
        }
        if source >= self.epoch_source {
            self.epoch_source = source;
            self.count.epoch_due = Some(self.count.now.steps + after_steps);
        }
    }

    /// The leader's open step, if it has done its work and only the jump back is missing.
    fn unfinished(&self) -> Option<EndedSteps> {
        self.detectors.first().filter(|_| !self.manual_steps)?.1.open_step()
    }

    pub(crate) fn signal(&mut self, signal: &Signal) {
        match signal {
            Signal::Step => {
                if !std::mem::replace(&mut self.manual_steps, true) {
                    self.restart();
                }
                let kinds = self.detectors.iter().filter_map(|(_, it)| it.open_step());
                let kind = kinds.map(|step| step.kind).max().unwrap_or_default();
                self.detectors.iter_mut().for_each(|(_, it)| it.begin_step());
                self.end(EndedSteps { kind, count: 1, phase: self.phase });
            }
            Signal::Epoch => {
                // Before the first step, a model call is a warm-up rather than an unfinished step.
                let unfinished = self.count.now.steps > 0 && self.unfinished().is_some();
                self.suggest_epoch(EpochSource::Job, u64::from(unfinished));
            }
            Signal::Phase(name) => self.phase = name.as_deref().map(|name| self.phase_number(name)),
            Signal::EpochCounter { changed: true } => self.suggest_epoch(EpochSource::Counter, 0),
            Signal::EpochCounter { changed: false } => self.has_epoch_counter = true,
            Signal::LoaderPass(place) => {
                self.latest_pass = Some(*place);
                if self.feeder == Some(*place) {
                    let unfinished =
                        self.unfinished().is_some_and(|step| step.kind == self.count.top_kind);
                    self.suggest_epoch(EpochSource::Loader, u64::from(unfinished));
                }
            }
        }
    }

    fn phase_number(&mut self, name: &str) -> u32 {
        let known = self.phase_names.iter().position(|known| known == name);
        known.unwrap_or_else(|| {
            if self.phase_names.len() < MAX_PHASES {
                let is_last = self.phase_names.len() + 1 == MAX_PHASES;
                self.phase_names.push(if is_last { "(further phases)" } else { name }.into());
            }
            self.phase_names.len() - 1
        }) as u32
    }

    /// Counts the last step, which has no jump back.
    pub(crate) fn finish(&mut self) {
        if let Some(last) = self.unfinished() {
            self.end(last);
            self.detectors.clear();
            // The job's tensors may be gone by now, so this moment says nothing about them.
            self.ticks.clear();
        }
    }

    pub fn now(&self) -> Time {
        self.count.now
    }

    pub fn epochs(&self) -> u64 {
        self.count.epochs
    }

    pub fn phases(&self) -> &[Phase] {
        &self.count.phases
    }

    pub fn has_manual_steps(&self) -> bool {
        self.manual_steps
    }
}
