//! The device's side of the census: when a copy of the job should take stock, which blocks it is
//! given, and where its inventory is kept.

use super::{Device, History, News};
use crate::diagnose::{Inventory, PoolState};
use crate::pool::State;
use crate::track::{SiteId, Tracker};
use crate::units::MIB;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// The most blocks that a copy is given. The largest are chosen.
const MAX_BLOCKS: usize = 50_000;
/// A job with less than this live is not worth a copy.
const MIN_PEAK: u64 = 64 * MIB;
/// The steps after which a peak is taken to come again. The first has no optimizer state.
const MIN_STEPS: u64 = 2;
/// How many copies a device asks for at its peaks. Each is for a peak half as high again as the
/// last.
const MAX_COPIES: u32 = 3;

/// The moment that an inventory is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Occasion {
    /// The peak of a step.
    Peak,
    /// The errors that began with the one of this number, and were all alike.
    Error(u64),
    /// The shortage that the attempt at a rescue with this number was for.
    Rescue(u64),
}

/// What a copy needs in order to take stock of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Blocks {
    /// To be passed to [`Device::set_inventory`] with the result.
    pub occasion: Occasion,
    /// Each live block's address, size and site, and whether it is from an earlier step.
    pub live: Vec<(u64, u64, u32, bool)>,
    /// Sites, each with the address of a module in which it has allocated.
    pub modules: Vec<(u32, u64)>,
}

/// Watches for a step to reach the peak of the one before, where a copy can see what it consists of.
pub(super) struct PeakWatch {
    /// The live bytes at which to ask for a copy.
    level: u64,
    is_due: bool,
    /// The peak that the latest copy was for, and how many there have been.
    covered: u64,
    copies: u32,
    inventory: Option<Arc<Inventory>>,
}

impl Default for PeakWatch {
    fn default() -> Self {
        Self { level: u64::MAX, is_due: false, covered: 0, copies: 0, inventory: None }
    }
}

impl PeakWatch {
    /// Sets the level for the step that begins. A job that leaks has searches of its own, and in
    /// one with no model there is little to name.
    pub fn arm(&mut self, tracker: &Tracker, leaks: bool) {
        let peak = tracker.last_step().0;
        let is_new =
            self.copies == 0 || !leaks && self.copies < MAX_COPIES && peak / 3 > self.covered / 2;
        let has_model = tracker.inputs().latest().is_some() || tracker.passes().has_run_backward();
        let is_wanted =
            has_model && is_new && peak >= MIN_PEAK && tracker.clock().now().steps >= MIN_STEPS;
        self.level = if is_wanted { peak - peak / 100 } else { u64::MAX };
    }

    /// Whether `live` bytes reach the level, for the first time in this step.
    #[inline]
    pub fn is_reached(&mut self, live: u64) -> bool {
        let is_reached = live >= self.level;
        if is_reached {
            (self.level, self.is_due) = (u64::MAX, true);
        }
        is_reached
    }

    pub fn inventory(&self) -> Option<&Inventory> {
        self.inventory.as_deref()
    }
}

impl Device {
    /// Whether the device has just reached a peak that a copy should see. Unless
    /// [`Self::note_copy_at_peak`] follows, it asks again in the next step.
    pub fn take_peak(&mut self) -> bool {
        self.tracking(|history, _| std::mem::take(&mut history.watch.peak.is_due)) == Some(true)
    }

    /// Notes that a copy is being taken at the present peak.
    pub fn note_copy_at_peak(&mut self) {
        self.tracking(|History { watch, tracker, .. }, _| {
            watch.peak.covered = tracker.last_step().0;
            watch.peak.copies += 1;
        });
    }

    /// The live blocks, for an inventory at the latest shortage or else at a peak. This visits every
    /// block.
    pub fn blocks(&mut self, at_error: bool) -> Option<Blocks> {
        self.tracking(|History { tracker, errors, watch, .. }, pool| {
            let now = tracker.ledger().tag(SiteId::UNKNOWN).born;
            let live =
                pool.segments().flat_map(|it| it.blocks).filter(|it| it.state == State::Live);
            let mut live = Vec::from_iter(
                live.map(|it| (it.address, it.size, it.tag.site, it.tag.born < now)),
            );
            live.sort_by_key(|&(_, size, ..)| std::cmp::Reverse(size));
            live.truncate(MAX_BLOCKS);
            let sites = tracker.ledger().sites().filter(|(_, site)| site.live.all.blocks > 0);
            let modules = sites.map(|(id, _)| (id.0, tracker.stacks().traits(id).module));
            let occasion = match watch.rescues.attempt() {
                _ if !at_error => Occasion::Peak,
                Some(serial) => Occasion::Rescue(serial),
                None => Occasion::Error(errors.episode()),
            };
            Blocks { occasion, live, modules: modules.filter(|it| it.1 != 0).collect() }
        })
    }

    /// Every segment and live block, for an inspection.
    pub fn pool_state(&self) -> PoolState {
        PoolState::of(self.name.to_string(), &self.pool, self.history().map(|it| &it.tracker))
    }

    /// Keeps what a copy saw. At an error, the sites that it explains are no longer suspects.
    pub fn set_inventory(&mut self, occasion: Occasion, inventory: Inventory) {
        self.tracking(|History { errors, watch, .. }, _| {
            let failure = match occasion {
                Occasion::Peak => {
                    watch.peak.inventory = Some(Arc::new(inventory));
                    watch.gauges.tally = Default::default();
                    None
                }
                Occasion::Error(episode) => errors.set_inventory(episode, inventory),
                Occasion::Rescue(serial) => watch.rescues.set_inventory(serial, inventory),
            };
            if let Some(failure) = failure {
                watch.suspects.retain(|&site| !failure.explains(site));
            }
            watch.announce(News::Plain);
        });
    }
}
