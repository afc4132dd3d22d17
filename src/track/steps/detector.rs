//! Finding the step loop of one thread of control, from the order of its allocations.
//!
//! A jump from position `from` back to `to` closes an iteration of some loop around `to..=from`.
//! It is a training step if a backward pass ran in that range. It is an evaluation step if a model
//! ran there, unless the range is a part of the training step. Other loops are left to `plain`.

use super::other_loops::OtherLoops;
use super::repeat::{IterationBatch, Repeats};
use crate::track::position::{Position, Work};
use crate::track::stack::Models;

const MAX_MODELS_IN_STEP: usize = 256;

/// The stronger the evidence that a loop is the step loop, the greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum StepKind {
    #[default]
    Other,
    Eval,
    Train,
}

/// Steps that have just ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndedSteps {
    pub kind: StepKind,
    pub count: u64,
    /// The phase that the job had named while they ran.
    pub phase: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LoopEvent {
    Steps(EndedSteps),
    /// What passed for steps so far was set-up, or part of the first real step.
    FalseStart,
    /// A loop around the evaluation loop went round.
    OuterLoop,
}

#[derive(Clone)]
struct Range {
    first: Position,
    last: Position,
}

impl Range {
    fn contains(&self, position: &Position) -> bool {
        self.first <= *position && *position <= self.last
    }

    /// The tightest range known around `anchor`, given that `self` is one.
    fn narrowed(self, known: Option<Self>, anchor: &Position) -> Self {
        match known.filter(|known| known.contains(anchor)) {
            Some(known) => {
                Self { first: self.first.max(known.first), last: self.last.min(known.last) }
            }
            None => self,
        }
    }
}

/// The latest work of one kind in the open step.
#[derive(Clone)]
struct Anchor {
    at: Position,
    phase: Option<u32>,
}

#[derive(Default)]
pub(super) struct LoopDetector {
    position: Option<Position>,
    model: u64,
    repeats: Repeats,
    batch: IterationBatch,
    /// Whether `position` is known to be within the training step.
    settled: bool,

    trained: Option<Anchor>,
    evaluated: Option<Anchor>,
    /// The models called in the open step, so that a loop over layers is not taken for steps.
    models_in_step: Vec<u64>,
    /// Whether the open step has done the work that ended the previous one.
    repeated_previous: bool,
    previous: Option<(EndedSteps, Position)>,

    has_backward: bool,
    /// The strongest kind of work seen, whether or not it ended a step.
    strongest: StepKind,
    first_evaluation: Option<Position>,
    train_loop: Option<Range>,
    eval_loop: Option<Range>,
    /// Covers every loop that ran a model or a backward pass.
    all_loops: Option<Range>,
    other_loops: OtherLoops,
    /// The step that was open when a plain loop began to count.
    interrupted: Option<(EndedSteps, Position)>,
}

/// One allocation, as far as finding steps is concerned.
pub(super) struct Visit<'a> {
    pub position: &'a Position,
    pub exact: u64,
    pub models: Models,
    pub size: u64,
    pub phase: Option<u32>,
}

impl LoopDetector {
    #[inline]
    pub(super) fn observe(&mut self, visit: &Visit, events: &mut Vec<LoopEvent>) {
        let stayed = self.position.as_ref() == Some(visit.position)
            && (self.model == visit.models.outermost || visit.position.work() != Work::Model);
        if !stayed {
            self.move_to(visit, events);
        }
        if !self.settled && matches!(visit.position.work(), Work::Plain | Work::Model) {
            let by_product = if visit.position.work() == Work::Model { 8 } else { u64::MAX };
            let iterations =
                self.repeats.observe(visit.exact ^ visit.models.innermost, visit.size, by_product);
            if iterations > 0 {
                self.batch.held += iterations;
                if self.batch.held >= self.batch.size {
                    self.iterate_in_place(visit, events);
                }
            }
        }
    }

