//! The page's table of the lines that hold memory. Those that a finding blames come first, then
//! those that grew, and each has a sparkline of its high-water marks.

use super::detail::first;
use super::markup::{Html, html};
use super::parts::{Page, Section, badge, meter, show_more};
use crate::diagnose::{Purpose, Verdict};
use crate::render::facts::places::{Grain, Place, Places};
use crate::render::facts::sites::{Site, Sites};
use crate::report::DeviceReport;
use crate::units::{count, size, total};
use rustc_hash::FxHashSet;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// How many rows are visible until the reader asks for more.
const ROWS_AT_FIRST: usize = 8;
/// The width of a row's sparkline in SVG units. It is sampled at every second unit.
const WIDTH: u64 = 96;
const HEIGHT: u64 = 24;

/// Sites that share the user's line, their purpose and their blame.
struct Row<'a> {
    place: Place<'a>,
    /// The row's sites, with those that pin or grew most first. There is at least one.
    sites: Vec<&'a Site<'a>>,
    /// The bytes that its sites grew by over the job.
    gain: u64,
    /// The gaps that its sites pin, if it is blamed for them.
    pins: u64,
}

impl<'a> Row<'a> {
    fn new(place: Place<'a>, all: &'a Sites<'a>) -> Self {
        let mut sites = Vec::from_iter(place.sites.iter().map(|&at| &all.all[at]));
        sites.sort_by_key(|site| {
            let held = site.entry.held;
            Reverse((pins(site), gain(site), held.at_end.bytes, held.at_peak.bytes))
        });
        let sum = |of: fn(&Site) -> u64| total(sites.iter().map(|site| of(site)));
        Self { gain: sum(gain), pins: sum(pins), place, sites }
    }

    fn is_blamed(&self) -> bool {
        self.sites[0].blame.is_some()
    }

    /// The larger of what it held at the end and at the peak.
    fn most(&self) -> u64 {
        self.place.at_end.max(self.place.at_peak)
    }

    fn leaks(&self) -> bool {
        self.sites[0].blame.is_some_and(|it| it == Verdict::Leak || it == Verdict::Garbage)
    }

    /// What its sites held at the end of `step`, going by each one's latest point up to then.
    /// `None` if none has a point so early.
    fn level(&self, step: u64) -> Option<u64> {
        let latest = |site: &&Site| {
            let points = &site.entry.growth;
            points[..points.partition_point(|point| point.0 <= step)].last().map(|point| point.1)
        };
        self.sites.iter().filter_map(latest).reduce(u64::saturating_add)
    }

    /// The row's sparkline over the whole job, scaled from zero to its own highest level. `None` if
    /// that level is zero.
    fn chart(&self, steps: u64) -> Option<Html> {
        let step = |x: u64| 1 + (steps.saturating_sub(1) as f64 * x as f64 / WIDTH as f64) as u128;
        let level = |x| self.level(step(x).try_into().unwrap_or(u64::MAX));
        let levels: Vec<_> = (0..=WIDTH).step_by(2).filter_map(|x| Some((x, level(x)?))).collect();
        let top = levels.iter().map(|point| point.1).max().filter(|&top| top > 0)?;
        let y = |bytes: u64| HEIGHT as f64 * (1.0 - bytes as f64 / top as f64);
        let runs = levels.chunk_by(|a, b| a.1 == b.1);
        let ends = runs.flat_map(|run| [run.first(), run[1..].last()]).flatten();
        let points: Vec<_> = ends.map(|&(x, bytes)| format!("{x},{:.1}", y(bytes))).collect();
        Some(html!(
            "<svg viewBox='0 0 {0} {1}' preserveAspectRatio=none aria-hidden=true>\
             <polygon points='{2},{1} {3} {0},{1}'/><polyline points='{3}'/></svg>",
            WIDTH,
            HEIGHT,
            levels[0].0,
            points.join(" ")
        ))
    }
}

/// The bytes that a site grew by from its first recorded point to its last, or 0 if it shrank.
fn gain(site: &Site) -> u64 {
    match site.entry.growth[..] {
        [(_, first), .., (_, last)] => last.saturating_sub(first),
        _ => 0,
    }
}

/// The gaps that a site is blamed for pinning.
fn pins(site: &Site) -> u64 {
    if site.blame == Some(Verdict::Fragmentation) { site.pins.bytes } else { 0 }
}

