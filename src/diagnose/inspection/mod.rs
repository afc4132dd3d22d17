//! `vramscope.inspect()`: what a running process has on its cards now, on either allocator.
//!
//! There is no history and no failed request, so there is no verdict. `observed` has what Python
//! saw, `holders` gives each block one holder and one role, and `remedies` says what would free them.

mod holders;
mod observed;
mod remedies;

pub use holders::Holding;
pub use observed::{Observations, PoolState};
pub use remedies::Cure;

use super::census::MAX_TENSORS;
use super::{CardLedger, Census, Line, TensorEntry, TensorRole};
use holders::Part;
use observed::{Heap, Segment};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;

const MAX_HOLDERS: usize = 12;
const MAX_SITES: usize = 8;

const NO_DEVICE: &str = "This process has no memory from the allocator on any GPU. To see what other processes hold, run nvidia-smi.";
const ONE_MOMENT: &str = "This is one moment. It cannot show what grows, what a step needs at its peak, or which variables a later cell will read.";
const NO_SITES: &str = "PyTorch's allocator has not recorded which lines made these blocks. For those and for leaks, start with PYTORCH_CUDA_ALLOC_CONF=backend:vramscope.";
const NO_WORKSPACES: &str = "Blocks that no Python object owns include cuBLAS's workspaces, which cannot be told from the rest here.";
const HAS_CHANGED: &str = "Another thread allocated or freed meanwhile, so some blocks may have no holder or the wrong one.";

/// Where a device's bytes are: `reserved = live + cached + gaps + pending + graph_pools`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Memory {
    /// All that the allocator has from the driver.
    pub reserved: u64,
    /// Blocks that have not been freed.
    pub live: u64,
    /// Free bytes that `empty_cache` can release.
    pub cached: u64,
    /// Free bytes that it cannot, because they share a segment with other blocks.
    pub gaps: u64,
    /// Freed blocks that another stream may still use.
    pub pending: u64,
    /// Free bytes that private pools keep.
    pub graph_pools: u64,
    /// The card's capacity, if the driver gave it.
    pub total: Option<u64>,
    /// What the driver has not given to anyone.
    pub free: Option<u64>,
    /// Other processes, the CUDA context, and libraries that allocate for themselves.
    pub outside: Option<u64>,
    /// The cap that a memory fraction sets.
    pub limit: Option<u64>,
    /// Whether more lies outside than a context explains.
    #[serde(skip)]
    is_crowded: bool,
}

impl Memory {
    fn of(pool: &PoolState) -> Self {
        let mut memory = Self { limit: pool.limit, ..Self::default() };
        for Segment { is_private, is_paged, free, pending, live } in &pool.segments {
            let bytes: u64 = live.iter().map(|block| block.1).sum();
            *match () {
                () if *is_private => &mut memory.graph_pools,
                () if *is_paged || bytes + pending == 0 => &mut memory.cached,
                () => &mut memory.gaps,
            } += free;
            memory.live += bytes;
            memory.pending += pending;
            memory.reserved += bytes + pending + free;
        }
        let Some((free, total)) = pool.card else { return memory };
        let outside = total.saturating_sub(free + memory.reserved);
        let is_crowded = CardLedger::crowds(outside, total, pool.limit);
        Self { total: Some(total), free: Some(free), outside: Some(outside), is_crowded, ..memory }
    }
}

/// The live blocks that one line has allocated.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LineShare {
    /// The user's line.
    pub line: Line,
    /// The bytes of its blocks.
    pub bytes: u64,
    /// How many blocks those are.
    pub blocks: u64,
}

/// One device of an [`Inspection`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InspectedDevice {
    /// Such as `cuda:0`.
    pub name: String,
    /// Where its bytes are.
    pub memory: Memory,
    /// Its live bytes by role and by module, and its largest tensors.
    pub census: Census,
    /// The holders of the most memory, largest first.
    pub holders: Vec<Holding>,
    /// What would free memory, best first.
    pub remedies: Vec<Cure>,
    /// The lines that have allocated the most of the live bytes, where they were recorded.
    pub sites: Vec<LineShare>,
}

/// What a process has on its cards at one moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Inspection {
    /// `vramscope` or `pytorch`.
    pub allocator: String,
    /// The devices on which it has reserved memory, with the fullest first.
    pub devices: Vec<InspectedDevice>,
    /// What cannot be known.
    pub notes: Vec<String>,
}

