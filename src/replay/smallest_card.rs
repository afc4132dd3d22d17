//! Searching for the smallest card that a trace fits.
//!
//! A full card makes the allocator release its cache, which changes where every later block lies.
//! So a trace can fit one card and fail on a larger one. Bisection finds a card that fits, just
//! above one that does not; a few larger cards then show whether it can be relied on.

use super::Run;
use crate::driver::PAGE_GRAIN;

/// The larger cards exceed the first by one part in each of these.
const MARGINS: [u64; 7] = [512, 256, 128, 64, 32, 16, 8];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fit {
    /// The smallest card that was found to fit, and the replay on it.
    pub card: u64,
    pub run: Run,
    /// The largest card that was found not to, if that is larger.
    pub fails_at: Option<u64>,
    /// The smallest card that fits, with no failure found above it.
    pub safe: u64,
}

/// `play` replays on a card of a given size. `reserved` is the peak with room to spare, and no card
/// above `largest` is tried. `None` if that one is too small.
pub fn smallest_card<E>(
    peak_live: u64,
    reserved: u64,
    largest: u64,
    mut play: impl FnMut(u64) -> Result<Option<Run>, E>,
) -> Result<Option<Fit>, E> {
    let whole = |bytes: u64| bytes.next_multiple_of(PAGE_GRAIN).min(largest);
    let mut too_small = peak_live.saturating_sub(1) / PAGE_GRAIN * PAGE_GRAIN;
    // A setting such as a memory fraction can make the card exceed what is reserved.
    let (mut card, mut stride) = (whole(reserved), PAGE_GRAIN.max(reserved / 64));
    let mut run = loop {
        match play(card)? {
            Some(run) => break run,
            None if card == largest => return Ok(None),
            None => (too_small, card, stride) = (card, whole(card + stride), 2 * stride),
        }
    };
    let mut fitting = vec![card];
    while card > too_small + PAGE_GRAIN {
        let middle = too_small + (card - too_small).div_ceil(PAGE_GRAIN) / 2 * PAGE_GRAIN;
        match play(middle)? {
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
            match play(tried)? {
                Some(_) => fitting.push(tried),
                None => fails_at = Some(tried),
            }
        }
    }
    let safe = fitting.into_iter().filter(|&fits| Some(fits) > fails_at).min().unwrap_or(card);
    Ok(Some(Fit { card, run, fails_at, safe }))
}
