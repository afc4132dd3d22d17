//! The page's section on a device's out-of-memory errors, rescues and near misses.

use super::detail::first;
use super::markup::{Html, html};
use super::parts::{Page, badge, card_at, fact, in_step, name, place};
use super::verdict::folded;
use crate::diagnose::{Cause, Failure};
use crate::report::{DeviceReport, ErrorEntry};
use crate::rescue::Rescue;
use crate::units::{count, grouped, size};

/// The most causes, other processes or streams that are listed for one error.
const MAX_PARTS: usize = 8;

/// A panel for each error, each rescue and each near miss, latest first. Empty if there were none.
pub fn errors(page: Page, device: &DeviceReport) -> Html {
    let most = page.detail.most(16);
    let errors: Vec<_> = device.errors.iter().rev().collect();
    let errors = first(&errors, most, "errors").0;
    let unlisted_errors = unlisted(errors.len(), device.error_count, "error");
    let rescues: Vec<_> = device.rescues.iter().rev().collect();
    let rescues = first(&rescues, most, "rescues").0;
    let unlisted_rescues = unlisted(rescues.len(), device.rescue_count, "rescue");
    let (misses, more_misses) = first(&device.near_misses, most, "near misses");
    let miss = |miss| folded(page, html!("<span class='badge warn'>Near miss</span>"), miss);
    html!(
        "{}{}{}{}{}{}",
        unlisted_errors,
        errors.iter().map(|entry| error(page, entry, device.steps)).collect::<Html>(),
        unlisted_rescues,
        rescues.iter().map(|it| rescue(page, it, device)).collect::<Html>(),
        misses.iter().rev().map(miss).collect::<Html>(),
        more_misses
    )
}

/// A remark on how many of `all` are `listed`, unless that is every one.
fn unlisted(listed: usize, all: u64, noun: &str) -> Option<Html> {
    (all > listed as u64)
        .then(|| html!("<p class=about>{} of {} are listed.</p>", listed, count(all, noun)))
}

/// The panel of one error, which starts open if it was fatal. `steps` is the device's step count.
fn error(page: Page, ErrorEntry { recovered, failure }: &ErrorEntry, steps: u64) -> Html {
    html!(
        "<details class=panel {}><summary>{} {} was refused{} at {}</summary>{}</details>",
        (!recovered).then_some("open"),
        match recovered {
            true => html!("<span class='badge warn'>Recovered</span>"),
            false => html!("<span class='badge bad'>Fatal</span>"),
        },
        size(failure.requested),
        in_step(failure.step, steps),
        place(failure.stack.own_line()),
        diagnosis(page, failure, None),
    )
}

/// The panel of one rescue, with the error that it prevented.
fn rescue(page: Page, rescue: &Rescue, device: &DeviceReport) -> Html {
    let most = rescue.line.as_ref().map(|line| fact("Most from", page.quoted_place(Some(line))));
    let rows = html!("{}<dt class=fix>Fix<dd class=fix>{}", most, rescue.advice);
    html!(
        "<details class=panel><summary><span class='badge warn'>Rescued</span> {}</summary>{}</details>",
        rescue.account(&device.name),
        diagnosis(page, &rescue.failure, Some(rows)),
    )
}

/// The causes of an error and the card at that moment, followed by any further `rows`.
fn diagnosis(page: Page, failure: &Failure, rows: Option<Html>) -> Html {
    let ledger = &failure.card;
    let cause = |cause: &Cause| {
        let weight = if cause.sufficient { "enough alone" } else { "too small alone" };
        html!("<div>{}: {}, {}</div>", name(cause.kind), size(cause.bytes), weight)
    };
    let processes = (ledger.other_processes.iter().take(MAX_PARTS))
        .map(|process| html!("<div>{} in process {}</div>", size(process.bytes), process.pid));
    let streams = (ledger.cached_by_stream.iter().take(MAX_PARTS)).map(|cache| {
        html!("<div>{} on stream {}</div>", size(cache.bytes), format!("{:#x}", cache.stream))
    });
    let more_streams = ledger.cached_by_stream.len().saturating_sub(MAX_PARTS) as u64;
    let more_streams = (more_streams > 0).then(|| format!("and on {} more", grouped(more_streams)));
    let lists = [
        ("Causes", failure.causes.iter().take(MAX_PARTS).map(cause).collect()),
        ("Outside", processes.collect()),
        ("Cached", html!("{}{}", streams.collect::<Html>(), more_streams)),
    ];
    let lists = lists.into_iter().filter(|(_, list): &(_, Html)| !list.is_empty());
    let live = (!failure.live_by_site.is_empty()).then(|| {
        html!(
            "<details><summary>What was live</summary>{}</details>",
            page.shares(&failure.live_by_site)
        )
    });
    html!(
        "<div class=columns><dl>{}{}{}{}</dl><div>{}{}{}</div></div>",
        fact("Verdict", badge(failure.verdict)),
        fact("Short by", html!("{}", size(failure.shortfall))),
        lists.map(|(term, list)| fact(term, list)).collect::<Html>(),
        rows,
        page.source_of(&failure.stack, &[]),
        live,
        card_at(failure),
    )
}
