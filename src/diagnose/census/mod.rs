//! The census: every live byte of a device at one moment, by role and by module.
//!
//! `stock` has what each site held, `inventory` what a copy of the job saw of the blocks, and
//! `roles` combines the two. A trace or a snapshot has no inventory, and is judged by its stacks
//! alone.

mod inventory;
mod roles;
mod stock;

pub use inventory::Inventory;
pub(crate) use inventory::{Group, Keeper, KeeperKind, Model, Optimizer};
pub(crate) use roles::{Part, parts};
pub(crate) use stock::{Stock, leave_out_unmapped};

use super::card::unmapped;
use super::leaks::Leak;
use super::stack::{Line, Stack};
use crate::pool::Pool;
use crate::track::{SiteId, Tracker, names};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::BTreeMap;

const MAX_MODULES: usize = 12;
pub(super) const MAX_TENSORS: usize = 12;

/// Why a live byte is alive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TensorRole {
    /// A model's weights.
    Parameters,
    /// A model's other lasting tensors.
    Buffers,
    /// The gradients of parameters.
    Gradients,
    /// What an optimizer keeps from step to step.
    OptimizerState,
    /// What a forward pass keeps for a backward pass.
    Activations,
    /// What an operation or a function needs while it runs.
    Temporaries,
    /// Batches, and data that the job keeps on the card.
    Inputs,
    /// The keys and values of the tokens generated so far.
    KvCache,
    /// Buckets of gradients, and parameters gathered from other ranks.
    Communication,
    /// A maths library's scratch space.
    Workspace,
    /// What a name keeps, for no use that was seen.
    Held,
    /// Anything else, including a role that only a newer release knows.
    #[default]
    #[serde(other)]
    Other,
}

impl TensorRole {
    /// The role as a noun phrase, for sums such as "2.0 MiB optimizer state".
    pub fn name(self) -> &'static str {
        match self {
            Self::Parameters => "parameters",
            Self::Buffers => "buffers",
            Self::Gradients => "gradients",
            Self::OptimizerState => "optimizer state",
            Self::Activations => "activations",
            Self::Temporaries => "temporaries",
            Self::Inputs => "inputs",
            Self::KvCache => "key-value cache",
            Self::Communication => "communication",
            Self::Workspace => "workspaces",
            Self::Held => "held",
            Self::Other => "other",
        }
    }
}

/// Bytes by role. A role with none is left out.
pub type Roles = BTreeMap<TensorRole, u64>;

/// One module's part of a census. Numbered layers are added up, as in `model.layers.*.mlp`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ModuleShare {
    /// Its path from a variable or, with no search, the function and the file of its forward pass.
    pub name: String,
    /// The sum of `roles`.
    pub bytes: u64,
    /// Its bytes by role.
    pub roles: Roles,
}

/// One of the largest tensors. It has none of the tensor's values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TensorEntry {
    /// The size of its block.
    pub bytes: u64,
    /// Its dimensions.
    pub shape: Vec<u64>,
    /// The type of its elements, such as `float32`.
    pub dtype: String,
    /// Why it is alive.
    pub role: TensorRole,
    /// The variable or the parameter that it is, or else the module that keeps it.
    pub holder: Option<String>,
    /// The user's line that allocated it.
    pub line: Option<Line>,
}

/// Every live byte of a device, at its fatal error or else at its peak.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Census {
    /// Whether it is of an error, and not of the peak.
    pub at_error: bool,
    /// Whether a copy of the job matched blocks with tensors. Otherwise roles go by stacks alone.
    pub searched: bool,
    /// The live bytes by role.
    pub roles: Roles,
    /// The modules that have the most, largest first.
    pub modules: Vec<ModuleShare>,
    /// The largest tensors that a search found, largest first.
    pub tensors: Vec<TensorEntry>,
}

