//! The page's section on the census: the live bytes by role and by module, and the largest tensors.

use super::detail::first;
use super::markup::{Html, html};
use super::parts::{Page, Section, meter, percent, show_more};
use crate::diagnose::{Census, ModuleShare, TensorEntry, TensorRole};
use crate::render::facts::census::{moment, shape, sorted};
use crate::report::DeviceReport;
use crate::units::{size, total};

/// The most modules, and the most rows of tensors, that are listed.
const MAX_ROWS: usize = 24;
/// How many rows of tensors are visible until the reader asks for more.
const TENSORS_AT_FIRST: usize = 5;

/// A role's colour as a class of the style sheet, and what its bytes are.
fn about(role: TensorRole) -> (&'static str, &'static str) {
    use TensorRole::*;
    match role {
        Parameters => ("hue0", "the models’ weights"),
        Buffers => ("hue0 pale", "the models’ other lasting tensors"),
        Gradients => ("hue2", "of the parameters"),
        OptimizerState => ("hue3", "kept from step to step"),
        Activations => ("hue1", "kept for a backward pass"),
        Temporaries => ("hue1 pale", "of the operations under way"),
        Inputs => ("hue5", "batches, and data on the card"),
        KvCache => ("hue2 pale", "of the tokens so far"),
        Communication => ("hue3 pale", "buckets and gathered parameters"),
        Workspace => ("hue5 pale", "a maths library’s scratch space"),
        Held => ("hue4", "kept for no use that was seen"),
        Other => ("hue", "the rest"),
    }
}

/// A bar with a part for each role, which is full at `whole` bytes.
fn bar(roles: &[(TensorRole, u64)], whole: u64) -> Html {
    let part = |&(role, bytes): &(TensorRole, u64)| {
        let (class, width) = (about(role).0, percent(bytes, whole));
        html!(
            "<i class='{}' style='width:{}%' title='{} {}'></i>",
            class,
            width,
            size(bytes),
            role.name()
        )
    };
    html!("<div class=bar>{}</div>", roles.iter().map(part).collect::<Html>())
}

fn by_role(roles: &[(TensorRole, u64)], live: u64) -> Html {
    let row = |&(role, bytes): &(TensorRole, u64)| {
        let (class, meaning) = about(role);
        html!(
            "<tr><td><i class='key {}'></i>{} <span class='faint minor'>{}</span>\
             <td class=number>{}<td class='number share'>{}%",
            class,
            role.name(),
            meaning,
            size(bytes),
            percent(bytes, live)
        )
    };
    html!(
        "<table class=roles><thead><tr><th>Role<th class=number>Live<th class='number share'>Share\
         <tbody>{}</table>",
        roles.iter().map(row).collect::<Html>()
    )
}

fn by_module(page: Page, census: &Census) -> Option<Html> {
    let largest = census.modules.iter().map(|module| module.bytes).max()?;
    let (shown, note) = first(&census.modules, page.detail.most_of_vital(MAX_ROWS), "modules");
    let row = |module: &ModuleShare| {
        let roles = sorted(&module.roles);
        let most = roles.first().map(|&(role, bytes)| match roles.len() {
            1 => role.name().to_owned(),
            _ => format!(
                "{:.0}% {}",
                100.0 * bytes as f64 / module.bytes.max(bytes) as f64,
                role.name()
            ),
        });
        html!(
            "<tr><td><bdi>{}</bdi> <span class=faint>{}</span>{}<td class=number>{}",
            module.name,
            most,
            bar(&roles, largest),
            size(module.bytes)
        )
    };
    Some(html!(
        "<div><table class=modules><thead><tr><th>Module<th class=number>Live<tbody>{}</table>{}</div>",
        shown.iter().map(row).collect::<Html>(),
        note
    ))
}

/// The table of the largest tensors, in which those that are alike in all ways share a row.
fn tensors(page: Page, census: &Census) -> Option<Html> {
    let largest = census.tensors.iter().map(|tensor| tensor.bytes).max()?;
    // A report lists a dozen. A damaged one may list millions, so only the first are brought together.
    let mut tensors = census.tensors.clone();
    let head = &census.tensors[..tensors.len().min(MAX_ROWS)];
    tensors[..head.len()].sort_by_cached_key(|tensor| head.iter().position(|it| it == tensor));
    let rows = Vec::from_iter(tensors.chunk_by(|a, b| a == b));
    let (shown, note) = first(&rows, page.detail.most_of_vital(MAX_ROWS), "tensors");
    let has_lines = census.tensors.iter().any(|tensor| tensor.line.is_some());
    let row = |(at, alike): (usize, &&[TensorEntry])| {
        let tensor = &alike[0];
        let line = tensor.line.as_ref().map(|line| page.quoted_place(Some(line)));
        html!(
            "<tr class='{}'><td>{}{}<td><i class='key {}'></i>{}<td>{} {}<td class=number>{}{}{}",
            (at >= TENSORS_AT_FIRST).then_some("extra"),
            match &tensor.holder {
                Some(holder) => html!("<bdi>{}</bdi>", holder),
                None => html!("<span class=faint>no name</span>"),
            },
            has_lines.then(|| html!("<td class=wide>{}", line)),
            about(tensor.role).0,
            tensor.role.name(),
            tensor.dtype,
            shape(&tensor.shape),
            (alike.len() > 1).then(|| format!("{} × ", alike.len())),
            size(tensor.bytes),
            meter(tensor.bytes, largest),
        )
    };
    Some(html!(
        "<table class='tensors stacked'><thead><tr><th>Largest tensors{}<th>Role<th>Type and shape\
         <th class=number>Size<tbody>{}</table>{}{}",
        has_lines.then_some(Html::trusted("<th class=wide>Allocated at")),
        shown.iter().enumerate().map(row).collect::<Html>(),
        show_more(shown.len(), TENSORS_AT_FIRST),
        note
    ))
}

/// A device's census, or the reason why it has none.
pub fn section(page: Page, device: &DeviceReport) -> Section {
    let census = device.census.as_ref().ok_or("This report has no census.")?;
    let roles = sorted(&census.roles);
    let live = total(roles.iter().map(|&(_, bytes)| bytes));
    if live == 0 {
        return Err("Nothing was live, so there is no census.");
    }
    Ok(html!(
        "<p class=about>{} was live {}. This is what it was for.{}</p>\
         <div class=panel>{}<div class=halves>{}{}</div>{}</div>",
        size(live),
        moment(device, census),
        (!census.searched).then_some(
            " The job’s tensors were not searched, so the roles go by stacks alone, and there are no shapes."
        ),
        bar(&roles, live),
        by_role(&roles, live),
        by_module(page, census),
        tensors(page, census),
    ))
}
