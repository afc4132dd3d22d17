//! The record of a failed request: the evidence at that moment, and the finding behind its verdict.

use super::card::CardLedger;
use super::causes::{Cause, Evidence, rank};
use super::finding::{Finding, HolderKind, Holders, Kind, Share, Verdict};
use super::leaks::Leak;
use super::stack::Stack;
use super::survey::Survey;
use super::thresholds::MIN_STEPS_TO_FILL;
use super::{fragments, leaks, spike};
use crate::pool::{Pool, Refusal};
use crate::track::{Amount, SiteId, Tracker};
use crate::units::size;
use serde::{Deserialize, Serialize};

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
    /// The finding behind the verdict that `evidence` gives, unless that is a leak.
    #[serde(skip)]
    reason: Option<Finding>,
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
        // Cached memory had only to cover the block; a new segment can be larger than that.
        let available = card.room().saturating_sub(card.reserved());
        let shortfall = refusal.block_size.saturating_sub(available).max(1);
        let leaks = leaks::leaks_over(MIN_STEPS_TO_FILL, tracker);
        let (excess, spike) = spike::spike(tracker, (site, refusal.block_size)).unzip();
        let evidence = Evidence {
            shortfall,
            live: card.live,
            leaked: leaks.iter().map(|leak| leak.rise.bytes()).sum(),
            held_by_leaks: leaks.iter().filter(|_| starts_late).map(|it| it.rise.last.bytes).sum(),
            spike: excess.unwrap_or(0),
            cached: card.cached,
            cached_elsewhere: card.cached - card.cached_on(refusal.stream),
            pending: card.pending,
            outside: if card.is_crowded() { card.outside } else { 0 },
            ..Evidence::default()
        };
        let (causes, stack) = (rank(&evidence), Stack::of(site, tracker));
        let live = |asked| live_finding(tracker, site, asked);
        let reason = match causes[0].kind {
            // These findings depend on holders, so they are made when they are asked for.
            Verdict::Leak | Verdict::Garbage | Verdict::Healthy => None,
            Verdict::Spike => spike,
            Verdict::Fragmentation => {
                let gaps = survey.gaps(pool, card.cached);
                Some(fragments::fragmentation(pool, tracker, refusal, shortfall, &card, gaps))
            }
            Verdict::StreamCache => Some(fragments::stream_cache(pool, tracker, refusal.stream)),
            Verdict::Pending => Some(fragments::pending(pool, tracker)),
            Verdict::Outside => Some(outside(&card, tracker)),
            Verdict::Capacity => {
                Some(capacity(live(refusal.block_size), &card, refusal, evidence.leaked))
            }
        };
        let located = |it: Finding| {
            if it.sites.is_empty() { Finding { stack: stack.clone(), ..it } } else { it }
        };
        Self {
            verdict: causes[0].kind,
            step: tracker.clock().now().steps + 1,
            time: None,
            requested: refusal.block_size,
            reason: reason.map(located),
            live_by_site: live(0).sites,
            shortfall,
            stack,
            causes,
            card,
            leaks,
            evidence,
        }
    }

    /// The finding behind the verdict, followed by any leaks that the verdict does not blame.
    pub fn findings(&self, tracker: &Tracker, holders: &Holders) -> Vec<Finding> {
        self.with_holders(tracker, holders).1
    }

    /// Ranks the causes again in the light of `holders`, and returns the updated error with its
    /// findings. Holders are found only after the error, and can show that the memory was garbage.
    pub fn with_holders(&self, tracker: &Tracker, holders: &Holders) -> (Self, Vec<Finding>) {
        let mut findings = leaks::leak_findings(&self.leaks, tracker, holders, None);
        // If a leak is blamed, the one that gained the most bytes leads, and not the fastest.
        if self.reason.is_none() {
            findings.sort_by_key(|it| std::cmp::Reverse(it.growth.as_ref().map(|it| it.bytes)));
        }
        let garbage = self.garbage(tracker, holders);
        let leak_is_garbage = findings.first().is_some_and(|it| it.verdict() == Verdict::Garbage);
        let causes = rank(&Evidence { garbage: garbage.bytes, leak_is_garbage, ..self.evidence });
        let verdict = causes[0].kind;
        if let Some(reason) = &self.reason {
            let reason = if verdict == Verdict::Garbage { garbage } else { reason.clone() };
            let holder = reason.sites.first().and_then(|top| holders.get(&top.site));
            let holder = holder.filter(|_| names_holder(verdict)).cloned();
            findings.insert(0, Finding { holder, ..reason });
        }
        (Self { verdict, causes, ..self.clone() }, findings)
    }

    /// A finding about those of `live_by_site` that only reference cycles hold. It may be empty.
    fn garbage(&self, tracker: &Tracker, holders: &Holders) -> Finding {
        let cycle =
            |share: &Share| holders.get(&share.site).filter(|it| it.kind == HolderKind::Cycle);
        let shares = self.live_by_site.iter().filter(|share| cycle(share).is_some());
        let sites = shares.map(|it| (it.site, Amount { bytes: it.bytes, blocks: it.blocks }));
        let finding = Finding::about(Kind::Problem(Verdict::Garbage), sites.collect(), tracker);
        let bytes = size(finding.bytes);
        Finding {
            summary: format!("{bytes} is unreachable, and only waits for Python's collector."),
            advice: finding.sites.first().and_then(cycle).map_or("", |it| &it.advice).into(),
            ..finding
        }
    }

    /// The sites whose holders are worth a search, best first: the two that pin the most if
    /// fragmentation is blamed, the four largest, up to eight leaks, then the other large ones.
    pub fn suspects(&self) -> Vec<SiteId> {
        let pins = self.reason.iter().filter(|it| it.verdict() == Verdict::Fragmentation);
        let mut sites: Vec<_> = pins.flat_map(|it| &it.sites).take(2).map(|it| it.site).collect();
        let live = self.live_by_site.iter().map(|share| share.site);
        for site in
            live.clone().take(4).chain(self.leaks.iter().map(|leak| leak.site).take(8)).chain(live)
        {
            if !sites.contains(&site) {
                sites.push(site);
            }
        }
        sites
    }
}

