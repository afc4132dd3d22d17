//! Memory that a name keeps for no use: variables that are not read again, exceptions, what an
//! earlier step left, and spent gradients.

use super::libraries::{self, Edit};
use super::scene::{Scene, at, largest};
use super::{Class, Proposal, Remedy, RemedyKind, capitalised};
use crate::diagnose::census::{Keeper, KeeperKind, Model, Part, TensorRole};
use crate::diagnose::finding::{Growth, Holder, HolderKind};
use crate::track::{Amount, SiteId, Topic, Tracker, Work};
use crate::units::size;

const WASTE: (RemedyKind, Class) = (RemedyKind::Release, Class::Waste);
/// What holds less than one part in this many of the live bytes is not worth a remedy.
const WORTHWHILE: u64 = 50;
/// This many results of one line in one step are being kept, not used.
const PILE: u64 = 3;
/// The fix for blocks whose holder has not been searched for.
const UNSEARCHED: &str = "Something keeps these tensors. Keep numbers (.item()) instead, or let go of them once they are used";

pub(super) fn propose(scene: &Scene) -> Vec<Proposal> {
    let keepers = scene.inventory.iter().flat_map(|it| &it.keepers);
    let mut all = Vec::from_iter(keepers.map(|keeper| of_keeper(scene, keeper)));
    let taken = Vec::from_iter(all.iter().flat_map(|it| &it.sites).map(|it| it.0));
    all.extend(
        of_holders(scene, &taken)
            .into_iter()
            .chain(spent_gradients(scene))
            .chain(earlier_model(scene)),
    );
    all.retain(|it| it.weight >= scene.card.live / WORTHWHILE);
    all
}

/// Whether most of these bytes were read from a file.
fn is_loaded(scene: &Scene, sites: &[(SiteId, Amount)]) -> bool {
    largest(sites)
        .is_some_and(|it| scene.tracker.stacks().traits(it).topic == Some(Topic::Checkpoint))
}

fn of_keeper(scene: &Scene, keeper: &Keeper) -> Proposal {
    let is_known = |site: u32| scene.moment.stocks.iter().any(|it| it.site.0 == site);
    let sites = keeper.sites.iter().filter(|it| is_known(it.0));
    let sites = Vec::from_iter(
        sites.map(|&(site, bytes, blocks)| (SiteId(site), Amount { bytes, blocks })),
    );
    let bytes = size(crate::units::total(sites.iter().map(|it| it.1.bytes)));
    let (names, place) = (keeper.names.join(", "), &keeper.place);
    let collect = if keeper.in_cycle { ", then call gc.collect()" } else { "" };
    let here = scene.calling_line(scene.moment.asking.site).unwrap_or("this point".into());
    let found = largest(&sites).and_then(|site| scene.holders.get(&site));
    let found = found.filter(|it| {
        it.kind == HolderKind::Traceback && keeper.kind == KeeperKind::Exception && names.is_empty()
    });
    let (kind, path, claim, edit) = match keeper.kind {
        KeeperKind::Variables | KeeperKind::CellVariables => {
            let (they, them) = if keeper.names.len() == 1 { ("it is", "it") } else { ("they are", "them") };
            let (kind, graph) = match keeper.through_graph {
                true => (HolderKind::Autograd, "the autograd graph of "),
                false => (HolderKind::Python, ""),
            };
            let (reader, edit) = match keeper.kind {
                KeeperKind::CellVariables => (
                    "this cell does not read again",
                    format!("If no later cell needs {them}, run del {names}{collect}."),
                ),
                _ if is_loaded(scene, &sites) => (
                    "the job does not read again",
                    format!("Add del {names} once {they} loaded{collect}, or load with map_location=\"cpu\"."),
                ),
                _ if keeper.is_reassigned => (
                    "the job replaces without reading it again",
                    format!("Add del {names} once {they} used{collect}: the old value lives on until the next has been made."),
                ),
                _ => (
                    "the job does not read again",
                    format!("Add del {names} once {they} used, before {here}{collect}."),
                ),
            };
            let claim = format!("{bytes} of the card is kept by {names}, which {reader}.");
            (kind, format!("{graph}{names}, {place}"), claim, edit)
        }
        KeeperKind::Handler => (
            HolderKind::Traceback,
            "the traceback of the exception that is being handled".into(),
            format!("{bytes} of the card is kept by the frames of an attempt that has failed."),
            format!("Try again after the except block, not inside it{collect}: the exception keeps the failed attempt's variables until then."),
        ),
        KeeperKind::Shell => (
            HolderKind::Traceback,
            "the traceback of sys.last_value, the last exception that the shell showed".into(),
            format!("{bytes} of the card is kept by the traceback of an earlier cell."),
            "After a cell fails or is interrupted, replace sys.last_traceback by running 1 / 0 in a cell of its own, and then call gc.collect().".into(),
        ),
        KeeperKind::Exception => {
            let name = keeper.names.first().map(|it| it.trim_end_matches("[...]"));
            let name = name.or(found.and_then(name_of)).unwrap_or_default();
            let within = if name.is_empty() { String::new() } else { format!(" in {name}") };
            let path = match keeper.names.is_empty() {
                true => format!("the traceback of an exception from {place}"),
                false => format!("the traceback of {name}, {place}"),
            };
            (
                HolderKind::Traceback,
                path,
                format!("{bytes} of the card is kept by the traceback of a stored exception."),
                format!("Keep str(error){within} in place of the exception, or call traceback.clear_frames(error.__traceback__){collect}."),
            )
        }
    };
    let holder = found.cloned().or(Some(Holder { kind, path, advice: String::new() }));
    Proposal { holder, ..scene.freeing(WASTE, claim, edit, sites) }
}

