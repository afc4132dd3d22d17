//! *Other loops*: those that run neither a model nor a backward pass.
//!
//! Most are over parameters or files, so a loop must show that it repeats one piece of work before
//! its iterations count as steps. The iterations that it ran until then are counted all at once.

use crate::track::position::Position;

/// A loop in the user's code counts after this many iterations in a row begin with the same size.
const REGULAR_ITERATIONS: u64 = 16;
/// A loop in the user's code counts after this many iterations of any size, if no model has run.
const MODELLESS_ITERATIONS: u64 = 64;
/// Any loop counts after this many, which is more than most models have parameters.
const ANY_ITERATIONS: u64 = 2048;
/// How many nested loops are followed. Beyond that, the outermost is forgotten.
const MAX_DEPTH: usize = 16;

struct Loop {
    /// The position that its back edge leads to.
    head: Position,
    /// The size of the allocation that began its latest iteration.
    size: u64,
    iterations: u64,
    /// How many iterations in a row have begun with `size`.
    regular: u64,
    /// Whether its iterations count as steps.
    counts: bool,
}

/// The loops that the job may be in, by ascending head, and so outermost first.
#[derive(Default)]
pub(super) struct OtherLoops(Vec<Loop>);

impl OtherLoops {
    /// Forgets every loop, so that each must qualify again.
    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    /// Whether the iterations of any current loop count as steps.
    pub(super) fn has_steps(&self) -> bool {
        self.0.iter().any(|found| found.counts)
    }

    /// Notes `count` jumps back to `head`, where `size` bytes are requested. Returns how many steps
    /// that ends, or `None` if it ends none. `modelless` says that no model or training has run.
    pub(super) fn iterate(
        &mut self,
        head: &Position,
        size: u64,
        count: u64,
        modelless: bool,
    ) -> Option<u64> {
        // Loops with later heads are nested in this one, and are over. If one of them counted, this
        // jump ends its last step.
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
