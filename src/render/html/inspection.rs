//! An inspection as a piece of HTML for a notebook's cell.
//!
//! It has no script and no style sheet, since hosts strip those. It takes its colours from the
//! notebook's theme.

use super::markup::{Html, html};
use super::parts::capitalised;
use crate::diagnose::{Cure, InspectedDevice, Inspection};
use crate::render::facts::inspection::{Section, card, details, heading, holders};
use crate::units::size;

fn table(rows: &[(u64, String)], live: u64) -> Html {
    let rows = rows.iter().map(|(bytes, text)| {
        html!(
            r#"<tr><td style="text-align:right;white-space:nowrap">{}</td><td style="width:6em"><div style="height:.7em;background:#4e8fd9;width:{}%"></div></td><td style="text-align:left;overflow-wrap:anywhere">{}</td></tr>"#,
            size(*bytes),
            (bytes.saturating_mul(100) / live.max(1)).clamp(1, 100),
            text,
        )
    });
    html!(r#"<table style="margin:.3em 0;table-layout:auto">{}</table>"#, Html::from_iter(rows))
}

fn section((label, rows): &Section, live: u64, is_open: bool) -> Option<Html> {
    let open = Html::trusted(if is_open { " open" } else { "" });
    let (label, table) = (capitalised(label), table(rows, live));
    (!rows.is_empty())
        .then(|| html!("<details{}><summary><b>{}</b></summary>{}</details>", open, label, table))
}

fn remedy(cure: &Cure) -> Html {
    let cells = cure.cells.iter().map(|cell| {
        html!(
            r#"<pre style="margin:.3em 0;padding:.3em .6em;background:#8882;white-space:pre-wrap">{}</pre>"#,
            Html::from_iter(cell.lines().map(|line| html!("{}\n", line))),
        )
    });
    html!("<li>{}{}</li>", cure.remedy.text, Html::from_iter(cells))
}

fn device(inspection: &Inspection, device: &InspectedDevice) -> Html {
    let live = device.memory.live;
    let remedies = device.remedies.first().map(|_| {
        let items = Html::from_iter(device.remedies.iter().map(remedy));
        html!("<details open><summary><b>Remedies</b></summary><ol>{}</ol></details>", items)
    });
    let details = details(device);
    let details = details.iter().enumerate().filter_map(|(at, it)| section(it, live, at == 0));
    html!(
        "<p><b>{}</b><br>{}</p>{}{}{}",
        heading(inspection, device),
        card(device),
        section(&holders(device), live, true),
        remedies,
        Html::from_iter(details),
    )
}

/// What a notebook shows for `vramscope.inspect()`. The classes keep MathJax from reading a name
/// with dollar signs as a formula.
pub fn inspection(inspection: &Inspection) -> String {
    let devices = inspection.devices.iter().map(|it| device(inspection, it));
    let notes = inspection.notes.iter().map(|it| html!(r#"<p style="opacity:.75">{}</p>"#, it));
    html!(
        r#"<div class="tex2jax_ignore mathjax_ignore">{}{}</div>"#,
        Html::from_iter(devices),
        Html::from_iter(notes),
    )
    .into_string()
}
