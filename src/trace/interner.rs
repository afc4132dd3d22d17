//! Interning a job's stacks, phases and holders for the recorder.
//!
//! Each gets a number and a definition when it first appears, and notes then carry only the number.

use super::calls::{CallDef, Definition, FrameDef, HolderDef};
use crate::diagnose::Holder;
use crate::track::{Caller, Frame, Function, SiteId, Stacks};
use rustc_hash::FxHashMap;
use std::hash::{BuildHasher, RandomState};

/// Once the stacks have this many frames in all, new ones are recorded as empty.
pub const MAX_FRAMES: usize = 1 << 22;
/// A stack with more frames than this is recorded as empty.
pub const MAX_DEPTH: usize = 1 << 14;
/// The cache of fingerprints is cleared when it has this many.
const MAX_FINGERPRINTS: usize = 1 << 17;
const MAX_PHASES: usize = 1024;

/// Numbers functions, calls, phases and holders, each kind from 1. Call 0 has no stack.
#[derive(Default)]
pub struct Interner {
    /// The new definitions, which have yet to be queued for the writer.
    pub fresh: Vec<Definition>,
    functions: FxHashMap<Function, u32>,
    /// A cache of call numbers by [`Caller::fingerprint`], which saves walking the stack.
    by_fingerprint: FxHashMap<u64, u32>,
    /// Call numbers by a hash of the whole call. Fingerprints change whenever a Python code object
    /// dies, and this keeps the same stack from being defined again.
    by_contents: FxHashMap<u64, u32>,
    hasher: RandomState,
    /// The frames counted against [`MAX_FRAMES`], with one extra for each call.
    frames: usize,
    phases: FxHashMap<String, u64>,
    /// The holder that was last defined for each site.
    holders: FxHashMap<SiteId, Holder>,
    holders_ever: u64,
}

impl Interner {
    /// The number of `caller`'s call, which is defined if it is new.
    #[inline]
    pub fn caller(&mut self, caller: &dyn Caller) -> u32 {
        let known = self.by_fingerprint.get(&caller.fingerprint()).copied();
        known.unwrap_or_else(|| self.new_caller(caller))
    }

    #[cold]
    fn new_caller(&mut self, caller: &dyn Caller) -> u32 {
        if self.by_fingerprint.len() >= MAX_FINGERPRINTS {
            self.by_fingerprint.clear();
        }
        let [frames, inner] = [caller.frames(), caller.inner_frames()].map(|frames| {
            let point = |frame: &Frame| self.point(&frame.function, frame.line, frame.offset);
            frames.iter().map(point).collect()
        });
        let (workspace, grad_mode) = (caller.context().workspace, caller.context().grad_mode);
        let number = self.call(CallDef { frames, inner, workspace, grad_mode });
        *self.by_fingerprint.entry(caller.fingerprint()).or_insert(number)
    }

    /// The number of a call that has `site`'s stack. All its frames are inner ones, so it has no
    /// effect on the search for steps.
    pub fn site(&mut self, site: SiteId, stacks: &Stacks) -> u32 {
        let lines = stacks.lines(site).map(|(function, line)| self.point(function, line, 0));
        let mut inner: Vec<_> = lines.collect();
        inner.reverse();
        self.call(CallDef { inner, workspace: stacks.is_workspace(site), ..CallDef::default() })
    }

    /// A frame as the file holds it. Its function is defined if it is new.
    fn point(&mut self, function: &Function, line: u32, offset: u32) -> FrameDef {
        if !self.functions.contains_key(function) && self.frames < MAX_FRAMES {
            self.functions.insert(function.clone(), self.functions.len() as u32 + 1);
            self.fresh.push(Definition::Function(function.clone()));
        }
        [self.functions.get(function).copied().unwrap_or(0), line, offset]
    }

    /// The number of `call`, which is defined if it is new. It is 0 for a call beyond the limits.
    fn call(&mut self, call: CallDef) -> u32 {
        let (contents, depth) = (self.hasher.hash_one(&call), call.frames.len() + call.inner.len());
        if !self.by_contents.contains_key(&contents) && self.frames < MAX_FRAMES {
            self.frames += depth + 1;
            if depth <= MAX_DEPTH {
                self.by_contents.insert(contents, self.by_contents.len() as u32 + 1);
                self.fresh.push(Definition::Call(call));
            }
        }
        self.by_contents.get(&contents).copied().unwrap_or(0)
    }

    /// The number of the phase called `name`. Names beyond the limit share the last number.
    pub fn phase(&mut self, name: &str) -> u64 {
        if !self.phases.contains_key(name) && self.phases.len() < MAX_PHASES {
            self.phases.insert(name.into(), self.phases.len() as u64 + 1);
            self.fresh.push(Definition::Phase(name.chars().take(MAX_DEPTH).collect()));
        }
        self.phases.get(name).copied().unwrap_or(MAX_PHASES as u64)
    }

    /// Defines `holder` as that of `site`, and returns its number. `None` if the site's holder has
    /// not changed.
    pub fn holder(&mut self, site: SiteId, holder: &Holder, stacks: &Stacks) -> Option<u64> {
        if self.holders.get(&site) == Some(holder) {
            return None;
        }
        self.holders.insert(site, holder.clone());
        let (call, Holder { kind, path, advice }) = (self.site(site, stacks), holder.clone());
        self.fresh.push(Definition::Holder(HolderDef { call, kind, path, advice }));
        self.holders_ever += 1;
        Some(self.holders_ever)
    }
}
