//! The head of the page, which gives the verdict and its evidence, and the sections on the other
//! findings.

use super::detail::first;
use super::markup::{Html, html};
use super::parts::{Page, badge, capitalised, card, card_at, fact, in_step, name, place};
use crate::diagnose::{CardLedger, Finding, Remedy, Verdict};
use crate::render::facts::{self, problems};
use crate::report::{DeviceFinding, DeviceReport, Origin, Report, TimelineRow};
use crate::units::{grouped, size, total};

/// How many other findings the verdict's panel mentions.
const MAX_MENTIONS: usize = 3;

/// Splits the report's summary into a heading, such as `Leak on cuda:0`, and the rest.
fn headline(report: &Report) -> (String, String) {
    let parts = report.headline();
    let device = parts.subject.as_ref().map(|(_, device)| format!(" on {device}"));
    (
        capitalised(report.title()) + &device.unwrap_or_default(),
        parts.with_outlook(parts.evidence.clone()),
    )
}

/// The document's title, such as `Leak on cuda:0 · train.py · vramscope`.
pub fn title(report: &Report) -> String {
    let parts = [&headline(report).0, &report.process.program, "vramscope"];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" · ")
}

/// The header's list items: the program, rank, host and versions, as far as they are known.
pub fn process(report: &Report) -> Html {
    let process = &report.process;
    let labelled = |label, value: &str| (!value.is_empty()).then(|| format!("{label}{value}"));
    let parts = [
        labelled("", &process.program),
        process.rank.map(|rank| format!("rank {rank}")),
        labelled("on ", &process.host),
        (process.pid > 0).then(|| format!("pid {}", process.pid)),
        labelled("PyTorch ", &process.pytorch),
        labelled("Python ", &process.python),
        (report.origin == Origin::Trace).then(|| "from a trace".into()),
        (report.origin == Origin::Snapshot).then(|| "from a PyTorch snapshot".into()),
    ];
    parts.iter().flatten().map(|part| html!("<li>{}", part)).collect()
}

/// The first panel: the verdict, its evidence and fix, the card's memory and the report's notes.
pub fn verdict(page: Page) -> Html {
    let report = page.report;
    let (heading, summary) = headline(report);
    let (reason, others) = problems(report);
    let device = report.main_device();
    let mention = |entry: &&DeviceFinding| {
        let finding = &entry.finding;
        let own = finding.stack.own_line().map(|line| html!(" at {}", place(Some(line))));
        let link = html!("<a href=#findings>{} on {}</a>", name(finding.verdict()), entry.device);
        fact("Also", html!("{}{}: {}", link, own, finding.summary))
    };
    let list = html!(
        "{}{}{}",
        reason.map(|entry| terms(page, &entry.finding)),
        device.map(|device| circumstances(report, device)),
        others.iter().take(MAX_MENTIONS).map(mention).collect::<Html>(),
    );

    let unknown =
        "The job had not exited when this was written. It was still running, or was killed.";
    let running = page.state.or(report.running.then_some(unknown)).map(|it| html!("<li>{}", it));
    let (notes, more_notes) = first(&report.notes, page.detail.most_of_vital(32), "notes");
    html!(
        "<section id=verdict class='panel {}'><h1>{}</h1><p class=lead>{}</p>\
         <div class=columns><dl>{}</dl><div>{}{}</div></div><ul class=notes>{}{}</ul>{}</section>",
        if report.verdict == Verdict::Healthy { "good" } else { "bad" },
        heading,
        summary,
        list,
        reason.map(|entry| evidence(page, &entry.finding)),
        device.and_then(|device| memory(report, device)),
        running,
        notes.iter().map(|note| html!("<li>{}", note)).collect::<Html>(),
        more_notes,
    )
}

/// The bar of the card at the fatal error, or else after the last step. The card at exit is the
/// last resort, because by then a job has dropped its tensors.
fn memory(report: &Report, device: &DeviceReport) -> Option<Html> {
    if let Some(error) = device.fatal_error() {
        return Some(card_at(error));
    }
    let ledger = device.card.as_ref()?;
    let Some(TimelineRow { step, usage, .. }) = device.timeline.last() else {
        let moment = if report.running { "when the report was made" } else { "at the end" };
        return Some(card(ledger, moment, None));
    };
    let then = CardLedger {
        live: usage.allocated,
        pending: usage.pending,
        cached: total([usage.gaps, usage.idle_segments]),
        graph_pools: 0,
        free: ledger.total.saturating_sub(total([ledger.outside, usage.reserved])),
        ..ledger.clone()
    };
    let moment = format!("{} after step {}", facts::beyond(&then), grouped(*step));
    Some(card(&then, moment.trim_start(), None))
}

/// A remedy's text, and labels for what it frees and whether that is enough, where the run tells.
fn remedy(text: &str, remedy: Option<&Remedy>) -> Html {
    let bytes = remedy.and_then(|it| it.bytes).filter(|&bytes| bytes > 0);
    let bytes =
        bytes.map(|bytes| html!("<span class='badge plain'>frees up to {}</span>", size(bytes)));
    let enough = remedy.and_then(|it| it.enough).map(|enough| match enough {
        true => Html::trusted("<span class='badge good'>enough</span>"),
        false => Html::trusted("<span class='badge warn'>not enough alone</span>"),
    });
    html!("<span>{}</span> {} {}", text, bytes, enough)
}

