//! Turning a scope's leaks into the findings of a report, one for each holder.

use super::verdict::{Claims, Leaked};
use super::{Group, Scopes};
use crate::device::Device;
use crate::diagnose::{Finding, Holder, Kind, Purpose, Share, Stack, Verdict};
use crate::report::{DeviceFinding, Process, Report, Sources};
use crate::track::SiteId;
use crate::units::{count, rate, size};

/// A finding lists at most this many sites. Its totals include the rest.
const MAX_SITES: usize = 12;

impl Device {
    /// The scope's leaks, as one finding for each holder. `None` if the scope is not open or
    /// tracking has stopped, so that nothing can be said.
    pub fn scope_findings(&mut self, id: u64, claims: &Claims) -> Option<Vec<DeviceFinding>> {
        let mut by_holder: Vec<(Option<Holder>, Vec<_>)> = Vec::new();
        for (group, leaked) in self.leaks(id, claims)? {
            let holder = self.scope(id)?.holders.get(&group).cloned();
            let is_known = holder.as_ref().is_some_and(Holder::is_known);
            // Groups share a finding if they have the same known holder, or if none of them was
            // searched. Two unknown holders may well be different ones.
            let joins = |other: &Option<Holder>| *other == holder && (is_known || holder.is_none());
            match by_holder.iter_mut().find(|(other, _)| joins(other)) {
                Some((_, leaks)) => leaks.push((group, leaked)),
                None => by_holder.push((holder, vec![(group, leaked)])),
            }
        }
        let finding = |(holder, leaks): (_, Vec<_>)| {
            Some(DeviceFinding {
                device: self.name.to_string(),
                finding: self.finding(holder, &leaks)?,
            })
        };
        by_holder.into_iter().map(finding).collect()
    }

    /// One finding for the groups that share `holder`, which must come largest first.
    fn finding(&mut self, holder: Option<Holder>, leaks: &[(Group, Leaked)]) -> Option<Finding> {
        let shares = leaks.iter().take(MAX_SITES).map(|(group, leaked)| self.share(*group, leaked));
        let sites: Vec<_> = shares.collect::<Option<_>>()?;
        let leaks = leaks.iter().map(|(_, leaked)| leaked);
        let bytes = leaks.clone().map(|leaked| leaked.held.bytes).sum();
        let blocks = leaks.clone().map(|leaked| leaked.held.blocks).sum();
        let each: f64 = leaks.clone().map(|leaked| leaked.bytes_per_rise).sum();
        let held = format!("{} in {}", size(bytes), count(blocks, "block"));
        let summary = match leaks.clone().any(|leaked| leaked.job_site.is_some()) {
            _ if each == 0.0 => format!("{held} left behind."),
            true => format!("+{} at each turn of a loop, {held} in all.", rate(each)),
            false => format!("+{} at each turn of a loop, {held} before it ended.", rate(each)),
        };
        let (site, tracker) = (leaks.clone().next()?.job_site, &self.history()?.tracker);
        let remedy = crate::diagnose::remedy_of_holder(holder.as_ref(), bytes);
        let finding = Finding {
            kind: Kind::Problem(Verdict::Leak),
            summary,
            bytes,
            blocks,
            bytes_per_step: (each > 0.0).then_some(each),
            stack: sites.first()?.stack.clone(),
            holder,
            purpose: site.map_or(Purpose::Other, |site| Purpose::of(site, tracker)),
            sites,
            ..Finding::default()
        };
        Some(finding.with_remedies(vec![remedy]))
    }

    /// One group's part of a finding. Blocks that are gone have left no tag to give the job's site,
    /// so their stack comes from the guard's own stacks.
    fn share(&mut self, (_, own): Group, leaked: &Leaked) -> Option<Share> {
        if let Some(site) = leaked.job_site {
            return Some(Share::new(site, leaked.held, &self.history()?.tracker));
        }
        let stack = Stack::within(SiteId(own), &self.pool.listener::<Scopes>()?.stacks);
        let (bytes, blocks) = (leaked.held.bytes, leaked.held.blocks);
        Some(Share { bytes, blocks, stack, site: SiteId::UNKNOWN })
    }
}

/// A report of nothing but these findings, if there are any.
pub fn report(process: Process, mut findings: Vec<DeviceFinding>) -> Option<Report> {
    findings.sort_by_key(|entry| std::cmp::Reverse(entry.finding.bytes));
    findings.first()?;
    let mut report =
        Report { findings, ..Report::new(process, Vec::new(), Vec::new()) }.summarised();
    Sources::default().add_excerpts(&mut report);
    Some(report)
}
