//! Finding the step loop of one thread of control, from the order of its allocations.
//!
//! A jump from position `from` back to `to` closes an iteration of some loop around `to..=from`.
//! It is a training step if a backward pass ran in that range. It is an evaluation step if a model
//! ran there, unless the range is a part of the training step. Other loops are left to `plain`.

use super::other_loops::PlainLoops;
use super::repeat::{Batch, Repeats};
use crate::track::position::{Position, Work};
use crate::track::stack::Models;

const MAX_MODELS_IN_STEP: usize = 256;

/// The stronger the evidence that a loop is the step loop, the greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    #[default]
    Other,
    Eval,
    Train,
}

/// Steps that have just ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ended {
    pub kind: Kind,
    pub count: u64,
    /// The phase that the job had named while they ran.
    pub phase: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sighting {
    Steps(Ended),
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
pub(super) struct Lane {
    position: Option<Position>,
    model: u64,
    repeats: Repeats,
    batch: Batch,
    /// Whether `position` is known to be within the training step.
    settled: bool,

    trained: Option<Anchor>,
    evaluated: Option<Anchor>,
    /// The models called in the open step, so that a loop over layers is not taken for steps.
    models_in_step: Vec<u64>,
    /// Whether the open step has done the work that ended the previous one.
    repeated_previous: bool,
    previous: Option<(Ended, Position)>,

    has_backward: bool,
    /// The strongest kind of work seen, whether or not it ended a step.
    strongest: Kind,
    first_evaluation: Option<Position>,
    train_loop: Option<Range>,
    eval_loop: Option<Range>,
    /// Covers every loop that ran a model or a backward pass.
    hull: Option<Range>,
    plain: PlainLoops,
    /// The step that was open when a plain loop began to count.
    interrupted: Option<(Ended, Position)>,
}

/// One allocation, as far as finding steps is concerned.
pub(super) struct Visit<'a> {
    pub position: &'a Position,
    pub exact: u64,
    pub models: Models,
    pub size: u64,
    pub phase: Option<u32>,
}

impl Lane {
    #[inline]
    pub(super) fn observe(&mut self, visit: &Visit, seen: &mut Vec<Sighting>) {
        let stayed = self.position.as_ref() == Some(visit.position)
            && (self.model == visit.models.outermost || visit.position.work() != Work::Model);
        if !stayed {
            self.move_to(visit, seen);
        }
        if !self.settled && matches!(visit.position.work(), Work::Plain | Work::Model) {
            let by_product = if visit.position.work() == Work::Model { 8 } else { u64::MAX };
            let iterations =
                self.repeats.observe(visit.exact ^ visit.models.innermost, visit.size, by_product);
            if iterations > 0 {
                self.batch.held += iterations;
                if self.batch.held >= self.batch.size {
                    self.go_round_in_place(visit, seen);
                }
            }
        }
    }

    #[inline(never)]
    fn go_round_in_place(&mut self, visit: &Visit, seen: &mut Vec<Sighting>) {
        let count = std::mem::take(&mut self.batch.held);
        self.jump_back(visit.position, visit, count, seen);
        self.note_work(visit, seen);
        if visit.position.work() == Work::Plain && self.plain.has_steps() {
            self.batch.grow(count);
        }
    }

    fn move_to(&mut self, visit: &Visit, seen: &mut Vec<Sighting>) {
        let from = self.position.replace(visit.position.clone());
        if let (Some(position), count @ 1..) = (&from, std::mem::take(&mut self.batch).held) {
            self.jump_back(position, &Visit { position, ..*visit }, count, seen);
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
            self.jump_back(position, &last, count, seen);
            self.note_work(&last, seen);
        }
        if let Some(from) = from.filter(|from| visit.position <= from) {
            self.jump_back(&from, visit, 1, seen);
        }
        self.model = visit.models.outermost;

        self.settled = self.train_loop.as_ref().is_some_and(|range| range.contains(visit.position));
        self.note_work(visit, seen);
    }

    fn note_work(&mut self, visit: &Visit, seen: &mut Vec<Sighting>) {
        let work = visit.position.work();
        self.has_backward |= work == Work::Backward;
        let (kind, anchor) = match work {
            Work::Backward => (Kind::Train, &mut self.trained),
            Work::Optimizer if !self.has_backward => (Kind::Train, &mut self.trained),
            Work::Model => (Kind::Eval, &mut self.evaluated),
            _ => return,
        };
        *anchor = Some(Anchor { at: visit.position.clone(), phase: visit.phase });
        if kind == Kind::Eval && self.models_in_step.len() < MAX_MODELS_IN_STEP {
            self.models_in_step.push(visit.models.outermost);
        }
        self.repeated_previous |=
            self.previous.as_ref().is_some_and(|(_, at)| at == visit.position);
        if self.strongest == Kind::Other && std::mem::take(&mut self.plain).has_steps() {
            seen.push(Sighting::FalseStart);
        }
        self.strongest = self.strongest.max(kind);
    }

