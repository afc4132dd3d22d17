//! Feeding the events of a trace or a snapshot to the tracker, for a pool that the caller drives.

use super::{Device, History, card_at};
use crate::diagnose::Failure;
use crate::pool::{Allocation, Refusal, Tag};
use crate::track::{Caller, SiteId};

impl Device {
    pub(crate) fn import_request(&mut self, size: u64, caller: &impl Caller) -> Tag {
        let tag = self.request(size, caller);
        self.take_alerts();
        tag
    }

    pub(crate) fn import_block(&mut self, block: &Allocation) {
        self.note_allocation(block);
    }

    pub(crate) fn import_free(&mut self, block: &Allocation) {
        self.tracking(|history, _| history.tracker.freed(block));
    }

    pub(crate) fn import_refusal(&mut self, refusal: &Refusal, site: SiteId, starts_late: bool) {
        self.tracking(|History { tracker, errors, .. }, pool| {
            let card = card_at(refusal, pool);
            errors.push(Failure::new(pool, card, tracker, refusal, site, starts_late), site, pool);
            tracker.refused();
        });
    }
}
