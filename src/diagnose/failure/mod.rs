//! The record of a failed request: the evidence at that moment, and what a copy of the job saw.

mod findings;
mod rescuing;

pub use rescuing::RescueAction;

use super::card::CardLedger;
use super::causes::{Cause, Evidence, rank};
use super::census::{self, Inventory, TensorRole};
use super::finding::{Finding, Kind, Share, Verdict};
use super::leaks::Leak;
use super::moment::Moment;
use super::remedy::{Remedy, RemedyKind};
use super::stack::Stack;
use super::sums::{self, Room};
use super::survey::Survey;
use super::{fragments, leaks, spike};
use crate::pool::{Pool, Refusal};
use crate::thresholds::{
    LOST_WITH_PAGES, MIN_STEPS_TO_FILL, ROOM_TO_FINISH_A_PASS, ROOM_TO_GO_ON, SUBSTANTIAL,
};
use crate::track::{SiteId, Tracker, Work};
use crate::units::size;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// A site is worth a search for its holder if it has one part in this many of the live bytes.
const WORTH_A_SEARCH: u64 = 200;
/// How many of the largest sites are searched whatever their size.
const LARGEST_SUSPECTS: usize = 12;
/// How many lines the live bytes are listed by.
const LIVE_LINES: Room = Room { by_layer: 24, by_line: 16 };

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
    /// The largest parts of `card.live`, with the sites of one line added up.
    pub live_by_site: Vec<Share>,
    /// The sites that were leaking. A stored report does not have them.
    #[serde(skip)]
    pub leaks: Vec<Leak>,
    /// The sites that seemed to leak, until an inventory showed them to be in one forward pass.
    #[serde(skip)]
    in_one_pass: Vec<SiteId>,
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
    /// The furthest that `rescue:True` would have gone for it, in a job that has rescue off.
    #[serde(skip)]
    pub(crate) would_help: Option<RescueAction>,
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
        let available = card.room().saturating_add(card.spilled()).saturating_sub(card.reserved());
        let wanted =
            if refusal.block_size > available { refusal.block_size } else { refusal.segment_size };
        let shortfall = (wanted + card.spilled()).saturating_sub(available).max(1);
        let mut leaks = leaks::leaks_over(MIN_STEPS_TO_FILL, tracker);
        // Growth that has since been freed takes no room.
        leaks.retain(|leak| !leak.is_given_back(tracker.ledger()));
        // The next in a series of ever larger blocks is a part of that leak, and no spike.
        let enlarged = leaks::enlargement(site, refusal.block_size, tracker);
        let next = enlarged.map_or(0, |_| refusal.block_size);
        if leaks.iter().all(|leak| leak.site != site) {
            leaks.splice(..0, enlarged);
        }
        let request = (site, refusal.block_size);
        let leaking = leaks.iter().map(|leak| leak.site).collect();
        let moment = Moment::new(pool, tracker, &card, request, leaking);
        let (excess, spike) = spike::spike(tracker, request, &moment.leaking).unzip();
        let own_pool = pool.free_bytes().filter(|it| it.0.is_some() && it.0 == refusal.pool);
        let leaked = leaks
            .iter()
            .map(|leak| leak.standing(tracker.ledger()))
            .fold(next, u64::saturating_add);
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
            least: moment.need.map_or(card.live / 100 * SUBSTANTIAL, |_| 0),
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
            live_by_site: sums::shares(live.collect(), LIVE_LINES, tracker),
            shortfall,
            stack,
            causes,
            card,
            leaks,
            in_one_pass: Vec::new(),
            evidence,
            moment: Some(Arc::new(moment)),
            inventory: None,
            would_help: None,
        }
    }

    /// What a copy of the job saw at this error.
    pub(crate) fn inventory(&self) -> Option<&Arc<Inventory>> {
        self.inventory.as_ref()
    }

    /// Keeps what a copy saw, which comes again with each of the copy's answers. It can show that
    /// what looked like a leak is one long forward pass, such as an unrolled recurrence: a graph
    /// that has grown with no training step, and has one ahead.
    pub(crate) fn set_inventory(&mut self, mut inventory: Arc<Inventory>) {
        let seen = inventory.clone();
        // A sum of losses has not yet joined the graph of the turn that is under way, so it is only
        // held.
        let is_in_graph = |group: &census::Group| {
            let is_kept = seen.keepers.iter().flat_map(|it| &it.sites).any(|it| it.0 == group.site);
            group.role == Some(TensorRole::Activations)
                || group.role == Some(TensorRole::Held) && !is_kept
        };
        let is_one_pass = |leak: &mut Leak| {
            let groups = seen.groups.iter().filter(|it| it.site == leak.site.0);
            leak.rise.first.time.train_steps == leak.rise.last.time.train_steps
                && groups.max_by_key(|it| it.bytes).is_some_and(is_in_graph)
        };
        if let Some(moment) =
            self.moment.as_mut().filter(|_| seen.comes_before("backward", "train"))
        {
            for leak in self.leaks.extract_if(.., is_one_pass) {
                let moment = Arc::make_mut(moment);
                moment.leaking.retain(|&site| site != leak.site);
                (moment.need, moment.fitted, self.evidence.outgrows_gaps) = (None, None, true);
                self.evidence.leaked = self.evidence.leaked.saturating_sub(leak.rise.bytes());
                self.evidence.least = self.card.live / 100 * SUBSTANTIAL;
                self.in_one_pass.push(leak.site);
            }
            self.causes = rank(&self.evidence);
            self.verdict = self.causes[0].kind;
        }
        for site in &self.in_one_pass {
            let groups = Arc::make_mut(&mut inventory).groups.iter_mut();
            for group in groups.filter(|it| it.site == site.0 && is_in_graph(it)) {
                group.role = Some(TensorRole::Activations);
            }
        }
        self.inventory = Some(inventory);
    }

    /// The sites whose holders are worth a search, best first: the two that pin the most if
    /// fragmentation is blamed, the four largest, up to eight leaks, then the other large ones.
    pub fn suspects(&self) -> Vec<SiteId> {
        let mut sites: Vec<_> = self.pins().collect();
        let stocks = self.moment.iter().flat_map(|it| &it.stocks);
        let mut stocks = Vec::from_iter(stocks.filter(|it| it.held.bytes > 0));
        stocks.sort_by_key(|it| (std::cmp::Reverse(it.held.bytes), it.site));
        let worthy = stocks.partition_point(|it| it.held.bytes >= self.card.live / WORTH_A_SEARCH);
        let large = stocks.iter().take(worthy.max(LARGEST_SUSPECTS)).map(|it| it.site);
        let leaks = self.leaks.iter().map(|leak| leak.site).take(8);
        for site in large.clone().take(4).chain(leaks).chain(large) {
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
