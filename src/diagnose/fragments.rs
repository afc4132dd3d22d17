//! Findings about memory that the pool holds and cannot use: gaps beside live blocks, the caches of
//! other streams, and pending blocks.

use super::card::CardLedger;
use super::finding::{Finding, Kind, Verdict};
use super::survey::{Gapped, Gaps};
use super::thresholds::NEARLY_FULL;
use crate::pool::{BlockView, Pool, Refusal};
use crate::track::{Amount, SiteId, Tracker};
use crate::units::{MIB, count, size};
use rustc_hash::{FxHashMap, FxHashSet};

/// Adds the blocks up by site.
fn by_site(blocks: impl Iterator<Item = BlockView>) -> Vec<(SiteId, Amount)> {
    let mut sites = FxHashMap::<SiteId, Amount>::default();
    for block in blocks {
        *sites.entry(SiteId(block.tag.site)).or_default() +=
            Amount { bytes: block.size, blocks: 1 };
    }
    sites.into_iter().collect()
}

/// The finding for free bytes of the shared cache that would have covered the request, had they
/// been in one piece. A site's bytes are the gaps that its blocks pin.
pub(super) fn fragmentation(
    pool: &Pool,
    tracker: &Tracker,
    refusal: &Refusal,
    shortfall: u64,
    card: &CardLedger,
    gaps: &Gaps,
) -> Finding {
    let Gaps { segments, pins, free } = gaps;
    let pins = pins.iter().map(|(&site, &amount)| (site, amount)).collect();
    let finding = Finding::about(Kind::Problem(Verdict::Fragmentation), pins, tracker);
    let fullness = 100 * card.live / card.room().max(1);
    let cure = if fullness >= NEARLY_FULL {
        format!(
            "Live tensors already take {fullness}% of the card, so the job may not fit even without gaps: use a smaller batch or input."
        )
    } else {
        "Allocate these blocks before the large temporary ones, or free them first.".into()
    };
    let largest = segments.iter().map(|segment| segment.largest).max().unwrap_or(0);
    Finding {
        summary: format!(
            "{} was asked for. {} is free in pieces of at most {}, in {} pinned by {}.",
            size(refusal.block_size),
            size(*free),
            size(largest),
            count(segments.len() as u64, "segment"),
            count(finding.blocks, "live block"),
        ),
        advice: format!("{cure} {}", settings_advice(segments, pool, shortfall)),
        ..finding
    }
}

/// Says whether `max_split_size_mb` or `expandable_segments` would have freed `shortfall` bytes,
/// going by the gaps in `segments`.
fn settings_advice(segments: &[Gapped], pool: &Pool, shortfall: u64) -> String {
    if pool.policy().paged && pool.has_pages() {
        return "The gaps share their pages with live blocks, so no setting would help.".into();
    }
    // Segments at or above the setting would not have been split, at the cost of about one shared
    // segment for the blocks that now sit in them.
    let spared = |setting: u64| -> u64 {
        let pinned = segments.iter().filter(|segment| segment.size >= setting);
        pinned.map(|segment| segment.free.saturating_sub(pool.policy().large_segment)).sum()
    };
    let mut settings = (5..24)
        .rev()
        .map(|power| MIB << power)
        .filter(|&setting| setting < pool.policy().max_split_size);
    let split = match settings.find(|&setting| spared(setting) >= shortfall) {
        Some(setting) => {
            format!("max_split_size_mb:{} would have kept enough whole.", setting / MIB)
        }
        None => "max_split_size_mb would not help.".into(),
    };
    let expand = if segments.iter().map(|it| it.whole_pages).sum::<u64>() >= shortfall {
        "expandable_segments:True would free enough pages."
    } else {
        "The gaps are too small for expandable_segments to help."
    };
    format!("{split} {expand}")
}

/// The finding for free bytes of the shared cache that only streams other than `stream` may use.
pub(super) fn stream_cache(pool: &Pool, tracker: &Tracker, stream: u64) -> Finding {
    let stranded = || pool.cached_blocks().filter(|&(on, _)| on != stream);
    let streams: FxHashSet<_> = stranded().map(|(on, _)| on).collect();
    let sites = by_site(stranded().map(|(_, block)| block));
    let finding = Finding::about(Kind::Problem(Verdict::StreamCache), sites, tracker);
    Finding {
        summary: format!("{} of cache sits idle on {}, and no other stream can use it.", size(finding.bytes), count(streams.len() as u64, "other stream")),
        advice: "Each stream has a cache of its own. Create streams once and reuse them, and keep long-lived tensors on the main stream.".into(),
        ..finding
    }
}

/// Findings for a job that did not fail, but has over a quarter of its room idle in the caches of
/// side streams, or pending.
pub fn stranded(pool: &Pool, tracker: &Tracker, card: &CardLedger) -> Vec<Finding> {
    let is_much = |bytes: u64| bytes > card.room() / 4;
    let mut findings = Vec::new();
    // One or two side streams with large caches are a design; more are an accident.
    if let [main, _, _, _, ..] = card.cached_by_stream[..]
        && is_much(card.cached - main.bytes)
    {
        findings.push(stream_cache(pool, tracker, main.stream));
    }
    let was_pending = tracker.timeline().last().is_some_and(|row| is_much(row.usage.pending));
    if was_pending && is_much(card.pending) {
        findings.push(pending(pool, tracker));
    }
    findings
}

/// The finding for freed blocks that wait for other streams.
pub(super) fn pending(pool: &Pool, tracker: &Tracker) -> Finding {
    let sites = by_site(pool.pending_blocks());
    let finding = Finding::about(Kind::Problem(Verdict::Pending), sites, tracker);
    Finding {
        summary: format!("{} in {} is freed, but waits for other streams because of record_stream.", size(finding.bytes), count(finding.blocks, "block")),
        advice: "Order the streams with wait_stream or events before freeing, in place of record_stream. During a graph capture such blocks are never reused.".into(),
        ..finding
    }
}
