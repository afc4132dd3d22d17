//! What `python/vramscope/_inspect.py` observes of a running process: its allocator's segments, and
//! what a copy of the process found on their blocks.

use crate::diagnose::{HolderKind, Stack, TensorRole};
use crate::pool::{Pool, State};
use crate::track::{SiteId, Tracker};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// All that is known about a process at one moment.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Observations {
    /// Whether vramscope is the allocator.
    pub(super) is_ours: bool,
    pub(super) pools: Vec<PoolState>,
    pub(super) heap: Heap,
    /// Why the heap could not be searched, as a clause.
    pub(super) fault: Option<String>,
    /// Whether another thread allocated or freed meanwhile.
    pub(super) has_changed: bool,
}

/// One device's segments, from either allocator.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolState {
    pub(super) name: String,
    /// The card's free and total bytes, if the driver gave them.
    pub(super) card: Option<(u64, u64)>,
    /// The cap that a memory fraction sets.
    pub(super) limit: Option<u64>,
    pub(super) segments: Vec<Segment>,
    /// The sites that [`Block`]s and [`Group`]s refer to by index.
    pub(super) sites: Vec<Site>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Segment {
    pub is_private: bool,
    pub is_paged: bool,
    pub free: u64,
    pub pending: u64,
    pub live: Vec<Block>,
}

/// A live block's address, size, requested size and site.
pub(super) type Block = (u64, u64, u64, usize);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Site {
    /// Empty if the allocator recorded none.
    pub stack: Stack,
    pub is_workspace: bool,
    /// The address of a module in which it has allocated, or 0.
    pub module: u64,
}

impl PoolState {
    /// The state of one of our own pools, but for the card. This visits every block.
    pub(crate) fn of(name: String, pool: &Pool, tracker: Option<&Tracker>) -> Self {
        let (mut sites, mut indices) = (Vec::new(), FxHashMap::default());
        let describe = |id, tracker: &Tracker| Site {
            stack: Stack::of(id, tracker),
            is_workspace: tracker.stacks().is_workspace(id),
            module: tracker.stacks().traits(id).module,
        };
        let mut index_of = |id: u32| {
            *indices.entry(id).or_insert_with(|| {
                sites.push(tracker.map(|it| describe(SiteId(id), it)).unwrap_or_default());
                sites.len() - 1
            })
        };
        let segments = Vec::from_iter(pool.segments().map(|segment| {
            let in_state = |state| segment.blocks.iter().filter(move |it| it.state == state);
            Segment {
                is_private: segment.pool.is_some(),
                is_paged: segment.paged,
                free: in_state(State::Free).map(|it| it.size).sum(),
                pending: in_state(State::Pending).map(|it| it.size).sum(),
                live: in_state(State::Live)
                    .map(|it| (it.address, it.size, it.requested, index_of(it.tag.site)))
                    .collect(),
            }
        }));
        Self { name, card: None, limit: pool.limit(), segments, sites }
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.segments.iter().flat_map(|segment| &segment.live)
    }
}

/// What a copy of the process found. `python/vramscope/_census/_owners.py` has the method.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Heap {
    pub owners: Vec<Owner>,
    pub claims: Vec<Claim>,
    pub groups: Vec<Group>,
    /// The largest tensors of each device.
    pub tensors: Vec<Tensor>,
}

/// What sort of thing an [`Owner`] is. Where several reach a block, the later sort is its holder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum OwnerKind {
    /// All the unreachable reference cycles.
    Garbage,
    /// The frames of the exception that is being handled.
    Handler,
    /// The frames of the last exception that reached an interactive shell.
    Shell,
    /// A result that the shell has kept, such as `Out[4]`.
    Output,
    /// One of the user's variables, unless it has one of the next two.
    #[default]
    Variable,
    Optimizer,
    Model,
}

impl OwnerKind {
    pub fn is_variable(self) -> bool {
        self >= Self::Variable
    }
}

/// A reference that the user can drop.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Owner {
    pub kind: OwnerKind,
    pub name: String,
    /// Such as `a list of 33 tensors`.
    pub description: String,
    /// Such as `local to train (job.py:12)`. Empty for a global of the notebook or the script.
    pub place: String,
}

/// Who keeps some blocks alive.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Claim {
    /// The index of each owner that reaches them, and whether it does so without an autograd graph.
    pub owners: Vec<(usize, bool)>,
    /// Whether they would outlive all those owners.
    pub is_pinned: bool,
    /// What a search for their holder found. For pinned blocks it passes over the user's variables.
    pub found: Option<(HolderKind, String, String)>,
}

/// The blocks of one site that are alike in all that was observed.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Group {
    /// Indices into the pools, that pool's sites, and the claims.
    pub pool: usize,
    pub site: usize,
    pub claim: usize,
    /// Their role, if a module, an optimizer, a graph or a name shows it.
    pub role: Option<TensorRole>,
    pub module: Option<String>,
    /// Whether they are parameters in float32.
    pub is_wide: bool,
    pub bytes: u64,
    /// The part of those bytes that nobody asked for.
    pub slack: u64,
    pub blocks: u64,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Tensor {
    /// An index into the groups.
    pub group: usize,
    pub bytes: u64,
    pub shape: Vec<u64>,
    pub dtype: String,
    pub name: Option<String>,
}
