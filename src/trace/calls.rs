//! The call stacks that a file defines, and a [`Caller`] that presents them to the tracker.
//!
//! A *call* is a stack with its context. It is defined once, and requests refer to it by number.

use crate::diagnose::HolderKind;
use crate::track::{Caller, Context, Frame, Function, Models};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// A stack frame: its function's number, its line, and the offset that orders the calls within the
/// function.
pub type FrameDef = [u32; 3];

/// One call: the stack that made a request, and the [`Context`] in which it did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct CallDef {
    /// The frames in which steps are looked for, outermost first.
    pub frames: Vec<FrameDef>,
    /// Further frames, outermost first, that only distinguish sites. See [`Caller::inner_frames`].
    pub inner: Vec<FrameDef>,
    pub workspace: bool,
    pub grad_mode: bool,
}

/// A holder that the job found: what keeps alive the blocks that the call numbered `call` made.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HolderDef {
    pub call: u32,
    pub kind: HolderKind,
    pub path: String,
    pub advice: String,
}

/// One line of a `defs` chunk, which notes then refer to by number. Each kind counts from 1.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Definition {
    Function(Function),
    Call(CallDef),
    Phase(String),
    Holder(HolderDef),
}

/// The item with this number, counting from 1.
pub fn numbered<T>(items: &[T], number: u64) -> Option<&T> {
    items.get(usize::try_from(number.checked_sub(1)?).ok()?)
}

/// A file's functions and calls. Each counts from 1, and a call with any other number has no stack.
#[derive(Default)]
pub struct Calls {
    pub functions: Vec<Arc<Function>>,
    pub calls: Vec<CallDef>,
}

impl Calls {
    /// The caller of a request that the call numbered `call` made while `models` were running.
    pub fn caller(&self, call: u64, models: Models) -> RecordedCaller<'_> {
        let known = numbered(&self.calls, call);
        let number = if known.is_some() { call } else { 0 };
        RecordedCaller { calls: self, call: known, number, models, is_timely: true }
    }

    /// The caller of a block from before the file's history. All its frames count as inner ones, so
    /// the block gets its site and has no effect on the search for steps.
    pub fn earlier_caller(&self, call: u64) -> RecordedCaller<'_> {
        RecordedCaller { is_timely: false, ..self.caller(call, Models::default()) }
    }
}

/// A call from a file, which stands in for the running job's [`Caller`].
pub struct RecordedCaller<'a> {
    calls: &'a Calls,
    call: Option<&'a CallDef>,
    /// The call's number, or 0 if the file does not define it.
    number: u64,
    models: Models,
    /// Whether the request comes at its true place in the job's order, and so may mark a step.
    is_timely: bool,
}

impl RecordedCaller<'_> {
    /// Looks up each frame's function, and leaves out the frames whose function is not defined.
    fn resolve<'a>(&self, points: impl Iterator<Item = &'a FrameDef>) -> Vec<Frame> {
        let frame = |&[function, line, offset]: &FrameDef| {
            let function = numbered(&self.calls.functions, function.into())?.clone();
            Some(Frame { function, line, offset })
        };
        points.filter_map(frame).collect()
    }
}

impl Caller for RecordedCaller<'_> {
    fn fingerprint(&self) -> u64 {
        self.number << 1 | u64::from(self.is_timely)
    }

    fn models(&self) -> Models {
        self.models
    }

    fn frames(&self) -> Vec<Frame> {
        self.resolve(self.call.filter(|_| self.is_timely).iter().flat_map(|call| &call.frames))
    }

    fn inner_frames(&self) -> Vec<Frame> {
        let outer = self.call.filter(|_| !self.is_timely).into_iter().flat_map(|call| &call.frames);
        self.resolve(outer.chain(self.call.iter().flat_map(|call| &call.inner)))
    }

    fn context(&self) -> Context {
        let context =
            |call: &CallDef| Context { workspace: call.workspace, grad_mode: call.grad_mode };
        self.call.map(context).unwrap_or_default()
    }
}
