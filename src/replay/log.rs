//! A ring buffer of a pool's latest changes, which becomes the history of an exported snapshot.

use crate::driver::Address;
use crate::pool::{Action, Change, Listener};
use crate::track::SiteId;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// The most entries that are kept, which make about 100 MB of pickle. PyTorch's viewer holds a
/// whole file in the browser's memory.
const MAX_ENTRIES: usize = 1 << 21;

/// A [`Listener`] that keeps the pool's latest changes. The replayer keeps `site` and `time`
/// current.
#[derive(Default)]
pub struct Log {
    /// The changes, oldest first, each with its site and its time.
    pub entries: VecDeque<(Change, SiteId, u64)>,
    /// The site of the request that the pool is serving.
    pub site: SiteId,
    /// The job's time in milliseconds since 1970, or 0 if it is not known.
    pub time: u64,
    /// The site of each live or pending block.
    sites: FxHashMap<Address, SiteId>,
}

impl Log {
    /// Appends `change`, and drops the oldest entry if the log is full. A free gets the site of its
    /// block's allocation.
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
    /// Logs every change but a refusal. Those of the replay's pool are not the job's, which the
    /// replayer adds itself.
    fn hear(&mut self, change: Change) {
        if change.action != Action::OutOfMemory {
            self.add(change);
        }
    }
}
