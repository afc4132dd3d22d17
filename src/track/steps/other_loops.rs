//! Loops that run neither a model nor a backward pass.
//!
//! Most are over parameters or files, so a loop must show that it repeats one piece of work before
//! its iterations count as steps. Those that it ran until then are made good.

use crate::track::position::Position;

/// One of the user's own loops counts after this many iterations that begin with the same size,
const REGULAR_ITERATIONS: u64 = 16;
/// or after this many of any size, if the job runs no model.
const MODELLESS_ITERATIONS: u64 = 64;
/// Any loop counts after this many, which is more than most models have parameters.
const ANY_ITERATIONS: u64 = 2048;
const MAX_DEPTH: usize = 16;

struct Loop {
    head: Position,
    size: u64,
    iterations: u64,
    regular: u64,
    counts: bool,
}

/// The loops that the job may be in, by ascending head, and so outermost first.
#[derive(Default)]
pub(super) struct OtherLoops(Vec<Loop>);

impl OtherLoops {
    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    pub(super) fn has_steps(&self) -> bool {
        self.0.iter().any(|found| found.counts)
    }

    /// Notes `count` jumps back to `head`, and returns how many steps that ends.
    pub(super) fn iterate(
        &mut self,
        head: &Position,
        size: u64,
        count: u64,
        modelless: bool,
    ) -> Option<u64> {
        let inner = self.0.partition_point(|found| found.head <= *head);
        let ends_inner_step = self.0.drain(inner..).any(|found| found.counts);
        if self.0.last().is_none_or(|found| found.head != *head) {
            if self.0.len() == MAX_DEPTH {
                self.0.remove(0);
            }
            let head = head.clone();
            self.0.push(Loop { head, size, iterations: 0, regular: 0, counts: false });
        }
        let found = self.0.last_mut()?;
        found.regular = count + if found.size == size { found.regular } else { 0 };
        found.iterations += count;
        found.size = size;
        if found.counts || ends_inner_step {
            return Some(count);
        }
        let own = head.in_user_code();
        let needed = if own && modelless { MODELLESS_ITERATIONS } else { ANY_ITERATIONS };
        found.counts = own && found.regular >= REGULAR_ITERATIONS || found.iterations >= needed;
        found.counts.then_some(found.iterations)
    }
}
