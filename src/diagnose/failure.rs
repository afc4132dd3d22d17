//! The record of a failed request: the evidence at that moment, and the finding behind its verdict.

use super::card::CardLedger;
use super::causes::{Cause, Evidence, rank};
use super::census::{self, Census, Inventory, TensorRole};
use super::finding::{Finding, HolderKind, Holders, Kind, Share, Verdict};
use super::fit::Fit;
use super::leaks::Leak;
use super::remedy::{self, Class, Moment, Proposal, Remedy, RemedyKind, Scene};
use super::stack::Stack;
use super::survey::Survey;
use super::thresholds::{
    LOST_WITH_PAGES, MIN_STEPS_TO_FILL, ROOM_TO_FINISH_A_PASS, ROOM_TO_GO_ON, SUBSTANTIAL,
};
use super::{fragments, leaks, spike};
use crate::pool::{Pool, Refusal};
use crate::track::{SiteId, Tracker, Work};
use crate::units::size;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// A site is worth a search for its holder if it has one part in this many of the live bytes.
const WORTH_A_SEARCH: u64 = 200;

/// An out-of-memory error, with what the card held when it came.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// The kind of the first of `causes`.
    pub verdict: Verdict,
    /// The step that the error interrupted, counted from 1.
    pub step: u64,
    /// Seconds since 1970, if a running job met the error.
    #[serde(default)]
    pub time: Option<f64>,
    /// The size of the block that was asked for.
    pub requested: u64,
    /// How many more bytes of room the request needed.
    pub shortfall: u64,
    /// The code that made the request.
    pub stack: Stack,
    /// The verdict first, then what else took room, largest first.
    pub causes: Vec<Cause>,
    /// Where the card's bytes were.
    pub card: CardLedger,
    /// The largest parts of `card.live`.
    pub live_by_site: Vec<Share>,
    /// The sites that were leaking. A stored report does not have them.
    #[serde(skip)]
    pub leaks: Vec<Leak>,
    /// The figures at the error, before any search for holders.
    #[serde(skip)]
    evidence: Evidence,
    /// The finding behind the verdict that `evidence` gives, unless that is a leak or capacity.
    #[serde(skip)]
    reason: Option<Finding>,
    /// What each site held. A stored report does not have it.
    #[serde(skip)]
    moment: Option<Arc<Moment>>,
    /// What a copy of the job saw at this error.
    #[serde(skip)]
    inventory: Option<Arc<Inventory>>,
}

impl Failure {
    /// Diagnoses a request from `site`. `starts_late` says that the tracker missed the job's start.
    pub fn new(
        pool: &Pool,
        card: CardLedger,
        tracker: &Tracker,
        refusal: &Refusal,
        site: SiteId,
        starts_late: bool,
    ) -> Self {
        Self::surveyed(pool, card, tracker, refusal, site, starts_late, &mut Survey::default())
    }

