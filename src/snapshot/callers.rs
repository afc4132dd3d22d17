//! Turning a snapshot's stacks into calls in which the tracker can find steps.
//!
//! The tracker needs three things that PyTorch leaves out, so they are inferred:
//!
//! - The order of the calls on one line. It is taken to be the order in which they first appear.
//! - Which model is called. The function that its call leads to stands in for it.
//! - Who called `backward()`. The pass runs on a thread with no Python frames, but the call itself
//!   allocates the first gradient just before.

use super::frames::{Meaning, TorchFolder};
use super::requests::FileRequest;
use super::values::Values;
use crate::trace::{CallDef, Calls, FrameDef};
use crate::track::names::{self, PLACEHOLDER, UNKNOWN_BACKWARD};
use crate::track::{Function, Role};
use rustc_hash::FxHashMap;

/// A stack of more than twice this many frames keeps only this many at each end.
const HALF_DEEPEST: usize = 256;
/// How many calls on one source line can be put in order. Any more share the last rank.
const CALLS_ON_A_LINE: u32 = 64;
/// What stands in for the stack of a block that is older than the history.
const BEFORE_THE_RECORDING: &str = "code from before the recording";

/// A frame's [`Meaning`], with its function replaced by that function's number.
#[derive(Clone, Copy)]
enum Sort {
    Python(u32),
    Native { function: u32, is_engine: bool, is_workspace: bool },
    Hidden,
}

/// One of the snapshot's stacks, without its hidden frames.
#[derive(Default)]
struct Shape {
    /// The frames, outermost first and with no offsets yet. Native frames are included only if the
    /// file has no Python ones.
    points: Vec<FrameDef>,
    /// Whether it has native frames, and none of them is the autograd engine's.
    is_outside_engine: bool,
    /// Whether a native frame shows that it allocates a cuBLAS workspace.
    is_workspace: bool,
}

/// The few facts about a stack that every request needs, and that are therefore cached.
#[derive(Clone, Copy)]
struct Outline {
    /// The outermost function. `None` if the stack's [`Shape`] has no frames.
    root: Option<u32>,
    runs_model: bool,
    calls_backward: bool,
}

/// The stack that a backward pass is credited to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum BackwardCall {
    /// This stack called `backward()`.
    Called(u32),
    /// No such call was seen. This is the main thread's latest stack, and the pass began some time
    /// after it.
    After(u32),
}

/// Converts a snapshot's stacks into [`Calls`]. It must see a device's requests in order, because
/// it follows the main thread from one to the next.
pub struct Callers<'a> {
    values: &'a Values,
    pub calls: Calls,
    /// The meaning of each frame, indexed like [`Values::frames`].
    sorts: Vec<Sort>,
    /// Whether the file has any Python frame.
    has_python: bool,
    /// The number of a made-up function, which stands for a backward pass whose caller is not
    /// known.
    unknown_backward: u32,
    /// The number of the made-up function [`BEFORE_THE_RECORDING`].
    unrecorded: u32,
    outlines: FxHashMap<u32, Outline>,
    /// By function and line, the functions called there in order of appearance. 0 stands for an
    /// allocation by the line itself.
    callees: FxHashMap<(u32, u32), Vec<u32>>,
    /// The results of [`Self::next`], by stack, origin of the backward pass and `is_workspace`.
    known: FxHashMap<(u32, Option<BackwardCall>, bool), FileRequest>,
    /// The places that [`Self::model_call`] has numbered.
    places: FxHashMap<Vec<FrameDef>, u32>,
    /// The results of [`Self::earlier`], by its arguments.
    earlier: FxHashMap<(u32, bool, bool), u32>,
    /// The main thread, which runs the models: its outermost function and its latest stack.
    main: Option<(u32, BackwardCall)>,
    /// Whether the main thread has been seen to run a model or call `backward()`. Until then, any
    /// thread may be taken for it.
    has_model: bool,
}

impl<'a> Callers<'a> {
    /// Classifies every frame of the snapshot, and numbers the functions.
    pub fn new(values: &'a Values) -> Self {
        let (folders, mut calls) = (TorchFolder::of(values), Calls::default());
        let mut add = |function: Function| {
            calls.functions.push(function.into());
            calls.functions.len() as u32
        };
        let name = "a backward pass after this line".into();
        let unknown_backward = add(Function {
            file: UNKNOWN_BACKWARD.into(),
            name,
            role: Role::Backward,
            library: true,
        });
        let (file, name) = (PLACEHOLDER.into(), BEFORE_THE_RECORDING.into());
        let unrecorded = add(Function { file, name, role: Role::Plain, library: true });
        let (mut by_name, text) = (FxHashMap::default(), |at: u32| &values.texts.all[at as usize]);
        let mut sort =
            |&(file, name, has_line): &_| match folders.meaning(text(file), text(name), has_line) {
                Meaning::Python(function) => Sort::Python(add(function)),
                Meaning::Native { function, is_engine, is_workspace } => {
                    Sort::Native { function: add(function), is_engine, is_workspace }
                }
                Meaning::Hidden => Sort::Hidden,
            };
        let sorts: Vec<_> = (values.frames.all.iter())
            .map(|it| *by_name.entry((it[0], it[1], it[2] > 0)).or_insert_with_key(&mut sort))
            .collect();
        let has_python = sorts.iter().any(|sort| matches!(sort, Sort::Python(_)));
        let (outlines, callees, known, places, earlier, main, has_model) = Default::default();
        Self {
            values,
            calls,
            sorts,
            has_python,
            unknown_backward,
            unrecorded,
            outlines,
            callees,
            known,
            places,
            earlier,
            main,
            has_model,
        }
    }

