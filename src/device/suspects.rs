//! The device's side of the search for holders: it supplies the addresses of suspect blocks, and
//! stores the holders that are found.

use super::{Device, News, SEARCHED_SITES};
use crate::diagnose::Holder;
use crate::pool::State;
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

    /// Notes what holds a site's blocks. An unknown holder does not replace an earlier result.
    pub fn set_holder(&mut self, site: SiteId, holder: Holder) {
        self.tracking(|history, _| {
            if holder.is_known() || !history.holders.contains_key(&site) {
                history.holders.insert(site, holder);
                history.watch.announce(News::Plain);
            }
        });
        self.record_state();
    }

    /// Replaces the sites that the next search for holders covers. Only the first 16 are taken.
    pub fn suspect_sites(&mut self, sites: impl Iterator<Item = SiteId>) {
        self.tracking(|history, _| {
            history.watch.suspects = sites.take(SEARCHED_SITES).collect();
        });
    }
}
