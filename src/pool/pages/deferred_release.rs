//! What the pool no longer counts and the driver still has. Taking a thing off the books first and
//! giving it back afterwards means that a failing call leaves the pool whole.

use crate::driver::{Address, DriverError, PageHandle};
use crate::pool::Pool;
use std::collections::VecDeque;

/// No work uses any of these.
#[derive(Clone, Copy, Debug)]
pub(super) enum Resource {
    Mappings(Address, u64),
    Range(Address, u64),
    Page(PageHandle),
}

/// In the order in which it must go.
pub(super) type DeferredRelease = VecDeque<Resource>;

impl Pool {
    /// Must succeed before anything is mapped into a hole.
    pub(super) fn release_deferred(&mut self) -> Result<(), DriverError> {
        while let Some(&piece) = self.heap.deferred_release.front() {
            let pager = self.driver.pager()?;
            match piece {
                Resource::Mappings(address, size) => pager.unmap(address, size)?,
                Resource::Page(page) => pager.destroy(page)?,
                Resource::Range(address, size) => {
                    (self.registry)(self.device, address, false);
                    pager.unreserve(address, size)?;
                }
            }
            self.heap.deferred_release.pop_front();
        }
        Ok(())
    }

    /// Maps `pages` from `address` on, for use. After a failure none stays mapped.
    pub(super) fn map_all(
        &mut self,
        address: Address,
        pages: &[super::Page],
    ) -> Result<(), DriverError> {
        let (pager, mut mapped) = (self.driver.pager()?, 0);
        let result = pages.iter().try_for_each(|page| {
            pager.map(address + mapped, page.size, page.handle).map(|()| mapped += page.size)
        });
        let result = result.and_then(|()| pager.grant(address, mapped));
        if result.is_err() && mapped > 0 {
            self.heap.deferred_release.push_back(Resource::Mappings(address, mapped));
        }
        result
    }
}
