//! The text report's table of top sites: the lines of code that leak or hold the most.

use super::sheet::{Colour, Sheet, WIDTH, width};
use crate::diagnose::Purpose;
use crate::render::facts::places::{Grain, Place, Places, add};
use crate::render::facts::sites::Sites;
use crate::report::{DeviceReport, Report};
use crate::units::{rate, size, total};
use std::cmp::Reverse;

/// The table has this many rows. It grows towards `MAX_ROWS` while the lines that are left have more
/// than one part in `MUCH` of the bytes.
const ROWS: usize = 8;
const MAX_ROWS: usize = 16;
const MUCH: u64 = 5;
/// How many leaks are listed ahead of larger lines. An autograd graph that leaks from fifty lines
/// must not hide what fills the card.
const MAX_LEAKS: usize = 4;
/// How many of the libraries' lines are listed below one of the user's.
const MAX_LAYERS: usize = 3;

/// The places that hold or leak anything, in the table's order, and the bytes of the other sites.
fn ranked<'a>(sites: &Sites<'a>, grain: Grain) -> Places<'a> {
    let mut places = Places::of(sites, grain);
    let listed = &mut places.listed;
    // After a fatal error, the "at end" column shows what was live at the error, which says more
    // than what the step before it left.
    if let Some(error) = sites.device.fatal_error() {
        listed.iter_mut().for_each(|place| place.at_end = place.at_error);
        places.others.1 = error.card.live.saturating_sub(total(listed.iter().map(|it| it.at_end)));
    }
    listed.retain(|place| place.at_peak > 0 || place.at_end > 0 || place.leak.is_some());
    let leaks = listed.iter().take(MAX_LEAKS).filter(|place| place.leak.is_some()).count();
    listed[leaks..].sort_by_key(|place| Reverse(weight(place)));
    places
}

fn weight(place: &Place) -> u64 {
    place.at_peak.max(place.at_end)
}

/// The columns that the table has, and how a row fills them.
struct Columns {
    has_peaks: bool,
    has_leaks: bool,
}

impl Columns {
    fn cells(&self, cells: [&str; 3]) -> String {
        let cells = cells.into_iter().zip([self.has_peaks, true, self.has_leaks]);
        String::from_iter(cells.filter(|it| it.1).map(|(cell, _)| format!("{cell:>12}"))) + "  "
    }

    fn figures(&self, (at_peak, at_end): (u64, u64), leak: Option<f64>) -> String {
        let bytes = |bytes: u64| if bytes == 0 { "-".into() } else { size(bytes) };
        let growth = leak.map(|it| format!("+{}", rate(it))).unwrap_or_default();
        self.cells([&bytes(at_peak), &bytes(at_end), &growth])
    }

    fn of(&self, place: &Place) -> String {
        self.figures((place.at_peak, place.at_end), place.leak.map(|_| place.bytes_per_step))
    }
}

/// Appends the table for `device`, unless no line holds or leaks anything.
pub(super) fn write(sheet: &mut Sheet, report: &Report, device: &DeviceReport) {
    let sites = Sites::of(report, device);
    let Places { listed, mut others, has_peaks } = ranked(&sites, Grain::Own);
    let (rests, listed): (Vec<_>, Vec<_>) = listed.into_iter().partition(|place| place.is_rest);
    let Some(first) = listed.first() else { return };
    let columns = Columns { has_peaks, has_leaks: first.leak.is_some() };
    let left_after = |rows: usize| total(listed.iter().skip(rows).map(weight));
    let rows = (ROWS..MAX_ROWS).find(|&rows| left_after(rows) <= left_after(0) / MUCH);
    let (shown, dropped) = listed.split_at(rows.unwrap_or(MAX_ROWS).min(listed.len()));

    let end = if device.fatal_error().is_some() { "at error" } else { "at end" };
    let head = columns.cells(["at peak", end, "a step"]);
    let room = WIDTH.saturating_sub(head.len());
    sheet.gap();
    sheet.line(&[(Colour::Strong, &(head + "top sites"))]);
    let layers = ranked(&sites, Grain::Layer).listed;
    for place in shown {
        let colour = if place.leak.is_some() { Colour::Bad } else { Colour::Plain };
        sheet.line(&[(colour, &columns.of(place)), (Colour::Plain, &name(sheet, place, room))]);
        let is_part = |it: &&Place| (it.line, it.purpose) == (place.line, place.purpose);
        let parts = Vec::from_iter(layers.iter().filter(is_part));
        for (part, layer) in parts.iter().filter_map(|it| Some((it, it.layer?))).take(MAX_LAYERS) {
            let cells = if parts.len() > 1 { columns.of(part) } else { columns.cells([""; 3]) };
            let layer = format!("  via {}", sheet.place(layer, room.saturating_sub(6)));
            sheet.line(&[(Colour::Faint, &cells), (Colour::Faint, &layer)]);
        }
    }

    // A framework spreads one line of the user's over many of its own, so the largest such line gets
    // a row for those that are left.
    let dropped = dropped.iter().chain(&rests);
    let (under, mut rest) = (dropped.clone().find_map(|place| place.under), (0, 0));
    for place in dropped {
        let sum = if under.is_some() && place.under == under { &mut rest } else { &mut others };
        add(&mut sum.0, place.at_peak);
        add(&mut sum.1, place.at_end);
    }
    let under = under.map(|line| sheet.fit(&format!("other lines under {}", line.place()), room));
    for (bytes, name) in [(rest, under.unwrap_or_default()), (others, "all other sites".into())] {
        if bytes != (0, 0) {
            sheet.line(&[(Colour::Plain, &columns.figures(bytes, None)), (Colour::Plain, &name)]);
        }
    }
}

/// Names a place within `columns`, as in `train.py:12 in main (gradients)`.
pub(super) fn name(sheet: &Sheet, place: &Place, columns: usize) -> String {
    let purpose = match place.purpose {
        Purpose::Other => String::new(),
        purpose => format!(" ({})", purpose.name()),
    };
    let room = columns.saturating_sub(width(&purpose));
    place.line.map_or("no stack".into(), |line| sheet.place(line, room)) + &purpose
}
