//! The figures that decide a verdict. docs/detection.md and docs/report.md state them for users.

use crate::units::GIB;

/// Growth is not judged on fewer steps than this, unless it has already filled the card.
pub const MIN_STEPS: u64 = 8;
/// The rises (new high-water marks) that a leak needs where blocks pile up.
pub const MIN_RISES: u64 = 2;
/// The rises that a leak needs where one block is replaced by ever larger ones.
pub const MIN_RISES_OF_ONE_BLOCK: u64 = 6;
/// Growth with fewer rises than this is a leak only if they come at regular intervals.
pub const MANY_RISES: u64 = 8;
/// A site's growth must exceed this many times its max drawdown. Outputs that are cleared each
/// epoch, and batches of random size, never get there.
pub const PERMANENCE: u64 = 2;
/// Growth is levelling off if its later rises took over this many times as long as its earlier.
pub const SLOWDOWN: u64 = 3;
/// The most grace steps that a leak gets. These are steps without a rise after which it still
/// counts as going on, since a job may end with some steps of other work.
pub const MAX_GRACE_STEPS: u64 = 20;
/// Gradients and optimizer state grow whenever layers are unfrozen, so they need this many rises
/// of their own, or one in every other step, unless whole models pile up.
pub const MIN_RISES_OF_TRAINING_STATE: u64 = 32;
/// Every card has a CUDA context outside the allocator. Only more than a fifth of the card, or
/// more than this, is to blame.
pub const NOTABLE_OUTSIDE: u64 = 2 * GIB;
/// Replaces [`MIN_STEPS`] at an out-of-memory error, since a retained graph can fill a card in a
/// handful of steps.
pub const MIN_STEPS_TO_FILL: u64 = 2;
/// Gaps are blamed for an error in a step that has never finished only if the live bytes and the
/// request leave this percentage of the room. Otherwise the rest of the step would fail anyway.
pub const ROOM_TO_GO_ON: u64 = 10;
/// The same in a model, a backward pass or an optimizer, whose first requests say little about the
/// rest.
pub const ROOM_TO_FINISH_A_PASS: u64 = 30;
/// Pages lose less than this percentage of the card. They are promised to help only with that to
/// spare.
pub const LOST_WITH_PAGES: u64 = 3;
/// Where the run cannot tell how much more a step needs, an edit is credible only if it frees this
/// percentage of the live bytes.
pub const SUBSTANTIAL: u64 = 12;
