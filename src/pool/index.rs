//! Exact best fit over free blocks, with segregated size classes as in TLSF.
//!
//! Sizes fall into classes, 32 to each power of two, and a two-level bitmap finds the next class
//! that has a block. Each class stays sorted, so the answer is the one that a single ordered set
//! would give. A class is a short vector until it is crowded, then a tree, so no call is linear
//! in the number of blocks.

use super::block::BlockId;
use super::policy::GRAIN;
use std::collections::BTreeSet;

/// Each power of two is divided into `2^CLASS_BITS` size classes.
const CLASS_BITS: u32 = 5;
/// Enough bitmap words for the class of any 64-bit size.
const WORDS: usize = 32;
/// The most entries that a class keeps in a vector. One more turns it into a tree.
const CROWDED: usize = 48;

/// A free block in the index. Entries are ordered by size and then by rank, so best fit takes the
/// first that is large enough.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub size: u64,
    pub rank: u64,
    pub block: BlockId,
}

/// The free blocks of one size class, in order.
enum Class {
    /// A vector with the largest first, so that taking the smallest moves nothing.
    Few(Vec<Entry>),
    Many(BTreeSet<Entry>),
}

impl Class {
    #[inline(always)]
    fn first_at_least(&self, size: u64) -> Option<&Entry> {
        #[inline(never)]
        fn among_many(many: &BTreeSet<Entry>, size: u64) -> Option<&Entry> {
            many.range(Entry { size, rank: 0, block: BlockId::FIRST }..).next()
        }
        match self {
            Self::Few(few) => few.iter().rfind(|entry| entry.size >= size),
            Self::Many(many) => among_many(many, size),
        }
    }

    /// Inserts into the tree, first turning a full vector into one.
    #[inline(never)]
    fn insert_among_many(&mut self, entry: Entry) {
        match self {
            Self::Few(few) => *self = Self::Many(few.drain(..).chain([entry]).collect()),
            Self::Many(many) => _ = many.insert(entry),
        }
    }

    /// Removes an entry that must be present, and returns whether the class is now empty.
    #[inline(always)]
    fn remove(&mut self, entry: Entry) -> bool {
        let Self::Few(few) = self else { return self.remove_among_many(entry) };
        // Search from the end, moving each entry that is passed down by one to close the gap.
        let mut carried = few.pop().expect("a free block is in the index");
        let mut earlier = few.iter_mut().rev();
        while carried.block != entry.block {
            std::mem::swap(&mut carried, earlier.next().expect("a free block is in the index"));
        }
        few.is_empty()
    }

    #[inline(never)]
    fn remove_among_many(&mut self, entry: Entry) -> bool {
        let Self::Many(many) = self else { unreachable!("the caller has looked") };
        assert!(many.remove(&entry), "a free block is in the index");
        let emptied = many.is_empty();
        if emptied {
            *self = Self::Few(Vec::new());
        }
        emptied
    }

    fn ascending(&self) -> Box<dyn DoubleEndedIterator<Item = &Entry> + '_> {
        match self {
            Self::Few(few) => Box::new(few.iter().rev()),
            Self::Many(many) => Box::new(many.iter()),
        }
    }
}

/// The free blocks of one bin, searchable by size.
#[derive(Default)]
pub struct FreeIndex {
    classes: Vec<Class>,
    /// Bit `c` is set exactly when class `c` has a block.
    occupied: [u64; WORDS],
    /// Bit `w` is set exactly when `occupied[w]` is not zero.
    summary: u64,
}

/// The size class of `size`. It never decreases as `size` grows.
#[inline]
fn class_of(size: u64) -> usize {
    let grains = size / GRAIN;
    let shift = (grains | 1).ilog2().saturating_sub(CLASS_BITS);
    ((u64::from(shift) << CLASS_BITS) + (grains >> shift)) as usize
}

impl FreeIndex {
    /// Adds a block that is not yet in the index.
    #[inline(always)]
    pub fn insert(&mut self, entry: Entry) {
        let class = class_of(entry.size);
        if class >= self.classes.len() {
            self.extend_to(class);
        }
        match &mut self.classes[class] {
            Class::Few(few) if few.len() < CROWDED => {
                few.push(entry);
                let mut at = few.len() - 1;
                while at > 0 && (few[at - 1].size, few[at - 1].rank) < (entry.size, entry.rank) {
                    few.swap(at - 1, at);
                    at -= 1;
                }
            }
            crowded => crowded.insert_among_many(entry),
        }
        self.occupied[class / 64 % WORDS] |= 1 << (class % 64);
        self.summary |= 1 << (class / 64 % WORDS);
    }