    #[inline(never)]
    fn iterate_in_place(&mut self, visit: &Visit, events: &mut Vec<LoopEvent>) {
        let count = std::mem::take(&mut self.batch.held);
        self.jump_back(visit.position, visit, count, events);
        self.note_work(visit, events);
        if visit.position.work() == Work::Plain && self.other_loops.has_steps() {
            self.batch.grow(count);
        }
    }

    fn move_to(&mut self, visit: &Visit, events: &mut Vec<LoopEvent>) {
        let from = self.position.replace(visit.position.clone());
        if let (Some(position), count @ 1..) = (&from, std::mem::take(&mut self.batch).held) {
            self.jump_back(position, &Visit { position, ..*visit }, count, events);
        }
        if let (Some(position), count @ 1..) = (&from, self.repeats.leave())
            && position.work() == Work::Model
        {
            let models = Models { outermost: self.model, innermost: 0 };
            let last = Visit {
                position,
                models,
                phase: self.evaluated.as_ref().and_then(|anchor| anchor.phase),
                ..*visit
            };
            self.jump_back(position, &last, count, events);
            self.note_work(&last, events);
        }
        if let Some(from) = from.filter(|from| visit.position <= from) {
            self.jump_back(&from, visit, 1, events);
        }
        self.model = visit.models.outermost;

        self.settled = self.train_loop.as_ref().is_some_and(|range| range.contains(visit.position));
        self.note_work(visit, events);
    }

    fn note_work(&mut self, visit: &Visit, events: &mut Vec<LoopEvent>) {
        let work = visit.position.work();
        self.has_backward |= work == Work::Backward;
        let (kind, anchor) = match work {
            Work::Backward => (StepKind::Train, &mut self.trained),
            Work::Optimizer if !self.has_backward => (StepKind::Train, &mut self.trained),
            Work::Model => (StepKind::Eval, &mut self.evaluated),
            _ => return,
        };
        *anchor = Some(Anchor { at: visit.position.clone(), phase: visit.phase });
        if kind == StepKind::Eval && self.models_in_step.len() < MAX_MODELS_IN_STEP {
            self.models_in_step.push(visit.models.outermost);
        }
        self.repeated_previous |=
            self.previous.as_ref().is_some_and(|(_, at)| at == visit.position);
        if self.strongest == StepKind::Other && std::mem::take(&mut self.other_loops).has_steps() {
            events.push(LoopEvent::FalseStart);
        }
        self.strongest = self.strongest.max(kind);
    }

    fn jump_back(&mut self, from: &Position, to: &Visit, count: u64, events: &mut Vec<LoopEvent>) {
        let within =
            |anchor: &Option<Anchor>| anchor.clone().filter(|anchor| anchor.at >= *to.position);
        let range = || Range { first: to.position.clone(), last: from.clone() };
        if let Some(anchor) = within(&self.trained) {
            let range = range();
            if self.train_loop.is_none()
                && self.first_evaluation.as_ref().is_some_and(|at| range.contains(at))
            {
                self.previous = None;
                events.push(LoopEvent::FalseStart);
            }
            self.train_loop = Some(range.clone().narrowed(self.train_loop.take(), &anchor.at));
            self.end_steps(StepKind::Train, count, anchor, range, events);
        } else if self
            .train_loop
            .as_ref()
            .is_some_and(|train| train.contains(to.position) && train.contains(from))
        {
            // A loop within the training step.
        } else if let Some(anchor) = within(&self.evaluated) {
            let next_layer = to.position.work() == Work::Model
                && self.models_in_step.len() < MAX_MODELS_IN_STEP
                && !self.models_in_step.contains(&to.models.outermost);
            if next_layer {
                return;
            }
            let known = self.eval_loop.take();
            let outer = known
                .as_ref()
                .is_some_and(|known| known.contains(&anchor.at) && *to.position < known.first);
            self.eval_loop = Some(range().narrowed(known, &anchor.at));
            self.first_evaluation.get_or_insert_with(|| anchor.at.clone());
            self.end_steps(StepKind::Eval, count, anchor, range(), events);
            if outer {
                events.push(LoopEvent::OuterLoop);
            }
        } else if self.other_loops.has_steps()
            && self.interrupted.as_ref().is_some_and(|(_, at)| to.position <= at)
        {
            // The plain loop was the tail of a step. It is not taken for steps again.
            self.other_loops.clear();
            self.widen_all_loops(range());
            if self.train_loop.is_none() && self.eval_loop.is_none() {
                events.push(LoopEvent::FalseStart);
                events.extend(self.interrupted.take().map(|(step, _)| LoopEvent::Steps(step)));
            }
        } else if !self.all_loops.as_ref().is_some_and(|all_loops| all_loops.contains(to.position))
        {
            self.other_iterations(to, count, events);
        }
    }

