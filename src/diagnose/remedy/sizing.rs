//! A job that is too large as it stands: its activations, its optimizer or its weights.

use super::libraries::{Edit, can_fuse};
use super::scene::{Scene, at, largest};
use super::{Class, Proposal, RemedyKind};
use crate::diagnose::census::{Model, Part, TensorRole, TensorRole::*};
use crate::diagnose::fit::{Bound, Fit};
use crate::diagnose::thresholds::SUBSTANTIAL;
use crate::track::{Topic, Work};
use crate::units::size;

/// Lowering the batch is the easiest edit, so the bytes that it concerns count this many times.
pub(super) const EASE: u64 = 3;
/// The first step is taken to leave this percentage of the card unusable to the second.
const SPARE: u64 = 10;

pub(super) fn propose(scene: &Scene) -> Vec<Proposal> {
    let all = [batch, long_graph, checkpointing, fused_update, smaller_state, idle_model, gathered];
    // There is always a proposal for the weights, so that every error gets at least one remedy.
    all.into_iter().filter_map(|propose| propose(scene)).chain([weights(scene)]).collect()
}

fn is_per_sample(part: &Part) -> bool {
    let is_passing = matches!(part.role, Temporaries | Inputs) && !part.is_old;
    part.role == Activations || is_passing && part.stock.traits.work != Work::Optimizer
}

/// A proposal that would save so many bytes in all. It is credible if that is a substantial part of
/// the job, and not known to be too little.
fn sized(
    scene: &Scene,
    kind: RemedyKind,
    claim: String,
    edit: String,
    roles: &[TensorRole],
    saved: u64,
) -> Proposal {
    let sites = scene.sites(|part| roles.contains(&part.role));
    let enough = scene.is_enough(saved).filter(|it| !it);
    let proposal = scene.freeing((kind, Class::Size), claim, edit, sites);
    let is_credible = enough.is_none() && saved >= scene.card.live / 100 * SUBSTANTIAL;
    Proposal { bytes: None, enough, is_credible, ..proposal }
}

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

fn batch(scene: &Scene) -> Option<Proposal> {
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
    let claim = per_sample_claim(scene, fit.as_ref().map(|it| it.batch));
    Some(Proposal {
        bytes: to.map(|(to, from)| scaling - scaling / from * to),
        enough,
        weight: scaling.saturating_mul(if fit.is_some() { EASE } else { 1 }),
        is_credible: enough != Some(false),
        ..scene.freeing((RemedyKind::Activations, Class::Size), claim, edit, sites)
    })
}

/// A graph that has been growing over the turns of a loop, for one backward pass after them.
fn long_graph(scene: &Scene) -> Option<Proposal> {
    let kept = scene.of_role(Activations);
    let earlier = scene.bytes(|it| it.role == Activations && it.is_old);
    let claim = format!("{} of the card is the activations of many turns of a loop.", size(kept));
    let edit = "Call backward() in each turn of the loop, where gradients add up by themselves. If the turns depend on each other, checkpoint groups of them with torch.utils.checkpoint, or lower the batch size.";
    let proposal = sized(scene, RemedyKind::Activations, claim, edit.into(), &[Activations], kept);
    (2 * earlier > kept)
        .then_some(Proposal { weight: scene.demand().saturating_mul(EASE), ..proposal })
}

