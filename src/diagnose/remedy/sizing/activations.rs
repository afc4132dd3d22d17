//! Edits to what grows with the batch: the batch itself, and what forward passes keep.

use super::{EASE, is_per_sample, sized};
use crate::diagnose::census::TensorRole::*;
use crate::diagnose::fit::{Bound, Fit};
use crate::diagnose::remedy::libraries::Edit;
use crate::diagnose::remedy::scene::{Scene, at, largest};
use crate::diagnose::remedy::{Class, Proposal, RemedyKind};
use crate::track::Work;
use crate::units::size;

/// The claim for memory that grows with the batch.
fn per_sample_claim(scene: &Scene, batch: Option<u64>) -> String {
    let batch = batch.map(|it| format!(" for a batch of {it}")).unwrap_or_default();
    match scene.of_role(Activations) {
        kept if 2 * kept > scene.bytes(is_per_sample) => {
            format!("{} of the card is activations{batch}.", size(kept))
        }
        _ => format!(
            "{} live{batch} and {} asked for do not fit in {}.",
            size(scene.card.live),
            size(scene.moment.request),
            size(scene.card.room())
        ),
    }
}

pub(super) fn batch(scene: &Scene) -> Option<Proposal> {
    let fit = scene.fit();
    if !scene.request_scales() && scene.bytes(is_per_sample) < scene.shortfall
        || fit.as_ref().is_some_and(|it| it.batch == 1)
    {
        return None;
    }
    let name = scene.setting(Edit::Batch).unwrap_or("the batch size");
    let keep = match scene.of_role(Activations) {
        0 => String::new(),
        _ => format!(
            ", {}",
            scene.setting(Edit::Accumulate).unwrap_or("and accumulate gradients to match")
        ),
    };
    let request = if scene.request_scales() { scene.moment.request } else { 0 };
    let scaling = scene.bytes(is_per_sample) + request;
    let stands = scene.standing_need() <= scene.card.room();
    let (edit, to, enough) = match fit {
        Some(Fit { largest_batch: 0, .. }) => return None,
        Some(Fit { batch, largest_batch, bound: Bound::Estimate, .. }) => (
            format!("Lower {name} from {batch} to {largest_batch}{keep}."),
            Some((largest_batch, batch)),
            Some(true),
        ),
        Some(Fit { batch, largest_batch: 1, .. }) => {
            (format!("Lower {name} from {batch} to 1{keep}."), None, (!stands).then_some(false))
        }
        Some(Fit { batch, largest_batch, .. }) => {
            let trial = 1 << (largest_batch / 4).max(1).ilog2();
            let edit = format!(
                "Lower {name} from {batch}{keep}. At most {largest_batch} can fit, and probably far fewer: run a few steps at {trial}, and the report will give the largest batch."
            );
            (edit, None, (!stands).then_some(false))
        }
        None => {
            let line = at(scene.line(scene.moment.asking.site));
            let edit =
                format!("Give the work{line} a smaller batch or input, or a narrower dtype.");
            (edit, None, scene.is_enough(scaling).filter(|it| !it))
        }
    };
    let mut sites = scene.sites(is_per_sample);
    if request > 0 {
        sites = scene.with_request(sites);
    }
    // A request from outside the model need have nothing to do with its batch.
    let unrelated = if scene.moment.asking.traits.work == Work::Plain { request } else { 0 };
    let of_batch = if fit.is_some() { scaling - unrelated } else { 0 };
    let claim = per_sample_claim(scene, fit.as_ref().map(|it| it.batch));
    Some(Proposal {
        bytes: to.map(|(to, from)| scaling - scaling / from * to),
        enough,
        weight: scaling.saturating_add(of_batch.saturating_mul(EASE - 1)),
        is_credible: enough != Some(false),
        ..scene.freeing((RemedyKind::Activations, Class::Size), claim, edit, sites)
    })
}

/// A graph that has been growing over the turns of a loop, for one backward pass after them.
pub(super) fn long_graph(scene: &Scene) -> Option<Proposal> {
    let kept = scene.of_role(Activations);
    let earlier = scene.bytes(|it| it.role == Activations && it.is_old);
    let claim = format!("{} of the card is the activations of many turns of a loop.", size(kept));
    let edit = "Call backward() in each turn of the loop, where gradients add up by themselves. If the turns depend on each other, checkpoint groups of them with torch.utils.checkpoint, or lower the batch size.";
    let proposal = sized(scene, RemedyKind::Activations, claim, edit.into(), &[Activations], kept);
    (2 * earlier > kept)
        .then_some(Proposal { weight: scene.demand().saturating_mul(EASE), ..proposal })
}

pub(super) fn checkpointing(scene: &Scene) -> Option<Proposal> {
    let kept = Some(scene.of_role(Activations)).filter(|&kept| kept >= scene.card.live / 10)?;
    let models = scene.inventory.map_or(&[][..], |it| &it.models);
    let is_on = models.iter().any(|it| it.checkpoints || it.checkpoints_in_vain)
        || scene.moment.stocks.iter().any(|it| it.traits.is_recomputed);
    let batch = scene.moment.input.map(|it| it.batch());
    let own = || {
        let sites = scene.sites(|part| part.role == Activations);
        let line = at(largest(&sites).and_then(|site| scene.calling_line(site)));
        format!("Call the blocks of the model{line} through torch.utils.checkpoint")
    };
    let edit = match (is_on, batch) {
        (true, Some(1)) => {
            "Shorten or shrink the input: the batch is 1, and checkpointing is already on.".into()
        }
        (true, _) => return None,
        (false, _) => format!(
            "{}, so that most of {} of activations is recomputed and not kept.",
            scene.setting(Edit::Checkpoint).map_or_else(own, Into::into),
            size(kept)
        ),
    };
    let claim = per_sample_claim(scene, batch);
    let mut proposal = sized(
        scene,
        RemedyKind::Activations,
        claim,
        edit,
        &[Activations],
        kept + scene.moment.request,
    );
    if scene.standing_need() > scene.card.room() {
        (proposal.enough, proposal.is_credible) = (Some(false), false);
    }
    Some(Proposal { weight: kept.saturating_mul(EASE - 1), ..proposal })
}
