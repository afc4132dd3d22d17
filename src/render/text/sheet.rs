//! Laying out terminal text in labelled rows of at most 80 columns.
//!
//! All text is escaped on the way in, so that names from a job cannot send control sequences to the
//! terminal.

use crate::diagnose::{Line, Verdict};
use crate::util::escape::{escaped, is_hidden};
use std::fmt::Write;
use std::sync::LazyLock;
use textwrap::{Options, WordSplitter};
use unicode_width::UnicodeWidthChar;

/// The width of a text report, in terminal columns.
pub const WIDTH: usize = 80;
/// The columns that a row's label takes, with its margins.
const LABEL_WIDTH: usize = 16;
/// The columns beside a label.
pub(super) const ROOM: usize = WIDTH - LABEL_WIDTH;
/// Text is cut after this many characters. No sentence of a genuine report is so long.
const MAX_TEXT: usize = 4096;
/// Marks where text was cut.
const CUT: &str = "...";

/// What the output may contain besides printable ASCII.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Style {
    /// Whether to use ANSI colour codes.
    pub colour: bool,
    /// Whether to write every character outside ASCII as an escape.
    pub ascii: bool,
}

impl Style {
    /// A style with no colour, and with ASCII only if the locale is set and is not UTF-8. A
    /// terminal that expects another encoding takes some bytes of UTF-8 for control codes. The
    /// environment is read at the first call only.
    pub fn of_locale() -> Self {
        static ASCII: LazyLock<bool> = LazyLock::new(|| {
            let values = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().filter_map(std::env::var_os);
            let mut locales = values.map(|it| it.to_string_lossy().to_lowercase());
            locales
                .find(|it| !it.is_empty())
                .is_some_and(|it| !it.replace('-', "").contains("utf8"))
        });
        Self { colour: false, ascii: *ASCII }
    }
}

/// Makes `text` one line that is safe for a terminal. Tabs and newlines become spaces, other hidden
/// characters become Python's escapes, and very long text is cut.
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

/// Rewrites JSON in ASCII, with `\u` escapes for other characters and no carriage returns.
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

/// The terminal columns that `text` takes. Some characters take two, and some none.
pub(super) fn width(text: &str) -> usize {
    text.chars().filter_map(char::width).sum()
}

/// Makes `text` printable and wraps it into lines, without splitting words at hyphens.
pub(super) fn wrap(text: &str, options: Options, style: Style) -> Vec<String> {
    let options = options.word_splitter(WordSplitter::NoHyphenation);
    textwrap::wrap(&printable(text, style), options).into_iter().map(String::from).collect()
}

/// The longest prefix of `text` that fits in `columns`. `text` must be printable.
fn start(text: &str, columns: usize) -> &str {
    let mut used = 0;
    let end = text.find(|letter: char| {
        used += letter.width().unwrap_or(0);
        used > columns
    });
    &text[..end.unwrap_or(text.len())]
}

/// How a span of text is highlighted, if the style has colour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Colour {
    /// The terminal's default.
    Plain,
    /// Dim, for secondary text.
    Faint,
    /// Bold, for labels and headings.
    Strong,
    /// Bold red, for problems.
    Bad,
    /// Bold green, for a healthy verdict.
    Good,
    /// Cyan, for the chart's live bytes.
    Live,
}

impl Colour {
    /// The colour of a verdict's name.
    pub fn of(verdict: Verdict) -> Self {
        if verdict == Verdict::Healthy { Self::Good } else { Self::Bad }
    }
}

/// Terminal text that is being built line by line. Convert it into a `String` to print it.
pub struct Sheet {
    text: String,
    /// Whether colour and characters outside ASCII may be written.
    pub(super) style: Style,
}

impl From<Sheet> for String {
    fn from(sheet: Sheet) -> Self {
        sheet.text
    }
}

impl Sheet {
    /// An empty sheet.
    pub fn new(style: Style) -> Self {
        Self { text: String::new(), style }
    }

    /// Appends one line made of coloured spans, and cuts it if it is too long.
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

    /// The number of lines so far.
    pub(super) fn height(&self) -> usize {
        self.text.lines().count()
    }

    /// Appends an empty line, unless the sheet already ends with one.
    pub(super) fn gap(&mut self) {
        if !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    /// Makes `text` printable and cuts it to `columns`, with `...` at the cut.
    pub(super) fn fit(&self, text: &str, columns: usize) -> String {
        let text = printable(text, self.style);
        match columns.checked_sub(CUT.len()) {
            _ if width(&text) <= columns => text,
            Some(columns) => format!("{}{CUT}", start(&text, columns)),
            None => String::new(),
        }
    }

    /// Names a line, as in `train.py:12 in main`, within `columns`. A long file name is cut first,
    /// so that the line's number stays. A cell's function is left out instead.
    pub(super) fn place(&self, line: &Line, columns: usize) -> String {
        let (name, whole) = (line.label().file_name(), line.to_string());
        if width(&whole) > columns && crate::track::names::is_cell(&line.file) {
            return self.fit(&line.place(), columns);
        }
        let rest = printable(&whole[name.len()..], self.style);
        let name = self.fit(&name, columns.saturating_sub(width(&rest)).max(columns / 2));
        self.fit(&format!("{name}{rest}"), columns)
    }

    /// Wraps `text` to the columns beside a label.
    pub(super) fn wrap(&self, text: &str) -> Vec<String> {
        wrap(text, Options::new(ROOM), self.style)
    }

    /// Wraps `text` to the full width, with a hanging indent.
    pub(super) fn hang(&self, text: &str) -> Vec<String> {
        let mut lines = wrap(text, Options::new(WIDTH).subsequent_indent("  "), self.style);
        lines.retain(|line| !line.is_empty());
        lines
    }

    /// Appends `text` across the full width, with a hanging indent.
    pub fn paragraph(&mut self, text: &str) {
        self.headline(text, Colour::Plain, "");
    }

    /// Appends a paragraph in which `word` is shown in `colour`.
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

    /// Appends a row: `label` on the left, and `text` wrapped beside it.
    pub fn row(&mut self, label: &str, text: &str) {
        self.lines(label, self.wrap(text));
    }

    /// Appends a row whose text is already split into lines. Only the first has the label.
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

    /// Appends a row for a path, which is broken after a slash where possible.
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

    /// Appends a line of code, which runs past the margin instead of being wrapped.
    pub(super) fn code_row(&mut self, label: &str, code: &str) {
        self.paint(Colour::Strong, &self.label(label));
        self.text += &format!("{}\n", printable(code, self.style));
    }

    /// Appends a row in which a long word runs past the margin instead of being broken.
    pub(super) fn unbroken_row(&mut self, label: &str, text: &str) {
        let lines = wrap(text, Options::new(ROOM).break_words(false), self.style);
        self.paint(Colour::Strong, &self.label(label));
        self.text += &lines.join(&format!("\n{:LABEL_WIDTH$}", ""));
        self.text.push('\n');
    }
}