fn checkpointing(scene: &Scene) -> Option<Proposal> {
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

/// An update that fails for its temporaries, though its state fits.
fn fused_update(scene: &Scene) -> Option<Proposal> {
    let (moment, optimizer) = (scene.moment, scene.optimizer());
    let is_updating = moment.asking.traits.work == Work::Optimizer
        && moment.asking.traits.topic == Some(Topic::Update);
    if !is_updating || optimizer.is_some_and(|it| it.fused == Some(true)) {
        return None;
    }
    let class = optimizer.map_or("the optimizer", |it| &it.class);
    let edit = match scene.setting(Edit::FusedOptimizer) {
        Some(setting) if class == "AdamW" => format!("{setting}."),
        _ if can_fuse(class) => format!("Pass fused=True to {class}, which updates in place."),
        _ if optimizer.is_some_and(|it| it.foreach == Some(false)) => return None,
        _ => format!("Pass foreach=False to {class}, so that it updates one parameter at a time."),
    };
    let sites = scene.with_request(
        scene.sites(|it| it.role == Temporaries && it.stock.traits.work == Work::Optimizer),
    );
    let claim =
        "The weights, gradients and optimizer state fit, and the update's temporaries do not."
            .into();
    let proposal = scene.freeing((RemedyKind::Optimizer, Class::Waste), claim, edit, sites);
    // The next step's passes must also fit, and they run beside the state that this one has made.
    let new_state =
        scene.bytes(|it| it.role == OptimizerState && !it.is_old) + scene.yet_to_come().1;
    let (room, stands) = (scene.card.room(), scene.standing_need() <= scene.card.room());
    let next = moment.peak_before_update.saturating_add(new_state);
    let goes_on = can_fuse(class) && (new_state == 0 || next <= room - room / 100 * SPARE);
    let enough = if stands && next <= room { goes_on.then_some(true) } else { Some(false) };
    Some(Proposal { enough, is_credible: enough != Some(false), ..proposal })
}

fn smaller_state(scene: &Scene) -> Option<Proposal> {
    let (now, to_come) = (scene.of_role(OptimizerState), scene.yet_to_come().1);
    let state = Some(now + to_come).filter(|&state| state >= scene.card.live / 10)?;
    let class = scene.optimizer().map_or("the optimizer", |it| &it.class);
    let how = scene.setting(Edit::SmallerOptimizer).map_or_else(
        || format!("Replace {class} by one with smaller state, such as torch.optim.Adafactor or an 8-bit one, or shard or offload its state"),
        Into::into,
    );
    let claim = match scene.standing_need() {
        need if need > scene.card.room() => format!(
            "The weights, gradients and {} of optimizer state need {} of {}, at any batch size.",
            size(state),
            size(need),
            size(scene.card.room())
        ),
        _ => format!("The optimizer's state takes {} of the card.", size(state)),
    };
    let edit = format!("{how}. That spares most of {}.", size(state));
    let roles: &[_] = if now > 0 { &[OptimizerState] } else { &[Parameters] };
    let proposal = sized(scene, RemedyKind::Optimizer, claim, edit, roles, state);
    let is_there = scene.is_enough(now) != Some(false) || scene.standing_need() > scene.card.room();
    Some(Proposal {
        bytes: Some(now),
        states_gain: false,
        weight: if is_there { state } else { now },
        ..proposal
    })
}

/// A second model that is on the card while another runs.
fn idle_model(scene: &Scene) -> Option<Proposal> {
    let inventory = scene.inventory?;
    let running = inventory.running_model()?;
    let Model { name, bytes, .. } = inventory.models.iter().find(|it| !it.is_running)?;
    let how = scene.setting(Edit::Offload).map_or_else(
        || format!("Move {name} to the CPU or del it while {} runs", running.name),
        Into::into,
    );
    let claim =
        format!("{} of the card is the weights of {name}, which is not running.", size(*bytes));
    let is_its = |it: &Part| it.role == Parameters && it.is_of(name);
    let proposal = scene.freeing(
        (RemedyKind::Weights, Class::Size),
        claim,
        format!("{how}."),
        scene.sites(is_its),
    );
    let enough = proposal.enough.filter(|it| !it);
    (*bytes >= scene.card.live / 10).then_some(Proposal { enough, weight: 2 * bytes, ..proposal })
}

/// Copies of parameters or gradients that a distributed wrapper keeps.
fn gathered(scene: &Scene) -> Option<Proposal> {
    let mut sites = scene.sites(|part| part.role == Communication);
    if scene.moment.asking.traits.topic == Some(Topic::Communication) {
        sites = scene.with_request(sites);
    }
    let bytes = Some(sites.iter().map(|it| it.1.bytes).sum())
        .filter(|&it: &u64| it >= scene.card.live / 10)?;
    let edit = format!("{}.", scene.setting_at(Edit::Gather, largest(&sites)?)?);
    let claim =
        format!("{} is needed for gathered parameters or buckets of gradients.", size(bytes));
    let proposal = scene.freeing((RemedyKind::Weights, Class::Size), claim, edit, sites);
    let enough = proposal.enough.filter(|it| !it);
    Some(Proposal { enough, weight: bytes.saturating_mul(EASE), ..proposal })
}

/// The weights themselves.
fn weights(scene: &Scene) -> Proposal {
    let model = scene.inventory.and_then(|it| {
        it.running_model().filter(|_| scene.asks_for_weights()).or(it.models.first())
    });
    let here = scene.of_role(Parameters);
    let asked = if scene.asks_for_weights() { scene.moment.request } else { 0 };
    let coming = model
        .filter(|_| asked > 0)
        .map_or(0, |it| it.bytes_anywhere.saturating_sub(it.bytes))
        .max(asked);
    let (gradients, state) = scene.yet_to_come();
    let training = scene.of_role(Gradients) + scene.of_role(OptimizerState) + gradients + state;
    let (all, room) = (here + coming, scene.card.room());
    let is_wide = model.is_none_or(|it| ["float32", "float64"].contains(&&*it.dtype));
    let halved = (all + training) / 2;
    let others = scene.card.live.saturating_sub(here);
    let narrows = is_wide
        && if asked > 0 {
            others + all / 2 <= room
        } else {
            scene.is_enough(halved + scene.bytes(is_per_sample) / 2) != Some(false)
        };
    let name = model.map_or("model", |it| &it.name);
    let (how, saved) = match () {
        () if narrows => {
            let narrow =
                if model.is_some_and(|it| it.dtype == "float64") { "float32" } else { "bfloat16" };
            let when = if model.is_some() { "" } else { "If they are float32, " };
            let own = format!(
                "{when}{} the weights before they go to the card, as in {name}.to(torch.{narrow}).cuda(), or build them in that dtype",
                if when.is_empty() { "Cast" } else { "cast" }
            );
            (
                scene.setting(Edit::NarrowWeights).map_or(own, Into::into),
                halved + scene.bytes(is_per_sample) / 2,
            )
        }
        () if training > 0 => {
            let fewer = scene.setting(Edit::TrainFewer).unwrap_or("freeze most of them");
            (format!("Shard the weights over more cards with FSDP, or {fewer}"), training + all / 2)
        }
        () => {
            let own =
                "Quantise the weights, offload some to the CPU, or shard them over more cards";
            (scene.setting(Edit::QuantisedWeights).unwrap_or(own).into(), all / 8 * 7)
        }
    };
    let dtype = model.map(|it| format!(" in {}", it.dtype)).unwrap_or_default();
    let claim = match () {
        () if asked > 0 && all > room => format!(
            "The weights alone need {}{}{dtype}, and the card has {}.",
            if coming > asked { "" } else { "over " },
            size(all),
            size(room)
        ),
        () if scene.standing_need() > room && training > 0 => {
            format!(
                "Training {} of weights{dtype} needs {} of {}, at any batch size.",
                size(all),
                size(scene.standing_need()),
                size(room)
            )
        }
        () => format!(
            "The weights take {}{dtype}, and leave too little of {}.",
            size(all),
            size(room)
        ),
    };
    let mut proposal =
        sized(scene, RemedyKind::Weights, claim, format!("{how}."), &[Parameters], saved);
    if asked > 0 {
        proposal.sites = scene.with_request(proposal.sites);
    }
    let is_credible = proposal.is_credible && all >= scene.card.live / 100 * SUBSTANTIAL;
    Proposal { bytes: narrows.then_some(here / 2), weight: all, is_credible, ..proposal }
}
