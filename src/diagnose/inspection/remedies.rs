//! What would free an inspected device's memory. No request has failed, so nothing here claims to be
//! enough, and nothing shows that the user is done with a variable, so those edits say "if".

use super::Memory;
use super::holders::{
    CACHE_OF, Key, Part, bytes_of, is_mostly_graph, leads_into, main_finding, pin,
};
use super::observed::{Heap, Owner, OwnerKind};
use crate::diagnose::remedy::of_holder;
use crate::diagnose::{Holder, Remedy, RemedyKind, TensorRole};
use crate::units::{MIB, size};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::BTreeSet;

const MAX_REMEDIES: usize = 5;
/// The most variables that one remedy drops.
const MAX_NAMES: usize = 8;
/// A remedy for less than one part in this many of the reserved bytes is left out, and one for less
/// than one part in [`SUBSTANTIAL`] comes after all the others.
const WORTHWHILE: u64 = 100;
const SUBSTANTIAL: u64 = 10;
/// Every pool has some free bytes, and less than this is not worth a remedy.
const MIN_FREE: u64 = 64 * MIB;
/// Further owners join a remedy if it then frees one part in this many more of its holder's bytes.
const WORTH_ADDING: u64 = 7;

const COLLECT: &str = "import gc; gc.collect()";
/// `%reset` leaves the last three outputs in a table of IPython's own.
const FORGET_OUTPUTS: &str =
    "%reset -f out\nget_ipython().user_ns_hidden.update(_=\"\", __=\"\", ___=\"\")";
/// A shell has the traceback in several places, and replaces them all at the next exception.
const REPLACE_EXCEPTION: &str = "1 / 0  # fails on purpose";

/// A remedy, with the code that carries it out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cure {
    /// The edit in words, and what it frees now.
    #[serde(flatten)]
    pub remedy: Remedy,
    /// The cells to run, in order. It is empty if no code can be given.
    pub cells: Vec<String>,
}

/// What a remedy costs its user. Among the substantial ones, the cheaper comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Price {
    Nothing,
    Results,
    Model,
    /// It helps another process, or the next run.
    Elsewhere,
}

/// A cure, with its price and the bytes that it concerns.
struct Offer(Price, u64, Cure);

fn cure(kind: RemedyKind, text: String, bytes: Option<u64>, cells: &[&str]) -> Cure {
    let cells = cells.iter().map(|&it| it.into()).collect();
    Cure { remedy: Remedy::new(kind, text, bytes), cells }
}

/// Owners that go together, by index.
type Dropped = BTreeSet<usize>;

struct Device<'a> {
    heap: &'a Heap,
    parts: &'a [Part<'a>],
}

