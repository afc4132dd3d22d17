//! The stacks of a file, and callers that stand for them.

use crate::diagnose::HolderKind;
use crate::track::{Caller, Context, Frame, Function, Models};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// A function's number, a line, and the offset that orders the calls within the function.
pub type FrameDef = [u32; 3];

/// Each list is outermost first. `inner` is as in [`Caller::inner_frames`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct CallDef {
    pub frames: Vec<FrameDef>,
    pub inner: Vec<FrameDef>,
    pub workspace: bool,
    pub grad_mode: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HolderDef {
    pub call: u32,
    pub kind: HolderKind,
    pub path: String,
    pub advice: String,
}

/// What notes refer to by number. Each kind counts from 1.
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

/// Functions and calls count from 1. Any other call has no stack.
#[derive(Default)]
pub struct Calls {
    pub functions: Vec<Arc<Function>>,
    pub calls: Vec<CallDef>,
}

impl Calls {
    pub fn caller(&self, call: u64, models: Models) -> RecordedCaller<'_> {
        let known = numbered(&self.calls, call);
        let number = if known.is_some() { call } else { 0 };
        RecordedCaller { calls: self, call: known, number, models, is_timely: true }
    }

    /// For a block from before the history. It has its site, and says nothing about the loops.
    pub fn earlier_caller(&self, call: u64) -> RecordedCaller<'_> {
        RecordedCaller { is_timely: false, ..self.caller(call, Models::default()) }
    }
}

pub struct RecordedCaller<'a> {
    calls: &'a Calls,
    call: Option<&'a CallDef>,
    number: u64,
    models: Models,
    is_timely: bool,
}

impl RecordedCaller<'_> {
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
