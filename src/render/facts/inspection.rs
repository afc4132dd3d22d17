//! An inspected device in words: a heading, and sections of sizes with what each is.

use super::census::{shape, sorted};
use super::sum;
use crate::diagnose::{Holding, InspectedDevice, Inspection, TensorEntry};
use crate::units::{count, size};

/// How many other owners are named beside a holder.
const MAX_SHARERS: usize = 4;

/// A label, and rows of bytes with their descriptions.
pub type Section = (&'static str, Vec<(u64, String)>);

/// The sentence that heads a device.
pub fn heading(inspection: &Inspection, device: &InspectedDevice) -> String {
    let allocator = if inspection.allocator == "pytorch" { "PyTorch" } else { "vramscope" };
    let (live, reserved) = (size(device.memory.live), size(device.memory.reserved));
    format!(
        "{live} is live on {}, of {reserved} that {allocator}'s allocator has reserved.",
        device.name
    )
}

/// All of the card's bytes, or else the reserved ones, as a sum.
pub fn card(device: &InspectedDevice) -> String {
    let it = &device.memory;
    let parts = sum(&[
        (it.live, "live"),
        (it.cached, "cached"),
        (it.gaps, "gaps"),
        (it.pending, "pending"),
        (it.graph_pools, "in graph pools"),
        (it.outside.unwrap_or(0), "outside"),
        (it.free.unwrap_or(0), "free"),
    ]);
    let limit = it.limit.map(|it| format!("; a memory fraction allows {}", size(it)));
    format!("{} = {parts}{}", size(it.total.unwrap_or(it.reserved)), limit.unwrap_or_default())
}

fn holder(holding: &Holding) -> String {
    let (named, rest) = holding.shared_with.split_at(holding.shared_with.len().min(MAX_SHARERS));
    let more = (!rest.is_empty()).then(|| format!(" and {}", count(rest.len() as u64, "other")));
    let others = named.first().map(|_| format!("; also kept by {}", named.join(", ")));
    let line = holding.line.as_ref().map(|line| format!("; made at {}", line.place()));
    [Some(holding.path.clone()), others, more, line].into_iter().flatten().collect()
}

fn tensor(it: &TensorEntry) -> String {
    let shape = shape(&it.shape);
    let holder = it.holder.as_ref().map(|holder| format!(", {holder}")).unwrap_or_default();
    format!("{} {shape}, {}{holder}", it.dtype, it.role.name())
}

/// The holders, which come before the remedies.
pub fn holders(device: &InspectedDevice) -> Section {
    ("held by", device.holders.iter().map(|it| (it.bytes, holder(it))).collect())
}

/// The census and the sites, which come after them.
pub fn details(device: &InspectedDevice) -> [Section; 4] {
    let census = &device.census;
    let modules = census.modules.iter().map(|it| {
        let roles = sorted(&it.roles).into_iter().filter(|role| role.1 >= it.bytes / 20);
        (
            it.bytes,
            format!("{}: {}", it.name, Vec::from_iter(roles.map(|it| it.0.name())).join(", ")),
        )
    });
    let mut tensors = Vec::from_iter(census.tensors.iter().map(|it| (it.bytes, tensor(it))));
    tensors.dedup();
    let sites = device
        .sites
        .iter()
        .map(|it| (it.bytes, format!("{}, {}", it.line, count(it.blocks, "block"))));
    [
        (
            "by role",
            sorted(&census.roles).into_iter().map(|it| (it.1, it.0.name().into())).collect(),
        ),
        ("modules", modules.collect()),
        ("largest", tensors),
        ("allocated at", sites.collect()),
    ]
}
