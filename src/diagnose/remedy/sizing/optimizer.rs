//! Edits to the optimizer: its temporaries and its state.

use super::sized;
use crate::diagnose::census::TensorRole::*;
use crate::diagnose::remedy::libraries::{Edit, can_fuse};
use crate::diagnose::remedy::scene::Scene;
use crate::diagnose::remedy::{Class, Proposal, RemedyKind};
use crate::track::{Topic, Work};
use crate::units::size;

/// The first step is taken to leave this percentage of the card unusable to the second.
const SPARE: u64 = 10;

/// An update that fails for its temporaries, though its state fits.
pub(super) fn fused_update(scene: &Scene) -> Option<Proposal> {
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

pub(super) fn smaller_state(scene: &Scene) -> Option<Proposal> {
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
