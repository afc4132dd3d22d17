//! The device's side of the search for holders: it supplies the addresses of suspect blocks, and
//! stores the holders that are found.

use super::{Device, History, News, SEARCHED_SITES, SearchReason};
use crate::diagnose::Holder;
use crate::pool::State;
use crate::trace::Recorder;
use crate::track::SiteId;

/// The most blocks of one site that a search is given.
const MAX_ADDRESSES: u64 = 2000;

/// A site whose holder is worth a search, with a sample of its live blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Suspect {
    /// The site, to be passed to [`Device::set_holder`] with the result.
    pub site: SiteId,
    /// The addresses of its live blocks or, if there are too many, of every n-th one.
    pub addresses: Vec<u64>,
    /// Whether the site allocated while operations were recorded for a backward pass.
    pub grad_mode: bool,
}

impl Device {
    /// Takes the reason for which a search is wanted, if one is.
    pub fn take_search_reason(&mut self) -> Option<SearchReason> {
        self.tracking(|History { watch, .. }, _| {
            watch.is_postponed = false;
            watch.reason.take()
        })?
    }

    /// Has a search that cannot be made now asked for again, for as long as anything leaks.
    pub fn postpone_search(&mut self, reason: SearchReason) {
        self.tracking(|History { watch, .. }, _| {
            // By then an error is over.
            watch.reason = watch.reason.max(Some(reason.min(SearchReason::Unsearched)));
            watch.is_postponed = true;
        });
    }

    /// Whether most of a site's live blocks are from earlier steps. Newer ones may belong to an
    /// operation that is under way, so it means nothing if no object owns them.
    pub fn is_settled(&self, site: SiteId) -> bool {
        let site = self.history().and_then(|history| history.tracker.ledger().site(site));
        site.is_some_and(|site| 2 * site.live.this_step.blocks < site.live.all.blocks)
    }

    /// Gives each suspect that has no holder yet an unknown one, which says `why`.
    pub fn note_unsearched(&mut self, why: &str) {
        self.tracking(|History { watch, holders, .. }, _| {
            let known = holders.len();
            for &site in &watch.suspects {
                holders.entry(site).or_insert_with(|| Holder::unknown(why));
            }
            if holders.len() > known {
                watch.announce(News::Plain);
            }
        });
    }

    /// Samples the live blocks of each suspect site. Sites that have none now are left out.
    pub fn suspects(&mut self) -> Vec<Suspect> {
        let found = self.tracking(|history, pool| {
            let tracker = &history.tracker;
            let start = |&site: &SiteId| {
                let live = tracker.ledger().site(site)?.live.all.blocks;
                let suspect = Suspect {
                    site,
                    addresses: Vec::new(),
                    grad_mode: tracker.stacks().ran_in_grad_mode(site),
                };
                (live > 0).then_some((suspect, live.div_ceil(MAX_ADDRESSES), 0))
            };
            let mut samples: Vec<_> = history.watch.suspects.iter().filter_map(start).collect();
            for block in pool
                .segments()
                .flat_map(|segment| segment.blocks)
                .filter(|block| block.state == State::Live)
            {
                if let Some((suspect, stride, seen)) =
                    samples.iter_mut().find(|(suspect, ..)| suspect.site.0 == block.tag.site)
                {
                    suspect.addresses.extend((*seen % *stride == 0).then_some(block.address));
                    *seen += 1;
                }
            }
            samples.into_iter().map(|(suspect, ..)| suspect).collect()
        });
        found.unwrap_or_default()
    }

    /// Notes what holds a site's blocks. An unknown holder does not replace a known one.
    pub fn set_holder(&mut self, site: SiteId, holder: Holder) {
        self.keep_holder(site, holder);
        self.record_state();
    }

    /// As [`Self::set_holder`] for all that one search has found, and completes the warnings that
    /// named no holder. It does not call the driver, so any thread may call it.
    pub fn end_search(&mut self, found: impl IntoIterator<Item = (SiteId, Holder)>) {
        found.into_iter().for_each(|(site, holder)| self.keep_holder(site, holder));
        let name = self.name;
        self.tracking(|History { watch, tracker, holders, .. }, pool| {
            watch.name_holders(name, tracker, holders);
            if let Some(recorder) = pool.listener::<Recorder>().filter(|it| it.has_requests()) {
                recorder.on_state(None, tracker.stacks(), holders);
            }
        });
    }

    fn keep_holder(&mut self, site: SiteId, holder: Holder) {
        self.tracking(|History { holders, watch, errors, .. }, _| {
            if holder.is_known() || !holders.get(&site).is_some_and(Holder::is_known) {
                holders.insert(site, holder);
                errors.is_revised = true;
                watch.announce(News::Plain);
            }
        });
    }

    /// Replaces the sites that the next search for holders covers. Only the first 64 are taken.
    pub fn suspect_sites(&mut self, sites: impl Iterator<Item = SiteId>) {
        self.tracking(|history, _| {
            history.watch.suspects = sites.take(SEARCHED_SITES).collect();
        });
    }
}