/// A holder's name in the job's code. An object that no variable has is only described.
fn name_of(holder: &Holder) -> Option<&str> {
    subject_of(holder).filter(|it| !it.starts_with("a ") && !it.starts_with("an "))
}

/// The first words of a holder's path, if they stand for one live object.
fn subject_of(holder: &Holder) -> Option<&str> {
    let first = holder.path.split(", ").next()?;
    match holder.kind {
        HolderKind::Python => Some(first),
        HolderKind::Autograd => first.strip_prefix("the autograd graph of "),
        HolderKind::Traceback => first.strip_prefix("the traceback of "),
        HolderKind::Cycle | HolderKind::Unknown => None,
    }
}

/// The remedy for blocks that pile up under `holder`.
pub(crate) fn of_holder(holder: Option<&Holder>, bytes: u64) -> Remedy {
    let advice = holder.map_or(UNSEARCHED, |it| &it.advice).trim_end_matches('.');
    let kind = match holder.map(|it| it.kind) {
        Some(HolderKind::Cycle) => RemedyKind::Collect,
        Some(HolderKind::Autograd) => RemedyKind::NoGrad,
        _ => RemedyKind::Release,
    };
    let cycle = holder.and_then(|it| it.path.strip_prefix("a reference cycle through "));
    let text =
        match (holder.and_then(name_of), cycle.and_then(|it| it.split(", unreachable").next())) {
            (_, Some(member)) => format!("{}. It goes through {member}.", capitalised(advice)),
            // A library's advice is whole sentences, and names its own settings.
            (Some(name), _) if advice.starts_with(char::is_lowercase) => {
                format!("For {name}, {advice}.")
            }
            _ => format!("{}.", capitalised(advice)),
        };
    Remedy::new(kind, text, Some(bytes))
}

/// The remedy for a leak that `site` leads. Where no holder is known, the stack can still show that
/// a library is enlarging a buffer of its own. Blocks that pile up could be kept by anyone.
pub(crate) fn of_leak(
    holder: Option<&Holder>,
    growth: &Growth,
    site: SiteId,
    tracker: &Tracker,
) -> Remedy {
    let functions = || tracker.stacks().lines(site).map(|it| it.0);
    let goes_by_stack = !holder.is_some_and(Holder::is_known) && growth.blocks_per_step == 0.0;
    match goes_by_stack.then(|| libraries::setting(Edit::StopGrowth, functions, "")).flatten() {
        Some(fix) => Remedy::new(RemedyKind::Release, format!("{fix}."), Some(growth.bytes)),
        None => of_holder(holder, growth.bytes),
    }
}

