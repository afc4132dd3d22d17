//! Call stacks, interned in a trie of source lines. A site is the index of one node.
//!
//! Reading frames is slow, so what is known about a stack is cached under the caller's fingerprint.
//! The trie and the cache are both bounded.

use super::input::Input;
use super::position::{Point, Position, Signs, Work};
use super::roles::{Function, Role};
use super::traits::{LineKeys, Traits};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::hash::BuildHasher;
use std::sync::Arc;

/// The trie holds at most this many lines, functions, and sites that allocate.
const MAX_NODES: usize = 1 << 19;
const MAX_FUNCTIONS: usize = 1 << 16;
const MAX_SITES: usize = 1 << 17;
/// A stack beyond those limits is cut to this many of its outermost lines. All stacks that begin
/// with those lines share one site, a *remainder*, or else [`SiteId::OVERFLOW`].
const REMAINDER_DEPTH: usize = 8;
const MAX_REMAINDERS: usize = 1 << 10;
/// The cache is emptied when it has this many fingerprints, or this many points in its positions.
const MAX_CACHED_CALLS: usize = 1 << 17;
const MAX_CACHED_POINTS: usize = 1 << 22;

/// One level of a call stack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The function that is running.
    pub function: Arc<Function>,
    /// The source line that it has reached, or 0 if it has no line numbers.
    pub line: u32,
    /// The offset of the current instruction, which orders the calls within the function.
    pub offset: u32,
}

/// Identifies the model objects that are being called. The numbers are only ever compared, and 0
/// means none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Models {
    /// The model that the job called.
    pub outermost: u64,
    /// The layer that is running within it.
    pub innermost: u64,
}

/// What the framework is doing, beyond what the stack shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Context {
    /// Whether a maths library is asking for scratch space that it will keep.
    pub workspace: bool,
    /// Whether operations are being recorded for a backward pass.
    pub grad_mode: bool,
}

/// The code that asks for memory.
pub trait Caller {
    /// A key for this stack. It must be cheap to compute, and differ wherever the frames or
    /// `context` differ.
    fn fingerprint(&self) -> u64;
    /// The model objects that are being called, which the frames alone do not tell apart.
    fn models(&self) -> Models;
    /// The stack, outermost first. It is read only for a fingerprint that is not cached, with the
    /// device's lock held.
    fn frames(&self) -> Vec<Frame>;
    /// Further frames, called from the last of `frames`, in the same order and read at the same
    /// time. They tell sites apart, but say nothing about where the job is in its loops.
    fn inner_frames(&self) -> Vec<Frame> {
        Vec::new()
    }
    /// What the framework is doing at this request.
    fn context(&self) -> Context;
    /// The first tensor that the outermost running model was called with, if it can be read. It is
    /// asked for about once a step, with the device's lock held.
    fn input(&self) -> Option<Input> {
        None
    }
}

/// Identifies a site: the index of its node in one [`Stacks`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SiteId(pub u32);

impl SiteId {
    /// The root of the trie, and the site of allocations that have no stack.
    pub const UNKNOWN: Self = Self(0);
    /// The site shared by stacks that are beyond the limits, once no more remainders can be added.
    pub const OVERFLOW: Self = Self(1);
}

/// What is known about one fingerprint.
#[derive(Clone)]
pub struct Call {
    /// The site that its blocks are counted under.
    pub site: SiteId,
    /// A hash of the frames' functions and offsets, which tells apart stacks that share their
    /// lines.
    pub exact: u64,
    /// Where the job is in its loops. `None` for calls that say nothing about that: those with no
    /// frames, those that make parameters, and requests for a workspace.
    pub position: Option<Position>,
    /// The work of its site. `None` where there is no position.
    pub(super) work: Option<Work>,
    /// What else the stack says about the job's loops.
    pub(super) signs: Signs,
}

/// The label on an edge of the trie.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Edge {
    /// One frame. `offset` tells apart the calls of a function that has no lines, and is otherwise
    /// 0.
    Line { function: u32, line: u32, offset: u32 },
    /// A leaf that keeps a stack's workspaces apart from its other blocks.
    Workspace,
    /// A leaf that stands for all the stacks below its parent that did not fit.
    Remainder,
}

/// The interned call stacks, and the cache that finds one by its fingerprint.
pub struct Stacks {
    functions: Vec<Arc<Function>>,
    function_ids: FxHashMap<Arc<Function>, u32>,
    /// The parent of each site, and the edge from there. The two fixed sites have none.
    nodes: Vec<Option<(SiteId, Edge)>>,
    children: FxHashMap<(SiteId, Edge), SiteId>,
    /// The cache, by fingerprint.
    calls: FxHashMap<u64, Call>,
    /// The cached calls' positions, interned.
    positions: FxHashSet<Position>,
    cached_points: usize,
    /// The sites that may have an entry in the ledger, besides the remainders.
    admitted: FxHashMap<SiteId, Traits>,
    remainders: usize,
    /// The sites that have allocated in grad mode.
    recorded: FxHashSet<SiteId>,
}

