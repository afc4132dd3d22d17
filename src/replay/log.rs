//! The latest of what a pool did, with sites and times, for an export.

use crate::driver::Address;
use crate::pool::{Action, Change, Listener};
use crate::track::SiteId;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// About 100 MB of pickle. PyTorch's viewer holds a whole file in the browser's memory.
const MAX_ENTRIES: usize = 1 << 21;

#[derive(Default)]
pub struct Log {
    /// Each with its site, and milliseconds since 1970 or 0.
    pub entries: VecDeque<(Change, SiteId, u64)>,
    /// Of the request that the pool is serving.
    pub site: SiteId,
    pub time: u64,
    sites: FxHashMap<Address, SiteId>,
}

impl Log {
    pub fn add(&mut self, change: Change) {
        let site = match change.action {
            Action::Allocate => *self.sites.entry(change.address).insert_entry(self.site).get(),
            Action::FreeRequested => self.sites.get(&change.address).copied().unwrap_or_default(),
            Action::FreeCompleted => self.sites.remove(&change.address).unwrap_or_default(),
            Action::SegmentFree | Action::Unmap => SiteId::UNKNOWN,
            _ => self.site,
        };
        if self.entries.len() == MAX_ENTRIES {
            self.entries.pop_front();
        }
        self.entries.push_back((change, site, self.time));
    }
}

impl Listener for Log {
    /// The pool's own refusals are not the job's.
    fn hear(&mut self, change: Change) {
        if change.action != Action::OutOfMemory {
            self.add(change);
        }
    }
}
