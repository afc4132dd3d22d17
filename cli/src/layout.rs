//! Tables, paragraphs and JSON on standard output.

use std::io::{self, Write};
use vramscope::render::text::{self, Style, wide};
use vramscope::replay::Fit;
use vramscope::units::{MIB, grouped};

/// Prints a line. Unlike `println!`, it does not panic on a closed pipe.
pub fn show(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}

/// Escapes text for the terminal. Names and reasons come from files, and may hold control codes.
pub fn printable(text: &str) -> String {
    text::printable(text, Style::of_locale())
}

/// Prints `text`, escaped and wrapped.
pub fn paragraph(text: &str) {
    show(&wide::paragraph("", &printable(text), Style::of_locale()));
}

/// Prints a table between two empty lines.
pub fn table<const COLUMNS: usize>(heads: [&str; COLUMNS], rows: Vec<[String; COLUMNS]>) {
    let rows = [vec![heads.map(String::from)], rows].concat();
    show(&format!("\n{}", wide::table(&rows, Style::of_locale())));
}

/// Prints `value` as indented JSON, in ASCII.
pub fn json(value: serde_json::Value) {
    show(&text::portable_json(&format!("{value:#}")));
}

/// A size in whole MiB, rounded up. Cards are compared closely, so their sizes keep every digit.
pub fn mebibytes(bytes: u64) -> String {
    format!("{} MiB", grouped(bytes.div_ceil(MIB)))
}

/// The warning for a trace that failed on a larger card than the smallest that it fits.
pub fn unsteadiness(name: &str, fit: &Fit) -> Option<String> {
    let [card, fails_at, safe] = [fit.card, fit.fails_at?, fit.safe].map(mebibytes);
    Some(format!(
        "{name} fits in {card} but not in {fails_at}. From {safe} up, every card tried fits."
    ))
}