/// The table's rows in order: the verdict's own first, then leaks and others that are blamed, then by
/// growth, then by size.
fn rows<'a>(mut places: Vec<Place<'a>>, sites: &'a Sites<'a>) -> Vec<Row<'a>> {
    places.retain(|place| !place.sites.is_empty());
    // Blocks that were made in the failing step may be there neither at the peak nor at the end.
    let listed = FxHashSet::from_iter(places.iter().flat_map(|place| place.sites.iter().copied()));
    let mut unlisted = BTreeMap::<_, Vec<usize>>::new();
    for (at, site) in sites.all.iter().enumerate() {
        if site.blame.is_some() && !listed.contains(&at) {
            unlisted.entry(site.own).or_default().push(at);
        }
    }
    places.extend(unlisted.into_iter().map(|(own, its)| Place {
        line: own.map(|at| sites.line(at)),
        sites: its,
        ..Place::default()
    }));
    let mut rows = Vec::from_iter(places.into_iter().map(|place| Row::new(place, sites)));
    rows.retain(|row| row.gain > 0 || row.most() > 0 || row.is_blamed());
    // Growth of under a hundredth of the largest row does not affect the order, except in a leak.
    let notable = rows.iter().map(Row::most).max().unwrap_or(0) / 100;
    let news = |row: &Row| if row.leaks() || row.gain >= notable { row.gain } else { 0 };
    let verdict = sites.problems.first().map(|finding| finding.verdict());
    rows.sort_by_key(|row| {
        let blame =
            (row.is_blamed() && row.sites[0].blame == verdict, row.leaks(), row.is_blamed());
        Reverse((blame, row.pins, news(row), row.most(), row.sites[0].own))
    });
    rows
}

/// The table of a device's lines, or a note that none held memory.
pub fn section(page: Page, device: &DeviceReport, sites: &Sites) -> Section {
    let Places { listed, others: (at_peak, at_end), .. } = Places::of(sites, Grain::Blame);
    let rows = rows(listed, sites);
    if rows.is_empty() {
        return Err("No site held any memory.");
    }
    let has_history = device.steps > 1;
    let (shown, note) = first(&rows, page.detail.most(64), "lines");
    let largest = rows.iter().map(Row::most).max().unwrap_or(0);
    let amount = |bytes| match bytes {
        0 => html!("<span class=faint>none</span>"),
        _ => html!("{}{}", size(bytes), meter(bytes, largest)),
    };
    let row = |(at, row): (usize, &Row)| {
        let lead = row.sites[0];
        let purpose = (lead.entry.purpose != Purpose::Other)
            .then(|| html!("<span class=badge>{}</span>", lead.entry.purpose.name()));
        let several = (row.sites.len() > 1).then(|| {
            html!("<p class=note>The first of {}:</p>", count(row.sites.len() as u64, "stack"))
        });
        let is_only = row.sites.iter().all(|site| site.caller == lead.caller);
        let how = if is_only { "called from" } else { "among others, called from" };
        let caller = lead.caller.filter(|_| sites.caller_matters(lead));
        let gain = match row.gain {
            0 => html!("<span class=faint>none</span>"),
            bytes => html!("+{}", size(bytes)),
        };
        let history = has_history.then(|| {
            html!("<td class=trend>{}<td class='number gain'>{}", row.chart(device.steps), gain)
        });
        html!(
            "<tr class='{} {}'><td><details><summary>{}{}{}{}{}</summary>{}{}</details>\
             {}<td class=number>{}<td class=number>{}",
            row.leaks().then_some("leaks"),
            (at >= ROWS_AT_FIRST).then_some("extra"),
            lead.blame.map(badge),
            (row.pins > 0).then(|| html!("<span class='badge bad'>pins {}</span>", size(row.pins))),
            purpose,
            page.quoted_place(row.place.line),
            page.caller(how, caller.map(|at| sites.line(at))),
            several,
            page.frames(sites.stack(lead)),
            history,
            amount(row.place.at_end),
            amount(row.place.at_peak),
        )
    };
    let rest = (at_end > 0 || at_peak > 0).then(|| {
        html!(
            "<p class=note>Sites too small to list hold {} at the end and {} at the peak.</p>",
            size(at_end),
            size(at_peak)
        )
    });
    Ok(html!(
        "<p class=about>{}</p><div class=panel><table class=stacked><thead><tr><th>Line{}\
         <th class=number>At the end<th class=number>At the peak<tbody>{}</table>{}</div>{}{}",
        match has_history {
            true => "The most that each line has held at the end of a step. A leak keeps climbing.",
            false => "With fewer than two steps, growth cannot be shown: only what each line held.",
        },
        has_history.then(|| html!("<th class=trend>Over the job<th class=number>Grew by")),
        shown.iter().enumerate().map(row).collect::<Html>(),
        show_more(shown.len(), ROWS_AT_FIRST),
        note,
        rest,
    ))
}
