//! A site's stack, as reports show it.

use crate::track::{Function, SiteId, Stacks, Tracker};
use crate::units::count;
use serde::{Deserialize, Serialize};

/// How many frames are kept at each end of a stack. A deeper stack loses its middle.
const INNERMOST: usize = 192;
const OUTERMOST: usize = 63;
/// The file name of a placeholder line.
const GAP: &str = "<vramscope>";

/// One frame of a stack, by source line.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Line {
    /// The path of the source file.
    pub file: String,
    /// The line's number, or 0 in a placeholder for frames that were left out.
    pub line: u32,
    /// The name of the function that the line is in.
    pub function: String,
    /// Whether the code is a library's, and not the user's own.
    pub library: bool,
}

/// A call stack, from the innermost frame to the user's outermost function.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stack(pub Vec<Line>);

/// A placeholder line for frames that are not kept.
fn gap(what: String) -> Line {
    Line { file: GAP.into(), line: 0, function: format!("({what})"), library: true }
}

impl Stack {
    /// The stack of `site`. In a very deep one, a placeholder replaces the middle.
    pub fn of(site: SiteId, tracker: &Tracker) -> Self {
        Self::within(site, tracker.stacks())
    }

    /// As [`Self::of`], for a caller that has only the tracker's stacks.
    pub(crate) fn within(site: SiteId, stacks: &Stacks) -> Self {
        let mut lines: Vec<_> = stacks.lines(site).collect();
        if let Some(outermost) = lines.iter().rposition(|(function, _)| !function.library) {
            lines.truncate(outermost + 1);
        }
        let remainder = stacks.is_remainder(site).then(|| gap("further stacks".into()));
        let hidden = lines.len().saturating_sub(INNERMOST + OUTERMOST);
        let (inner, rest) = lines.split_at(INNERMOST.min(lines.len()));
        let middle = (hidden > 0).then(|| gap(count(hidden as u64, "frame") + " left out"));
        let inner = remainder.into_iter().chain(inner.iter().copied().map(Line::of));
        Self(inner.chain(middle).chain(rest[hidden..].iter().copied().map(Line::of)).collect())
    }

    /// The own line as a phrase, such as ` at train.py:12 in main`. An empty stack gives nothing.
    pub fn at(&self) -> String {
        self.own_line().map(|line| format!(" at {line}")).unwrap_or_default()
    }

    /// The innermost line in the user's code or, if there is none, the innermost of all.
    pub fn own_line(&self) -> Option<&Line> {
        self.0.iter().find(|line| !line.library).or(self.0.first())
    }
}

impl Line {
    /// Copies a function and a line number from the tracker's stacks.
    pub(crate) fn of((Function { file, name, library, .. }, line): (&Function, u32)) -> Self {
        Self { file: file.clone(), line, function: name.clone(), library: *library }
    }

    /// The file's name and the line's number, as in `job.py:12`.
    pub(crate) fn place(&self) -> String {
        format!("{}:{}", self.file.rsplit('/').next().unwrap_or_default(), self.line)
    }
}

impl std::fmt::Display for Line {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        if self.file == GAP {
            return f.write_str(&self.function);
        }
        write!(f, "{} in {}", self.place(), self.function)
    }
}
