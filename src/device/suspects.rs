//! The exchange with whoever searches for holders: addresses out, holders in.

use super::{Device, News, SEARCHED_SITES};
use crate::diagnose::Holder;
use crate::pool::State;
use crate::track::SiteId;

const MAX_ADDRESSES: u64 = 2000;

/// An even sample of one site's live blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Suspect {
    pub site: SiteId,
    pub addresses: Vec<u64>,
    /// Whether the site allocated while operations were recorded for a backward pass.
    pub grad_mode: bool,
}

impl Device {
    /// The suspects that have live blocks now.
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

    /// Notes what holds a site's blocks. A search that cannot tell does not erase one that could.
    pub fn set_holder(&mut self, site: SiteId, holder: Holder) {
        self.tracking(|history, _| {
            if holder.is_known() || !history.holders.contains_key(&site) {
                history.holders.insert(site, holder);
                history.watch.announce(News::Plain);
            }
        });
        self.record_state();
    }

    /// Has the next search for holders cover these sites of the job's.
    pub fn suspect_sites(&mut self, sites: impl Iterator<Item = SiteId>) {
        self.tracking(|history, _| {
            history.watch.suspects = sites.take(SEARCHED_SITES).collect();
        });
    }
}
