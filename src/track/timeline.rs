//! Reserved against allocated memory over the whole job, in a bounded number of rows.

use crate::pool::Usage;

const MAX_ROWS: usize = 1024;

/// The pool at the end of one step. The peaks cover every step since the previous row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    /// The last step that the row covers, counting from 1.
    pub step: u64,
    /// That step's epoch, counting from 1.
    pub epoch: u64,
    /// That step's phase, as an index into the clock's phases.
    pub phase: usize,
    /// How the pool's memory was used when the step ended.
    pub usage: Usage,
    /// The most bytes allocated at once.
    pub peak_allocated: u64,
    /// The most bytes reserved at once.
    pub peak_reserved: u64,
}

impl Row {
    fn absorb(&mut self, later: Self) {
        *self = Self {
            peak_allocated: self.peak_allocated.max(later.peak_allocated),
            peak_reserved: self.peak_reserved.max(later.peak_reserved),
            ..later
        };
    }
}

/// A series with one row for each step, which halves its resolution whenever it exceeds `MAX_ROWS`.
#[derive(Default)]
pub struct Timeline {
    rows: Vec<Row>,
    /// Each row covers `1 << halvings` steps.
    halvings: u32,
}

impl Timeline {
    /// Adds a step's row, or merges it into the last row if that covers the same interval.
    pub(super) fn push(&mut self, row: Row) {
        let halvings = self.halvings;
        match self.rows.last_mut() {
            Some(last) if (last.step - 1) >> halvings == (row.step - 1) >> halvings => {
                last.absorb(row)
            }
            _ => self.rows.push(row),
        }
        if self.rows.len() > MAX_ROWS {
            self.halvings += 1;
            std::mem::take(&mut self.rows).into_iter().for_each(|row| self.push(row));
        }
    }

    /// The rows, oldest first.
    pub fn rows(&self) -> &[Row] {
        &self.rows
    }
}
