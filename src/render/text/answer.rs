//! The head of a report. The verdict, the evidence, the line, the holder and the start of the fix
//! take five lines at most. What has to be cut for that follows the fix in full.

use super::sheet::{Colour, ROOM, Sheet, width};
use crate::diagnose::{Finding, Kind, Line, Verdict};
use crate::report::Report;
use crate::units::{count, size};

const LINES_BEFORE_FIX: usize = 4;
const MAX_CALLERS: usize = 2;
/// How the summary's last sentence begins, if the card is or will be full.
const OUTLOOK: &str = " Out of memory in ";

/// The finding behind the verdict.
pub(super) fn reason(report: &Report) -> Option<&Finding> {
    report.findings.iter().map(|entry| &entry.finding).find(|it| it.kind != Kind::Survivor)
}

/// The text of a line of the job, if the report has it.
pub(super) fn source<'a>(report: &'a Report, line: &Line) -> Option<&'a str> {
    report.excerpt(line)?.own_text().filter(|text| !text.is_empty())
}

/// `tags` say whose report it is, and in what state.
pub(super) fn write(sheet: &mut Sheet, report: &Report, tags: &[String]) {
    let tags = if tags.is_empty() { String::new() } else { format!(" ({})", tags.join("; ")) };
    let headline = |summary: &str| format!("vramscope{tags}: {summary}");
    let (colour, title) = (Colour::of(report.verdict), report.verdict.title());
    let Some(finding) = reason(report) else {
        return sheet.headline(&headline(&report.summary), colour, title);
    };
    let label = match finding.verdict() {
        Verdict::Outside => None,
        Verdict::Capacity => Some("most is from"),
        Verdict::Fragmentation => Some("pinned by"),
        _ => Some("allocated at"),
    };
    let own = finding.stack.own_line().filter(|_| label.is_some());
    let source = own.and_then(|own| source(report, own));
    let holder = finding.holder.as_ref().map(|holder| &*holder.path);

    let room = LINES_BEFORE_FIX - usize::from(label.is_some()) - usize::from(holder.is_some());
    let needs = |summary: &str| sheet.hang(&headline(summary)).len();
    let (summary, later) = split(&report.summary, room, source.is_some(), needs);
    let mut spare = room.saturating_sub(needs(summary));
    sheet.headline(&headline(summary), colour, title);

    let mut cut = Vec::from_iter((!later.is_empty()).then_some(("evidence", later)));
    if later.starts_with(OUTLOOK.trim_start()) {
        cut[0].0 = "outlook";
    }
    if let Some(label) = label {
        let place = own.map_or("code with no Python stack".into(), |own| sheet.place(own, ROOM));
        let mut lines = vec![place];
        if let Some(source) = source {
            let (whole, wrapped) = (sheet.fit(source, usize::MAX), sheet.wrap(source));
            if wrapped.len() <= spare {
                spare -= wrapped.len();
                lines.extend(wrapped);
            } else if width(&lines[0]) + 2 + width(&whole) <= ROOM {
                lines[0] += &format!(": {whole}");
            } else {
                lines.extend((spare > 0).then(|| sheet.fit(source, ROOM)));
                spare = spare.saturating_sub(1);
                cut.push(("source", source));
            }
        }
        sheet.lines(label, lines);
    }
    if let Some(holder) = holder {
        let mut lines = sheet.wrap(holder);
        if lines.len() > 1 + spare {
            let rest = lines.split_off(spare).join(" ");
            lines.push(sheet.fit(&rest, ROOM));
            cut.push(("holder", holder));
        }
        sheet.lines("held by", lines);
    }
    sheet.row("fix", &finding.advice);
    cut.into_iter().for_each(|(label, text)| sheet.row(label, text));
}

/// The sentences of the summary that go in `room` lines, and the rest. A forecast also gives way
/// if that makes room for the source line.
fn split(
    summary: &str,
    room: usize,
    has_source: bool,
    needs: impl Fn(&str) -> usize,
) -> (&str, &str) {
    let forecast = summary.rfind(&format!("{OUTLOOK}about ")).filter(|_| has_source);
    let ends = summary.rmatch_indices(". ").map(|(at, _)| at + 1).take(8);
    let end = match forecast {
        Some(end) if needs(&summary[..end]) < room && needs(summary) >= room => end,
        _ => ([summary.len()].into_iter().chain(ends))
            .find(|&end| needs(&summary[..end]) <= room)
            .unwrap_or(summary.len()),
    };
    (&summary[..end], summary[end..].trim_start())
}

/// The rest of what is known about the reason.
pub(super) fn more(sheet: &mut Sheet, finding: &Finding) {
    if let Some(own) = finding.stack.own_line().filter(|_| finding.verdict() != Verdict::Outside) {
        let lines = finding.stack.0.iter();
        let is_caller = |it: &&Line| !it.library && (&it.file, it.line) != (&own.file, own.line);
        for caller in lines.clone().filter(is_caller).take(MAX_CALLERS) {
            sheet.row("called from", &caller.to_string());
        }
        let mut inner = lines.take_while(|line| line.library && !own.library);
        if let Some(library) = inner.find(|line| !line.function.starts_with('_')) {
            sheet.row("through", &library.to_string());
        }
    }
    if let Some(age) = finding.age {
        let (bytes, blocks) = (size(finding.bytes), count(finding.blocks, "block"));
        let steps = count(age.mean_steps.round() as u64, "step");
        sheet.row("holds", &format!("{bytes} in {blocks}, {steps} old on average"));
    }
}