impl Device<'_> {
    fn of_kind(&self, kind: OwnerKind) -> impl Iterator<Item = usize> {
        self.heap.owners.iter().enumerate().filter(move |it| it.1.kind == kind).map(|it| it.0)
    }

    /// `dropped` with all that its code takes along: the garbage, and with one output the others.
    fn widened(&self, mut dropped: Dropped) -> Dropped {
        if self.of_kind(OwnerKind::Output).any(|at| dropped.contains(&at)) {
            dropped.extend(self.of_kind(OwnerKind::Output));
        }
        dropped.extend(self.of_kind(OwnerKind::Garbage));
        dropped
    }

    fn variables(&self, dropped: &Dropped) -> Vec<&Owner> {
        dropped.iter().map(|&at| &self.heap.owners[at]).filter(|it| it.kind.is_variable()).collect()
    }

    /// The owners that must go with `holder` to free most of its `parts`, chosen greedily.
    fn companions(&self, holder: usize, parts: &[Part]) -> Dropped {
        let mut best = self.widened([holder].into());
        loop {
            let with = |part: &Part| {
                self.widened(
                    best.iter().copied().chain(part.claim.owners.iter().map(|it| it.0)).collect(),
                )
            };
            let more = BTreeSet::from_iter(parts.iter().map(with));
            let more = more.into_iter().filter(|it| self.variables(it).len() <= MAX_NAMES);
            let more = Vec::from_iter(more.map(|it| (freed(parts, &it), it)));
            let most = more.iter().map(|it| it.0).max().unwrap_or(0);
            let is_near = |bytes: u64| bytes + bytes / WORTH_ADDING >= most;
            let fewest = more.into_iter().filter(|it| is_near(it.0)).min_by_key(|it| it.1.len());
            match fewest {
                Some((_, more)) if !is_near(freed(parts, &best)) => best = more,
                _ => return best,
            }
        }
    }

    /// The steps that drop these owners, in words and as cells. A variable that the prompt cannot
    /// reach has no cell.
    fn steps(&self, holder: usize, dropped: &Dropped) -> (String, Vec<String>) {
        let has = |kind| self.of_kind(kind).any(|at| dropped.contains(&at));
        let mut variables = self.variables(dropped);
        variables.sort_by_key(|it| !std::ptr::eq(*it, &self.heap.owners[holder]));
        let del =
            format!("del {}", Vec::from_iter(variables.iter().map(|it| &*it.name)).join(", "));
        let places = variables.iter().map(|it| &*it.place).filter(|it| !it.is_empty());
        let places = Vec::from_iter(BTreeSet::from_iter(places));
        let within =
            places.first().map(|_| format!(" ({})", places.join("; "))).unwrap_or_default();
        let steps = [
            (has(OwnerKind::Handler), "leave the except block".into(), ""),
            (has(OwnerKind::Shell), "replace the last exception with a harmless one".into(), ""),
            (has(OwnerKind::Output), "clear the outputs with %reset -f out".into(), FORGET_OUTPUTS),
            (!variables.is_empty(), format!("run {del}{within}"), &del),
        ];
        let steps = Vec::from_iter(steps.iter().filter(|it| it.0));
        let words = Vec::from_iter(steps.iter().map(|it| &*it.1)).join(", ");
        let lines = steps.iter().map(|it| it.2).filter(|it| !it.is_empty()).chain([COLLECT]);
        let first = has(OwnerKind::Shell).then(|| REPLACE_EXCEPTION.to_owned());
        let cells = first.into_iter().chain([Vec::from_iter(lines).join("\n")]);
        let is_reachable = places.is_empty() && !has(OwnerKind::Handler);
        (format!("{words} and call gc.collect()"), cells.filter(|_| is_reachable).collect())
    }

    /// Dropping the owner that holds `parts`, with whatever else keeps them.
    fn release(&self, holder: usize, parts: &[Part]) -> Option<(Dropped, Offer)> {
        let (owner, garbage) = (&self.heap.owners[holder], self.widened(Dropped::new()));
        let collected = freed(self.parts, &garbage);
        if owner.kind == OwnerKind::Garbage {
            let text = format!("Call gc.collect(). That frees {} of garbage.", size(collected));
            let cure = cure(RemedyKind::Collect, text, Some(collected), &[COLLECT]);
            return Some((garbage, Offer(Price::Nothing, collected, cure)));
        }
        let dropped = self.companions(holder, parts);
        // It is ranked by these bytes, or a small holder would get the credit for its companions'.
        let own = Some(freed(parts, &dropped)).filter(|&bytes| bytes > 0)?;
        let (bytes, (steps, cells)) =
            (freed(self.parts, &dropped) - collected, self.steps(holder, &dropped));
        let (gain, name, variables) = (size(bytes), owner.title(), self.variables(&dropped));
        let (kind, text) = match owner.kind {
            OwnerKind::Variable if is_mostly_graph(parts) => (
                RemedyKind::NoGrad,
                format!(
                    "If no backward pass is to come from {name}, {steps}. That frees {gain}. Under torch.no_grad() it would have had no graph."
                ),
            ),
            kind if kind.is_variable() => (
                RemedyKind::Release,
                format!("If you are done with {name}, {steps}. That frees {gain}."),
            ),
            OwnerKind::Output => (
                RemedyKind::Release,
                format!("The shell keeps results such as {name}. To free {gain}, {steps}."),
            ),
            _ => (
                RemedyKind::Release,
                format!(
                    "A traceback keeps the variables of the calls that failed. To free {gain}, {steps}."
                ),
            ),
        };
        let price = match variables.iter().map(|it| it.kind).max() {
            None => Price::Nothing,
            Some(OwnerKind::Variable) => Price::Results,
            Some(_) => Price::Model,
        };
        let cure = Cure { cells, ..cure(kind, text, Some(bytes), &[]) };
        Some((dropped, Offer(price, own, cure)))
    }
}

/// The bytes of `parts` that would go with these owners.
fn freed(parts: &[Part], dropped: &Dropped) -> u64 {
    let goes = |part: &&Part| {
        let owners = &part.claim.owners;
        !part.claim.is_pinned
            && !owners.is_empty()
            && owners.iter().all(|it| dropped.contains(&it.0))
    };
    bytes_of(parts.iter().filter(goes))
}

/// The advice of a search. It did not count what else has those blocks, so the gain is not known.
fn advice(holder: &Holder, bytes: u64) -> Offer {
    let Remedy { kind, text, .. } = of_holder(Some(holder), bytes);
    Offer(Price::Results, bytes, cure(kind, text, None, &[]))
}