/// `part` of `whole`, applied to `amount`.
fn share(part: u64, amount: u64, whole: u64) -> u64 {
    (u128::from(part.min(whole)) * u128::from(amount) / u128::from(whole.max(1))) as u64
}

impl Census {
    /// The census at the job's peak. `inventory` is from a step that came close to it, and `room` is
    /// the card's, if that is known.
    pub(crate) fn at_peak(
        pool: &Pool,
        tracker: &Tracker,
        inventory: Option<&Inventory>,
        leaks: &[Leak],
        room: Option<u64>,
    ) -> Self {
        let mut stocks = Stock::all_at_peak(tracker);
        let live: u64 = stocks.iter().map(|stock| stock.held.bytes).sum();
        let excess = room.map_or(0, |room| live.saturating_sub(room));
        leave_out_unmapped(&mut stocks, unmapped(pool, excess, room.unwrap_or(0)), pool);
        let leaking = Vec::from_iter(leaks.iter().map(|leak| leak.site));
        let parts = parts(&stocks, inventory, tracker.clock().now().steps, &leaking);
        Self::of(&parts, inventory, tracker)
    }

    pub(crate) fn of(parts: &[Part], inventory: Option<&Inventory>, tracker: &Tracker) -> Self {
        let (mut roles, mut modules) = (Roles::new(), FxHashMap::<String, Roles>::default());
        for part in parts {
            *roles.entry(part.role).or_default() += part.bytes;
            let module = match inventory {
                Some(_) => part.group.and_then(|group| group.module.clone()),
                None => forward_of(part.stock.site, tracker),
            };
            if let Some(module) = module {
                *modules.entry(module).or_default().entry(part.role).or_default() += part.bytes;
            }
        }
        let modules = largest_modules(modules);
        let tensors = inventory.map(|it| tensors(parts, it, tracker)).unwrap_or_default();
        Self { at_error: false, searched: inventory.is_some(), roles, modules, tensors }
    }
}

/// The modules that have the most, largest first.
pub(super) fn largest_modules(modules: FxHashMap<String, Roles>) -> Vec<ModuleShare> {
    let module =
        |(name, roles): (_, Roles)| ModuleShare { name, bytes: roles.values().sum(), roles };
    let mut modules = Vec::from_iter(modules.into_iter().map(module));
    modules.sort_by(|a, b| (b.bytes, &a.name).cmp(&(a.bytes, &b.name)));
    modules.truncate(MAX_MODULES);
    modules
}

/// The innermost `forward` of a stack that is not one of PyTorch's layers, or else that layer's.
fn forward_of(site: SiteId, tracker: &Tracker) -> Option<String> {
    let forwards = || tracker.stacks().lines(site).map(|it| it.0).filter(|it| it.name == "forward");
    let is_written = |file: &str| !file.contains("/torch/nn/") && !names::is_generated(file);
    let function = forwards().find(|it| is_written(&it.file)).or(forwards().next())?;
    Some(format!("forward in {}", names::Label::new(&function.file, 0, "")))
}

/// The largest of the inventory's tensors whose groups are among `parts`.
fn tensors(parts: &[Part], inventory: &Inventory, tracker: &Tracker) -> Vec<TensorEntry> {
    let mut seen = Vec::from_iter(&inventory.tensors);
    seen.sort_by_key(|tensor| Reverse(tensor.bytes));
    let entries = seen.into_iter().filter_map(|tensor| {
        let group = inventory.groups.get(tensor.group)?;
        let part = parts.iter().find(|it| it.group.is_some_and(|it| std::ptr::eq(it, group)))?;
        Some(TensorEntry {
            bytes: tensor.bytes,
            shape: tensor.shape.clone(),
            dtype: tensor.dtype.clone(),
            role: part.role,
            holder: tensor.name.clone().or(group.module.clone()),
            line: Stack::of(part.stock.site, tracker).own_line().cloned(),
        })
    });
    entries.take(MAX_TENSORS).collect()
}
