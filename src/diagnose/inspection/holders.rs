//! Giving each live block of an inspected device one holder and one role.

use super::observed::{Claim, Group, Heap, Owner, OwnerKind, PoolState};
use crate::diagnose::{Holder, HolderKind, Line, Roles, TensorRole};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// Another owner is named beside a holder if it reaches one part in this many of its bytes.
const SHARED: u64 = 4;
/// How a search's path begins if the blocks are a memoised function's results.
pub(super) const CACHE_OF: &str = "the cache of ";

/// One holder's part of a device's live bytes. No byte has two holders.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Holding {
    /// The sort of holder.
    pub kind: HolderKind,
    /// The variable or the output that it is, or `None` for any other holder.
    pub name: Option<String>,
    /// The holder in words.
    pub path: String,
    /// The bytes of its blocks.
    pub bytes: u64,
    /// How many blocks those are.
    pub blocks: u64,
    /// Its bytes by role.
    pub roles: Roles,
    /// What else keeps much of those bytes alive.
    pub shared_with: Vec<String>,
    /// The line that allocated the most of them, if the allocator recorded it.
    pub line: Option<Line>,
}

/// Whom some blocks are counted under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key<'a> {
    /// The owner with this index.
    Owner(usize),
    /// What a search found, by its path.
    Found(&'a str),
    Workspace,
    Unnamed,
}

/// A group of blocks, with what follows from the observations.
#[derive(Clone, Copy, Debug)]
pub(super) struct Part<'a> {
    pub group: &'a Group,
    pub claim: &'a Claim,
    pub key: Key<'a>,
    pub role: TensorRole,
    pub line: Option<&'a Line>,
}

impl Part<'_> {
    /// Whether its holder reaches it only through an autograd graph.
    pub fn is_in_graph(&self) -> bool {
        self.claim.owners.iter().any(|&(at, is_direct)| Key::Owner(at) == self.key && !is_direct)
    }

    pub fn found(&self) -> Option<Holder> {
        let (kind, path, advice) = self.claim.found.clone()?;
        Some(Holder { kind, path, advice })
    }

    /// Adds its bytes to `roles`. People compare parameters and optimizer state with the sizes of
    /// their tensors, so the rounding of those is `other`.
    pub fn add_to(&self, roles: &mut Roles) {
        let is_exact = matches!(self.role, TensorRole::Parameters | TensorRole::OptimizerState);
        let slack = if is_exact { self.group.slack.min(self.group.bytes) } else { 0 };
        for (role, bytes) in [(self.role, self.group.bytes - slack), (TensorRole::Other, slack)] {
            if bytes > 0 {
                *roles.entry(role).or_default() += bytes;
            }
        }
    }
}

pub(super) fn bytes_of<'a>(parts: impl IntoIterator<Item = &'a Part<'a>>) -> u64 {
    parts.into_iter().map(|part| part.group.bytes).sum()
}

/// Whether the holder of these parts reaches most of their bytes only through an autograd graph.
pub(super) fn is_mostly_graph(parts: &[Part]) -> bool {
    2 * bytes_of(parts.iter().filter(|it| it.is_in_graph())) > bytes_of(parts)
}

/// The key with the most bytes, and those bytes.
pub(super) fn heaviest<K: Ord>(weights: impl Iterator<Item = (K, u64)>) -> Option<(K, u64)> {
    let mut sums = BTreeMap::new();
    weights.for_each(|(key, bytes)| *sums.entry(key).or_default() += bytes);
    sums.into_iter().max_by_key(|it| it.1)
}

/// The parts of the pool with this index.
///
/// Of the owners that reach a block, its holder is a variable before anything else, and then one
/// that needs no graph. After that a model comes before its optimizer, both before whatever has
/// them, and a list before a variable that has one of its items.
pub(super) fn parts<'a>(heap: &'a Heap, index: usize, pool: &'a PoolState) -> Vec<Part<'a>> {
    let groups = || {
        let here = heap.groups.iter().filter(move |group| group.pool == index);
        here.filter_map(|group| Some((group, heap.claims.get(group.claim)?)))
    };
    let mut reached = BTreeMap::<usize, u64>::new();
    for (group, claim) in groups() {
        claim.owners.iter().for_each(|it| *reached.entry(it.0).or_default() += group.bytes);
    }
    let part = |(group, claim): (&'a Group, &'a Claim)| {
        let owners = claim.owners.iter().map(|&(at, is_direct)| {
            let kind = heap.owners[at].kind;
            (kind.is_variable(), is_direct, kind, reached[&at], Reverse(at))
        });
        let best = owners.max().filter(|it| it.0 || !claim.is_pinned || claim.found.is_none());
        let site = pool.sites.get(group.site);
        let key = match (best, &claim.found) {
            (Some((.., Reverse(at))), _) => Key::Owner(at),
            _ if site.is_some_and(|it| it.is_workspace) => Key::Workspace,
            (None, Some((_, path, _))) => Key::Found(path),
            (None, None) => Key::Unnamed,
        };
        let is_known = claim.found.as_ref().is_some_and(|it| it.0 != HolderKind::Unknown);
        let role = match (key, group.role) {
            (Key::Owner(at), _) if !heap.owners[at].kind.is_variable() => TensorRole::Held,
            (_, Some(role)) => role,
            (Key::Workspace, _) => TensorRole::Workspace,
            (Key::Owner(_), _) => TensorRole::Held,
            _ if is_known => TensorRole::Held,
            _ => TensorRole::Other,
        };
        Part { group, claim, key, role, line: site.and_then(|it| it.stack.own_line()) }
    };
    groups().map(part).collect()
}