/// Whether it helps to know what holds the blocks that this verdict blames.
fn names_holder(verdict: Verdict) -> bool {
    use Verdict::*;
    match verdict {
        Leak | Garbage | Capacity | Fragmentation => true,
        Spike | Outside | StreamCache | Pending | Healthy => false,
    }
}

/// A finding that lists what each site would hold if `asking` had been given `asked` more bytes.
fn live_finding(tracker: &Tracker, asking: SiteId, asked: u64) -> Finding {
    let held = tracker.ledger().site(asking).map(|site| site.live.all).unwrap_or_default();
    let wanted = Amount { bytes: held.bytes + asked, blocks: held.blocks + u64::from(asked > 0) };
    let sites = tracker.ledger().sites().map(|(id, site)| (id, site.live.all));
    let sites = sites.filter(|&(id, _)| id != asking).chain([(asking, wanted)]);
    let sites = sites.filter(|(_, amount)| amount.blocks > 0).collect();
    Finding::about(Kind::Problem(Verdict::Capacity), sites, tracker)
}

/// Adds the summary and advice for a job that does not fit to the result of [`live_finding`].
fn capacity(live: Finding, card: &CardLedger, refusal: &Refusal, leaked: u64) -> Finding {
    let growth = match leaked {
        0 => "Nothing was growing.".into(),
        bytes => format!("A leak of {} is too small to be the cause.", size(bytes)),
    };
    let graphs = match card.graph_pools {
        0 => String::new(),
        bytes => format!(", {} kept for CUDA graphs", size(bytes)),
    };
    Finding {
        summary: format!(
            "{} live{graphs} and {} asked for do not fit in {}. {growth}",
            size(card.live),
            size(refusal.block_size),
            size(card.room()),
        ),
        advice: "Use a smaller batch or input, mixed precision or activation checkpointing. Neither max_split_size_mb nor expandable_segments would help.".into(),
        ..live
    }
}

/// The finding for a card that others fill. It names the largest other process, if one is known.
fn outside(card: &CardLedger, tracker: &Tracker) -> Finding {
    let largest = card.other_processes.iter().max_by_key(|process| process.bytes);
    let largest_note =
        largest.map(|process| format!(" Process {} holds {}.", process.pid, size(process.bytes)));
    Finding {
        summary: format!("{} of the card's {} is not this allocator's.{}", size(card.outside), size(card.total), largest_note.unwrap_or_default()),
        advice: "Look for other processes on this card with nvidia-smi, and for libraries in this one that allocate for themselves. No allocator setting would help.".into(),
        bytes: card.outside,
        ..Finding::about(Kind::Problem(Verdict::Outside), Vec::new(), tracker)
    }
}