/// The edits that shrink a variable's memory and keep the variable, or that explain why dropping it
/// will not do.
fn short_of_release(owner: &Owner, parts: &[Part], live: u64) -> Vec<Offer> {
    let of_role = |role| bytes_of(parts.iter().filter(|it| it.role == role));
    let (name, is_model, mut offers) = (&owner.name, owner.kind == OwnerKind::Model, Vec::new());
    let inner = main_finding(parts).filter(|it| leads_into(it, name));
    // Such variables are worth keeping. A library's advice is whole sentences.
    let inner = inner.filter(|it| {
        is_model || it.path.starts_with(CACHE_OF) || !it.advice.starts_with(char::is_lowercase)
    });
    offers.extend(inner.map(|it| advice(&it, bytes_of(parts))));
    if let Some(pin) = pin(parts) {
        let bytes = bytes_of(parts.iter().filter(|it| it.claim.is_pinned));
        let text = format!(
            "del {name} may leave {} on the card, which is also kept by {pin}. Drop that too.",
            size(bytes)
        );
        offers.push(Offer(Price::Model, bytes, cure(RemedyKind::Release, text, None, &[])));
    }
    let gradients = of_role(TensorRole::Gradients);
    if is_model && gradients > 0 {
        let code = format!("{name}.zero_grad()");
        let text = format!(
            "Unless an update is still to use the gradients, run {code}. That frees up to {}, until the next backward pass.",
            size(gradients)
        );
        let cells = Vec::from_iter(owner.place.is_empty().then_some(&*code));
        let cure = cure(RemedyKind::Release, text, Some(gradients), &cells);
        offers.push(Offer(Price::Results, gradients, cure));
    }
    let wide = bytes_of(parts.iter().filter(|it| it.group.is_wide));
    if is_model && gradients == 0 && 3 * wide > live {
        let text = format!(
            "If {name} is only for inference, {name}.to(torch.bfloat16) halves its {} of float32 weights. That changes its results.",
            size(wide)
        );
        offers.push(Offer(
            Price::Model,
            wide / 2,
            cure(RemedyKind::Weights, text, Some(wide / 2), &[]),
        ));
    }
    offers
}

/// The remedies for what is not live: other processes, the cache, and gaps.
fn beyond_tensors(memory: &Memory) -> Vec<Offer> {
    let mut offers = Vec::new();
    if let Some(outside) = memory.outside.filter(|_| memory.is_crowded) {
        let text = format!(
            "{} of the card is outside this allocator, in CUDA's context, other libraries or other processes. Look in nvidia-smi for other notebooks' kernels, and shut them down.",
            size(outside)
        );
        offers.push(Offer(Price::Results, outside, cure(RemedyKind::Outside, text, None, &[])));
    }
    if memory.cached >= MIN_FREE {
        let text = format!(
            "torch.cuda.empty_cache() gives about {} of cache back to the card. That only helps other processes and libraries: PyTorch reuses its cache.",
            size(memory.cached)
        );
        let code = "import torch; torch.cuda.empty_cache()";
        let cure = cure(RemedyKind::Release, text, Some(memory.cached), &[code]);
        offers.push(Offer(Price::Elsewhere, memory.cached, cure));
    }
    if memory.gaps >= MIN_FREE.max(memory.reserved / SUBSTANTIAL) {
        let text = format!(
            "{} is in gaps between live blocks, which only smaller tensors can use. Starting with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True may avoid them.",
            size(memory.gaps)
        );
        offers.push(Offer(
            Price::Elsewhere,
            memory.gaps,
            cure(RemedyKind::Setting, text, None, &[]),
        ));
    }
    offers
}

/// The best few remedies. `holders` has the same parts as `parts`, by holder.
pub(super) fn cures(
    memory: &Memory,
    heap: &Heap,
    parts: &[Part],
    holders: &[Vec<Part>],
) -> Vec<Cure> {
    let (device, mut seen) = (Device { heap, parts }, BTreeSet::new());
    // The host driver has no card, and `torch.cuda` does not reach its cache.
    let mut offers = memory.total.map(|_| beyond_tensors(memory)).unwrap_or_default();
    for held in holders {
        match held[0].key {
            Key::Owner(at) => {
                if heap.owners[at].kind.is_variable() {
                    offers.extend(short_of_release(&heap.owners[at], held, memory.live));
                }
                let release = device.release(at, held);
                offers.extend(
                    release.and_then(|(dropped, offer)| seen.insert(dropped).then_some(offer)),
                );
            }
            Key::Found(_) => {
                let found = held[0].found().filter(Holder::is_known);
                offers.extend(found.map(|it| advice(&it, bytes_of(held))));
            }
            Key::Workspace | Key::Unnamed => {}
        }
    }
    offers.retain(|it| it.1 > memory.reserved / WORTHWHILE);
    offers.sort_by_key(|&Offer(price, bytes, _)| {
        let is_small = bytes < memory.reserved / SUBSTANTIAL;
        (is_small, (!is_small).then_some(price), Reverse(bytes))
    });
    offers.into_iter().take(MAX_REMEDIES).map(|it| it.2).collect()
}
