//! Matches the lines of code of one run with those of another.
//!
//! Between runs the code is edited, moved and renamed, so no one feature identifies a line. Every
//! pair that could be the same is scored by what it shares, and the best pairs are taken first
//! (greedy bipartite matching).

use crate::diagnose::Line;
use crate::render::facts::places::{Place, tail};
use crate::report::Report;
use rustc_hash::{FxHashMap, FxHashSet};

/// Two source lines count as one line, edited, if the Sørensen-Dice coefficient of their letter
/// pairs is at least this.
const SIMILAR: f64 = 0.6;

/// A place, with the features by which it is recognised in the other run.
pub(super) struct Marks<'a> {
    /// The line of code and its figures.
    pub place: Place<'a>,
    /// The line's source text, trimmed, if the report has it.
    pub source: Option<&'a str>,
    file: &'a str,
    function: &'a str,
    number: u32,
    /// Its position among its function's lines that hold memory, and how many those are.
    order: (usize, usize),
}

impl<'a> Marks<'a> {
    /// Collects the features of each place, with the source text from the excerpts of `report`.
    pub fn of(places: Vec<Place<'a>>, report: &'a Report) -> Vec<Self> {
        // An excerpt also gives the lines around its own.
        let sources = FxHashMap::from_iter(report.excerpts.iter().flat_map(|excerpt| {
            let lines = (u64::from(excerpt.first_line)..).zip(&excerpt.text);
            lines.map(|(number, text)| ((tail(&excerpt.file), number), tail(text.trim())))
        }));
        let parts = |line: Option<&'a Line>| {
            line.map_or(("", "", 0), |line| (tail(&line.file), tail(&line.function), line.line))
        };
        let mut lines = Vec::from_iter(places.iter().map(|place| parts(place.line)));
        lines.sort_unstable();
        lines.dedup();
        let marks = |place: Place<'a>| {
            let (file, function, number) = parts(place.line);
            let siblings = lines.iter().filter(|line| (line.0, line.1) == (file, function));
            let order = (siblings.clone().filter(|line| line.2 < number).count(), siblings.count());
            let source = sources.get(&(file, number.into())).copied().filter(|it| !it.is_empty());
            Self { place, source, file, function, number, order }
        };
        places.into_iter().map(marks).collect()
    }

    fn file_name(&self) -> &'a str {
        self.file.rsplit('/').next().unwrap_or_default()
    }
}

/// Scores how likely two places are to be the same line, or gives `None` if they cannot be. They
/// must share their purpose, and two of file, function and source text. `is_renamed` says that each
/// one's file is missing from the other run, so the two files count as one.
fn score(a: &Marks, b: &Marks, is_renamed: bool) -> Option<i64> {
    let shared_path =
        a.file.rsplit('/').zip(b.file.rsplit('/')).take_while(|(a, b)| a == b).count();
    let (same_file, same_function) = (shared_path > 0 || is_renamed, a.function == b.function);
    let sources = a.source.zip(b.source);
    let same_source = sources.is_some_and(|(a, b)| a == b);
    let agreements = [same_file, same_function, same_source].into_iter().filter(|&it| it).count();
    if a.place.purpose != b.place.purpose || agreements < 2 {
        return None;
    }
    let is_edited =
        !same_source && sources.is_some_and(|(a, b)| strsim::sorensen_dice(a, b) >= SIMILAR);
    let (a_place, b_place) = (&a.place, &b.place);
    let same_size = |size: fn(&Place) -> u64| size(a_place) > 0 && size(a_place) == size(b_place);
    let same_operation = a_place.operation.is_some() && a_place.operation == b_place.operation;
    let same_rate =
        a_place.leak.is_some() && !super::differ(a_place.bytes_per_step, b_place.bytes_per_step);
    let evidence = [
        (same_source, 1000),
        (is_edited, 200),
        (a.order == b.order, 100),
        (same_rate, 60),
        (same_size(|place| place.at_peak), 40),
        (same_size(|place| place.at_end), 30),
        (same_operation, 30),
        (a.number == b.number, 20),
    ];
    let evidence: i64 = evidence.into_iter().filter(|(holds, _)| *holds).map(|(_, it)| it).sum();
    // Lines that read quite differently are the same only if they have the same position among the
    // same number of lines in their function.
    let is_other = sources.is_some() && !same_source && !is_edited && a.order != b.order;
    let context = 400 * i64::from(same_function) + 150 * shared_path.min(3) as i64;
    let distance = a.order.0.abs_diff(b.order.0).min(15) as i64;
    (evidence > 0 && !is_other).then_some(evidence + context - distance)
}

/// For each place of `a`, the index of its match in `b`, if it has one. No match is used twice.
pub(super) fn pair(a: &[Marks], b: &[Marks]) -> Vec<Option<usize>> {
    let [a_names, b_names] =
        [a, b].map(|side| FxHashSet::from_iter(side.iter().map(Marks::file_name)));
    let b_is_new = Vec::from_iter(b.iter().map(|marks| !a_names.contains(marks.file_name())));
    let mut pairs = Vec::new();
    for (i, ours) in a.iter().enumerate() {
        let is_gone = !b_names.contains(ours.file_name());
        for (j, theirs) in b.iter().enumerate() {
            pairs.extend(score(ours, theirs, is_gone && b_is_new[j]).map(|score| (-score, i, j)));
        }
    }
    pairs.sort_unstable();
    let (mut partners, mut taken) = (vec![None; a.len()], vec![false; b.len()]);
    for (_, i, j) in pairs {
        if partners[i].is_none() && !taken[j] {
            (partners[i], taken[j]) = (Some(j), true);
        }
    }
    partners
}
