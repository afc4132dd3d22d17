//! An error's findings and its census. They are made anew for each report, since searches answer
//! late.

use super::Failure;
use crate::diagnose::causes::{Evidence, rank};
use crate::diagnose::census::{self, Census, TensorRole};
use crate::diagnose::finding::{Finding, HolderKind, Holders, Kind, Verdict};
use crate::diagnose::fit::Fit;
use crate::diagnose::remedy::{self, Class, Proposal, Scene};
use crate::diagnose::{leaks, name_module};
use crate::track::{SiteId, Tracker};
use crate::units::size;

impl Failure {
    /// The finding behind the verdict, followed by any leaks that the verdict does not blame.
    pub fn findings(&self, tracker: &Tracker, holders: &Holders) -> Vec<Finding> {
        self.with_holders(tracker, holders).1
    }

    /// Ranks the causes again in the light of `holders`, and returns the updated error with its
    /// findings. Holders are found only after the error, and can show that the memory was garbage.
    pub fn with_holders(&self, tracker: &Tracker, holders: &Holders) -> (Self, Vec<Finding>) {
        let mut findings = leaks::leak_findings(&self.leaks, tracker, holders, None);
        let blames_a_leak = self.verdict == Verdict::Leak;
        // If a leak is blamed, the one that gained the most bytes leads, and not the fastest.
        if blames_a_leak {
            findings.sort_by_key(|it| std::cmp::Reverse(it.growth.as_ref().map(|it| it.bytes)));
        }
        let garbage = self.garbage(tracker, holders);
        let leak_is_garbage = findings.first().is_some_and(|it| it.verdict() == Verdict::Garbage);
        let scene = self.scene(tracker, holders);
        let proposals = scene.as_ref().map(remedy::propose).unwrap_or_default();
        let waste = proposals.iter().filter(|it| it.is_credible && it.class == Class::Waste);
        let wasted = waste.map(|it| it.weight).max().unwrap_or(0);
        let causes =
            rank(&Evidence { garbage: garbage.bytes, leak_is_garbage, wasted, ..self.evidence });
        let verdict = causes[0].kind;
        if let Some(scene) = scene {
            let blamed = match () {
                () if blames_a_leak && !findings.is_empty() => Some(findings.remove(0)),
                () if verdict == Verdict::Garbage => Some(garbage),
                () => self.reason.clone().filter(|it| it.verdict() == verdict),
            };
            findings.insert(0, self.leading(&scene, verdict, blamed, proposals));
        }
        findings.iter_mut().for_each(|finding| name_module(finding, self.inventory.as_deref()));
        (Self { verdict, causes, ..self.clone() }, findings)
    }

