//! Describes the difference between two runs, in words and as JSON.

use super::matching::Marks;
use super::{Change, ChangeKind, Diff, differ};
use crate::render::text::sheet::{Colour, ROOM, Sheet, Style, portable_json};
use crate::render::text::top;
use crate::report::Report;
use crate::units::{count, grouped, rate, size};
use serde_json::json;
use std::path::Path;

const NAMES: [&str; 2] = ["A", "B"];
/// How many leaks of each kind the text lists.
const MAX_OF_A_KIND: usize = 5;
/// How many changes of size the text lists in all.
const MAX_SIZES: usize = 8;

impl ChangeKind {
    fn label(self) -> &'static str {
        match self {
            Self::NewLeak => "new leak",
            Self::LeakGone => "leak gone",
            Self::FasterLeak => "faster leak",
            Self::SlowerLeak => "slower leak",
            Self::SameLeak => "same leak",
            Self::New => "only in B",
            Self::Gone => "only in A",
            Self::Larger => "larger",
            Self::Smaller => "smaller",
        }
    }
}

fn or_none(bytes: f64, sign: &str) -> String {
    if bytes > 0.0 { format!("{sign}{}", rate(bytes)) } else { "none".into() }
}

impl Change<'_> {
    /// The side to quote: B, unless only A has the leak or the line.
    fn main(&self) -> Option<&Marks<'_>> {
        let [a, b] = self.sides.each_ref().map(Option::as_ref);
        if self.kind == ChangeKind::LeakGone { a } else { b.or(a) }
    }

    fn write(&self, sheet: &mut Sheet, has_peaks: bool) {
        let Some(main) = self.main() else { return };
        let moved = match self.lines() {
            [Some(a), Some(b)] if a != b && self.kind == ChangeKind::LeakGone => {
                format!(", line {b} in B")
            }
            [Some(a), Some(b)] if a != b => format!(", line {a} in A"),
            _ => String::new(),
        };
        let mut lines = vec![top::name(sheet, &main.place, ROOM - moved.len()) + &moved];
        lines.extend(main.source.map(|source| sheet.fit(source, ROOM)));
        let both = |what: &str, [a, b]: [f64; 2], sign| {
            format!("{what}: {} in A, {} in B", or_none(a, sign), or_none(b, sign))
        };
        if self.kind < ChangeKind::New {
            lines.push(both("a step", self.rates(), "+"));
            let holder = main.place.leak.and_then(|leak| leak.holder.as_ref());
            lines.extend(holder.map(|it| sheet.fit(&format!("held by {}", it.path), ROOM)));
        } else {
            let is_refused = self.figures(|it| it.place.refused as f64) != [0.0; 2];
            let peak = if is_refused { "at peak, with the request" } else { "at peak" };
            let sizes = [(peak, self.peaks()), ("at end", self.ends())];
            let sizes = sizes.into_iter().skip((!has_peaks).into());
            let changed = sizes.filter(|&(_, [a, b])| differ(a, b));
            lines.extend(changed.map(|(what, sizes)| both(what, sizes, "")));
        }
        sheet.lines(self.kind.label(), lines);
    }
}

/// The verdict's title, unless the run is too short to be called healthy.
fn title(report: &crate::report::Report) -> &'static str {
    if report.problems().next().is_none() { report.title() } else { report.verdict.title() }
}

