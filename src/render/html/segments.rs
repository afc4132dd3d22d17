//! The page's map of segments, and the lines of code whose blocks pin their free bytes.

use super::detail::first;
use super::markup::{Html, exact, for_script, html};
use super::parts::{Page, Section};
use crate::diagnose::{MappedSegment, SegmentMap, Stretch};
use crate::render::facts::{
    NO_STACK,
    sites::{Site, Sites},
};
use crate::report::DeviceReport;
use crate::units::{count, grouped, size, total};
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;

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
        stretch.site.and_then(|at| sites.all.get(at as usize)).map_or(Self::Unlisted, Self::of_site)
    }

    fn of_site(site: &Site) -> Self {
        site.own.map_or(Self::NoStack, Self::Line)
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

/// What an owner's blocks amount to.
#[derive(Default)]
struct Tally {
    pins: u64,
    live: u64,
    /// The pinned and the live bytes of the map's segments, by the line that called the owner's.
    callers: BTreeMap<Option<u32>, [u64; 2]>,
    /// Whether a finding gave `pins`, which then counts the segments beyond the map too.
    is_in_finding: bool,
}

/// Each owner's tally, most pinned first. As in a finding of fragmentation, a segment's gaps are
/// charged to its blocks by their size.
fn owners(map: &SegmentMap, sites: &Sites) -> Vec<(Owner, Tally)> {
    let mut owners = FxHashMap::<Owner, Tally>::default();
    for segment in &map.segments {
        let (gaps, all) = (segment.pinned(), total(segment.stretches.iter().map(used)));
        for stretch in segment.stretches.iter().filter(|stretch| used(stretch) > 0) {
            let share = (u128::from(gaps) * u128::from(used(stretch)) / u128::from(all)) as u64;
            let tally = owners.entry(Owner::of(stretch, sites)).or_default();
            let caller = stretch.site.and_then(|at| sites.all.get(at as usize)?.caller);
            let [its_pins, its_live] = tally.callers.entry(caller).or_default();
            for (pins, live) in [(&mut tally.pins, &mut tally.live), (its_pins, its_live)] {
                (*pins, *live) = (total([*pins, share]), total([*live, used(stretch)]));
            }
        }
    }
    if map.at_error && map.omitted_segments > 0 {
        let mut found = FxHashMap::<Owner, u64>::default();
        for site in sites.all.iter().filter(|site| site.pins.bytes > 0) {
            let pins = found.entry(Owner::of_site(site)).or_default();
            *pins = total([*pins, site.pins.bytes]);
        }
        for (owner, tally) in &mut owners {
            if let Some(&pins) = found.get(owner).filter(|&&pins| pins >= tally.pins) {
                (tally.pins, tally.is_in_finding) = (pins, true);
            }
        }
    }
    let mut owners: Vec<_> = owners.into_iter().collect();
    owners.sort_by_key(|(owner, tally)| (Reverse((tally.pins, tally.live)), *owner));
    owners
}

/// All that an owner had live at the map's moment, in the map's segments or not. `None` if the
/// report does not say.
fn all_live(owner: Owner, map: &SegmentMap, sites: &Sites) -> Option<u64> {
    let (Owner::Line(line), device) = (owner, sites.device) else { return None };
    if map.at_error {
        let lines = &device.failed_step.as_ref()?.live_by_line;
        return lines.iter().find(|&&(at, _)| at == line).map(|&(_, bytes)| bytes);
    }
    let its = sites.all.iter().filter(|site| site.own == Some(line));
    (map.step == device.steps).then(|| total(its.map(|site| site.entry.held.at_end.bytes)))
}

/// Words such as `pins 1.0 GiB with 2.0 MiB live`. A figure that may lack the segments beyond the map
/// says so.
fn amounts(owner: Owner, tally: &Tally, map: &SegmentMap, sites: &Sites) -> String {
    let is_whole = map.omitted_segments == 0;
    let others_pin = !is_whole && map.segments.last().is_some_and(|last| last.pinned() > 0);
    let live = if is_whole { Some(tally.live) } else { all_live(owner, map, sites) };
    let live = live.filter(|&live| live >= tally.live);
    let figure =
        |bytes, is_all| format!("{}{}", if is_all { "" } else { "at least " }, size(bytes));
    format!(
        "pins {} with {} live",
        figure(tally.pins, tally.is_in_finding || !others_pin),
        figure(live.unwrap_or(tally.live), live.is_some())
    )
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
pub fn section(page: Page, device: &DeviceReport, sites: &Sites) -> Section {
    let map = device.table.map.as_ref().ok_or("This report has no map of the segments.")?;
    if map.segments.is_empty() {
        return Err("No segment was reserved when the map was made.");
    }
    let owners = owners(map, sites);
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

    let key = |(at, (owner, tally)): (usize, &(Owner, Tally))| {
        let caller = tally.callers.iter().max_by_key(|&(_, bytes)| bytes).and_then(|it| *it.0);
        let mut its = sites.all.iter().filter(|site| Owner::of_site(site) == *owner);
        let site = its.find(|site| site.caller == caller);
        let caller = caller.filter(|_| site.is_some_and(|site| sites.caller_matters(site)));
        let how = if tally.callers.len() > 1 { "chiefly called from" } else { "called from" };
        html!(
            "<li><button aria-pressed=false data-owner={0}><i class=hue{0}></i>\
             <span>{1}{2}<span class=amounts>{3}</span></span></button>",
            at,
            match *owner {
                Owner::Line(at) => page.quoted_place(Some(sites.line(at))),
                _ => html!("{}", owner.name(sites)),
            },
            page.caller(how, caller.map(|at| sites.line(at))),
            amounts(*owner, tally, map, sites),
        )
    };
    Ok(html!(
        include_str!("assets/segments.html"),
        summary(map, device.steps),
        owners.iter().take(LISTED_OWNERS).enumerate().map(key).collect::<Html>(),
        note,
        Html::data(&(names, segments))
    ))
}