    /// As [`Self::new`], with a survey that may be that of an earlier error.
    pub(crate) fn surveyed(
        pool: &Pool,
        card: CardLedger,
        tracker: &Tracker,
        refusal: &Refusal,
        site: SiteId,
        starts_late: bool,
        survey: &mut Survey,
    ) -> Self {
        // Cached memory had only to cover the block. Where even the card had room for that, it was
        // the block's segment that did not fit.
        let available = card.room().saturating_sub(card.reserved());
        let wanted =
            if refusal.block_size > available { refusal.block_size } else { refusal.segment_size };
        let shortfall = wanted.saturating_sub(available).max(1);
        let mut leaks = leaks::leaks_over(MIN_STEPS_TO_FILL, tracker);
        // Growth that has since been freed takes no room.
        leaks.retain(|leak| 2 * leak.standing(tracker.ledger()) >= leak.rise.bytes());
        let request = (site, refusal.block_size);
        let leaking = leaks.iter().map(|leak| leak.site).collect();
        let moment = Moment::new(pool, tracker, &card, request, leaking);
        let (excess, spike) = spike::spike(tracker, request).unzip();
        let own_pool = pool.free_bytes().filter(|it| it.0.is_some() && it.0 == refusal.pool);
        let leaked = leaks.iter().map(|leak| leak.standing(tracker.ledger())).sum();
        let evidence = Evidence {
            shortfall,
            live: card.live,
            leaked,
            held_by_leaks: leaks.iter().filter(|_| starts_late).map(|it| it.rise.last.bytes).sum(),
            spike: excess.unwrap_or(0),
            cached: card.cached,
            cached_elsewhere: card.cached - card.cached_on(refusal.stream),
            in_pools: card.graph_pools.saturating_sub(own_pool.map(|it| it.2).sum()),
            // A large leak would soon fill whatever room the gaps left.
            outgrows_gaps: outgrows_gaps(&moment, &card)
                || leaked >= shortfall.max(card.live / 100 * SUBSTANTIAL),
            pending: card.pending,
            outside: if card.is_crowded() { card.outside } else { 0 },
            ..Evidence::default()
        };
        let (causes, stack) = (rank(&evidence), Stack::of(site, tracker));
        let reason = match causes[0].kind {
            // These findings depend on searches, so they are made when they are asked for.
            Verdict::Leak | Verdict::Garbage | Verdict::Capacity | Verdict::Healthy => None,
            Verdict::Spike => spike,
            Verdict::Fragmentation if causes[0].bytes == evidence.in_pools => {
                Some(fragments::idle_pools(pool, tracker, refusal))
            }
            Verdict::Fragmentation => {
                let (asked, gaps) =
                    ((refusal.block_size, shortfall), survey.gaps(pool, card.cached));
                // Sizes that are still rising may go on doing so, and then nothing can be promised.
                let usual = tracker.ledger().site(site).and_then(|it| it.largest_before());
                let need =
                    moment.need.filter(|_| usual >= Some(refusal.block_size) && leaks.is_empty());
                Some(fragments::fragmentation(pool, tracker, asked, (need, card.room()), gaps))
            }
            Verdict::StreamCache => Some(fragments::stream_cache(pool, tracker, refusal.stream)),
            Verdict::Pending => Some(fragments::pending(pool, tracker)),
            Verdict::Outside => Some(outside(&card, tracker)),
        };
        let live = moment.stocks.iter().filter(|it| it.held.bytes > 0).map(|it| (it.site, it.held));
        Self {
            verdict: causes[0].kind,
            step: tracker.clock().now().steps + 1,
            time: None,
            requested: refusal.block_size,
            reason,
            live_by_site: Finding::about(Kind::Survivor, live.collect(), tracker).sites,
            shortfall,
            stack,
            causes,
            card,
            leaks,
            evidence,
            moment: Some(Arc::new(moment)),
            inventory: None,
        }
    }

    /// What a copy of the job saw at this error.
    pub(crate) fn inventory(&self) -> Option<&Arc<Inventory>> {
        self.inventory.as_ref()
    }

    /// Keeps what a copy saw. It can show that what looked like a leak is one long forward pass,
    /// such as an unrolled recurrence: a graph that has grown with no training step, and has one
    /// ahead.
    pub(crate) fn set_inventory(&mut self, inventory: Arc<Inventory>) {
        let is_in_graph = |site: SiteId| {
            let largest =
                inventory.groups.iter().filter(|it| it.site == site.0).max_by_key(|it| it.bytes);
            largest.is_some_and(|it| it.role == Some(TensorRole::Activations))
        };
        let is_one_pass = |leak: &mut Leak| {
            leak.rise.first.time.train_steps == leak.rise.last.time.train_steps
                && is_in_graph(leak.site)
        };
        if let Some(moment) =
            self.moment.as_mut().filter(|_| inventory.comes_before("backward", "train"))
        {
            for leak in self.leaks.extract_if(.., is_one_pass) {
                let moment = Arc::make_mut(moment);
                moment.leaking.retain(|&site| site != leak.site);
                (moment.need, moment.fitted, self.evidence.outgrows_gaps) = (None, None, true);
                self.evidence.leaked = self.evidence.leaked.saturating_sub(leak.rise.bytes());
            }
            self.causes = rank(&self.evidence);
            self.verdict = self.causes[0].kind;
        }
        self.inventory = Some(inventory);
    }

