//! An inspection as text.

use super::sheet::{ROOM, Sheet, Style, wrap};
use crate::diagnose::Inspection;
use crate::render::facts::inspection::{Section, card, details, heading, holders};
use crate::units::size;
use textwrap::Options;

/// The columns of a size, with its margin.
const SIZE_WIDTH: usize = 12;
/// A row with less than one part in this many of the live bytes is left out, unless it is the first.
const SMALL: u64 = 200;
const MAX_HOLDERS: usize = 8;
const MAX_DETAILS: usize = 5;

fn section(sheet: &mut Sheet, (label, rows): Section, most: usize, live: u64) {
    let shown = rows.iter().enumerate().filter(|(at, row)| *at == 0 || row.0 >= live / SMALL);
    let lines = shown.take(most).flat_map(|(_, (bytes, text))| {
        let lines = wrap(text, Options::new(ROOM - SIZE_WIDTH), sheet.style);
        let sizes = [size(*bytes)].into_iter().chain(std::iter::repeat(String::new()));
        sizes.zip(lines).map(|(size, line)| format!("{size:>0$}  {line}", SIZE_WIDTH - 2))
    });
    let lines = lines.collect();
    sheet.lines(label, lines);
}

/// What `print(vramscope.inspect())` shows. Code is not wrapped, so that it can be copied.
pub fn inspection(inspection: &Inspection, style: Style) -> String {
    let mut sheet = Sheet::new(style);
    for device in &inspection.devices {
        sheet.paragraph(&format!("vramscope: {}", heading(inspection, device)));
        sheet.row("memory", &card(device));
        section(&mut sheet, holders(device), MAX_HOLDERS, device.memory.live);
        for cure in &device.remedies {
            sheet.row("fix", &cure.remedy.text);
            for (number, cell) in cure.cells.iter().enumerate() {
                for (at, line) in cell.lines().enumerate() {
                    let label = if number == 0 { "  run" } else { "  then run" };
                    sheet.code_row(if at == 0 { label } else { "" }, line);
                }
            }
        }
        for each in details(device) {
            section(&mut sheet, each, MAX_DETAILS, device.memory.live);
        }
    }
    for note in &inspection.notes {
        match inspection.devices.is_empty() {
            true => sheet.paragraph(&format!("vramscope: {note}")),
            false => sheet.row("note", note),
        }
    }
    sheet.into()
}
