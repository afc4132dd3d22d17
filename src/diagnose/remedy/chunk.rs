//! One operation whose tensors dominate the card: attention scores, logits, or any other line.

use super::libraries::Edit;
use super::scene::{Scene, at};
use super::{Class, Proposal, RemedyKind, shape_text};
use crate::diagnose::census::{Part, Stock, TensorRole};
use crate::track::{SiteId, Topic, Work};
use crate::units::size;

/// An operation dominates if its tensors are one part in this many of the demand.
const DOMINANT: u64 = 3;
/// Its tensors are those within this factor of the step's largest. A cast halves or doubles one.
const ALIKE: u64 = 4;
/// The largest must be one part in this many of the card. Scores may be smaller, as every layer has
/// its own.
const LARGE: u64 = 16;
const LARGE_FOR_SCORES: u64 = 128;
/// No one operation keeps more large tensors than this for a backward pass.
const MAX_TENSORS: u64 = 8;
/// A last dimension of this size or more is taken for a vocabulary.
const VOCABULARY: u64 = 24_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Attention,
    Logits,
    Other,
}

/// The shape of the largest tensor that a copy saw of a site, and its module.
fn seen<'a>(scene: &Scene<'a>, site: SiteId) -> Option<(&'a [u64], &'a str)> {
    let inventory = scene.inventory?;
    let of_site =
        inventory.tensors.iter().filter_map(|it| Some((it, inventory.groups.get(it.group)?)));
    let (tensor, group) =
        of_site.filter(|(_, group)| group.site == site.0).max_by_key(|it| it.0.bytes)?;
    Some((&tensor.shape, group.module.as_deref().unwrap_or_default()))
}

fn operation(scene: &Scene, stock: &Stock) -> Operation {
    let (shape, module) = seen(scene, stock.site).unwrap_or_default();
    let is_square = matches!(shape, [_, .., rows, columns] if rows == columns);
    // The tensor that was refused has no shape, but its layer has a width.
    let refused = scene.inventory.filter(|_| stock.site == scene.moment.asking.site);
    let width = match shape {
        [_, .., columns] if !is_square => *columns,
        _ => 0,
    };
    let width = width.max(refused.map_or(0, |it| it.layer_width));
    let names_attention = |name: &str| {
        ["attention", "attn", "softmax"].iter().any(|it| name.to_lowercase().contains(it))
    };
    let mut functions = scene.tracker.stacks().lines(stock.site).take(4);
    let in_attention = names_attention(module) || functions.any(|it| names_attention(&it.0.name));
    match stock.traits.topic {
        Some(Topic::Logits) => Operation::Logits,
        Some(Topic::Attention) if is_square || shape.is_empty() => Operation::Attention,
        _ if is_square && in_attention && !stock.traits.is_layer => Operation::Attention,
        _ if width >= VOCABULARY && stock.traits.is_layer => Operation::Logits,
        _ => Operation::Other,
    }
}

pub(super) fn propose(scene: &Scene) -> Vec<Proposal> {
    Vec::from_iter(dominant(scene))
}

