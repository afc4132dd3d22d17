//! Lines of at most 80 columns, in which text from the job cannot steer the terminal.

use crate::diagnose::{Line, Verdict};
use crate::util::escape::{escaped, is_hidden};
use std::fmt::Write;
use textwrap::{Options, WordSplitter};
use unicode_width::UnicodeWidthChar;

pub const WIDTH: usize = 80;
const LABEL_WIDTH: usize = 16;
/// The columns beside a label.
pub(super) const ROOM: usize = WIDTH - LABEL_WIDTH;
/// In characters. No honest sentence is longer.
const MAX_TEXT: usize = 4096;
const CUT: &str = "...";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Style {
    pub colour: bool,
    /// Other characters are written as escapes.
    pub ascii: bool,
}

impl Style {
    /// With no colour. A terminal that expects another encoding takes parts of UTF-8 for controls.
    pub fn of_locale() -> Self {
        let values = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().filter_map(std::env::var_os);
        let locale = values.map(|it| it.to_string_lossy().to_lowercase()).find(|it| !it.is_empty());
        let ascii = locale.is_some_and(|locale| !locale.replace('-', "").contains("utf8"));
        Self { colour: false, ascii }
    }
}

/// One line, with Python's escapes for what a terminal must not be sent.
pub fn printable(text: &str, style: Style) -> String {
    let mut line = String::new();
    for (at, letter) in text.chars().enumerate() {
        match letter {
            _ if at == MAX_TEXT => return line + CUT,
            '\t' | '\n' => line.push(' '),
            _ if is_hidden(letter) || style.ascii && !letter.is_ascii() => line += &escaped(letter),
            _ => line.push(letter),
        }
    }
    line
}

/// The same JSON in printable ASCII, with plain line ends.
pub fn portable_json(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for letter in json.trim().chars() {
        match letter {
            '\r' => {}
            ..='~' => text.push(letter),
            _ => (letter.encode_utf16(&mut [0; 2]).iter())
                .for_each(|unit| _ = write!(text, "\\u{unit:04x}")),
        }
    }
    text
}

pub(super) fn width(text: &str) -> usize {
    text.chars().filter_map(char::width).sum()
}

/// The lines of `text`, made printable.
pub(super) fn wrap(text: &str, options: Options, style: Style) -> Vec<String> {
    let options = options.word_splitter(WordSplitter::NoHyphenation);
    textwrap::wrap(&printable(text, style), options).into_iter().map(String::from).collect()
}

/// The start of `text`, which must be printable.
fn start(text: &str, columns: usize) -> &str {
    let mut used = 0;
    let end = text.find(|letter: char| {
        used += letter.width().unwrap_or(0);
        used > columns
    });
    &text[..end.unwrap_or(text.len())]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Colour {
    Plain,
    Faint,
    Strong,
    Bad,
    Good,
    Live,
}

impl Colour {
    pub fn of(verdict: Verdict) -> Self {
        if verdict == Verdict::Healthy { Self::Good } else { Self::Bad }
    }
}

pub struct Sheet {
    text: String,
    pub(super) style: Style,
}

impl From<Sheet> for String {
    fn from(sheet: Sheet) -> Self {
        sheet.text
    }
}

impl Sheet {
    pub fn new(style: Style) -> Self {
        Self { text: String::new(), style }
    }

    /// One line, which is cut if it is too long.
    pub(super) fn line(&mut self, spans: &[(Colour, &str)]) {
        let mut left = WIDTH;
        for &(colour, text) in spans {
            let text = self.fit(text, left);
            left -= width(&text);
            self.paint(colour, &text);
        }
        self.text.truncate(self.text.trim_end_matches(' ').len());
        self.text.push('\n');
    }

    fn paint(&mut self, colour: Colour, text: &str) {
        let code = match colour {
            _ if !self.style.colour || text.trim().is_empty() => return self.text += text,
            Colour::Plain => return self.text += text,
            Colour::Faint => "2",
            Colour::Strong => "1",
            Colour::Bad => "1;31",
            Colour::Good => "1;32",
            Colour::Live => "36",
        };
        let _ = write!(self.text, "\x1b[{code}m{text}\x1b[0m");
    }

    pub(super) fn height(&self) -> usize {
        self.text.lines().count()
    }

    pub(super) fn gap(&mut self) {
        if !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    /// Printable, and cut to `columns`.
    pub(super) fn fit(&self, text: &str, columns: usize) -> String {
        let text = printable(text, self.style);
        match columns.checked_sub(CUT.len()) {
            _ if width(&text) <= columns => text,
            Some(columns) => format!("{}{CUT}", start(&text, columns)),
            None => String::new(),
        }
    }

    /// As [`Self::fit`], but the line's number stays.
    pub(super) fn place(&self, line: &Line, columns: usize) -> String {
        let name = line.file.rsplit('/').next().unwrap_or_default();
        let rest = printable(&format!(":{} in {}", line.line, line.function), self.style);
        let name = self.fit(name, columns.saturating_sub(width(&rest)).max(columns / 2));
        self.fit(&format!("{name}{rest}"), columns)
    }

    /// The lines of a row.
    pub(super) fn wrap(&self, text: &str) -> Vec<String> {
        wrap(text, Options::new(ROOM), self.style)
    }

    /// The lines of a paragraph.
    pub(super) fn hang(&self, text: &str) -> Vec<String> {
        let mut lines = wrap(text, Options::new(WIDTH).subsequent_indent("  "), self.style);
        lines.retain(|line| !line.is_empty());
        lines
    }

    pub fn paragraph(&mut self, text: &str) {
        self.headline(text, Colour::Plain, "");
    }

    /// A paragraph in which `word` stands out.
    pub(super) fn headline(&mut self, text: &str, colour: Colour, word: &str) {
        for line in self.hang(text) {
            match line.split_once(word) {
                Some((before, after)) => {
                    self.line(&[(Colour::Plain, before), (colour, word), (Colour::Plain, after)])
                }
                None => self.line(&[(Colour::Plain, &line)]),
            }
        }
    }

    pub fn row(&mut self, label: &str, text: &str) {
        self.lines(label, self.wrap(text));
    }

    pub(super) fn lines(&mut self, label: &str, lines: Vec<String>) {
        for (at, line) in lines.iter().enumerate() {
            let label = self.label(if at == 0 { label } else { "" });
            self.line(&[(Colour::Strong, &label), (Colour::Plain, line)]);
        }
    }

    fn label(&self, label: &str) -> String {
        let label = self.fit(label, LABEL_WIDTH - 3);
        format!("  {label}{}", " ".repeat(LABEL_WIDTH - 2 - width(&label)))
    }

    /// A row that breaks after a slash where it can.
    pub fn path_row(&mut self, label: &str, path: &std::path::Path) {
        let mut lines = vec![String::new()];
        for part in printable(&path.to_string_lossy(), self.style).split_inclusive('/') {
            match lines.last_mut().filter(|line| width(line) + width(part) <= ROOM) {
                Some(line) => *line += part,
                None => lines.extend(self.wrap(part)),
            }
        }
        lines.retain(|line| !line.is_empty());
        self.lines(label, lines);
    }

    /// A row in which a long word passes the margin.
    pub(super) fn unbroken_row(&mut self, label: &str, text: &str) {
        let lines = wrap(text, Options::new(ROOM).break_words(false), self.style);
        self.paint(Colour::Strong, &self.label(label));
        self.text += &lines.join(&format!("\n{:LABEL_WIDTH$}", ""));
        self.text.push('\n');
    }
}
