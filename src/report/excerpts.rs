//! Excerpts of the user's source. A report carries them because it is read later and elsewhere.

use super::Report;
use crate::diagnose::{Finding, Line, Remedy, Stack};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use std::path::Path;

/// How many lines are kept on each side of the line itself.
const CONTEXT: u32 = 2;
const MAX_EXCERPTS: usize = 96;
/// The most stacks whose lines are looked up.
const MAX_STACKS: usize = 384;
/// How many of the user's calling lines are given with a stack's own line.
const MAX_CALLERS: usize = 2;
/// These bound the work on a damaged report. A job's has no deeper stack, and no more remedies.
const MAX_DEPTH: usize = 256;
const MAX_REMEDIES: usize = 3;
/// The most lines that [`Sources`] caches. Any further ones are read each time.
const MAX_REMEMBERED: usize = 1024;
const MAX_COLUMNS: usize = 200;

/// A few lines of source around one line of a stack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Excerpt {
    /// The file's path, as the stack gives it.
    pub file: String,
    /// The number of the line that the stack refers to.
    pub line: u32,
    /// The number of the first line in `text`.
    pub first_line: u32,
    /// That line and up to two on each side, each cut to 200 characters.
    pub text: Vec<String>,
}

impl Excerpt {
    /// Reads the excerpt around a line.
    fn read(&Line { ref file, line, .. }: &Line) -> Option<Self> {
        let first_line = line.saturating_sub(CONTEXT).max(1);
        let text = (crate::util::source::read(file)?.lines())
            .take(line.saturating_add(CONTEXT) as usize)
            .skip(first_line as usize - 1)
            .map(|text| text.trim_end().chars().take(MAX_COLUMNS).collect())
            .collect();
        Some(Self { file: file.clone(), line, first_line, text })
            .filter(|excerpt| excerpt.own_text().is_some())
    }

    /// The trimmed text of `line` itself. `None` if `text` does not include it.
    pub fn own_text(&self) -> Option<&str> {
        Some(self.text.get(self.line.checked_sub(self.first_line)? as usize)?.trim())
    }
}

/// A reader of excerpts. It caches what it has read, since people edit their scripts while a job
/// runs.
#[derive(Default)]
pub struct Sources {
    known: FxHashMap<(String, u32), Option<Excerpt>>,
    only_python: bool,
}

impl Sources {
    /// A reader that opens only Python files. It is for stacks from someone else's trace or
    /// snapshot, which can name any path.
    pub fn only_python() -> Self {
        Self { only_python: true, ..Self::default() }
    }

    /// Gives the report the excerpts of its most important stacks, from this machine's files. The
    /// line to edit is often the caller of a helper that allocates, so callers are read too.
    pub fn add_excerpts(&mut self, report: &mut Report) {
        let findings = report.findings.iter().map(|entry| &entry.finding);
        let errors = report.devices.iter().filter_map(|device| device.fatal_error());
        let rescues = report.devices.iter().flat_map(|device| &device.rescues);
        let misses = report.devices.iter().flat_map(|device| &device.near_misses);
        let all_errors = report.devices.iter().flat_map(|device| &device.errors);
        let tables = report.devices.iter().map(|device| &device.table);
        let leading = (findings.clone().take(8).map(|finding| &finding.stack))
            .chain(errors.chain(rescues.map(|it| &it.failure)).map(|error| &error.stack))
            .chain(misses.map(|finding| &finding.stack));
        let others =
            (findings.clone().take(2).flat_map(|it| &it.sites).map(|share| share.stack.clone()))
                .chain(all_errors.map(|entry| entry.failure.stack.clone()))
                .chain(tables.flat_map(|table| table.sites.iter().map(|site| table.stack(site))));
        let others = Vec::from_iter(others.take(MAX_STACKS));
        let lines = (leading.take(MAX_STACKS))
            .flat_map(|stack| stack.own_line().into_iter().chain(stack.callers()))
            .chain(findings.take(8).flat_map(Finding::lines_to_edit))
            .chain(others.iter().filter_map(Stack::own_line))
            .chain(others.iter().flat_map(Stack::callers));
        let mut seen = FxHashSet::default();
        let lines = lines.filter(|line| seen.insert((&line.file, line.line)));
        let excerpts = lines.filter_map(|line| self.of(line)).take(MAX_EXCERPTS).collect();
        report.excerpts = excerpts;
    }

    /// The excerpt around a line, from the cache if it is there.
    fn of(&mut self, line: &Line) -> Option<Excerpt> {
        if self.only_python && !is_python(line.file.as_ref()) {
            return None;
        }
        let key = (line.file.clone(), line.line);
        if self.known.len() >= MAX_REMEMBERED && !self.known.contains_key(&key) {
            return Excerpt::read(line);
        }
        self.known.entry(key).or_insert_with(|| Excerpt::read(line)).clone()
    }
}

/// Whether it is a cell of this process, or both the name and whatever a symbolic link leads to end in `.py`.
fn is_python(file: &Path) -> bool {
    let ends_well = |path: &Path| path.extension().is_some_and(|it| it == "py");
    file.to_str().is_some_and(|name| crate::util::cells::source(name).is_some())
        || ends_well(file) && file.canonicalize().is_ok_and(|target| ends_well(&target))
}

impl Stack {
    /// The nearest lines of the user's that led to the own line, innermost first.
    pub(crate) fn callers(&self) -> impl Iterator<Item = &Line> {
        let own = self.own_line().map(|own| (&own.file, own.line));
        let others = self.0.iter().filter(move |it| Some((&it.file, it.line)) != own);
        others.filter(|it| !it.library).take(MAX_CALLERS)
    }
}

impl Finding {
    /// The user's lines in its stack that its remedies name. They can be far out from the own line.
    pub(crate) fn lines_to_edit(&self) -> impl Iterator<Item = &Line> {
        let is_named = |line: &&Line| {
            let place = line.place();
            self.remedies.iter().take(MAX_REMEDIES).any(|Remedy { text, .. }| {
                let mut rests = text.split(&place).skip(1);
                rests.any(|rest| !rest.starts_with(|it: char| it.is_ascii_digit()))
            })
        };
        self.stack.0.iter().filter(|line| !line.library).take(MAX_DEPTH).filter(is_named)
    }
}

impl Report {
    /// The source around `line`, if the report has it.
    pub fn excerpt(&self, line: &Line) -> Option<&Excerpt> {
        self.excerpts
            .iter()
            .find(|excerpt| (&excerpt.file, excerpt.line) == (&line.file, line.line))
    }
}