fn sites(pool: &PoolState) -> Vec<LineShare> {
    let mut lines = FxHashMap::<&Line, (u64, u64)>::default();
    for &(_, size, _, site) in pool.blocks() {
        if let Some(line) = pool.sites.get(site).and_then(|site| site.stack.own_line()) {
            let sum = lines.entry(line).or_default();
            *sum = (sum.0 + size, sum.1 + 1);
        }
    }
    let mut lines = Vec::from_iter(lines);
    lines.sort_by_key(|&(line, (bytes, _))| (Reverse(bytes), &line.file, line.line));
    let share =
        |(line, (bytes, blocks)): (&Line, _)| LineShare { line: line.clone(), bytes, blocks };
    lines.into_iter().take(MAX_SITES).map(share).collect()
}

fn census(live: u64, heap: &Heap, parts: &[Part], searched: bool) -> Census {
    let (mut census, mut modules) =
        (Census { searched, ..Census::default() }, FxHashMap::default());
    for part in parts {
        part.add_to(&mut census.roles);
        if let Some(module) = &part.group.module {
            part.add_to(modules.entry(module.clone()).or_default());
        }
    }
    if let unseen @ 1.. = live.saturating_sub(holders::bytes_of(parts)) {
        *census.roles.entry(TensorRole::Other).or_default() += unseen;
    }
    let tensors = heap.tensors.iter().filter_map(|tensor| {
        let group = heap.groups.get(tensor.group)?;
        let part = parts.iter().find(|part| std::ptr::eq(part.group, group))?;
        let owner = match part.key {
            holders::Key::Owner(at) => Some(&heap.owners[at]),
            _ => None,
        };
        let name = tensor.name.clone().filter(|_| owner.is_none_or(|it| it.kind.is_variable()));
        let graph = if part.is_in_graph() { "the graph of " } else { "" };
        let holder = name.or(owner.map(|it| format!("{graph}{}", it.title())));
        Some(TensorEntry {
            bytes: tensor.bytes,
            shape: tensor.shape.clone(),
            dtype: tensor.dtype.clone(),
            role: part.role,
            holder: holder.or(group.module.clone()),
            line: part.line.cloned(),
        })
    });
    let tensors = tensors.take(MAX_TENSORS).collect();
    Census { modules: super::census::largest_modules(modules), tensors, ..census }
}

impl Inspection {
    /// Concludes from what Python has observed.
    pub fn new(observations: &Observations) -> Self {
        let Observations { is_ours, pools, heap, fault, has_changed } = observations;
        let device = |(index, pool): (usize, &PoolState)| {
            let (memory, parts) = (Memory::of(pool), holders::parts(heap, index, pool));
            let mut held = holders::by_holder(&parts);
            held.truncate(MAX_HOLDERS);
            InspectedDevice {
                name: pool.name.clone(),
                census: census(memory.live, heap, &parts, fault.is_none()),
                holders: held.iter().map(|parts| Holding::of(parts, heap)).collect(),
                remedies: remedies::cures(&memory, heap, &parts, &held),
                sites: sites(pool),
                memory,
            }
        };
        let mut devices = Vec::from_iter(pools.iter().enumerate().map(device));
        devices.retain(|it| it.memory.reserved > 0);
        devices.sort_by_key(|it| Reverse(it.memory.live));

        let lacks_stacks = |pool: &PoolState| {
            pool.blocks().any(|it| pool.sites.get(it.3).is_none_or(|it| it.stack.0.is_empty()))
        };
        let has_unowned = devices
            .iter()
            .flat_map(|it| &it.holders)
            .any(|it| it.kind == super::HolderKind::Unknown);
        let unsearched =
            fault.as_ref().map(|why| format!("No roles or holders are known, since {why}."));
        let notes = [
            (devices.is_empty(), NO_DEVICE),
            (*has_changed, HAS_CHANGED),
            (!devices.is_empty(), ONE_MOMENT),
            (!is_ours && pools.iter().any(lacks_stacks), NO_SITES),
            (!is_ours && has_unowned, NO_WORKSPACES),
        ];
        let notes = notes.into_iter().filter(|it| it.0).map(|it| it.1.into());
        let allocator = if *is_ours { "vramscope" } else { "pytorch" }.into();
        Self { allocator, devices, notes: unsearched.into_iter().chain(notes).collect() }
    }
}