    fn scene<'a>(&'a self, tracker: &'a Tracker, holders: &'a Holders) -> Option<Scene<'a>> {
        let (moment, inventory) = (self.moment.as_deref()?, self.inventory.as_deref());
        let spike = self.reason.as_ref().filter(|it| it.verdict() == Verdict::Spike);
        let mut parts = census::parts(&moment.stocks, inventory, moment.steps, &moment.leaking);
        let is_garbage = |site| holders.get(&site).is_some_and(|it| it.kind == HolderKind::Cycle);
        parts
            .iter_mut()
            .filter(|it| is_garbage(it.stock.site))
            .for_each(|it| it.role = TensorRole::Held);
        Some(Scene {
            moment,
            card: &self.card,
            shortfall: self.shortfall,
            parts,
            inventory,
            holders,
            tracker,
            spike: spike.map(|it| (it, self.evidence.spike)),
        })
    }

    /// The finding behind the verdict, with its remedies. It is about the bytes that the first of
    /// them frees: those of `blamed`, the verdict's own finding, unless a better remedy concerns
    /// others.
    fn leading(
        &self,
        scene: &Scene,
        verdict: Verdict,
        blamed: Option<Finding>,
        mut proposals: Vec<Proposal>,
    ) -> Finding {
        // A smaller job would only put off the end of one that keeps growing.
        if verdict == Verdict::Leak || verdict == Verdict::Garbage {
            let kind = blamed.as_ref().and_then(|it| it.remedies.first()).map(|it| it.kind);
            proposals.retain(|it| {
                it.class == Class::Waste
                    && (Some(it.kind) != kind || it.weight > self.card.live / 4)
            });
        }
        let own = blamed.iter().filter(|_| verdict != Verdict::Spike).flat_map(|it| &it.remedies);
        let own = own.enumerate().map(|(at, remedy)| scene.blamed(remedy, at));
        let mut proposals = remedy::rank(own.chain(proposals).collect());
        let covers_request =
            self.card.cached >= self.shortfall && self.card.cached >= self.card.live / 20;
        // People try a setting first, so it is worth saying that one is unlikely to do.
        if verdict == Verdict::Capacity
            && covers_request
            && proposals.get(2).is_none_or(|it| !it.is_credible)
        {
            proposals.truncate(2);
            proposals.push(scene.gaps());
        }
        let hints = [self.rescue_hint(verdict), &[], &[]];
        let remedies =
            proposals.iter().zip(hints).map(|(it, hint)| it.remedy(self.shortfall, hint)).collect();
        let Proposal { class, claim, sites, holder, .. } = proposals[0].clone();
        let finding = match blamed {
            Some(blamed) if class == Class::Blamed || class == Class::Outlier => blamed,
            blamed => Finding {
                summary: blamed
                    .as_ref()
                    .map_or(claim.clone(), |it| format!("{} {claim}", it.summary)),
                outlier: blamed.and_then(|it| it.outlier),
                holder,
                ..Finding::by_line(Kind::Problem(verdict), sites, scene.tracker)
            },
        };
        let found = finding.sites.first().and_then(|top| scene.holders.get(&top.site));
        let found =
            found.filter(|it| names_holder(verdict) && (it.is_known() || self.inventory.is_none()));
        let stack = if finding.sites.is_empty() { self.stack.clone() } else { finding.stack };
        Finding { holder: finding.holder.or(found.cloned()), stack, ..finding }
            .with_remedies(remedies)
    }

    /// The census at the error, and the batch that would fit. `None` for a stored error.
    pub(crate) fn census(
        &self,
        tracker: &Tracker,
        holders: &Holders,
    ) -> Option<(Census, Option<Fit>)> {
        let scene = self.scene(tracker, holders)?;
        let census = Census::of(&scene.parts, scene.inventory, tracker);
        Some((Census { at_error: true, ..census }, scene.fit()))
    }

    /// The bytes that each site held at the error. A stored error has none.
    pub(crate) fn held(&self) -> impl Iterator<Item = (SiteId, u64)> {
        self.moment.iter().flat_map(|it| &it.stocks).map(|it| (it.site, it.held.bytes))
    }

    /// Whether the error came between a running job's passes, so that no batch size would cure it.
    pub(crate) fn is_apart_from_the_batch(&self, tracker: &Tracker, holders: &Holders) -> bool {
        self.scene(tracker, holders)
            .is_some_and(|it| it.moment.steps > 0 && !it.concerns_the_batch())
    }

    /// A finding about the sites that only reference cycles hold. It may be empty.
    fn garbage(&self, tracker: &Tracker, holders: &Holders) -> Finding {
        let cycle = |site: SiteId| holders.get(&site).filter(|it| it.kind == HolderKind::Cycle);
        let stocks = self.moment.iter().flat_map(|it| &it.stocks);
        let sites = stocks.filter(|it| cycle(it.site).is_some()).map(|it| (it.site, it.held));
        let finding = Finding::about(Kind::Problem(Verdict::Garbage), sites.collect(), tracker);
        let holder = finding.sites.first().and_then(|top| cycle(top.site));
        let (bytes, remedy) = (size(finding.bytes), remedy::of_holder(holder, finding.bytes));
        let summary = format!("{bytes} is unreachable, and only waits for Python's collector.");
        Finding { summary, ..finding }.with_remedies(vec![remedy])
    }
}

/// Whether it helps to know what holds the blocks that this verdict blames.
fn names_holder(verdict: Verdict) -> bool {
    use Verdict::*;
    match verdict {
        Leak | Garbage | Capacity | Fragmentation => true,
        Spike | Outside | StreamCache | Pending | Healthy => false,
    }
}