impl Diff<'_> {
    /// The answer in a sentence or two.
    pub fn summary(&self) -> String {
        let [a, b] = self.reports.map(title);
        let verdicts = if a == b { format!("{a} in both") } else { format!("{a} in A, {b} in B") };
        let of_kind =
            |kind| self.changes.iter().filter(|change| change.kind == kind).count() as u64;
        let mut parts = Vec::new();
        for (kind, how) in [
            (ChangeKind::NewLeak, "only in B"),
            (ChangeKind::LeakGone, "only in A"),
            (ChangeKind::FasterLeak, "faster in B"),
            (ChangeKind::SlowerLeak, "more slowly in B"),
            (ChangeKind::SameLeak, "alike in both"),
        ] {
            parts.extend(match of_kind(kind) {
                0 => None,
                1 => Some(format!("1 site leaks {how}")),
                sites => Some(format!("{} sites leak {how}", grouped(sites))),
            });
        }
        let resized = self.changes.iter().filter(|change| change.kind >= ChangeKind::New).count();
        parts.extend(
            (resized > 0).then(|| format!("{} changed in size", count(resized as u64, "site"))),
        );
        if self.changes.iter().all(|change| change.kind == ChangeKind::SameLeak) {
            parts.insert(0, "no site changed".into());
        }
        let short = (0..2).find(|&side| self.is_too_short(side) && self.growth(1 - side) > 0.0);
        let doubt = short.map(|side| format!(" But {} is too short to judge leaks.", NAMES[side]));
        format!("{verdicts}: {}.{}", parts.join("; "), doubt.unwrap_or_default())
    }

    /// The caveats that limit what the comparison shows.
    fn notes(&self) -> Vec<String> {
        let steps = self.devices.map(|device| device.map_or(0, |it| it.steps) as f64);
        let leaks = self.growth(0) > 0.0 || self.growth(1) > 0.0;
        let late = (0..2).find(|&side| {
            let started = |it: &Change| {
                it.sides[side].as_ref()?.place.leak?.growth.as_ref().map(|it| it.since_step)
            };
            let lone = self.changes.iter().filter(|change| change.kind <= ChangeKind::LeakGone);
            lone.filter_map(started).any(|since| since as f64 >= steps[1 - side])
        });
        let notes = [
            (leaks && differ(steps[0], steps[1])).then(|| {
                "The runs differ in length, so a leak is compared by its rate alone.".into()
            }),
            late.map(|side| {
                let (ours, theirs) = (NAMES[side], NAMES[1 - side]);
                format!("{theirs} ended before the step at which a leak began in {ours}.")
            }),
            self.peak_has_moved.then(|| {
                "The peaks fall at different points of a step, so the lower one's temporaries are \
                 not compared."
                    .into()
            }),
            (!self.has_peaks).then(|| {
                "A report has no table of sites, so only what outlives a step is compared.".into()
            }),
        ];
        notes.into_iter().flatten().collect()
    }

    /// The comparison as terminal text. `paths` name the files of A and B.
    pub fn text(&self, paths: [&Path; 2], style: Style) -> String {
        let mut sheet = Sheet::new(style);
        sheet.paragraph(&format!("vramscope: {}", self.summary()));
        let class = |change: &Change| change.kind.min(ChangeKind::New);
        for alike in self.changes.chunk_by(|a, b| class(a) == class(b)) {
            let most = if alike[0].kind < ChangeKind::New { MAX_OF_A_KIND } else { MAX_SIZES };
            alike.iter().take(most).for_each(|change| change.write(&mut sheet, self.has_peaks));
            if let more @ 1.. = alike.len().saturating_sub(most) {
                sheet.row("", &format!("and {more} more, which --json lists"));
            }
        }
        sheet.row("unchanged", &count(self.unchanged as u64, "site"));
        sheet.gap();
        self.table(&mut sheet);
        sheet.gap();
        self.notes().iter().for_each(|note| sheet.row("note", note));
        NAMES.iter().zip(paths).for_each(|(name, path)| sheet.path_row(name, path));
        sheet.into()
    }

    /// Appends the figures of the two runs, side by side.
    fn table(&self, sheet: &mut Sheet) {
        let column = |side: usize| {
            let (report, device) = (self.reports[side], self.devices[side]);
            let rank = report.process.rank.map(|rank| format!(" of rank {rank}"));
            [
                NAMES[side].into(),
                title(report).into(),
                device.map_or(String::new(), |it| it.name.clone() + &rank.unwrap_or_default()),
                report.process.pytorch.clone(),
                device.map_or(String::new(), |it| grouped(it.steps)),
                or_none(self.growth(side), "+"),
                device.map_or(String::new(), |it| size(it.peak_allocated)),
                device.map_or(String::new(), |it| size(it.peak_reserved)),
            ]
        };
        let labels = [
            "",
            "verdict",
            "device",
            "PyTorch",
            "steps",
            "leak a step",
            "peak live",
            "peak reserved",
        ];
        for ((label, a), b) in labels.into_iter().zip(column(0)).zip(column(1)) {
            let a = sheet.fit(&a, ROOM / 2 - 2);
            let padding = " ".repeat(ROOM / 2 - crate::render::text::sheet::width(&a));
            let colour = if label.is_empty() { Colour::Strong } else { Colour::Plain };
            let label = format!("  {label:14}");
            sheet.line(&[(Colour::Strong, &label), (colour, &a), (colour, &padding), (colour, &b)]);
        }
    }

    /// The comparison as JSON, with every change listed. `paths` name the files of A and B.
    pub fn json(&self, paths: [&Path; 2]) -> String {
        let run = |side: usize| {
            let (Report { verdict, summary, process, .. }, device) =
                (self.reports[side], self.devices[side]);
            json!({
                "path": paths[side].to_string_lossy(), "verdict": verdict, "summary": summary,
                "process": process, "device": device.map(|it| &it.name),
                "steps": device.map(|it| it.steps), "bytes_per_step": self.growth(side),
                "peak_allocated": device.map(|it| it.peak_allocated),
                "peak_reserved": device.map(|it| it.peak_reserved),
            })
        };
        let site = |Marks { place, source, .. }: &Marks| {
            json!({
                "line": place.line, "source": source, "purpose": place.purpose,
                "at_peak": self.has_peaks.then_some(place.at_peak), "at_end": place.at_end,
                "refused": place.refused, "bytes_per_step": place.leak.map(|_| place.bytes_per_step),
                "holder": place.leak.and_then(|leak| leak.holder.as_ref()),
            })
        };
        let changes = self.changes.iter().map(|Change { kind, sides: [a, b], .. }| {
            json!({"kind": kind, "a": a.as_ref().map(site), "b": b.as_ref().map(site)})
        });
        let json = json!({
            "format": 1, "summary": self.summary(), "a": run(0), "b": run(1),
            "changes": Vec::from_iter(changes), "unchanged": self.unchanged, "notes": self.notes(),
        });
        portable_json(&format!("{json:#}"))
    }
}
