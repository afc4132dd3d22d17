//! Naming the module that a finding is in. Under a framework the finding's line is a library's, which
//! many layers may share.

use super::census::Inventory;
use super::finding::{Finding, Share};
use std::collections::BTreeMap;

/// The module that has most of the bytes at a share's site, and how many of the share's are in it.
fn module_of<'a>(share: &Share, inventory: &'a Inventory) -> Option<(&'a str, u64)> {
    let mut modules = BTreeMap::<_, u64>::new();
    for group in inventory.groups.iter().filter(|group| group.site == share.site.0) {
        *modules.entry(group.module.as_deref()).or_default() += group.bytes;
    }
    let all: u64 = modules.values().sum();
    let (module, bytes) = modules.into_iter().find(|&(_, bytes)| bytes > all / 2)?;
    // The inventory may be older than a leak's present size. Of a sum, it shows only one site.
    let part = (share.bytes as f64 * bytes as f64 / all as f64) as u64;
    Some((module?, if share.stack.purpose_of_sum().is_some() { part.min(bytes) } else { part }))
}

/// Adds the module of its first site to the summary of a finding under a framework, if `inventory`
/// shows one.
pub(crate) fn name_module(finding: &mut Finding, inventory: Option<&Inventory>) {
    let Some((inventory, first)) = inventory.zip(finding.sites.first()) else { return };
    let is_framework = first.stack.landmarks().framework.is_some();
    let Some((module, _)) = is_framework.then(|| module_of(first, inventory)).flatten() else {
        return;
    };
    let parts = finding.sites.iter().filter_map(|share| module_of(share, inventory));
    let bytes: u64 = parts.filter(|part| part.0 == module).map(|part| part.1).sum();
    let subject = if bytes > finding.bytes / 2 { "Most" } else { "The leading site" };
    finding.summary += &format!(" {subject} is in {module}.");
}