    fn jump_back(&mut self, from: &Position, to: &Visit, count: u64, seen: &mut Vec<Sighting>) {
        let within =
            |anchor: &Option<Anchor>| anchor.clone().filter(|anchor| anchor.at >= *to.position);
        let range = || Range { first: to.position.clone(), last: from.clone() };
        if let Some(anchor) = within(&self.trained) {
            let range = range();
            if self.train_loop.is_none()
                && self.first_evaluation.as_ref().is_some_and(|at| range.contains(at))
            {
                self.previous = None;
                seen.push(Sighting::FalseStart);
            }
            self.train_loop = Some(range.clone().narrowed(self.train_loop.take(), &anchor.at));
            self.end_steps(Kind::Train, count, anchor, range, seen);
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
            self.end_steps(Kind::Eval, count, anchor, range(), seen);
            if outer {
                seen.push(Sighting::OuterLoop);
            }
        } else if self.plain.has_steps()
            && self.interrupted.as_ref().is_some_and(|(_, at)| to.position <= at)
        {
            // The plain loop was the tail of a step. It is not taken for steps again.
            self.plain.clear();
            self.widen_hull(range());
            if self.train_loop.is_none() && self.eval_loop.is_none() {
                seen.push(Sighting::FalseStart);
                seen.extend(self.interrupted.take().map(|(step, _)| Sighting::Steps(step)));
            }
        } else if !self.hull.as_ref().is_some_and(|hull| hull.contains(to.position)) {
            self.plain_iterations(to, count, seen);
        }
    }

    fn end_steps(
        &mut self,
        kind: Kind,
        count: u64,
        anchor: Anchor,
        range: Range,
        seen: &mut Vec<Sighting>,
    ) {
        self.end_earlier_loop(kind, &range.first, seen);
        let ended = Ended { kind, count, phase: anchor.phase };
        seen.push(Sighting::Steps(ended));
        self.previous = Some((ended, anchor.at));
        self.plain.clear();
        self.widen_hull(range);
    }

    fn widen_hull(&mut self, range: Range) {
        self.hull = Some(match self.hull.take() {
            Some(hull) => {
                Range { first: hull.first.min(range.first), last: hull.last.max(range.last) }
            }
            None => range,
        });
    }

    /// The last iteration of a loop has no jump back. It ends when a later loop first goes round.
    fn end_earlier_loop(&mut self, kind: Kind, head: &Position, seen: &mut Vec<Sighting>) {
        let repeated = self.previous.as_ref().filter(|(_, at)| self.repeated_previous && at < head);
        let earlier = match (&self.trained, repeated) {
            (Some(anchor), _) if kind != Kind::Train => Some((Kind::Train, anchor.phase)),
            (_, Some((ended, _))) => Some((ended.kind, ended.phase)),
            _ => None,
        };
        seen.extend(earlier.map(|(kind, phase)| Sighting::Steps(Ended { kind, count: 1, phase })));
        self.begin_step();
    }

    fn plain_iterations(&mut self, to: &Visit, count: u64, seen: &mut Vec<Sighting>) {
        let modelless = self.strongest == Kind::Other;
        let Some(count) = self.plain.go_round(to.position, to.size, count, modelless) else {
            return;
        };
        if let Some(anchor) = self.trained.as_ref().or(self.evaluated.as_ref()) {
            self.interrupted = self.open_step().map(|step| (step, anchor.at.clone()));
        }
        self.end_earlier_loop(Kind::Other, to.position, seen);
        let (kind, phase) = (Kind::Other, to.phase);
        seen.push(Sighting::Steps(Ended { kind, count, phase }));
    }

    pub(super) fn begin_step(&mut self) {
        (self.trained, self.evaluated, self.repeated_previous) = (None, None, false);
        self.models_in_step.clear();
        self.batch.held = 0;
    }

    /// The open step, if it has done a step's work.
    pub(super) fn open_step(&self) -> Option<Ended> {
        let (kind, phase) = match (&self.trained, &self.evaluated) {
            (Some(anchor), _) => (Kind::Train, anchor.phase),
            (_, Some(anchor))
                if self.train_loop.as_ref().is_some_and(|train| train.contains(&anchor.at)) =>
            {
                (Kind::Train, anchor.phase)
            }
            (_, Some(anchor)) => (Kind::Eval, anchor.phase),
            _ => self.plain.has_steps().then_some((Kind::Other, None))?,
        };
        Some(Ended { kind, count: 1 + self.batch.held, phase })
    }

    pub(super) fn strongest(&self) -> Kind {
        self.strongest
    }
}
