//! The text report's table of top sites: the lines of code that leak or hold the most.

use super::sheet::{Colour, Sheet, WIDTH, width};
use crate::diagnose::Purpose;
use crate::render::facts::places::{Grain, Place, Places, add};
use crate::render::facts::sites::Sites;
use crate::report::{DeviceReport, Report};
use crate::units::{rate, size};

const MAX_ROWS: usize = 8;
/// How many leaks are listed ahead of larger lines. An autograd graph that leaks from fifty lines
/// must not hide what fills the card.
const MAX_LEAKS: usize = 4;

/// Appends the table for `device`, unless no line holds or leaks anything.
pub(super) fn write(sheet: &mut Sheet, report: &Report, device: &DeviceReport) {
    let Places { mut listed, mut others, has_peaks } =
        Places::of(&Sites::of(report, device), Grain::Layer);
    // After a fatal error, the "at end" column shows what was live at the error, which says more
    // than what the step before it left.
    let error = device.fatal_error();
    if error.is_some() {
        listed.iter_mut().for_each(|place| place.at_end = place.at_error);
    }
    listed.retain(|place| place.at_peak > 0 || place.at_end > 0 || place.leak.is_some());
    let leaks = listed.iter().take(MAX_LEAKS).filter(|place| place.leak.is_some()).count();
    listed[leaks..].sort_by_key(|place| std::cmp::Reverse(place.at_peak.max(place.at_end)));
    for place in listed.drain(MAX_ROWS.min(listed.len())..) {
        add(&mut others.0, place.at_peak);
        add(&mut others.1, place.at_end);
    }
    if let Some(error) = error {
        others.1 = listed.iter().fold(error.card.live, |rest, it| rest.saturating_sub(it.at_end));
    }
    if listed.is_empty() {
        return;
    }
    let figures = |cells: [&str; 3]| {
        let cells = cells.into_iter().zip([has_peaks, true, leaks > 0]).filter(|(_, shown)| *shown);
        String::from_iter(cells.map(|(cell, _)| format!("{cell:>12}"))) + "  "
    };
    let bytes = |bytes: u64| if bytes == 0 { "-".into() } else { size(bytes) };
    let end = if error.is_some() { "at error" } else { "at end" };
    sheet.gap();
    sheet.line(&[(Colour::Strong, &(figures(["at peak", end, "a step"]) + "top sites"))]);
    for place in &listed {
        let growth = place.leak.map(|_| format!("+{}", rate(place.bytes_per_step)));
        let cells = [&*bytes(place.at_peak), &bytes(place.at_end), growth.as_deref().unwrap_or("")];
        let (cells, colour) =
            (figures(cells), if growth.is_some() { Colour::Bad } else { Colour::Plain });
        let room = WIDTH.saturating_sub(cells.len());
        sheet.line(&[(colour, &cells), (Colour::Plain, &name(sheet, place, room))]);
        if let Some(layer) = place.layer {
            let layer = format!("  via {}", sheet.place(layer, room.saturating_sub(6)));
            sheet.line(&[(Colour::Plain, &" ".repeat(cells.len())), (Colour::Faint, &layer)]);
        }
    }
    if others != (0, 0) {
        let cells = figures([&bytes(others.0), &bytes(others.1), ""]);
        sheet.line(&[(Colour::Plain, &cells), (Colour::Plain, "all other sites")]);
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
