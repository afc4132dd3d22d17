//! Finding the step loop of one entry point, from the back edges between its allocations.
//!
//! A jump from position `from` back to `to` closes an iteration of some loop around `to..=from`.
//! The work that ran in that range decides what the iteration was:
//!
//! 1. If a backward pass ran there (or an optimizer, in a job with no backward pass), it was a
//!    training step.
//! 2. Otherwise, if the range lies within the training loop, it was only a part of a training step.
//! 3. Otherwise, if a model ran there, it was an evaluation step, unless the loop is walking a list
//!    of layers.
//! 4. Any other loop is left to `other_loops`.
//!
//! The *open step* is the one in progress. Decisions are made as the job runs, so an early one can
//! prove wrong; the detector then reports a false start, for the clock to begin its count again.

use super::other_loops::OtherLoops;
use super::repeat::{IterationBatch, Repeats};
use crate::track::position::{Position, Work};
use crate::track::stack::Models;

/// After this many model calls in one step, a loop is no longer taken for a walk over layers.
const MAX_MODELS_IN_STEP: usize = 256;

/// What a step did. The order is that of the evidence that its loop is the step loop, weakest
/// first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum StepKind {
    /// It ran no model and did no training.
    #[default]
    Other,
    /// It called a model, and did no training.
    Eval,
    /// It ran a backward pass or, in a job with none, an optimizer.
    Train,
}

/// Steps that have just ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndedSteps {
    pub kind: StepKind,
    pub count: u64,
    /// The phase that the job had named while they ran, as an index into the clock's phase names.
    pub phase: Option<u32>,
}

/// What a detector reports to the clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LoopEvent {
    /// One or more steps have ended.
    Steps(EndedSteps),
    /// What was counted as steps so far was set-up, or part of the first real step.
    FalseStart,
    /// A loop around the evaluation loop went round, which may mark an epoch.
    OuterLoop,
}

/// The positions that a loop covers, including both ends.
#[derive(Clone)]
struct Range {
    first: Position,
    last: Position,
}

impl Range {
    fn contains(&self, position: &Position) -> bool {
        self.first <= *position && *position <= self.last
    }

    /// Intersects this range with `known`, if that also contains `anchor`. Outer loops jump over
    /// the anchor too, so the intersection is the best estimate of the innermost loop around it.
    fn narrowed(self, known: Option<Self>, anchor: &Position) -> Self {
        match known.filter(|known| known.contains(anchor)) {
            Some(known) => {
                Self { first: self.first.max(known.first), last: self.last.min(known.last) }
            }
            None => self,
        }
    }
}

/// Where the open step last did one kind of work, and the phase that the job had named then. A jump
/// back to or before the anchor shows that the work was inside the loop.
#[derive(Clone)]
struct Anchor {
    at: Position,
    phase: Option<u32>,
}

/// Follows the allocations of one entry point, and reports when its steps end.
#[derive(Default)]
pub(super) struct LoopDetector {
    /// The position of the latest allocation.
    position: Option<Position>,
    /// The outermost model that was being called on arrival there.
    model: u64,
    /// Finds iterations that never leave `position`.
    repeats: Repeats,
    batch: IterationBatch,
    /// Whether `position` is known to be within the training loop, where repeats are not steps.
    settled: bool,

    /// The open step's latest backward pass or, in a job with none, its latest optimizer call.
    trained: Option<Anchor>,
    /// The open step's latest model call.
    evaluated: Option<Anchor>,
    /// The models called in the open step, so that a loop over layers is not taken for steps.
    models_in_step: Vec<u64>,
    /// Whether the open step has done work at the anchor in `previous`, as another iteration of the
    /// same loop would.
    repeated_previous: bool,
    /// The latest training or evaluation steps to end at a back edge, and their anchor.
    previous: Option<(EndedSteps, Position)>,

    /// Whether a backward pass has ever run. From then on, an optimizer is no sign of a step.
    has_backward: bool,
    /// The strongest kind of work seen, whether or not it ended a step.
    strongest: StepKind,
    /// The anchor of the first evaluation step. If the first training step turns out to contain it,
    /// the evaluation steps were a false start.
    first_evaluation: Option<Position>,
    /// The tightest range known for the latest training loop.
    train_loop: Option<Range>,
    /// The tightest range known for the latest evaluation loop.
    eval_loop: Option<Range>,
    /// A range that covers every loop that ran a model or a backward pass. Other loops within it
    /// are never steps.
    all_loops: Option<Range>,
    other_loops: OtherLoops,
    /// The step that was open when one of the other loops began to count, and its anchor.
    interrupted: Option<(EndedSteps, Position)>,
}

