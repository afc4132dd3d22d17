//! A device's census and its largest batch, in words.

use super::sum;
use crate::diagnose::{
    Bound, Census, Failure, Roles, TensorEntry, TensorRole, Verdict, shape_text,
};
use crate::report::DeviceReport;
use crate::units::{grouped, size, total};
use std::cmp::Reverse;

/// How many modules and tensors the text names, and how many dimensions of a shape.
const MAX_NAMED: usize = 3;
const MAX_DIMENSIONS: usize = 8;
/// A role with less than one part in this many of the live bytes is not named.
const SMALL: u64 = 200;

/// The bytes and the name of each role, largest first. `None` if the report has no census.
pub fn parts(device: &DeviceReport) -> Option<Vec<(u64, &'static str)>> {
    let roles = &device.census.as_ref()?.roles;
    let all = total(roles.values().copied());
    let (mut large, small): (Vec<_>, Vec<_>) =
        roles.iter().map(|(role, &bytes)| (bytes, role.name())).partition(|it| it.0 >= all / SMALL);
    large.sort_by_key(|&(bytes, _)| Reverse(bytes));
    match small[..] {
        [only] => large.push(only),
        _ => large.push((total(small.iter().map(|it| it.0)), "in smaller roles")),
    }
    (all > 0).then_some(large)
}

/// The live bytes as a sum of roles, such as `3.0 GiB activations + 1.0 GiB parameters`.
pub fn roles(device: &DeviceReport) -> Option<String> {
    parts(device).map(|parts| sum(&parts))
}

/// The moment that a device's census is of, such as `at the peak`.
pub fn moment(device: &DeviceReport, census: &Census) -> &'static str {
    let live = device.card.as_ref().map(|card| card.live);
    let is_present =
        device.table.peak_step == 0 || live == Some(total(census.roles.values().copied()));
    match census.at_error {
        true => "at the error",
        false if is_present => "when the report was made",
        false => "at the peak",
    }
}

/// The modules that have the most, if a search has named them.
pub fn modules(device: &DeviceReport) -> Option<String> {
    let census = device.census.as_ref().filter(|census| census.searched)?;
    let each =
        census.modules.iter().take(MAX_NAMED).map(|it| format!("{} {}", size(it.bytes), it.name));
    each.reduce(|all, next| format!("{all}, {next}"))
}

/// The roles that have any bytes, largest first.
pub fn sorted(roles: &Roles) -> Vec<(TensorRole, u64)> {
    let mut roles = Vec::from_iter(roles.iter().map(|(&role, &bytes)| (role, bytes)));
    roles.retain(|&(_, bytes)| bytes > 0);
    roles.sort_by_key(|&(_, bytes)| Reverse(bytes));
    roles
}

/// A tensor's dimensions, or the first of absurdly many.
pub fn shape(dimensions: &[u64]) -> String {
    shape_text(&dimensions[..dimensions.len().min(MAX_DIMENSIONS)])
}

/// A labelled row for each of the largest tensors that differ in shape, type or role.
pub fn tensors(device: &DeviceReport) -> impl Iterator<Item = (&'static str, String)> {
    let mut distinct = Vec::<&TensorEntry>::new();
    for tensor in device.census.iter().flat_map(|census| &census.tensors) {
        let is_alike = |it: &&TensorEntry| {
            (&it.shape, &it.dtype, it.role) == (&tensor.shape, &tensor.dtype, tensor.role)
        };
        if distinct.len() < MAX_NAMED && !distinct.iter().any(is_alike) {
            distinct.push(tensor);
        }
    }
    distinct.into_iter().enumerate().map(|(at, it)| {
        let owner = it.holder.clone().or(it.line.as_ref().map(|line| line.place()));
        let owner = owner.map(|owner| format!(", {owner}")).unwrap_or_default();
        let text = format!(
            "{} {} {}, {}{owner}",
            size(it.bytes),
            it.dtype,
            shape(&it.shape),
            it.role.name()
        );
        (if at == 0 { "largest" } else { "" }, text)
    })
}

/// The job's batch size and the largest that fits, with how sure that is.
pub fn batch(device: &DeviceReport) -> Option<String> {
    // A ceiling beside a leak or gaps would send the reader after the wrong cause.
    let is_too_large = |it: &Failure| [Verdict::Capacity, Verdict::Spike].contains(&it.verdict);
    let has_ceiling = device.fatal_error().is_none_or(is_too_large);
    let fit = device.fit.as_ref().filter(|it| it.bound == Bound::Estimate || has_ceiling)?;
    let (batch, largest) = (grouped(fit.batch), grouped(fit.largest_batch));
    let outcome = match (fit.bound, fit.largest_batch) {
        (_, 0) => "No batch size fits as the job is.".into(),
        (Bound::Estimate, _) => format!("About {largest} is the largest that fits this card."),
        (Bound::AtMost, _) => format!(
            "At most {largest} can fit. For an estimate, let a few steps finish with a much smaller batch."
        ),
    };
    Some(format!("{batch}, from an input of shape {}. {outcome}", shape(&fit.input)))
}