impl Owner {
    /// Its name, or for what has none a few words.
    pub(super) fn title(&self) -> &str {
        match self.kind {
            OwnerKind::Garbage => "garbage",
            OwnerKind::Handler => "the traceback of the exception that is being handled",
            OwnerKind::Shell => "the traceback of the last exception (sys.last_traceback)",
            _ => &self.name,
        }
    }
}

/// What a search found for most of these bytes, unless they are pinned.
pub(super) fn main_finding(parts: &[Part]) -> Option<Holder> {
    let loose = || parts.iter().filter(|it| !it.claim.is_pinned);
    let paths = loose().filter_map(|it| Some((&it.claim.found.as_ref()?.1, it.group.bytes)));
    let (path, _) = heaviest(paths).filter(|it| 2 * it.1 > bytes_of(parts))?;
    loose().filter_map(Part::found).find(|it| it.path == *path)
}

/// Whether a search's path leads from the variable `name` into one of its attributes or items, or
/// into its cache.
pub(super) fn leads_into(holder: &Holder, name: &str) -> bool {
    let path = holder.path.trim_start_matches("the autograd graph of ");
    let rest = path.trim_start_matches("the traceback of ").strip_prefix(name);
    rest.is_some_and(|rest| rest.starts_with(['.', '[']))
        || path.strip_prefix(CACHE_OF).is_some_and(|it| it.split(',').next() == Some(name))
}

fn words_for(owner: &Owner, parts: &[Part]) -> (HolderKind, String) {
    let found = main_finding(parts);
    let mut words = vec![owner.title(), &owner.description, &owner.place];
    words.retain(|it| !it.is_empty());
    let path = words.join(", ");
    match (owner.kind, found) {
        (OwnerKind::Garbage, Some(found)) if found.kind == HolderKind::Cycle => {
            (found.kind, format!("garbage, mostly {}", found.path))
        }
        (OwnerKind::Garbage, _) => (HolderKind::Cycle, "garbage that awaits the collector".into()),
        (OwnerKind::Handler | OwnerKind::Shell, _) => (HolderKind::Traceback, path),
        (_, Some(found)) if leads_into(&found, &owner.name) => (
            found.kind,
            format!("{path}, mostly in {}", found.path.split(", ").next().unwrap_or("")),
        ),
        _ if is_mostly_graph(parts) => {
            (HolderKind::Autograd, format!("the autograd graph of {path}"))
        }
        _ => (HolderKind::Python, path),
    }
}

/// What pins much of these bytes, in words.
pub(super) fn pin(parts: &[Part]) -> Option<String> {
    let pinned = || parts.iter().filter(|it| it.claim.is_pinned);
    let known = |it: &Part| Some((it.found().filter(Holder::is_known)?.path, it.group.bytes));
    let path = heaviest(pinned().filter_map(known)).map(|it| it.0);
    (SHARED * bytes_of(pinned()) >= bytes_of(parts))
        .then(|| path.unwrap_or("something that the search could not name".into()))
}

fn shared_with(holder: usize, parts: &[Part], heap: &Heap) -> Vec<String> {
    let reaches = |at: usize| {
        bytes_of(parts.iter().filter(|part| part.claim.owners.iter().any(|it| it.0 == at)))
    };
    let others = BTreeSet::from_iter(parts.iter().flat_map(|it| &it.claim.owners).map(|it| it.0));
    let large = others.into_iter().filter(|&at| SHARED * reaches(at) >= bytes_of(parts));
    // Every remedy collects the garbage.
    let others = large.filter(|&at| at != holder && heap.owners[at].kind != OwnerKind::Garbage);
    let names = others.map(|at| heap.owners[at].title().to_owned());
    names.chain(pin(parts)).collect()
}

/// The parts of each holder, with the largest holder first.
pub(super) fn by_holder<'a>(parts: &[Part<'a>]) -> Vec<Vec<Part<'a>>> {
    let mut all = BTreeMap::<Key, Vec<Part>>::new();
    parts.iter().for_each(|part| all.entry(part.key).or_default().push(*part));
    let mut all = Vec::from_iter(all.into_values());
    all.sort_by_key(|parts| Reverse(bytes_of(parts)));
    all
}

impl Holding {
    /// `parts` have one key, and there is at least one.
    pub(super) fn of(parts: &[Part], heap: &Heap) -> Self {
        let (mut name, mut others, mut roles) = (None, Vec::new(), Roles::new());
        let (kind, path) = match parts[0].key {
            Key::Owner(at) => {
                let owner = &heap.owners[at];
                name = Some(owner.name.clone()).filter(|it| !it.is_empty());
                others = shared_with(at, parts, heap);
                words_for(owner, parts)
            }
            Key::Found(path) => {
                (parts[0].found().map_or(HolderKind::Unknown, |it| it.kind), path.into())
            }
            Key::Workspace => (HolderKind::Unknown, "cuBLAS, as its workspace".into()),
            Key::Unnamed => (HolderKind::Unknown, "holders that the search did not name".into()),
        };
        parts.iter().for_each(|part| part.add_to(&mut roles));
        let lines = parts.iter().filter_map(|it| Some((it.line?.to_string(), it.group.bytes)));
        let line = heaviest(lines).and_then(|(text, _)| {
            parts.iter().filter_map(|it| it.line).find(|it| it.to_string() == text).cloned()
        });
        let blocks = parts.iter().map(|it| it.group.blocks).sum();
        Self { kind, name, path, bytes: bytes_of(parts), blocks, roles, shared_with: others, line }
    }
}