    #[cold]
    fn extend_to(&mut self, class: usize) {
        self.classes.resize_with(class + 1, || Class::Few(Vec::new()));
    }

    /// Removes a block, which must have the size and the rank that it was inserted with.
    ///
    /// # Panics
    /// If the entry is absent, which means that the pool is corrupt.
    #[inline(always)]
    pub fn remove(&mut self, entry: Entry) {
        self.remove_from(class_of(entry.size), entry);
    }

    #[inline(always)]
    fn remove_from(&mut self, class: usize, entry: Entry) {
        if self.classes[class].remove(entry) {
            let word = class / 64 % WORDS;
            self.occupied[word] &= !(1 << (class % 64));
            if self.occupied[word] == 0 {
                self.summary &= !(1 << word);
            }
        }
    }

    /// Removes the best fit for `size`, if its own size is `acceptable`.
    #[inline(always)]
    pub fn take_best_fit(
        &mut self,
        size: u64,
        acceptable: impl FnOnce(u64) -> bool,
    ) -> Option<BlockId> {
        let (class, entry) = self.search(size).filter(|(_, entry)| acceptable(entry.size))?;
        self.remove_from(class, entry);
        Some(entry.block)
    }

    /// The smallest block of at least `size`; among equals, the lowest rank.
    pub fn best_fit(&self, size: u64) -> Option<Entry> {
        self.search(size).map(|(_, entry)| entry)
    }

    /// The best fit for `size`, with its class.
    #[inline(always)]
    fn search(&self, size: u64) -> Option<(usize, Entry)> {
        let class = class_of(size);
        if let Some(&entry) = self.classes.get(class)?.first_at_least(size) {
            return Some((class, entry));
        }
        let larger = self.first_occupied(class + 1)?;
        Some((larger, *self.classes[larger].first_at_least(0)?))
    }

    /// The first class from `from` on that has a block.
    #[inline]
    fn first_occupied(&self, from: usize) -> Option<usize> {
        let mut word = from / 64;
        let mut bits = self.occupied[word] & (u64::MAX << (from % 64));
        if bits == 0 {
            let later = self.summary & (u64::MAX << (word + 1));
            word = later.trailing_zeros() as usize;
            bits = *self.occupied.get(word)?;
        }
        Some(word * 64 + bits.trailing_zeros() as usize)
    }

    /// Whether the bin has no free block.
    pub fn is_empty(&self) -> bool {
        self.summary == 0
    }

    /// The size of the largest block, or `None` if there is no block.
    pub fn largest(&self) -> Option<u64> {
        let word = self.summary.checked_ilog2()? as usize;
        let class = word * 64 + self.occupied[word].ilog2() as usize;
        match &self.classes[class] {
            Class::Few(few) => few.first().map(|entry| entry.size),
            Class::Many(many) => many.last().map(|entry| entry.size),
        }
    }

    /// Visits, in no order, every block of at least `size` and perhaps a few just below it.
    pub fn each_from(&self, size: u64, mut visit: impl FnMut(BlockId)) {
        let mut from = class_of(size);
        while let Some(class) = self.first_occupied(from) {
            match &self.classes[class] {
                Class::Few(few) => few.iter().for_each(|entry| visit(entry.block)),
                Class::Many(many) => many.iter().for_each(|entry| visit(entry.block)),
            }
            from = class + 1;
        }
    }

    /// Every entry, by size and then by rank.
    pub fn ascending(&self) -> impl DoubleEndedIterator<Item = Entry> {
        let has_blocks = |class: &usize| self.occupied[class / 64] >> (class % 64) & 1 == 1;
        (0..self.classes.len())
            .filter(has_blocks)
            .flat_map(|class| self.classes[class].ascending().copied())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_are_ordered_and_fit_the_bitmap() {
        let edges =
            (9..64).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + (1 << (bit - 1))]);
        let classes: Vec<usize> = edges.chain([u64::MAX]).map(class_of).collect();
        assert!(classes.is_sorted());
        assert!(class_of(u64::MAX) + 1 < WORDS * 64);
    }
}