    fn end_steps(
        &mut self,
        kind: StepKind,
        count: u64,
        anchor: Anchor,
        range: Range,
        events: &mut Vec<LoopEvent>,
    ) {
        self.end_earlier_loop(kind, &range.first, events);
        let ended = EndedSteps { kind, count, phase: anchor.phase };
        events.push(LoopEvent::Steps(ended));
        self.previous = Some((ended, anchor.at));
        self.other_loops.clear();
        self.widen_all_loops(range);
    }

    fn widen_all_loops(&mut self, range: Range) {
        self.all_loops = Some(match self.all_loops.take() {
            Some(all_loops) => Range {
                first: all_loops.first.min(range.first),
                last: all_loops.last.max(range.last),
            },
            None => range,
        });
    }

    /// The last iteration of a loop has no jump back. It ends when a later loop first goes round.
    fn end_earlier_loop(&mut self, kind: StepKind, head: &Position, events: &mut Vec<LoopEvent>) {
        let repeated = self.previous.as_ref().filter(|(_, at)| self.repeated_previous && at < head);
        let earlier = match (&self.trained, repeated) {
            (Some(anchor), _) if kind != StepKind::Train => Some((StepKind::Train, anchor.phase)),
            (_, Some((ended, _))) => Some((ended.kind, ended.phase)),
            _ => None,
        };
        events.extend(
            earlier.map(|(kind, phase)| LoopEvent::Steps(EndedSteps { kind, count: 1, phase })),
        );
        self.begin_step();
    }

    fn other_iterations(&mut self, to: &Visit, count: u64, events: &mut Vec<LoopEvent>) {
        let modelless = self.strongest == StepKind::Other;
        let Some(count) = self.other_loops.iterate(to.position, to.size, count, modelless) else {
            return;
        };
        if let Some(anchor) = self.trained.as_ref().or(self.evaluated.as_ref()) {
            self.interrupted = self.open_step().map(|step| (step, anchor.at.clone()));
        }
        self.end_earlier_loop(StepKind::Other, to.position, events);
        let (kind, phase) = (StepKind::Other, to.phase);
        events.push(LoopEvent::Steps(EndedSteps { kind, count, phase }));
    }

    pub(super) fn begin_step(&mut self) {
        (self.trained, self.evaluated, self.repeated_previous) = (None, None, false);
        self.models_in_step.clear();
        self.batch.held = 0;
    }

    /// The open step, if it has done a step's work.
    pub(super) fn open_step(&self) -> Option<EndedSteps> {
        let (kind, phase) = match (&self.trained, &self.evaluated) {
            (Some(anchor), _) => (StepKind::Train, anchor.phase),
            (_, Some(anchor))
                if self.train_loop.as_ref().is_some_and(|train| train.contains(&anchor.at)) =>
            {
                (StepKind::Train, anchor.phase)
            }
            (_, Some(anchor)) => (StepKind::Eval, anchor.phase),
            _ => self.other_loops.has_steps().then_some((StepKind::Other, None))?,
        };
        Some(EndedSteps { kind, count: 1 + self.batch.held, phase })
    }

    pub(super) fn strongest(&self) -> StepKind {
        self.strongest
    }
}