/// Why some blocks may be more than the job needs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Excess {
    /// Earlier steps have left them, or a file was read into them.
    Stale,
    /// The job set them up, and keeps them on the card throughout.
    Data,
    /// One line has made many in this step, and all are still there.
    Pile,
}

impl Excess {
    fn of(part: &Part) -> Option<Self> {
        let is_loose = part.group.is_some_and(|it| it.role.is_none() && !it.is_in_use);
        match part.role {
            TensorRole::Held => Some(Self::Stale),
            TensorRole::Other if part.stock.traits.topic == Some(Topic::Checkpoint) => {
                Some(Self::Stale)
            }
            TensorRole::Inputs | TensorRole::Other
                if part.is_old || is_loose && part.stock.steps == 0 =>
            {
                Some(Self::Data)
            }
            TensorRole::Temporaries if is_loose && part.stock.held.blocks >= PILE => {
                Some(Self::Pile)
            }
            _ => None,
        }
    }
}

/// One proposal for each holder of such blocks, leaving out the sites in `taken` and those that
/// leak.
fn of_holders(scene: &Scene, taken: &[SiteId]) -> Vec<Proposal> {
    let key = |part: &Part| {
        let site = part.stock.site;
        let excess = Excess::of(part)
            .filter(|_| !taken.contains(&site) && !scene.moment.leaking.contains(&site))?;
        let holder = scene.holders.get(&site);
        // Garbage has a remedy of its own.
        holder
            .is_none_or(|it| it.kind != HolderKind::Cycle)
            .then(|| (excess, holder.filter(|it| subject_of(it).is_some())))
    };
    let mut keys = Vec::new();
    for each in scene.parts.iter().filter_map(key) {
        keys.extend((!keys.contains(&each)).then_some(each));
    }
    keys.into_iter()
        .map(|it| of_excess(scene, it.0, it.1, scene.sites(|part| key(part) == Some(it))))
        .collect()
}

/// Nothing shows that the job will not read such blocks again, so the edit is never sure to be
/// enough.
fn of_excess(
    scene: &Scene,
    excess: Excess,
    holder: Option<&Holder>,
    sites: Vec<(SiteId, Amount)>,
) -> Proposal {
    // While a file is still being read, only the reader has its tensors.
    let is_loading =
        is_loaded(scene, &sites) && scene.moment.asking.traits.topic == Some(Topic::Checkpoint);
    let holder = holder.filter(|_| !is_loading);
    let bytes = size(sites.iter().map(|it| it.1.bytes).sum());
    let line = at(largest(&sites).and_then(|site| scene.line(site)));
    let name = holder.and_then(name_of);
    let them = name.map_or(format!("what is made{line}"), Into::into);
    let Remedy { kind, text, .. } = of_holder(holder, 0);
    let has_own_fix = kind == RemedyKind::NoGrad
        || holder.is_some_and(|it| !it.advice.starts_with(char::is_lowercase));
    let (what, edit) = match excess {
        _ if is_loading => (
            "was read from a file",
            format!("Load the file{line} with map_location=\"cpu\", and copy from there."),
        ),
        _ if is_loaded(scene, &sites) => (
            "was read from a file",
            format!(
                "Load the file{line} with map_location=\"cpu\", or drop {them} once it is used."
            ),
        ),
        Excess::Data => (
            "is data that the job has set up",
            format!(
                "Drop {them} once it is used, or keep it in host memory and move only the part that each step needs."
            ),
        ),
        Excess::Stale if has_own_fix => ("is from earlier steps", text),
        Excess::Stale => (
            "is from earlier steps",
            format!(
                "Unless it is needed later, drop {them} before the next step; otherwise keep it in host memory."
            ),
        ),
        Excess::Pile if has_own_fix => ("is results that have piled up", text),
        Excess::Pile => (
            "is results that have piled up",
            format!(
                "Unless all are needed on the card at once, do not keep the results{line}{}. Drop each, move it to host memory, or keep less of it.",
                name.map(|it| format!(" in {it}")).unwrap_or_default()
            ),
        ),
    };
    let keeper = name.map(|name| format!(", and {name} keeps it")).unwrap_or_default();
    let is_waste = holder.is_some() && excess != Excess::Data || is_loaded(scene, &sites);
    let class = if is_waste { Class::Waste } else { Class::Size };
    let proposal =
        scene.freeing((kind, class), format!("{bytes} of the card {what}{keeper}."), edit, sites);
    Proposal {
        enough: proposal.enough.filter(|enough| !enough),
        holder: holder.cloned(),
        ..proposal
    }
}

