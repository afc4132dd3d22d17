//! Assembles each device's sections of the page, and the switch between devices.

use super::detail::first;
use super::markup::{Html, html};
use super::parts::{Page, Section, badge};
use super::{MAX_SIZE, census, errors, flame, growth, segments, timeline};
use crate::diagnose::Verdict;
use crate::render::facts::{self, sites::Sites};
use crate::report::DeviceReport;
use crate::units::{grouped, size};

/// How many phases are named beside the number of steps.
const MAX_PHASES: usize = 4;

/// The switch and a view of each device. The verdict's device is selected, and is the last to be
/// left off a page that is too large.
pub fn devices(page: Page) -> Html {
    let report = page.report;
    let Some(main) = report.main_device().or(report.devices.first()) else {
        return html!(
            "<p class=missing>This report has no devices, so there is nothing to chart.</p>"
        );
    };
    let is_main = |device: &DeviceReport| std::ptr::eq(device, main);
    let mut all: Vec<_> = report.devices.iter().enumerate().collect();
    all.sort_by_key(|(_, device)| !is_main(device));
    let (shown, note) = first(&all, page.detail.most_of_vital(64), "devices");
    let mut shown = shown.to_vec();
    shown.sort_by_key(|&(at, _)| at);

    let (mut choices, mut views, mut written) = (Vec::new(), Vec::new(), 0);
    for &(at, device) in &shown {
        let sites = Sites::of(report, device);
        choices.push(html!(
            "<label><input type=radio name=device autocomplete=off value={} {}><b>{}</b> peak {} {}</label>",
            at,
            is_main(device).then_some("checked"),
            device.name,
            size(device.peak_allocated),
            sites.problems.first().map(|finding| badge(finding.verdict())),
        ));
        let page = if is_main(device) { page.favoured() } else { page };
        let view = view(page, at, &sites);
        written += view.len();
        views.push(view);
        // The page is already too large and will be rendered again with less detail.
        if written > MAX_SIZE {
            break;
        }
    }
    html!(
        "<fieldset id=devices {}><legend>Device</legend>{}</fieldset>{}{}",
        (shown.len() == 1).then_some("hidden"),
        choices.into_iter().collect::<Html>(),
        note,
        views.into_iter().collect::<Html>()
    )
}

/// One device's links, figures and sections. `at` is its index in the report. The sections that the
/// report cannot fill share one remark at the end.
fn view(page: Page, at: usize, sites: &Sites) -> Html {
    let device = sites.device;
    let of_sites = |section: &dyn Fn() -> Section| match sites.all[..] {
        [] if !device.tracked => Err("Tracking failed on this device, so its sites are unknown."),
        [] => Err("This report has no table of sites."),
        _ => section(),
    };
    let troubles =
        if device.rescues.is_empty() { "Errors and near misses" } else { "Errors and rescues" };
    let mut sections = [
        ("timeline", "Timeline", timeline::section(page, device, &sites.problems)),
        ("census", "Census", census::section(page, device)),
        ("errors", troubles, Ok(errors::errors(page, device))),
        ("growth", "Growth by site", of_sites(&|| growth::section(page, device, sites))),
        ("flame", "Flame graph", of_sites(&|| Ok(flame::section(page, device, sites)))),
        ("segments", "Segments", segments::section(page, device, sites)),
    ];
    // A job that is simply too large is explained by what it holds, and not by its history.
    if sites.problems.first().is_some_and(|it| it.verdict() == Verdict::Capacity) {
        sections.swap(0, 1);
    }
    let mut lacks = Vec::from_iter(sections.iter().filter_map(|it| it.2.as_ref().err().copied()));
    lacks.dedup();
    let sections = sections.iter().filter_map(|(id, name, content)| {
        Some((id, name, content.as_ref().ok().filter(|content| !content.is_empty())?))
    });
    let links = sections.clone().map(|(id, name, _)| html!("<a href=#{}-{}>{}</a>", id, at, name));
    let sections = sections.map(|(id, name, content)| {
        html!("<section id={0}-{1} class={0}><h2>{2}</h2>{3}</section>", id, at, name, content)
    });
    html!(
        "<div class=device data-device={0}><nav aria-label='Sections of {1}'><b>{1}</b>{2}</nav>\
         <ul class=figures>{3}</ul>{4}{5}</div>",
        at,
        device.name,
        links.collect::<Html>(),
        figures(device),
        sections.collect::<Html>(),
        (!lacks.is_empty()).then(|| html!("<p class=missing>{}</p>", lacks.join(" "))),
    )
}

/// The list items at the top of a device's view: its peaks, steps and epochs.
fn figures(device: &DeviceReport) -> Html {
    let mut phases = Vec::from_iter(facts::phases(device).take(MAX_PHASES));
    phases.extend((device.phases.len() > MAX_PHASES).then(|| "…".into()));
    let steps =
        if phases.len() > 1 { format!("steps: {}", phases.join(", ")) } else { "steps".into() };
    let figures = [
        (device.peak_allocated > 0).then(|| (size(device.peak_allocated), "peak allocated")),
        (device.peak_reserved > 0).then(|| (size(device.peak_reserved), "peak reserved")),
        (device.steps > 1).then(|| (grouped(device.steps), &*steps)),
        (device.epochs > 1).then(|| (grouped(device.epochs), "epochs")),
    ];
    figures.iter().flatten().map(|(value, name)| html!("<li><b>{}</b> {}", value, name)).collect()
}
