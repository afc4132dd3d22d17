//! How much of each list a page shows. A page that comes out too large is made again with less.

use super::markup::{Html, html};
use crate::units::grouped;

/// The level with the least detail, at which every list is at its shortest.
const LAST_LEVEL: u32 = 9;
/// The findings, and the verdict's device, lose detail this many levels after the rest.
const FAVOUR: u32 = 2;

/// A level of detail. Level 0 shows the most, and each further level halves the lists.
#[derive(Clone, Copy)]
pub struct Detail(u32);

impl Detail {
    /// The level with the most detail.
    pub const FULL: Self = Self(0);

    /// Makes something with ever less detail, from `start` on, until it fits or has the least.
    pub fn most_that_fits<T>(
        start: Self,
        make: impl Fn(Self) -> T,
        fits: impl Fn(&T) -> bool,
    ) -> (Self, T) {
        let mut detail = start;
        loop {
            let made = make(detail);
            if detail.0 == LAST_LEVEL || fits(&made) {
                return (detail, made);
            }
            detail.0 += 1;
        }
    }

    /// The next level with more detail, if there is one.
    pub fn more(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// How many items a list may have at this level, if it may have `full` at level 0. At least 1.
    pub fn most(self, full: usize) -> usize {
        (full >> self.0).max(1)
    }

    /// Like [`Self::most`], but starts to shrink later. It is for a list that is small or that
    /// matters more than the rest.
    pub fn most_of_vital(self, full: usize) -> usize {
        Self(self.0.saturating_sub(LAST_LEVEL / 2)).most(full)
    }

    /// The level for the findings and the verdict's device. They are favoured at all but the last.
    pub fn favoured(self) -> Self {
        if self.0 == LAST_LEVEL { self } else { Self(self.0.saturating_sub(FAVOUR)) }
    }
}

/// The first `most` of `items`, and a note about any others.
pub fn first<'a, T>(items: &'a [T], most: usize, plural: &'static str) -> (&'a [T], Html) {
    let (shown, rest) = items.split_at(most.min(items.len()));
    let note = (!rest.is_empty()).then(|| {
        html!(
            "<p class=note>Left off this page: {} of the {}.</p>",
            grouped(rest.len() as u64),
            plural
        )
    });
    (shown, note.unwrap_or_default())
}