    /// The finding behind the verdict, followed by any leaks that the verdict does not blame.
    pub fn findings(&self, tracker: &Tracker, holders: &Holders) -> Vec<Finding> {
        self.with_holders(tracker, holders).1
    }

    /// Ranks the causes again in the light of `holders`, and returns the updated error with its
    /// findings. Holders are found only after the error, and can show that the memory was garbage.
    pub fn with_holders(&self, tracker: &Tracker, holders: &Holders) -> (Self, Vec<Finding>) {
        let mut findings = leaks::leak_findings(&self.leaks, tracker, holders, None);
        let blames_a_leak = self.verdict == Verdict::Leak;
        // If a leak is blamed, the one that gained the most bytes leads, and not the fastest.
        if blames_a_leak {
            findings.sort_by_key(|it| std::cmp::Reverse(it.growth.as_ref().map(|it| it.bytes)));
        }
        let garbage = self.garbage(tracker, holders);
        let leak_is_garbage = findings.first().is_some_and(|it| it.verdict() == Verdict::Garbage);
        let scene = self.scene(tracker, holders);
        let proposals = scene.as_ref().map(remedy::propose).unwrap_or_default();
        let waste = proposals.iter().filter(|it| it.is_credible && it.class == Class::Waste);
        let wasted = waste.map(|it| it.weight).max().unwrap_or(0);
        let causes =
            rank(&Evidence { garbage: garbage.bytes, leak_is_garbage, wasted, ..self.evidence });
        let verdict = causes[0].kind;
        if let Some(scene) = scene {
            let blamed = match () {
                () if blames_a_leak && !findings.is_empty() => Some(findings.remove(0)),
                () if verdict == Verdict::Garbage => Some(garbage),
                () => self.reason.clone().filter(|it| it.verdict() == verdict),
            };
            findings.insert(0, self.leading(&scene, verdict, blamed, proposals));
        }
        (Self { verdict, causes, ..self.clone() }, findings)
    }

