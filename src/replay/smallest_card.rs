//! Searching for the smallest card that a trace fits.
//!
//! A full card makes the allocator release its cache, which changes where every later block lies.
//! So a trace can fit one card and fail on a larger one. Bisection finds a card that fits, just
//! above one that does not; a few larger cards then show whether it can be relied on.

use super::Run;
use crate::driver::PAGE_GRAIN;

/// The larger cards that are tried exceed the bisection's result by 1/512, 1/256 and so on.
const MARGINS: [u64; 7] = [512, 256, 128, 64, 32, 16, 8];

/// The result of [`smallest_card`]. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fit {
    /// The smallest card that was found to fit.
    pub card: u64,
    /// The replay on that card.
    pub run: Run,
    /// The largest card above `card` on which the trace was found to fail, if there is one.
    pub fails_at: Option<u64>,
    /// The smallest card that fits, with no failure found above it.
    pub safe: u64,
}

/// Searches for the smallest card that a trace fits. `None` if even `largest` is too small.
///
/// `replay_on` replays the trace on a card of a given size, and returns `None` if it runs out of
/// memory. `peak_live` is the trace's peak of live bytes, and `reserved` is the peak that it
/// reserves on a card with room to spare. No card above `largest` is tried.
pub fn smallest_card<E>(
    peak_live: u64,
    reserved: u64,
    largest: u64,
    mut replay_on: impl FnMut(u64) -> Result<Option<Run>, E>,
) -> Result<Option<Fit>, E> {
    let whole = |bytes: u64| bytes.next_multiple_of(PAGE_GRAIN).min(largest);
    let mut too_small = peak_live.saturating_sub(1) / PAGE_GRAIN * PAGE_GRAIN;
    // An exponential search finds a first card that fits. A setting such as a memory fraction can
    // make that exceed what is reserved.
    let (mut card, mut stride) = (whole(reserved), PAGE_GRAIN.max(reserved / 64));
    let mut run = loop {
        match replay_on(card)? {
            Some(run) => break run,
            None if card == largest => return Ok(None),
            None => (too_small, card, stride) = (card, whole(card + stride), 2 * stride),
        }
    };
    let mut fitting = vec![card];
    while card > too_small + PAGE_GRAIN {
        let middle = too_small + (card - too_small).div_ceil(PAGE_GRAIN) / 2 * PAGE_GRAIN;
        match replay_on(middle)? {
            Some(better) => (card, run) = (middle, better),
            None => too_small = middle,
        }
        fitting.push(card);
    }
    let mut larger = MARGINS.map(|parts| whole(card + card / parts)).to_vec();
    larger.dedup();
    let mut fails_at = None;
    for tried in larger {
        if tried < fitting[0] && !fitting.contains(&tried) {
            match replay_on(tried)? {
                Some(_) => fitting.push(tried),
                None => fails_at = Some(tried),
            }
        }
    }
    let safe = fitting.into_iter().filter(|&fits| Some(fits) > fails_at).min().unwrap_or(card);
    Ok(Some(Fit { card, run, fails_at, safe }))
}
