//! Watching a running job: when to warn of a leak or a near miss, when to withdraw a warning, and
//! when to ask for a search for holders.
//!
//! This runs under the device's lock, so it only queues [`Alerts`] for the caller to act on.

use super::DeviceName;
use super::census::PeakWatch;
use super::metrics::Gauges;
use crate::diagnose::{self, CardLedger, Finding, Holder, Holders, Leak};
use crate::pool::Pool;
use crate::rescue::{Pressures, Reason, Rescues, Steadiness};
use crate::thresholds::{RELAPSE, WARN_AFTER};
use crate::track::{Amount, SiteId, Surge, Time, Tracker};
use crate::units::{count, grouped, size, two_figures};

/// The steps between checks for leaks: a 32nd of the job so far, clamped to this range.
const LOOK_EVERY: std::ops::RangeInclusive<u64> = 2..=8;
/// The same sites are searched again once the leaked bytes have grown by this factor.
const ESCALATION: u64 = 4;
/// The most leak warnings that stand at one time.
const MAX_WARNINGS: usize = 4;
/// The most source lines that one warning names.
const MAX_PLACES: usize = 4;
const MAX_NEAR_MISSES: usize = 8;
/// How many sites one search for holders covers.
pub(crate) const SEARCHED_SITES: usize = 64;
/// A search is asked for if one of this many leading sites is not a suspect yet.
const LEADING_SITES: usize = 4;

/// Why a search for holders is asked for. The more urgent reason compares greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SearchReason {
    /// The suspects have been searched before, and have grown since.
    Grown,
    /// A leaking site has not been searched yet.
    Unsearched,
    /// The device has run out of memory.
    Error,
}

/// Why the report on disk is out of date. The more urgent reason compares greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum News {
    /// Routine news: the verdict may have changed.
    Plain,
    /// Urgent news: there is no report yet, or the job may be about to end.
    Grave,
}

/// What the process should do, outside the device's lock.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Alerts {
    /// Warnings and notices to print, oldest first.
    pub messages: Vec<String>,
    /// Whether to search for the holders of the device's suspects.
    pub wants_holders: bool,
    /// The most urgent reason to rewrite the report, if there is any.
    pub news: Option<News>,
}

/// The state of one device's warnings and requests for searches.
#[derive(Default)]
pub struct Watch {
    pub(super) alerts: Option<Alerts>,
    /// The sites whose holders are worth a search.
    pub(super) suspects: Vec<SiteId>,
    /// Why a search is wanted, until one is begun.
    pub(super) reason: Option<SearchReason>,
    /// Whether that search was put off, and is to be asked for again at the next check.
    pub(super) is_postponed: bool,
    /// The leading site of each warning that could not name a holder.
    unnamed: Vec<SiteId>,
    /// The leaked bytes when their growth last called for a search.
    searched_at: u64,
    /// The step of the latest check for leaks.
    looked_at: u64,
    /// The ledger's count of rises at that check. No leak can begin without a new one.
    records_seen: u64,
    /// Whether that check found any leak.
    saw_leaks: bool,
    /// The leaks of each warning that has not been withdrawn.
    warned: Vec<Vec<Leak>>,
    /// The leaks whose warnings were withdrawn. Such a site is warned of again only once it has far
    /// more bytes.
    withdrawn: Vec<Leak>,
    near_misses: Vec<Finding>,
    /// Whether a search has been asked for while garbage was piling up.
    has_seen_garbage: bool,
    pub(super) peak: PeakWatch,
    pub(super) steadiness: Steadiness,
    pub(crate) rescues: Rescues,
    pub(super) pressures: Pressures,
    pub(super) gauges: Gauges,
}

impl Watch {
    /// The spikes that nearly filled the card: the first seven and the latest.
    pub fn near_misses(&self) -> &[Finding] {
        &self.near_misses
    }

    /// What a copy saw at the peak of a step, if one has.
    pub(crate) fn inventory_at_peak(&self) -> Option<&diagnose::Inventory> {
        self.peak.inventory()
    }

    /// Queues a message for the user, and asks for a report urgently.
    pub(super) fn say(&mut self, message: String) {
        self.alerts.get_or_insert_default().messages.push(message);
        self.announce(News::Grave);
    }

    /// Asks for the report to be rewritten.
    #[cold]
    pub(super) fn announce(&mut self, news: News) {
        let alerts = self.alerts.get_or_insert_default();
        alerts.news = alerts.news.max(Some(news));
    }

    /// Asks for a search for the holders of `sites`, which come best first. The reason is `if_new`,
    /// or if the leading few are suspects already, `again`. With no reason, nothing happens.
    pub(super) fn suspect(
        &mut self,
        sites: impl Iterator<Item = SiteId>,
        if_new: SearchReason,
        again: Option<SearchReason>,
    ) {
        let sites: Vec<_> = sites.take(SEARCHED_SITES).collect();
        let is_new = sites.iter().take(LEADING_SITES).any(|site| !self.suspects.contains(site));
        if let Some(reason) = is_new.then_some(if_new).or(again) {
            (self.suspects, self.is_postponed) = (sites, false);
            self.reason = self.reason.max(Some(reason));
            self.alerts.get_or_insert_default().wants_holders = true;
        }
    }

