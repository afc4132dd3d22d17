//! A site's stack, as reports show it.

use super::finding::Purpose;
use crate::track::names::{self, Label, PLACEHOLDER};
use crate::track::{FrameView, Function, Landmarks, SiteId, Stacks, Tracker};
use crate::units::count;
use crate::util::cells;
use serde::{Deserialize, Serialize, Serializer};

/// How many frames are kept at each end of a stack. A deeper stack loses its middle.
const INNERMOST: usize = 192;
const OUTERMOST: usize = 63;

/// One frame of a stack, by source line.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "StoredLine<String>")]
pub struct Line {
    /// The path of the source file, or the name under which a cell was compiled.
    pub file: String,
    /// The line's number, or 0 in a placeholder for frames that were left out.
    pub line: u32,
    /// The name of the function that the line is in.
    pub function: String,
    /// Whether the code is a library's, and not the user's own.
    pub library: bool,
}

/// A [`Line`] in a report. In memory, the numbers of cells are kept apart, in [`cells`].
#[derive(Serialize, Deserialize)]
struct StoredLine<Text> {
    file: Text,
    line: u32,
    function: Text,
    library: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cell: Option<u32>,
}

impl Serialize for Line {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let FrameView { file, line, function, library } = self.view();
        let cell = names::cell_number(file);
        StoredLine { file, line, function, library, cell }.serialize(serializer)
    }
}

impl From<StoredLine<String>> for Line {
    fn from(StoredLine { file, line, function, library, cell }: StoredLine<String>) -> Self {
        cell.inspect(|&number| cells::note_stored(&file, number));
        Self { file, line, function, library }
    }
}

/// A call stack, from the innermost frame to the user's outermost function.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stack(pub Vec<Line>);

/// A placeholder line for frames that are not kept.
fn gap(what: &str) -> Line {
    Line { file: PLACEHOLDER.into(), line: 0, function: format!("({what})"), library: true }
}

/// What the placeholder in a sum of stacks says. Its frames no longer show their purpose.
fn various(purpose: Purpose) -> String {
    match purpose {
        Purpose::Other => "various calls".into(),
        purpose => format!("various calls for {}", purpose.name()),
    }
}

impl Stack {
    /// The stack of `site`. In a very deep one, a placeholder replaces the middle.
    pub fn of(site: SiteId, tracker: &Tracker) -> Self {
        Self::within(site, tracker.stacks())
    }

    /// As [`Self::of`], for a caller that has only the tracker's stacks.
    pub(crate) fn within(site: SiteId, stacks: &Stacks) -> Self {
        let remainder = stacks.is_remainder(site).then_some(None);
        let frames = remainder.into_iter().chain(stacks.lines(site).map(Some));
        Self::shortened(frames.collect(), "further stacks")
    }

    /// What the stacks of a group from [`super::sums`] have in common: the frames at both ends, and
    /// the lines by which they were grouped. Placeholders stand for the rest.
    pub(crate) fn of_all(sites: &[SiteId], tracker: &Tracker) -> Self {
        let (stacks, first, others) = (tracker.stacks(), sites[0], &sites[1..]);
        if others.is_empty() {
            return Self::of(first, tracker);
        }
        let lines = Vec::from_iter(stacks.lines(first));
        let (mut inner, mut outer) = stacks.shared_ends(first, others);
        let Landmarks { own, users, layer, framework } =
            Landmarks::of(lines.iter().map(|&it| it.into()));
        let key = |site| stacks.line_keys(site).layer;
        let shared = match others.iter().all(|&site| key(site) == key(first)) {
            true => [own, users, layer, framework],
            false => {
                // Several lines of a framework go by the one at which it was entered.
                if let Some(entry) = framework {
                    (inner, outer) = (0, outer.min(lines.len() - entry));
                }
                [users.or(own), None, None, None]
            }
        };
        let is_kept = |at| at < inner || at >= lines.len() - outer || shared.contains(&Some(at));
        let mut frames =
            Vec::from_iter(lines.iter().enumerate().map(|(at, &it)| is_kept(at).then_some(it)));
        frames.insert(inner, None);
        frames.dedup_by(|a, b| a.is_none() && b.is_none());
        Self::shortened(frames, &various(Purpose::of(first, tracker)))
    }