    /// Whether the stack has Python frames, so that steps can be looked for in it.
    pub fn has_python(&self, stack: u32) -> bool {
        let mut frames = self.values.stacks.all[stack as usize].iter().rev().take(4 * HALF_DEEPEST);
        frames.any(|&frame| matches!(self.sorts[frame as usize], Sort::Python(_)))
    }

    /// Forgets what the previous device's history showed.
    pub fn start_device(&mut self) {
        (self.main, self.has_model) = (None, false);
    }

    fn role(&self, point: &FrameDef) -> Role {
        self.calls.functions[point[0] as usize - 1].role
    }

    fn shape(&self, stack: u32) -> Shape {
        let (mut shape, mut has_native, mut has_engine) = (Shape::default(), false, false);
        for &frame in self.values.stacks.all[stack as usize].iter().rev() {
            let line = self.values.frames.all[frame as usize][2];
            match self.sorts[frame as usize] {
                Sort::Python(function) => shape.points.push([function, line, 0]),
                Sort::Native { function, is_engine, is_workspace } => {
                    shape.points.extend((!self.has_python).then_some([function, line, 0]));
                    (has_native, has_engine) = (true, has_engine || is_engine);
                    shape.is_workspace |= is_workspace;
                }
                Sort::Hidden => {}
            }
        }
        if shape.points.len() > 2 * HALF_DEEPEST {
            shape.points.drain(HALF_DEEPEST..shape.points.len() - HALF_DEEPEST);
        }
        Shape { is_outside_engine: has_native && !has_engine, ..shape }
    }

    /// Defines a call, and returns its number.
    fn add(&mut self, call: CallDef) -> u32 {
        self.calls.calls.push(call);
        self.calls.calls.len() as u32
    }

    /// The call of a block from before the history. All its frames are inner ones, so it has no
    /// effect on the search for steps. If it has none, and `others_have_stacks`, it is marked as older
    /// than the recording.
    pub fn earlier(&mut self, stack: u32, is_workspace: bool, others_have_stacks: bool) -> u32 {
        let key = (stack, is_workspace, others_have_stacks);
        if let Some(&known) = self.earlier.get(&key) {
            return known;
        }
        let shape = self.shape(stack);
        let (workspace, mut inner) = (is_workspace || shape.is_workspace, shape.points);
        if inner.is_empty() && others_have_stacks {
            inner.push([self.unrecorded, 0, 0]);
        }
        let call = self.add(CallDef { inner, workspace, ..CallDef::default() });
        *self.earlier.entry(key).or_insert(call)
    }

    /// Whether any frame is of a notebook's cell whose number is not known.
    pub fn has_unnumbered_cells(&self) -> bool {
        let mut files = self.calls.functions.iter().map(|function| &function.file);
        files.any(|file| names::is_cell(file) && names::cell_number(file).is_none())
    }

    /// Describes the history's next request, which has this stack. If it belongs to a backward
    /// pass, the stack that started the pass is put in front of its own.
    pub fn next(&mut self, stack: u32, is_workspace: bool) -> FileRequest {
        let origin = self.has_python.then(|| self.follow(stack)).flatten();
        if let Some(&known) = self.known.get(&(stack, origin, is_workspace)) {
            return known;
        }
        let own = self.shape(stack);
        let mut frames =
            origin.filter(|_| !own.is_outside_engine).map_or(Vec::new(), |it| self.beneath(it));
        let is_guess = matches!(origin, Some(BackwardCall::After(_))) && !frames.is_empty();
        frames.extend(own.points);
        self.order(&mut frames, is_guess);
        let (place, model) = self.model_call(&frames);
        let workspace = is_workspace || own.is_workspace;
        let (frames, inner) =
            if self.has_python { (frames, Vec::new()) } else { (Vec::new(), frames) };
        let call = self.add(CallDef { frames, inner, workspace, ..CallDef::default() });
        let request = FileRequest { call, place, model, layer: 0, is_workspace: workspace };
        *self.known.entry((stack, origin, is_workspace)).or_insert(request)
    }