/// One allocation, as far as finding steps is concerned.
pub(super) struct Visit<'a> {
    pub position: &'a Position,
    /// A hash of the whole stack, including the frames that `position` cuts off.
    pub exact: u64,
    pub models: Models,
    pub size: u64,
    /// The phase that the job has named, if any.
    pub phase: Option<u32>,
}

impl LoopDetector {
    /// Notes one allocation, and appends to `events` whatever it shows about the job's loops.
    #[inline]
    pub(super) fn observe(&mut self, visit: &Visit, events: &mut Vec<LoopEvent>) {
        // A call of another model from the same position counts as a move.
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

    /// Ends the held iterations of a loop that stays at one position, as jumps from there to
    /// itself.
    #[inline(never)]
    fn iterate_in_place(&mut self, visit: &Visit, events: &mut Vec<LoopEvent>) {
        let count = std::mem::take(&mut self.batch.held);
        self.jump_back(visit.position, visit, count, events);
        self.note_work(visit, events);
        if visit.position.work() == Work::Plain && self.other_loops.has_steps() {
            self.batch.grow(count);
        }
    }

    /// Handles an allocation at a new position, or in another model at the same one.
    fn move_to(&mut self, visit: &Visit, events: &mut Vec<LoopEvent>) {
        let from = self.position.replace(visit.position.clone());
        // End the iterations that were held back at the old position.
        if let (Some(position), count @ 1..) = (&from, std::mem::take(&mut self.batch).held) {
            self.jump_back(position, &Visit { position, ..*visit }, count, events);
        }
        // Repeated model calls there are iterations too, even if too few to prove their marker.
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
        // A move that does not go forwards is a back edge.
        if let Some(from) = from.filter(|from| visit.position <= from) {
            self.jump_back(&from, visit, 1, events);
        }
        self.model = visit.models.outermost;

        self.settled = self.train_loop.as_ref().is_some_and(|range| range.contains(visit.position));
        self.note_work(visit, events);
    }

    /// Records a backward pass, an optimizer call or a model call as an anchor of the open step.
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
        // Any steps counted before the first such work were only set-up, such as loading data.
        if self.strongest == StepKind::Other && std::mem::take(&mut self.other_loops).has_steps() {
            events.push(LoopEvent::FalseStart);
        }
        self.strongest = self.strongest.max(kind);
    }

    /// Classifies `count` back edges from `from` to `to` by the rules in the module's header, and
    /// ends steps if they were steps.
    fn jump_back(&mut self, from: &Position, to: &Visit, count: u64, events: &mut Vec<LoopEvent>) {
        let within =
            |anchor: &Option<Anchor>| anchor.clone().filter(|anchor| anchor.at >= *to.position);
        let range = || Range { first: to.position.clone(), last: from.clone() };
        if let Some(anchor) = within(&self.trained) {
            let range = range();
            // Model calls within the first training step may have passed for evaluation steps.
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
            // A model that this step has not yet called is taken for the next in a list of layers.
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
            // The job has jumped back over the interrupted step's work, so the loop that
            // interrupted it was only that step's tail. It is not taken for steps again.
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

    /// Reports `count` training or evaluation steps of the loop that covers `range`.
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

    /// Reports the last iteration of an earlier loop, if that is still open, and begins a new step.
    /// A last iteration has no back edge, so it ends when a later loop first goes round. `kind` and
    /// `head` are that later loop's kind of step and first position.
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

    /// Passes the back edges of a loop with no model to `other_loops`, and reports any steps.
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

    /// Forgets the work of the open step, because a new one begins.
    pub(super) fn begin_step(&mut self) {
        (self.trained, self.evaluated, self.repeated_previous) = (None, None, false);
        self.models_in_step.clear();
        self.batch.held = 0;
    }

    /// What would end if the open step ended now, including any held iterations. `None` if it has
    /// not done a step's work. A model call within the training loop makes it a training step.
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

    /// The strongest kind of work seen so far, whether or not it ended a step.
    pub(super) fn strongest(&self) -> StepKind {
        self.strongest
    }
}