    /// Checks for a near miss and, every few steps, for leaks. It is called when steps have ended
    /// since `before`.
    #[cold]
    pub(super) fn look(
        &mut self,
        name: DeviceName,
        before: Time,
        tracker: &mut Tracker,
        holders: &Holders,
        pool: &mut Pool,
    ) {
        let was_rescued =
            self.follow_rescue(name, tracker.ledger().now().since(before), tracker, pool);
        if let Some(surge) = tracker.take_surge().filter(|_| !was_rescued) {
            self.weigh_surge(name, surge, tracker, pool);
        }
        self.peak.arm(tracker, self.saw_leaks);
        let (now, records) = (tracker.ledger().now().steps, tracker.ledger().records());
        let is_due = now.abs_diff(self.looked_at)
            >= (now / 32).clamp(*LOOK_EVERY.start(), *LOOK_EVERY.end());
        self.look_for_garbage(tracker);
        if !is_due || (records == self.records_seen && !self.saw_leaks && self.warned.is_empty()) {
            return;
        }
        (self.looked_at, self.records_seen) = (now, records);
        let leaks = diagnose::leaks(tracker);
        self.gauges.set_leaks(&leaks);
        self.follow_up(name, &leaks, tracker);
        if std::mem::replace(&mut self.saw_leaks, !leaks.is_empty()) != self.saw_leaks {
            self.announce(News::Plain);
        }
        if leaks.is_empty() {
            self.pressures.has_leak = false;
            return;
        }
        self.gauges.room = room(pool);
        self.weigh_pressure(name, &leaks, tracker, pool);

        let leaked = leaks.iter().map(|leak| leak.rise.bytes()).sum();
        let has_grown = leaked >= ESCALATION * self.searched_at;
        if has_grown {
            self.searched_at = leaked;
        }
        let again = (has_grown || self.is_postponed).then_some(SearchReason::Grown);
        self.suspect(leaks.iter().map(|leak| leak.site), SearchReason::Unsearched, again);

        let fresh: Vec<_> =
            leaks.iter().filter(|leak| self.is_news(leak, holders)).copied().collect();
        if !fresh.is_empty() && self.warned.len() < MAX_WARNINGS {
            let headroom = room(pool).map(|room| room.saturating_sub(tracker.recent_peak()));
            for group in
                diagnose::groups(&fresh, holders).into_iter().take(MAX_WARNINGS - self.warned.len())
            {
                let mut finding =
                    diagnose::leak_findings(&group, tracker, holders, headroom).swap_remove(0);
                diagnose::name_module(&mut finding, self.peak.inventory());
                self.warn(name, group, &finding, tracker);
            }
        }
    }

    /// Passes the steps that have `ended` to all that rescue keeps track of. Returns whether they were
    /// a part of a rescue.
    fn follow_rescue(
        &mut self,
        name: DeviceName,
        ended: Time,
        tracker: &Tracker,
        pool: &mut Pool,
    ) -> bool {
        let is_training = ended.train_steps > 0;
        self.steadiness.end_steps(ended.steps, tracker, is_training);
        // A segment that the driver fails to take back stays, and is offered again in the next step.
        let _ = pool.age_spill();
        if !self.pressures.untold.is_empty() {
            self.alerts.get_or_insert_default();
        }
        let was_rescued = self.rescues.end_steps(ended.steps, is_training, tracker, pool);
        if let Some(warning) = was_rescued.then(|| self.rescues.warn(&name.to_string())).flatten() {
            self.say(warning);
        }
        was_rescued
    }

    /// Raises pressure, once, if `leaks` are about to fill the card.
    fn weigh_pressure(&mut self, name: DeviceName, leaks: &[Leak], tracker: &Tracker, pool: &Pool) {
        let room = self.gauges.room.filter(|_| !self.pressures.has_leak);
        if let Some(steps) = room.and_then(|room| Pressures::last_steps(leaks, room, tracker, pool))
        {
            let place = diagnose::Stack::of(leaks[0].site, tracker).at();
            let when = count(two_figures(steps), "step");
            let message = format!("the growth{place} will fill {name} in about {when}.");
            self.pressures.push(Reason::Leak, Some(steps), message, tracker);
            self.alerts.get_or_insert_default();
        }
    }

    /// Asks once for the holders of blocks that wait for the collector, at a step when several do.
    fn look_for_garbage(&mut self, tracker: &Tracker) {
        if self.has_seen_garbage {
            return;
        }
        let sites = diagnose::collected(tracker);
        let lead = sites.first().and_then(|it| Some((tracker.ledger().site(it.0)?.settled, it.1)));
        if lead
            .is_some_and(|(now, most)| now.all.blocks > most.blocks / 2 + 2 * now.this_step.blocks)
        {
            self.has_seen_garbage = true;
            self.suspect(sites.iter().map(|it| it.0), SearchReason::Unsearched, None);
            self.announce(News::Plain);
        }
    }

