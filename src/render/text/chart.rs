//! The text report's chart of live and reserved memory over the steps, drawn in characters.

use super::sheet::{Colour, Sheet};
use crate::report::DeviceReport;
use crate::units::{grouped, size};

/// The lines of the plot itself.
const HEIGHT: u64 = 8;
/// The most lines that a chart takes, with the gap above it, the axis and the legend.
pub(super) const LINES: usize = HEIGHT as usize + 7;
const COLUMNS: usize = 64;
/// The columns for the labels of the vertical axis.
const AXIS: usize = 14;
/// The colour of each of the [`Levels`].
const COLOURS: [Colour; 4] = [Colour::Live, Colour::Plain, Colour::Bad, Colour::Faint];

/// The bytes of the chart's four layers, front to back: live at the end of a step, live at its
/// peak, live plus a refused request, and reserved.
type Levels = [u64; 4];

/// The characters for the four layers and for the axes.
struct Glyphs {
    layers: [&'static str; 4],
    wall: &'static str,
    corner: &'static str,
    floor: &'static str,
}

const BLOCKS: Glyphs =
    Glyphs { layers: ["█", "▒", "x", "·"], wall: "│", corner: "└", floor: "─" };
const ASCII: Glyphs = Glyphs { layers: ["#", "+", "x", "."], wall: "|", corner: "+", floor: "-" };

/// Appends the chart of `device`, or a single bar if there are fewer than two points to plot.
pub(super) fn write(sheet: &mut Sheet, device: &DeviceReport) {
    let glyphs = if sheet.style.ascii { &ASCII } else { &BLOCKS };
    let rows = device.timeline.iter();
    let mut points =
        Vec::from_iter(rows.map(|row| {
            (row.step, [row.usage.allocated, row.peak_allocated, 0, row.peak_reserved])
        }));
    if let Some(error) = device.fatal_error() {
        let card = &error.card;
        let floor = points.last().map_or(0, |(_, levels)| levels[0]).min(card.live);
        let wanted = card.live.saturating_add(error.requested);
        points.push((error.step, [floor, card.live, wanted, card.reserved()]));
    }
    match &points[..] {
        [first, .., last] => history(sheet, glyphs, device, &points, (first, last)),
        _ => bar(sheet, glyphs, device),
    }
}

/// How many of `cells` stand for `bytes`, if all of them stand for `top`. It rounds to the nearest,
/// but any bytes at all get one cell.
fn scaled(bytes: u64, top: u64, cells: u64) -> u64 {
    let (bytes, top) = (u128::from(bytes.min(top)), u128::from(top.max(1)));
    (((2 * bytes * u128::from(cells) + top) / (2 * top)) as u64).max((bytes > 0).into())
}

/// A step and its levels.
type Point = (u64, Levels);

/// Draws the plot, its axes and its legend. A column shows the highest levels among its points.
fn history(
    sheet: &mut Sheet,
    glyphs: &Glyphs,
    device: &DeviceReport,
    points: &[Point],
    (first, last): (&Point, &Point),
) {
    let column = |at: usize| {
        let (start, end) = (at * points.len() / COLUMNS, (at + 1) * points.len() / COLUMNS);
        let part = &points[start..end.max(start + 1)];
        [0, 1, 2, 3].map(|layer| part.iter().map(|(_, levels)| levels[layer]).max().unwrap_or(0))
    };
    let columns: [Levels; COLUMNS] = std::array::from_fn(column);
    let most = |layer: usize| columns.iter().map(|levels| levels[layer]).max().unwrap_or(0);
    let top = (0..COLOURS.len()).map(most).max().unwrap_or(0);
    sheet.gap();
    for height in (1..=HEIGHT).rev() {
        let label = match height {
            HEIGHT => size(top),
            _ if 2 * height == HEIGHT => size(top / 2),
            _ => String::new(),
        };
        let layer = |it: &Levels| it.iter().position(|&bytes| scaled(bytes, top, HEIGHT) >= height);
        let runs = columns.each_ref().map(layer);
        let runs = Vec::from_iter(runs.chunk_by(|a, b| a == b).map(|run| match run[0] {
            Some(layer) => (COLOURS[layer], glyphs.layers[layer].repeat(run.len())),
            None => (Colour::Plain, " ".repeat(run.len())),
        }));
        let axis = format!("{label:>AXIS$} {}", glyphs.wall);
        let runs = runs.iter().map(|(colour, text)| (*colour, &**text));
        sheet.line(&Vec::from_iter([(Colour::Plain, &*axis)].into_iter().chain(runs)));
    }
    let floor = format!("{:>AXIS$} {}{}", 0, glyphs.corner, glyphs.floor.repeat(COLUMNS));
    sheet.line(&[(Colour::Plain, &floor)]);
    let failed = if device.fatal_error().is_some() { "out of memory in " } else { "" };
    let start = format!("step {}", grouped(first.0));
    let (end, rest) = (format!("{failed}step {}", grouped(last.0)), COLUMNS - start.len());
    sheet.lines("", vec![format!("{start}{end:>rest$}")]);
    let (start, end) = (size(first.1[0]), size(last.1[0]));
    let floor = if start == end { start } else { format!("from {start} to {end}") };
    let legend = [
        Some(format!("live between steps, {floor}")),
        Some(format!("live at a step's peak, up to {}", size(most(1)))),
        device.fatal_error().map(|it| format!("the request that failed, {}", size(it.requested))),
        Some(format!("reserved, up to {}", size(most(3)))),
    ];
    for ((colour, glyph), text) in COLOURS.into_iter().zip(glyphs.layers).zip(legend) {
        if let Some(text) = text {
            sheet.line(&[(colour, &format!("{:AXIS$}  {glyph} ", "")), (Colour::Plain, &text)]);
        }
    }
}

/// Draws live against reserved bytes as one bar, for a job with no steps or a snapshot with no
/// history.
fn bar(sheet: &mut Sheet, glyphs: &Glyphs, device: &DeviceReport) {
    let (label, live, reserved) = match device.fatal_error() {
        Some(error) => ("at the error", error.card.live, error.card.reserved()),
        None => ("at most", device.peak_allocated, device.peak_reserved),
    };
    if reserved > 0 {
        let cells = scaled(live, reserved, COLUMNS as u64) as usize;
        let [full, .., empty] = glyphs.layers;
        let legend = format!("{full} {} live, {empty} {} reserved", size(live), size(reserved));
        sheet.gap();
        sheet.lines(label, vec![full.repeat(cells) + &empty.repeat(COLUMNS - cells), legend]);
    }
}