    fn scene<'a>(&'a self, tracker: &'a Tracker, holders: &'a Holders) -> Option<Scene<'a>> {
        let (moment, inventory) = (self.moment.as_deref()?, self.inventory.as_deref());
        let spike = self.reason.as_ref().filter(|it| it.verdict() == Verdict::Spike);
        let mut parts = census::parts(&moment.stocks, inventory, moment.steps, &moment.leaking);
        let is_garbage = |site| holders.get(&site).is_some_and(|it| it.kind == HolderKind::Cycle);
        parts
            .iter_mut()
            .filter(|it| is_garbage(it.stock.site))
            .for_each(|it| it.role = TensorRole::Held);
        Some(Scene {
            moment,
            card: &self.card,
            shortfall: self.shortfall,
            parts,
            inventory,
            holders,
            tracker,
            spike: spike.map(|it| (it, self.evidence.spike)),
        })
    }

    /// The finding behind the verdict, with its remedies. It is about the bytes that the first of
    /// them frees: those of `blamed`, the verdict's own finding, unless a better remedy concerns
    /// others.
    fn leading(
        &self,
        scene: &Scene,
        verdict: Verdict,
        blamed: Option<Finding>,
        mut proposals: Vec<Proposal>,
    ) -> Finding {
        // A smaller job would only put off the end of one that keeps growing.
        if verdict == Verdict::Leak || verdict == Verdict::Garbage {
            let kind = blamed.as_ref().and_then(|it| it.remedies.first()).map(|it| it.kind);
            proposals.retain(|it| {
                it.class == Class::Waste
                    && (Some(it.kind) != kind || it.weight > self.card.live / 4)
            });
        }
        let own = blamed.iter().filter(|_| verdict != Verdict::Spike).flat_map(|it| &it.remedies);
        let own = own.enumerate().map(|(at, remedy)| scene.blamed(remedy, at));
        let mut proposals = remedy::rank(own.chain(proposals).collect());
        let covers_request =
            self.card.cached >= self.shortfall && self.card.cached >= self.card.live / 20;
        // People try a setting first, so it is worth saying that one is unlikely to do.
        if verdict == Verdict::Capacity
            && covers_request
            && proposals.get(2).is_none_or(|it| !it.is_credible)
        {
            proposals.truncate(2);
            proposals.push(scene.gaps());
        }
        let remedies = proposals.iter().map(|it| it.remedy(self.shortfall)).collect();
        let Proposal { class, claim, sites, holder, .. } = proposals[0].clone();
        let finding = match blamed {
            Some(blamed) if class == Class::Blamed || class == Class::Outlier => blamed,
            blamed => Finding {
                summary: blamed
                    .as_ref()
                    .map_or(claim.clone(), |it| format!("{} {claim}", it.summary)),
                outlier: blamed.and_then(|it| it.outlier),
                holder,
                ..Finding::by_line(Kind::Problem(verdict), sites, scene.tracker)
            },
        };
        let found = finding.sites.first().and_then(|top| scene.holders.get(&top.site));
        let found =
            found.filter(|it| names_holder(verdict) && (it.is_known() || self.inventory.is_none()));
        let stack = if finding.sites.is_empty() { self.stack.clone() } else { finding.stack };
        Finding { holder: finding.holder.or(found.cloned()), stack, ..finding }
            .with_remedies(remedies)
    }

    /// The census at the error, and the batch that would fit. `None` for a stored error.
    pub(crate) fn census(
        &self,
        tracker: &Tracker,
        holders: &Holders,
    ) -> Option<(Census, Option<Fit>)> {
        let scene = self.scene(tracker, holders)?;
        let census = Census::of(&scene.parts, scene.inventory, tracker);
        Some((Census { at_error: true, ..census }, scene.fit()))
    }

    /// A finding about the sites that only reference cycles hold. It may be empty.
    fn garbage(&self, tracker: &Tracker, holders: &Holders) -> Finding {
        let cycle = |site: SiteId| holders.get(&site).filter(|it| it.kind == HolderKind::Cycle);
        let stocks = self.moment.iter().flat_map(|it| &it.stocks);
        let sites = stocks.filter(|it| cycle(it.site).is_some()).map(|it| (it.site, it.held));
        let finding = Finding::about(Kind::Problem(Verdict::Garbage), sites.collect(), tracker);
        let holder = finding.sites.first().and_then(|top| cycle(top.site));
        let (bytes, remedy) = (size(finding.bytes), remedy::of_holder(holder, finding.bytes));
        let summary = format!("{bytes} is unreachable, and only waits for Python's collector.");
        Finding { summary, ..finding }.with_remedies(vec![remedy])
    }

    /// The sites whose holders are worth a search, best first: the two that pin the most if
    /// fragmentation is blamed, the four largest, up to eight leaks, then the other large ones.
    pub fn suspects(&self) -> Vec<SiteId> {
        let mut sites: Vec<_> = self.pins().collect();
        let stocks = self.moment.iter().flat_map(|it| &it.stocks);
        let mut large =
            Vec::from_iter(stocks.filter(|it| it.held.bytes >= self.card.live / WORTH_A_SEARCH));
        large.sort_by_key(|it| std::cmp::Reverse(it.held.bytes));
        let live = self.live_by_site.iter().map(|share| share.site);
        let leaks = self.leaks.iter().map(|leak| leak.site).take(8);
        for site in
            live.clone().take(4).chain(leaks).chain(live).chain(large.iter().map(|it| it.site))
        {
            if !sites.contains(&site) {
                sites.push(site);
            }
        }
        sites
    }

    fn pins(&self) -> impl Iterator<Item = SiteId> {
        let pins = self.reason.iter().filter(|it| it.verdict() == Verdict::Fragmentation);
        pins.flat_map(|it| &it.sites).take(2).map(|it| it.site)
    }

    /// Whether the inventory leaves nothing to learn from the holder of `site`. A search for blocks
    /// that no variable has must visit the whole heap, so it is worth avoiding.
    pub(crate) fn explains(&self, site: SiteId) -> bool {
        let Some(inventory) = &self.inventory else { return false };
        let groups = || inventory.groups.iter().filter(|it| it.site == site.0);
        // A stored exception that has no name may be garbage.
        let is_named =
            |it: &&census::Keeper| it.kind != census::KeeperKind::Exception || !it.names.is_empty();
        let is_kept = inventory
            .keepers
            .iter()
            .filter(is_named)
            .flat_map(|it| &it.sites)
            .any(|it| it.0 == site.0);
        let is_open =
            |it: &&census::Group| !(it.is_in_use || is_kept && it.role == Some(TensorRole::Held));
        let open: u64 = groups().filter(is_open).map(|it| it.bytes).sum();
        open < (self.card.live / WORTH_A_SEARCH).max(1)
            && self.leaks.iter().all(|leak| leak.site != site)
            && self.pins().all(|pin| pin != site)
    }
}