    /// The stack of `frames`, in which `None` is a placeholder that says `missing`.
    fn shortened(mut frames: Vec<Option<(&Function, u32)>>, missing: &str) -> Self {
        let is_users = |frame: &Option<(&Function, u32)>| frame.is_some_and(|it| !it.0.library);
        if let Some(outermost) = frames.iter().rposition(is_users) {
            let ends_in_gap = frames[outermost..].iter().any(Option::is_none);
            frames.truncate(outermost + 1);
            frames.extend(ends_in_gap.then_some(None));
        }
        let hidden = frames.len().saturating_sub(INNERMOST + OUTERMOST);
        let (inner, rest) = frames.split_at(INNERMOST.min(frames.len()));
        let middle = (hidden > 0).then(|| gap(&(count(hidden as u64, "frame") + " left out")));
        let line = |frame: &Option<_>| frame.map_or_else(|| gap(missing), Line::of);
        let outer = rest[hidden..].iter().map(line);
        let mut stack = Self(inner.iter().map(line).chain(middle).chain(outer).collect());
        // Executed text that has given way is not the user's, for any reader of the report.
        let users = stack.landmarks().users.unwrap_or(0);
        stack.0[..users].iter_mut().for_each(|line| line.library = true);
        stack
    }

    /// The own line as a phrase, such as ` at train.py:12 in main`. Under a framework, the user's line
    /// follows it. An empty stack gives nothing.
    pub fn at(&self) -> String {
        self.described().map(|line| format!(" at {line}")).unwrap_or_default()
    }

    /// The own line for a sentence, as in `model.py:90 in forward (under train.py:12)`.
    pub(crate) fn described(&self) -> Option<String> {
        let Landmarks { own, users, .. } = self.landmarks();
        let under =
            users.filter(|_| users != own).map(|at| format!(" (under {})", self.0[at].place()));
        Some(format!("{}{}", self.0[own?], under.unwrap_or_default()))
    }

    /// The line that stands for the stack: the user's innermost or, under a framework or if the user
    /// has none, a library's. See [`Landmarks`].
    pub fn own_line(&self) -> Option<&Line> {
        self.0.get(self.landmarks().own?)
    }

    /// The positions of the frames that matter.
    pub fn landmarks(&self) -> Landmarks {
        Landmarks::of(self.0.iter().map(Line::view))
    }

    /// The purpose that a sum of stacks states. `None` for a single stack.
    pub(crate) fn purpose_of_sum(&self) -> Option<Purpose> {
        use Purpose::*;
        let mut gaps = self.0.iter().filter(|line| line.file == PLACEHOLDER);
        let said = gaps.next()?.function.strip_prefix('(')?.strip_suffix(')')?;
        [Parameters, OptimizerState, Gradients, Workspace, Other]
            .into_iter()
            .find(|&it| various(it) == said)
    }
}

impl Line {
    /// Copies a function and a line number from the tracker's stacks.
    pub(crate) fn of((Function { file, name, library, .. }, line): (&Function, u32)) -> Self {
        Self { file: file.clone(), line, function: name.clone(), library: *library }
    }

    /// What [`Landmarks`] needs of it.
    pub fn view(&self) -> FrameView<'_> {
        let Self { file, line, function, library } = self;
        FrameView { file, line: *line, function, library: *library }
    }

    /// What it is called, in parts.
    pub fn label(&self) -> Label<'_> {
        Label::new(&self.file, self.line, &self.function)
    }

    /// The file's name and the line's number, as in `job.py:12`.
    pub(crate) fn place(&self) -> String {
        self.label().place()
    }
}

impl std::fmt::Display for Line {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.label().fmt(f)
    }
}