/// Whether a finding lacks a stack because the whole report has none.
fn is_stackless(page: Page, finding: &Finding) -> bool {
    finding.stack.0.is_empty() && page.report.devices.iter().all(|it| it.table.lines.is_empty())
}

/// Where a finding's blocks come from, what holds them, and its remedies.
fn terms(page: Page, finding: &Finding) -> Html {
    let route = facts::route(&finding.stack)
        .map(|(how, line)| html!("<span class=faint>{} {}</span>", how, place(Some(line))));
    let line = html!("{}{}", place(finding.stack.own_line()), route.collect::<Html>());
    let label = facts::line_label(finding).filter(|_| !is_stackless(page, finding));
    let origin = label.map(|label| fact(&capitalised(label), line));
    let holds = facts::holds(finding).map(|text| fact("Holds", html!("{}", text)));
    let holder = finding.holder.as_ref().map(|holder| fact("Held by", html!("{}", holder.path)));
    let fix = (!finding.advice.is_empty()).then(|| {
        html!(
            "<dt class=fix>Fix<dd class=fix>{}",
            remedy(&finding.advice, finding.remedies.first())
        )
    });
    let others = finding.remedies.iter().skip(1).take(2);
    let others: Html = others.map(|it| fact("Other fix", remedy(&it.text, Some(it)))).collect();
    html!("{}{}{}{}{}", origin, holds, holder, fix, others)
}

/// The source, stack and largest sites of a finding. Empty for memory outside the allocator.
fn evidence(page: Page, finding: &Finding) -> Html {
    if facts::line_label(finding).is_none() {
        return Html::default();
    }
    let sites = (finding.sites.len() > 1).then(|| {
        html!(
            "<details><summary>The {} largest sites</summary>{}</details>",
            finding.sites.len(),
            page.shares(&finding.sites)
        )
    });
    html!("{}{}", page.source_of(&finding.stack, &Vec::from_iter(finding.lines_to_edit())), sites)
}

/// Rows on the verdict's device: its fatal error, rescues, latest near miss, recovered errors and
/// harmless survivors.
fn circumstances(report: &Report, device: &DeviceReport) -> Html {
    let failed = device.fatal_error().map(|error| {
        let (asked, short) = (size(error.requested), size(error.shortfall));
        let (own, step) = (place(error.stack.own_line()), in_step(error.step, device.steps));
        fact("Failed", html!("asking for {} at {}{}, {} short", asked, own, step, short))
    });
    let miss = device
        .near_misses
        .last()
        .map(|miss| fact("Near miss", html!("{}: {}", place(miss.stack.own_line()), miss.summary)));
    let recovered = facts::recovered(device).map(|text| fact("Got over", html!("{}", text)));
    let steady = facts::steady(report, device).map(|text| fact("Steady", html!("{}", text)));
    let batch = facts::census::batch(device).map(|text| fact("Batch", html!("{}", text)));
    let rescues = facts::rescues(device).into_iter().map(|text| fact("Rescued", html!("{}", text)));
    html!("{}{}{}{}{}{}", failed, rescues.collect::<Html>(), miss, recovered, steady, batch)
}

/// The section that shows `preface`, the text about the whole run. Empty if there is none.
pub fn other_ranks(page: Page, preface: &[String]) -> Html {
    if preface.is_empty() {
        return Html::default();
    }
    let lines: Vec<_> = preface.iter().flat_map(|text| text.split('\n')).collect();
    let (lines, note) = first(&lines, page.detail.most_of_vital(512), "lines");
    html!(
        "<section id=ranks><h2>The whole run</h2><pre class=panel tabindex=0>{}</pre>{}</section>",
        lines.iter().map(|line| html!("{}\n", line)).collect::<Html>(),
        note
    )
}

/// A finding as a collapsed panel, which opens to show its facts.
pub fn folded(page: Page, label: Html, finding: &Finding) -> Html {
    html!(
        "<details class=panel><summary>{} {} <span class=faint>{}</span></summary>\
         <div class=columns><dl>{}</dl><div>{}</div></div></details>",
        label,
        (!is_stackless(page, finding)).then(|| place(finding.stack.own_line())),
        finding.summary,
        terms(page, finding),
        evidence(page, finding)
    )
}

/// The section on the problems that are not the reason for the verdict. Empty if there are none.
pub fn other_findings(page: Page) -> Html {
    let (_, others) = problems(page.report);
    if others.is_empty() {
        return Html::default();
    }
    let (shown, note) = first(&others, page.detail.most(50), "findings");
    let one = |entry: &&DeviceFinding| {
        let label = html!("{} on {},", badge(entry.finding.verdict()), entry.device);
        folded(page, label, &entry.finding)
    };
    html!(
        "<section id=findings><h2>Other findings</h2>\
         <p class=about>These are not the reason for the verdict.</p>{}{}</section>",
        shown.iter().map(one).collect::<Html>(),
        note
    )
}
