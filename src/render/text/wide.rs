//! Paragraphs and tables for `whatif`, `bench` and `doctor`, whose columns need a wider line.

use super::sheet::{Style, printable, width, wrap};
use textwrap::Options;

/// The columns at which these paragraphs wrap.
const WIDE: usize = 100;

/// Wraps `text` beside `head`, with later lines indented to match. Words are never broken.
pub fn paragraph(head: &str, text: &str, style: Style) -> String {
    let options = Options::new(WIDE - head.len()).break_words(false);
    let lines = text.split('\n').flat_map(|line| wrap(line, options.clone(), style));
    format!("{head}{}", Vec::from_iter(lines).join(&format!("\n{:1$}", "", head.len())))
}

/// The lines of a table. The first column is flush left, and the others flush right.
pub fn table<const COLUMNS: usize>(rows: &[[String; COLUMNS]], style: Style) -> String {
    let most = |column: usize| rows.iter().map(|row| width(&row[column])).max().unwrap_or(0);
    let line = |row: &[String; COLUMNS]| {
        let cells = row.iter().enumerate().map(|(column, cell)| {
            let padding = " ".repeat(most(column) - width(cell));
            if column == 0 { format!("{cell}{padding}") } else { format!("  {padding}{cell}") }
        });
        printable(String::from_iter(cells).trim_end(), style) + "\n"
    };
    rows.iter().map(line).collect()
}
