//! A log-scale histogram of sizes, which gives percentiles to within an eighth.

/// Each power of two is divided into `1 << STEP_BITS` buckets.
const STEP_BITS: u32 = 3;

struct Bucket {
    /// The bucket's place on the scale: the sizes' exponent and their leading bits.
    class: u32,
    count: u64,
    largest: u64,
}

/// The histogram. Only buckets that are in use are stored, by ascending class.
#[derive(Default)]
pub struct Sizes(Vec<Bucket>);

impl Sizes {
    /// Counts one occurrence of `size`.
    pub(super) fn add(&mut self, size: u64) {
        let shift = (size | 1).ilog2().saturating_sub(STEP_BITS);
        let class = (shift << STEP_BITS) + (size >> shift) as u32;
        let at = self.0.partition_point(|bucket| bucket.class < class);
        match self.0.get_mut(at).filter(|bucket| bucket.class == class) {
            Some(bucket) => {
                (bucket.count, bucket.largest) = (bucket.count + 1, bucket.largest.max(size))
            }
            None => self.0.insert(at, Bucket { class, count: 1, largest: size }),
        }
    }

    /// How many sizes have been added.
    pub fn count(&self) -> u64 {
        self.0.iter().map(|bucket| bucket.count).sum()
    }

    /// A size that occurred, and that at least `percent` per cent of all sizes do not exceed.
    /// `None` if the histogram is empty.
    pub fn percentile(&self, percent: u64) -> Option<u64> {
        let (wanted, mut below) = (self.count() * percent, 0);
        let reaches = |bucket: &&Bucket| {
            below += bucket.count * 100;
            below >= wanted
        };
        self.0.iter().find(reaches).map(|bucket| bucket.largest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_within_an_eighth() {
        let mut sizes = Sizes::default();
        assert_eq!(sizes.percentile(50), None);
        (1..=1000).for_each(|size| sizes.add(size * 1000));
        assert!((500_000..=562_500).contains(&sizes.percentile(50).unwrap()));
        assert_eq!(sizes.percentile(100), Some(1_000_000));
    }
}