impl Default for Stacks {
    fn default() -> Self {
        Self {
            functions: Vec::new(),
            function_ids: FxHashMap::default(),
            nodes: vec![None, None],
            children: FxHashMap::default(),
            calls: FxHashMap::default(),
            positions: FxHashSet::default(),
            cached_points: 0,
            admitted: FxHashMap::default(),
            remainders: 0,
            recorded: FxHashSet::default(),
        }
    }
}

impl Stacks {
    /// Runs `visit` on what is known about the caller's stack, which is interned if it is new.
    #[inline]
    pub fn with_call<T>(&mut self, caller: &impl Caller, visit: impl FnOnce(&Call) -> T) -> T {
        match self.calls.get(&caller.fingerprint()) {
            Some(call) => visit(call),
            None => visit(self.intern(caller)),
        }
    }

    #[cold]
    fn intern(&mut self, caller: &dyn Caller) -> &Call {
        if self.calls.len() >= MAX_CACHED_CALLS || self.cached_points >= MAX_CACHED_POINTS {
            self.calls.clear();
            self.positions.clear();
            self.cached_points = 0;
        }
        let call = self.describe(caller);
        self.calls.entry(caller.fingerprint()).or_insert(call)
    }

    /// Reads the caller's frames, adds them to the trie as far as they fit, and finds the position.
    fn describe(&mut self, caller: &dyn Caller) -> Call {
        let (frames, Context { workspace, grad_mode }) = (caller.frames(), caller.context());
        let inner_frames = caller.inner_frames();
        let (mut site, mut points) = (SiteId::UNKNOWN, Vec::with_capacity(frames.len()));
        let mut is_whole = true;
        for Frame { function, line, offset } in frames.iter().chain(&inner_frames) {
            let Some(function) = self.function_id(function) else {
                is_whole = false;
                break;
            };
            points.push(Point { function, offset: *offset });
            let offset = if *line == 0 { *offset } else { 0 };
            is_whole =
                is_whole && self.descend(&mut site, Edge::Line { function, line: *line, offset });
        }
        if is_whole && workspace {
            is_whole = self.descend(&mut site, Edge::Workspace);
        }
        if !is_whole || !self.admit(site, caller.models().innermost) {
            site = self.remainder(site);
        }
        if grad_mode {
            self.recorded.insert(site);
        }
        points.truncate(frames.len());
        let (exact, depth) = (FxBuildHasher.hash_one(&points), points.len());
        let position = Position::of(&frames[..depth], points).filter(|_| !workspace);
        let position = position.map(|new| {
            self.positions.get(&new).cloned().unwrap_or_else(|| {
                self.cached_points += depth;
                self.positions.insert(new.clone());
                new
            })
        });
        let work = position.as_ref().map(|_| self.traits(site).work);
        Call { site, exact, position, work, signs: Signs::of(&frames, grad_mode) }
    }

    fn has_room(&self) -> bool {
        self.nodes.len() < MAX_NODES && self.admitted.len() < MAX_SITES
    }

    fn function_id(&mut self, function: &Arc<Function>) -> Option<u32> {
        let has_room = self.has_room() && self.functions.len() < MAX_FUNCTIONS;
        if has_room && !self.function_ids.contains_key(function) {
            self.function_ids.insert(function.clone(), self.functions.len() as u32);
            self.functions.push(function.clone());
        }
        self.function_ids.get(function).copied()
    }

    /// Moves `site` along `edge`, and returns false if that edge is new and there is no room for
    /// it.
    fn descend(&mut self, site: &mut SiteId, edge: Edge) -> bool {
        self.child(*site, edge, self.has_room()).map(|child| *site = child).is_some()
    }

    fn child(&mut self, parent: SiteId, edge: Edge, may_add: bool) -> Option<SiteId> {
        if may_add && !self.children.contains_key(&(parent, edge)) {
            self.children.insert((parent, edge), SiteId(self.nodes.len() as u32));
            self.nodes.push(Some((parent, edge)));
        }
        self.children.get(&(parent, edge)).copied()
    }