/// A model that has been trained or run, beside a successor from the same line.
fn earlier_model(scene: &Scene) -> Option<Proposal> {
    let inventory = scene.inventory?;
    let line = |site: u32| {
        scene.moment.stocks.iter().find(|it| it.site.0 == site).map(|it| it.traits.own_line)
    };
    let is_succeeded = |old: &&Model| {
        let is_being_made = scene.asks_for_weights()
            && old.site.and_then(line) == Some(scene.moment.asking.traits.own_line);
        let has_successor = inventory
            .running_model()
            .is_some_and(|new| new.site == old.site && new.name != old.name);
        old.is_old && !old.is_running && (is_being_made || has_successor)
    };
    let name = &inventory.models.iter().find(is_succeeded)?.name;
    let sites =
        scene.sites(|part| part.is_of(name) && part.is_old && part.role != TensorRole::Held);
    let found = largest(&sites).and_then(|site| scene.holders.get(&site));
    if found.is_some_and(|it| it.kind == HolderKind::Cycle) {
        return None;
    }
    let name = found.and_then(name_of).unwrap_or(name).trim_end_matches("[...]");
    let bytes = size(sites.iter().map(|it| it.1.bytes).sum());
    let claim =
        format!("{bytes} of the card is an earlier model from the same line, and {name} keeps it.");
    let edit = format!(
        "Before the next model is made, move the one in {name} to the CPU or drop it, together with its optimizer."
    );
    let proposal = scene.freeing(WASTE, claim, edit, sites);
    let holder = Holder { kind: HolderKind::Python, path: name.into(), advice: String::new() };
    Some(Proposal {
        enough: proposal.enough.filter(|it| !it),
        holder: found.cloned().or(Some(holder)),
        ..proposal
    })
}

/// Gradients that an update has used. The code shows that if it clears them before it next needs
/// them. It is also likely wherever no pass is under way that could add to them.
fn spent_gradients(scene: &Scene) -> Option<Proposal> {
    let (inventory, optimizer) = (scene.inventory?, scene.optimizer()?);
    let is_sure = inventory.comes_before("zero_grad", "backward")
        && inventory.comes_before("zero_grad", "step");
    let is_needed =
        inventory.comes_before("backward", "train") || inventory.comes_before("step", "train");
    let in_update = matches!(scene.moment.asking.traits.work, Work::Backward | Work::Optimizer);
    if in_update || is_needed && !is_sure || optimizer.gradients == 0 {
        return None;
    }
    let sites = scene.sites(|part| part.role == TensorRole::Gradients);
    let (bytes, name) = (
        size(sites.iter().map(|it| it.1.bytes).sum()),
        optimizer.name.as_deref().unwrap_or("optimizer"),
    );
    let claim = format!("{bytes} of the card is gradients that are left from the last update.");
    let edit =
        format!("Call {name}.zero_grad() right after {name}.step(), and leave set_to_none on.");
    let proposal = scene.freeing(WASTE, claim, edit, sites);
    // They come back in the next backward pass, so this cannot help a job that then has no room.
    let enough = proposal.enough.filter(|&enough| is_sure || !enough);
    let comes_back = is_needed && scene.standing_need() > scene.card.room();
    let is_training = is_needed && scene.of_role(TensorRole::Activations) > 0;
    let enough = if comes_back { Some(false) } else { enough.filter(|&it| !it || !is_training) };
    Some(Proposal { enough, is_credible: proposal.is_credible && !comes_back, ..proposal })
}