fn dominant(scene: &Scene) -> Option<Proposal> {
    let moment = scene.moment;
    let is_passing = |it: &Part| {
        !it.is_old
            && matches!(it.role, TensorRole::Activations | TensorRole::Temporaries)
            && it.stock.traits.work != Work::Optimizer
    };
    let asking = Stock { largest: moment.request.max(moment.asking.largest), ..moment.asking };
    let passing = scene
        .parts
        .iter()
        .filter(|it| is_passing(it))
        .map(|it| Stock { largest: it.stock.largest.min(it.bytes), ..*it.stock });
    let mut stocks =
        Vec::from_iter(scene.request_scales().then_some(asking).into_iter().chain(passing));
    let most = stocks.iter().map(|it| it.largest).max()?;
    stocks.retain(|it| it.largest >= most / ALIKE);
    let has = |wanted| stocks.iter().any(|it| operation(scene, it) == wanted);
    let kind = [Operation::Attention, Operation::Logits]
        .into_iter()
        .find(|&it| has(it))
        .unwrap_or(Operation::Other);
    if kind != Operation::Other {
        // Layers can have results as large as the scores, and are no part of the operation.
        stocks.retain(|it| operation(scene, it) == kind || !it.traits.is_layer);
    }
    let is_part = |site: SiteId| stocks.iter().any(|it| it.site == site);
    let mut sites = scene.sites(|it| is_passing(it) && is_part(it.stock.site));
    if is_part(asking.site) {
        sites = scene.with_request(sites);
    }
    let bytes: u64 = sites.iter().map(|it| it.1.bytes).sum();
    let large = if kind == Operation::Attention { LARGE_FOR_SCORES } else { LARGE };
    if bytes < scene.demand() / DOMINANT || most < scene.card.room() / large {
        return None;
    }
    let is_recorded =
        scene.bytes(|it| it.role == TensorRole::Activations && is_part(it.stock.site)) > 0;
    let in_layers =
        scene.bytes(|it| is_passing(it) && is_part(it.stock.site) && it.stock.traits.is_layer);
    let lead = stocks.iter().filter(|it| it.traits.work != Work::Backward).max_by_key(|it| {
        (kind != Operation::Other && !it.traits.is_layer, it.largest, it.site == asking.site)
    })?;
    // Layers that keep large results for a backward pass have too large a batch, and so has a model
    // that keeps many.
    let blocks: u64 = sites.iter().map(|it| it.1.blocks).sum();
    let is_spread = 2 * in_layers > bytes || lead.traits.is_layer || blocks > MAX_TENSORS;
    if kind == Operation::Other && is_recorded && is_spread {
        return None;
    }

    let line = at(scene.line(lead.site));
    let shapes = stocks.iter().filter_map(|it| seen(scene, it.site)).map(|it| it.0);
    let shape = seen(scene, lead.site)
        .map(|it| it.0)
        .or(shapes.max_by_key(|it| it.iter().fold(1, |all: u64, &it| all.saturating_mul(it))));
    let shape = shape.map(|it| format!(" of shape {}", shape_text(it))).unwrap_or_default();
    let in_model = lead.traits.work == Work::Model;
    let (what, edit) = match kind {
        Operation::Attention => (
            "attention scores",
            scene.setting_at(Edit::Attention, lead.site).map_or(format!("Use F.scaled_dot_product_attention{line} with no dense mask, so that the scores are never stored"), Into::into),
        ),
        Operation::Logits if lead.grad_mode && scene.of_role(TensorRole::Activations) > 0 => (
            "logits and their copies",
            scene.setting(Edit::Loss).map_or(format!("Compute the logits and the loss{line} on slices of the tokens, each under torch.utils.checkpoint, or use a fused linear cross-entropy"), Into::into),
        ),
        Operation::Logits => {
            let fewer = if in_model && scene.setting(Edit::CapInput).is_some() { ", or pass logits_to_keep=1 if only the last is needed" } else { "" };
            ("logits and their copies", scene.setting(Edit::Logits).map_or(format!("Do the work{line} on slices of the tokens{fewer}"), Into::into))
        }
        Operation::Other => {
            let fit = scene.fit().filter(|it| in_model && it.batch > 1 && it.largest_batch > 0);
            let own = match fit {
                Some(fit) => format!(
                    "Split the {} rows of the input to the call{} into pieces of well under {}, as with .split()",
                    fit.batch, at(scene.calling_line(lead.site)), fit.largest_batch + 1
                ),
                None if is_recorded => format!("Do the work{line} in pieces, each under torch.utils.checkpoint, or in a form that needs no tensor this large"),
                None => format!("Do the work{line} in pieces or tiles, and keep only each piece's result"),
            };
            ("one operation's tensors", scene.setting(Edit::Pieces).map_or(own, Into::into))
        }
    };
    let is_kept =
        |it: &Part| matches!(it.role, TensorRole::Held | TensorRole::Inputs | TensorRole::Other);
    let rest = scene.bytes(|it| is_kept(it) || is_passing(it) && !is_part(it.stock.site));
    let class = match kind {
        _ if bytes < rest => Class::Size,
        Operation::Attention | Operation::Logits => Class::Fusable,
        Operation::Other => Class::Dominant,
    };
    let claim = format!("{} is needed for {what}{shape}.", size(bytes));
    let proposal = scene.freeing((RemedyKind::Chunk, class), claim, format!("{edit}."), sites);
    // The pieces need room too, and their size is the user's choice.
    let edit = format!("{} That spares most of {}.", proposal.edit, size(bytes));
    Some(Proposal {
        edit,
        enough: proposal.enough.filter(|it| !it),
        states_gain: false,
        ..proposal
    })
}