    /// Gives the site a place in the ledger if there is room, and returns whether it has one.
    fn admit(&mut self, site: SiteId, module: u64) -> bool {
        if !self.admitted.contains_key(&site) && self.admitted.len() < MAX_SITES {
            let traits = Traits::of(&Vec::from_iter(self.numbered_lines(site)), module);
            self.admitted.insert(site, traits);
        }
        self.admitted.contains_key(&site)
    }

    /// What the site's stack says about its blocks.
    pub(crate) fn traits(&self, site: SiteId) -> Traits {
        self.admitted.get(&site).copied().unwrap_or_default()
    }

    /// The keys by which the site is added up with others. A remainder stays by itself.
    pub(crate) fn line_keys(&self, site: SiteId) -> LineKeys {
        let alone = u64::from(site.0);
        let keys = self.admitted.get(&site).map(|traits| traits.keys);
        keys.unwrap_or(LineKeys { own: alone, users: alone, layer: alone })
    }

    /// How many of the innermost lines of `site`, and how many of its outermost, all of `others` have
    /// too. No line of any of them is counted at both ends.
    pub(crate) fn shared_ends(&self, site: SiteId, others: &[SiteId]) -> (usize, usize) {
        let parent = |site: SiteId| self.nodes[site.0 as usize].map_or(SiteId::UNKNOWN, |it| it.0);
        // The lowest common ancestor. A node's number is greater than its parent's.
        let fork = others.iter().fold(site, |mut fork, &other| {
            let mut other = other;
            while fork != other {
                (fork, other) = (parent(fork.max(other)), fork.min(other));
            }
            fork
        });
        let below = |site| {
            let nodes = std::iter::successors(Some(site), |&it| Some(parent(it)));
            let edges = nodes.take_while(move |&it| it != fork).zip(self.edges(site));
            edges.map(|it| it.1).filter(|edge| matches!(edge, Edge::Line { .. }))
        };
        let inner = others.iter().fold(usize::MAX, |most, &other| {
            below(site).zip(below(other)).take(most).take_while(|(a, b)| a == b).count()
        });
        (inner, self.lines(fork).count())
    }

    /// The site for a stack that did not fit. `known` is as much of that stack as the trie has.
    fn remainder(&mut self, known: SiteId) -> SiteId {
        let parent = |site: &SiteId| self.nodes[site.0 as usize].map(|(parent, _)| parent);
        let path: Vec<_> = std::iter::successors(Some(known), parent).collect();
        let above = path[path.len().saturating_sub(REMAINDER_DEPTH + 1)];
        let before = self.nodes.len();
        let site = self.child(above, Edge::Remainder, self.remainders < MAX_REMAINDERS);
        self.remainders += self.nodes.len() - before;
        site.unwrap_or(SiteId::OVERFLOW)
    }

    /// Whether any stack was beyond the limits.
    pub fn has_overflowed(&self) -> bool {
        self.remainders > 0
    }

    /// Whether the site stands for many stacks, of which its lines are the outermost.
    pub fn is_remainder(&self, site: SiteId) -> bool {
        site == SiteId::OVERFLOW || self.edges(site).next() == Some(Edge::Remainder)
    }

    /// The edges from a site up to the root.
    fn edges(&self, site: SiteId) -> impl Iterator<Item = Edge> {
        let node = |site: SiteId| self.nodes[site.0 as usize];
        std::iter::successors(node(site), move |&(parent, _)| node(parent)).map(|(_, edge)| edge)
    }

    /// The functions and lines of a site, innermost first.
    pub fn lines(&self, site: SiteId) -> impl Iterator<Item = (&Function, u32)> {
        self.numbered_lines(site).map(|(function, _, line)| (function, line))
    }

    /// As [`Self::lines`], with each function's number after it.
    fn numbered_lines(&self, site: SiteId) -> impl Iterator<Item = (&Function, u32, u32)> {
        self.edges(site).filter_map(|edge| match edge {
            Edge::Line { function, line, .. } => {
                Some((&*self.functions[function as usize], function, line))
            }
            Edge::Workspace | Edge::Remainder => None,
        })
    }

    /// Whether the site has allocated while operations were recorded for a backward pass.
    pub fn ran_in_grad_mode(&self, site: SiteId) -> bool {
        self.recorded.contains(&site)
    }

    /// Whether the site's blocks are a maths library's scratch space.
    pub fn is_workspace(&self, site: SiteId) -> bool {
        self.edges(site).next() == Some(Edge::Workspace)
    }

    /// The kind of work that a site's blocks are for.
    pub fn work(&self, site: SiteId) -> Work {
        if let Some(traits) = self.admitted.get(&site) {
            return traits.outer_work;
        }
        let mut roles: Vec<Role> = self.lines(site).map(|(function, _)| function.role).collect();
        roles.reverse();
        Work::of(&roles).0
    }
}
