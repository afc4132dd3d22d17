//! Which device an address belongs to. PyTorch frees by address alone.
//!
//! Asking each device in turn would make a free wait for the lock of a device that is itself
//! waiting on a collective. So the devices' address ranges are listed here, in an ordered map. With
//! one device in use, nothing is looked up.

use crate::sync::RwLock;
use crate::sync::atomic::{AtomicU32, Ordering};
use std::collections::BTreeMap;
use std::sync::PoisonError;
use vramscope::driver::Address;

const SEVERAL: u32 = u32::MAX;

/// A map from addresses to the indices of devices.
pub struct Owners {
    /// The one device that has ranges, or `SEVERAL` once a second has registered one.
    sole: AtomicU32,
    /// The device of each range, by the range's start.
    ranges: RwLock<BTreeMap<Address, u32>>,
}

impl Owners {
    /// An empty map, which gives every address to device 0.
    pub const fn new() -> Self {
        Self { sole: AtomicU32::new(0), ranges: RwLock::new(BTreeMap::new()) }
    }

    /// The only device on which `address` can be live. Ranges have no recorded end, so an unknown
    /// address also gets an answer, and that device's pool rejects it.
    #[inline]
    pub fn owner_of(&self, address: Address) -> u32 {
        match self.sole.load(Ordering::Acquire) {
            SEVERAL => self.look_up(address),
            sole => sole,
        }
    }

    fn look_up(&self, address: Address) -> u32 {
        let ranges = self.ranges.read().unwrap_or_else(PoisonError::into_inner);
        ranges.range(..=address).next_back().map_or(0, |(_, &device)| device)
    }

    /// Adds the range that begins at `start`, or removes it if `is_held` is false. Each pool calls
    /// this through its [`vramscope::pool::Registry`].
    pub fn register(&self, device: u32, start: Address, is_held: bool) {
        let mut ranges = self.ranges.write().unwrap_or_else(PoisonError::into_inner);
        if is_held {
            let is_sole = ranges.is_empty() || self.sole.load(Ordering::Relaxed) == device;
            self.sole.store(if is_sole { device } else { SEVERAL }, Ordering::Release);
            ranges.insert(start, device);
        } else {
            ranges.remove(&start);
        }
    }
}
