//! Naming the module that a finding is in. Under a framework the finding's line is a library's, which
//! many layers may share.

use super::census::Inventory;
use super::finding::Finding;
use std::collections::BTreeMap;

/// Adds the module to the summary of a finding under a framework, if `inventory` shows that most of
/// the bytes of its first site are in one.
pub(crate) fn name_module(finding: &mut Finding, inventory: Option<&Inventory>) {
    let Some((inventory, first)) = inventory.zip(finding.sites.first()) else { return };
    let mut modules = BTreeMap::<_, u64>::new();
    for group in inventory.groups.iter().filter(|group| group.site == first.site.0) {
        *modules.entry(group.module.as_deref()).or_default() += group.bytes;
    }
    let all: u64 = modules.values().sum();
    if let Some((Some(module), _)) = modules.into_iter().find(|&(_, bytes)| bytes > all / 2)
        && first.stack.landmarks().framework.is_some()
    {
        let subject = if first.bytes > finding.bytes / 2 { "Most" } else { "The largest part" };
        finding.summary += &format!(" {subject} is in {module}.");
    }
}
