//! The figures that decide a verdict. docs/detection.md and docs/report.md state them for users.

use crate::units::GIB;

/// Growth is not judged on fewer steps than this, unless it has already filled the card.
pub const MIN_STEPS: u64 = 8;
/// Rises needed where blocks pile up, and where one block is replaced by larger ones.
pub const MIN_RISES: u64 = 2;
pub const MIN_RISES_OF_ONE_BLOCK: u64 = 6;
/// With fewer rises than this, they must also come at regular intervals.
pub const MANY_RISES: u64 = 8;
/// A rise must be this many times what the site has ever given back. Outputs that are cleared each
/// epoch, and batches of random size, never get there.
pub const PERMANENCE: u64 = 2;
/// Growth is levelling off if the later half of its rises took this many times as long.
pub const SLOWDOWN: u64 = 3;
/// A job may end with up to this many steps of something else.
pub const MAX_GRACE_STEPS: u64 = 20;
/// Gradients and optimizer state grow whenever layers are unfrozen, so they need this many rises
/// of their own, or one in every other step, unless whole models pile up.
pub const MIN_RISES_OF_TRAINING_STATE: u64 = 32;
/// Every card has a CUDA context outside the allocator. Only more than a fifth of the card, or
/// more than this, is to blame.
pub const NOTABLE_OUTSIDE: u64 = 2 * GIB;
/// A retained graph can fill a card in a handful of steps.
pub const MIN_STEPS_TO_FILL: u64 = 2;
/// Fragmentation is not promised a cure where live blocks take this many percent of the card.
pub const NEARLY_FULL: u64 = 85;
