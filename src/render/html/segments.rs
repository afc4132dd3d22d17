//! The page's map of segments, and the lines of code whose blocks pin their free bytes.

use super::detail::first;
use super::markup::{Html, exact, for_script, html};
use super::parts::{Page, missing};
use crate::diagnose::{MappedSegment, SegmentMap, Stretch};
use crate::render::facts::{NO_STACK, sites::Sites};
use crate::report::DeviceReport;
use crate::units::{count, grouped, size, total};
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::cmp::Reverse;

/// How many owners the legend lists, which is as many as the style sheet has colours for.
const LISTED_OWNERS: usize = 6;
/// The most stretches (runs of neighbouring blocks) that are drawn for one segment.
const MAX_STRETCHES: usize = 64;

/// The code that a block is attributed to. Sites that share the user's line are one owner.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Owner {
    /// An index into the lines of the table of sites.
    Line(u32),
    NoStack,
    /// The sites that the report's table does not list.
    Unlisted,
}

impl Owner {
    fn of(stretch: &Stretch, sites: &Sites) -> Self {
        let site = stretch.site.and_then(|at| sites.all.get(at as usize));
        site.map_or(Self::Unlisted, |site| site.own.map_or(Self::NoStack, Self::Line))
    }

    fn name(self, sites: &Sites) -> String {
        match self {
            Self::Line(at) => for_script(&sites.line(at).to_string()),
            Self::NoStack => NO_STACK.into(),
            Self::Unlisted => "smaller sites".into(),
        }
    }
}

/// A stretch's live and pending bytes.
fn used(stretch: &Stretch) -> u64 {
    stretch.bytes.saturating_sub(stretch.free)
}

/// Each owner's pinned and live bytes, most pinned first. As in a finding of fragmentation, a
/// segment's gaps are charged to its blocks by their size.
fn owners(segments: &[MappedSegment], sites: &Sites) -> Vec<(Owner, [u64; 2])> {
    let mut owners = FxHashMap::<Owner, [u64; 2]>::default();
    for segment in segments {
        let (gaps, all) = (segment.pinned(), total(segment.stretches.iter().map(used)));
        for stretch in segment.stretches.iter().filter(|stretch| used(stretch) > 0) {
            let share = u128::from(gaps) * u128::from(used(stretch)) / u128::from(all);
            let [pins, live] = owners.entry(Owner::of(stretch, sites)).or_default();
            (*pins, *live) = (total([*pins, share as u64]), total([*live, used(stretch)]));
        }
    }
    let mut owners: Vec<_> = owners.into_iter().collect();
    owners.sort_by_key(|&(owner, bytes)| (Reverse(bytes), owner));
    owners
}

/// One segment, as `assets/segments.js` reads it.
#[derive(Serialize)]
struct Segment {
    about: String,
    bytes: u64,
    pinned: u64,
    /// For each stretch: its bytes, free bytes, pending bytes, blocks and the index of its owner.
    stretches: Vec<[u64; 5]>,
}

fn describe(segment: &MappedSegment) -> String {
    let private = if segment.private { ", in a private pool" } else { "" };
    let paged = if segment.paged { ", in pages" } else { "" };
    format!("at {:#x} on stream {:#x}{private}{paged}", segment.address, segment.stream)
}

/// The sentences above the map: when it was made, how much was pinned and what it leaves out.
fn summary(map: &SegmentMap, steps: u64) -> String {
    let moment = match map.at_error {
        true => "At the error".into(),
        false if steps == 0 || map.step == 0 => "At the end".into(),
        false => format!("After step {}", grouped(map.step)),
    };
    let pinning = map.segments.iter().map(MappedSegment::pinned).filter(|&bytes| bytes > 0);
    let pins = match pinning.clone().count() as u64 {
        0 => "no block pinned any free memory".into(),
        segments => format!(
            "live blocks pinned {} of free memory in {}",
            size(total(pinning)),
            count(segments, "segment")
        ),
    };
    let omitted = (map.omitted_segments > 0).then(|| {
        let segments = count(map.omitted_segments, "more segment");
        format!(
            " That leaves out {segments} of {} in all, which pin less.",
            size(map.omitted_bytes)
        )
    });
    format!("{moment}, {pins}.{}", omitted.unwrap_or_default())
}

/// The map of a device's segments with its legend of owners, or the reason why there is none.
pub fn section(page: Page, device: &DeviceReport, sites: &Sites) -> Html {
    let Some(map) = &device.table.map else {
        return missing("This report has no map of the segments.");
    };
    if map.segments.is_empty() {
        return missing("No segment was reserved when the map was made.");
    }
    let owners = owners(&map.segments, sites);
    let mut named: Vec<_> = owners.iter().take(LISTED_OWNERS).map(|&(owner, _)| owner).collect();
    let mut places: FxHashMap<_, _> = named.iter().copied().zip(0..).collect();
    let (shown, note) = first(&map.segments, page.detail.most(256), "segments");
    let mut stretch = |stretch: &Stretch| {
        let place = (used(stretch) > 0).then(|| {
            *places.entry(Owner::of(stretch, sites)).or_insert_with_key(|&owner| {
                named.push(owner);
                named.len() as u64 - 1
            })
        });
        let free = stretch.free.min(stretch.bytes);
        [stretch.bytes, free, stretch.pending, stretch.blocks, place.unwrap_or(0)].map(exact)
    };
    let segment = |segment: &MappedSegment| Segment {
        about: describe(segment),
        bytes: exact(segment.bytes),
        pinned: exact(segment.pinned()),
        stretches: segment.stretches.iter().take(MAX_STRETCHES).map(&mut stretch).collect(),
    };
    let segments: Vec<_> = shown.iter().map(segment).collect();
    let names: Vec<_> = named.iter().map(|owner| owner.name(sites)).collect();

    let key = |(at, &(owner, [pins, live])): (usize, &(Owner, [u64; 2]))| {
        html!(
            "<li><button aria-pressed=false data-owner={0}><i class=hue{0}></i>\
             <span>{1}<span class=faint>pins {2} with {3} live</span></span></button>",
            at,
            match owner {
                Owner::Line(at) => page.quoted_place(Some(sites.line(at))),
                _ => html!("{}", owner.name(sites)),
            },
            size(pins),
            size(live)
        )
    };
    html!(
        include_str!("assets/segments.html"),
        summary(map, device.steps),
        owners.iter().take(LISTED_OWNERS).enumerate().map(key).collect::<Html>(),
        note,
        Html::data(&(names, segments))
    )
}