    /// Identifies the call of the outermost model. Returns a number for the place of that call, and
    /// the function that it leads to, which stands for the model. Both are 0 if no model runs.
    fn model_call(&mut self, frames: &[FrameDef]) -> (u32, u32) {
        let Some(start) = frames.iter().position(|point| self.role(point) == Role::Model) else {
            return (0, 0);
        };
        let called = frames[start..].iter().find(|point| self.role(point) != Role::Model);
        let (model, next) = (called.map_or(0, |point| point[0]), self.places.len() as u32 + 1);
        let place = [&frames[..start], &[[model, 0, 0]]].concat();
        (*self.places.entry(place).or_insert(next), model)
    }

    /// Whether all of `calls` lie in layers that their model calls from one and the same line.
    pub fn share_a_layer_call(&self, calls: &[u32]) -> bool {
        let to_layer = |call: &u32| {
            let frames = &self.calls.calls[*call as usize - 1].frames;
            let enters = |at: &usize| {
                self.role(&frames[*at]) == Role::Model
                    && (*at == 0 || self.role(&frames[*at - 1]) != Role::Model)
            };
            (0..frames.len()).filter(enters).nth(1).map(|at| &frames[..at])
        };
        let mut lines = calls.iter().map(to_layer);
        lines.next().flatten().is_some_and(|first| lines.all(|line| line == Some(first)))
    }

    fn outline(&mut self, stack: u32) -> Outline {
        self.outlines.get(&stack).copied().unwrap_or_else(|| {
            let points = self.shape(stack).points;
            let has = |role| points.iter().any(|point| self.role(point) == role);
            let (runs_model, calls_backward) = (has(Role::Model), has(Role::Backward));
            let root = points.first().map(|point| point[0]);
            *self.outlines.entry(stack).or_insert(Outline { root, runs_model, calls_backward })
        })
    }

    /// Whether the stack runs a model or may belong to a backward pass, and so may call cuBLAS.
    pub fn may_multiply(&mut self, stack: u32) -> bool {
        let Outline { root, runs_model, .. } = self.outline(stack);
        runs_model || (root.is_none() && self.has_python)
    }

    /// Updates the main thread's latest stack. If `stack` may belong to a backward pass instead,
    /// returns the stack that the pass is credited to.
    fn follow(&mut self, stack: u32) -> Option<BackwardCall> {
        let Outline { root, runs_model, calls_backward } = self.outline(stack);
        let Some(root) = root else { return self.main.map(|(_, origin)| origin) };
        let function = &self.calls.functions[root as usize - 1];
        let is_thread = function.file.ends_with("threading.py") || function.name == "<module>";
        match self.main {
            // Hooks, custom functions and recomputation run Python on the engine's thread.
            Some((main, origin)) if main != root && !is_thread => {
                let is_function = function.file.ends_with("autograd/function.py");
                if is_function || matches!(origin, BackwardCall::Called(_)) {
                    return Some(origin);
                }
            }
            _ => {}
        }
        let leads = runs_model || calls_backward;
        if leads || !self.has_model || self.main.is_some_and(|(main, _)| main == root) {
            let origin = if calls_backward {
                BackwardCall::Called(stack)
            } else {
                BackwardCall::After(stack)
            };
            (self.main, self.has_model) = (Some((root, origin)), self.has_model || leads);
        }
        None
    }

    /// The outer frames for a backward pass: those down to the call of `backward()`. If none was
    /// seen, they are the latest stack up to where PyTorch's work begins, then the made-up
    /// function.
    fn beneath(&self, origin: BackwardCall) -> Vec<FrameDef> {
        let (BackwardCall::Called(stack) | BackwardCall::After(stack)) = origin;
        let mut points = self.shape(stack).points;
        let roles: Vec<_> = points.iter().map(|point| self.role(point)).collect();
        if origin == BackwardCall::Called(stack) {
            points.truncate(
                roles.iter().rposition(|&it| it == Role::Backward).map_or(0, |at| at + 1),
            );
        } else {
            let framework = roles.iter().position(|it| !matches!(it, Role::Plain | Role::Closure));
            points.truncate(framework.unwrap_or(points.len()));
            points.push([self.unknown_backward, 0, 0]);
        }
        points
    }

    /// Fills in each frame's offset, from its line and the rank of its callee on that line. With
    /// `is_guess`, the made-up backward pass comes last on its line.
    fn order(&mut self, points: &mut [FrameDef], is_guess: bool) {
        for at in 0..points.len() {
            let ([function, line, _], callee) =
                (points[at], points.get(at + 1).map_or(0, |it| it[0]));
            let callees = self.callees.entry((function, line)).or_default();
            let rank = match callees.iter().position(|&known| known == callee) {
                Some(rank) => rank as u32,
                None if callees.len() as u32 + 1 == CALLS_ON_A_LINE => CALLS_ON_A_LINE - 1,
                None if is_guess && callee == self.unknown_backward => CALLS_ON_A_LINE - 1,
                None => {
                    callees.push(callee);
                    callees.len() as u32 - 1
                }
            };
            points[at][2] = line.saturating_mul(CALLS_ON_A_LINE).saturating_add(rank);
        }
    }
}