    /// Whether a leak deserves a new warning. It does not if one stands for its site or its holder,
    /// or if one was withdrawn and the site has not grown far beyond that since.
    fn is_news(&self, leak: &Leak, holders: &Holders) -> bool {
        let holder = |leak: &Leak| holders.get(&leak.site).filter(|it| it.is_known());
        let is_covered = |old: &Leak| {
            old.site == leak.site
                || holder(old).zip(holder(leak)).is_some_and(|(old, new)| old.is_same_as(new))
        };
        let has_stopped_there =
            |old: &Leak| is_covered(old) && leak.rise.last.bytes < RELAPSE * old.rise.last.bytes;
        !self.warned.iter().flatten().any(is_covered)
            && !self.withdrawn.iter().any(has_stopped_there)
    }

    /// Warns of a group of leaks, if it is old enough and could plausibly fill the card.
    fn warn(&mut self, name: DeviceName, group: Vec<Leak>, finding: &Finding, tracker: &Tracker) {
        let rise = group[0].rise;
        let steps_left = finding.growth.as_ref().and_then(|growth| growth.steps_until_full);
        let Some(steps_left) =
            steps_left.filter(|&it| it <= group[0].horizon(finding.holder.as_ref(), tracker))
        else {
            return;
        };
        if rise.rises_ever.max(rise.last.time.steps - rise.first.time.steps) < WARN_AFTER
            && steps_left > 2 * WARN_AFTER
        {
            return;
        }
        let mut places: Vec<_> = finding.sites.iter().map(|share| share.stack.at()).collect();
        places.dedup();
        places.truncate(MAX_PLACES);
        let holder = finding.holder.as_ref().map(|holder| format!(" Held by {}.", holder.path));
        self.say(format!(
            "warning: memory on {name} keeps growing{}: {} Out of memory in about {}.{}",
            places.join(" and"),
            finding.summary,
            count(two_figures(steps_left), "step"),
            holder.unwrap_or_default(),
        ));
        if !finding.holder.as_ref().is_some_and(Holder::is_known) {
            self.unnamed.push(group[0].site);
        }
        self.warned.push(group);
    }

    /// Names the holders of standing warnings that were printed before the search had an answer.
    pub(super) fn name_holders(&mut self, name: DeviceName, tracker: &Tracker, holders: &Holders) {
        for site in std::mem::take(&mut self.unnamed) {
            match holders.get(&site).filter(|holder| holder.is_known()) {
                _ if self.warned.iter().all(|group| group[0].site != site) => {}
                Some(Holder { path, .. }) => {
                    let place = diagnose::Stack::of(site, tracker).at();
                    self.say(format!("more on the growth on {name}{place}: Held by {path}."));
                }
                None => self.unnamed.push(site),
            }
        }
    }

    /// Withdraws each warning all of whose sites have stopped growing, or given their growth back.
    fn follow_up(&mut self, name: DeviceName, leaks: &[Leak], tracker: &Tracker) {
        let ledger = tracker.ledger();
        let now = |old: &Leak| leaks.iter().find(|leak| leak.site == old.site).copied();
        let is_over = |old: &Leak| old.is_given_back(ledger) || old.has_stopped(ledger);
        for mut group in std::mem::take(&mut self.warned) {
            group.iter_mut().for_each(|leak| *leak = now(leak).unwrap_or(*leak));
            if group.iter().any(|leak| now(leak).is_some() || !is_over(leak)) {
                self.warned.push(group);
                continue;
            }
            let step = group.iter().map(|leak| leak.rise.last.time.steps).max().unwrap_or(0);
            let place = diagnose::Stack::of(group[0].site, tracker).at();
            let end = if group[0].is_given_back(ledger) { "was released" } else { "levelled off" };
            self.say(format!(
                "warning withdrawn: growth on {name}{place} {end} around step {}.",
                grouped(step)
            ));
            self.withdrawn.retain(|old| group.iter().all(|leak| leak.site != old.site));
            self.withdrawn.append(&mut group);
        }
    }

    /// Keeps a surge as a near miss if it took more than half of the room that a usual step leaves.
    /// Only the first near miss is printed.
    fn weigh_surge(&mut self, name: DeviceName, surge: Surge, tracker: &Tracker, pool: &mut Pool) {
        let Some(room) = room(pool).filter(|&room| 2 * surge.peak > room + surge.usual_peak) else {
            return;
        };
        let amount = Amount { bytes: surge.outlier.size, blocks: 1 };
        let mut finding =
            diagnose::spike_finding(vec![(surge.site, amount)], surge.outlier, tracker);
        finding.summary +=
            &format!(" It left {} of {}.", size(room.saturating_sub(surge.peak)), size(room));
        if self.near_misses.is_empty() {
            self.say(format!(
                "warning: near miss on {name}{}. {}",
                finding.stack.at(),
                finding.summary
            ));
        }
        self.near_misses.truncate(MAX_NEAR_MISSES - 1);
        self.near_misses.push(finding);
    }
}

/// The most that the pool could reserve now. `None` if the driver does not answer.
pub(super) fn room(pool: &mut Pool) -> Option<u64> {
    let card = pool.card().ok()?;
    Some(CardLedger::new(pool, card).room())
}