/// Whether the step would probably fail even with no gaps.
fn outgrows_gaps(moment: &Moment, card: &CardLedger) -> bool {
    let in_a_pass = !matches!(moment.asking.traits.work, Work::Plain | Work::Loader)
        || moment.stocks.iter().any(|it| {
            it.traits.work == Work::Model && it.steps == 0 && it.young() > card.live / 10
        });
    let spare = if in_a_pass { ROOM_TO_FINISH_A_PASS } else { ROOM_TO_GO_ON };
    let room = card.room();
    moment.need.map_or(card.live + moment.request > room - room / 100 * spare, |need| {
        need > room - room / 100 * LOST_WITH_PAGES
    })
}

/// Whether it helps to know what holds the blocks that this verdict blames.
fn names_holder(verdict: Verdict) -> bool {
    use Verdict::*;
    match verdict {
        Leak | Garbage | Capacity | Fragmentation => true,
        Spike | Outside | StreamCache | Pending | Healthy => false,
    }
}

/// The finding for a card that others fill. It names the largest other process, if one is known.
fn outside(card: &CardLedger, tracker: &Tracker) -> Finding {
    let largest = card.other_processes.iter().max_by_key(|process| process.bytes);
    let note = largest.map(|it| format!(" Process {} holds {}.", it.pid, size(it.bytes)));
    let text = match largest.filter(|it| 2 * it.bytes > card.outside) {
        Some(it) => format!("Stop process {}, or choose another card with CUDA_VISIBLE_DEVICES.", it.pid),
        None => "Look for other processes on this card with nvidia-smi, and limit libraries in this one that allocate for themselves, such as JAX, TensorFlow or CuPy.".into(),
    };
    let remedy =
        Remedy::new(RemedyKind::Outside, text, largest.map(|it| it.bytes).or(Some(card.outside)));
    Finding {
        summary: format!(
            "{} of the card's {} is not this allocator's.{}",
            size(card.outside),
            size(card.total),
            note.unwrap_or_default()
        ),
        bytes: card.outside,
        ..Finding::about(Kind::Problem(Verdict::Outside), Vec::new(), tracker)
    }
    .with_remedies(vec![remedy])
}
