//! Saving and restoring which blocks of a private pool are live.
//!
//! Replaying a graph makes tensors without telling the pool. So before a tree of graphs records a
//! new branch, it puts the pool back as it was when the parent had been recorded.

use super::block::{BlockId, State, Tag};
use super::private::misuse;
use super::{Allocation, BlockView, Pool, PoolError, PoolId};
use crate::driver::Address;

/// The blocks that were live in a private pool at one moment.
pub struct Checkpoint {
    pool: PoolId,
    /// The saved blocks, in address order.
    live: Vec<BlockView>,
}

impl Checkpoint {
    /// The address of each saved block, in ascending order.
    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        self.live.iter().map(|block| block.address)
    }
}

impl Pool {
    /// Saves which blocks of `pool` are live. It fails if the pool does not exist.
    pub fn checkpoint(&self, pool: PoolId) -> Result<Checkpoint, PoolError> {
        self.pool_users(pool)?;
        let live = self.blocks_of(pool).filter(|block| block.state == State::Live).collect();
        Ok(Checkpoint { pool, live })
    }

    /// Frees every live block of the checkpoint's pool, then makes the saved ones live, with the
    /// tags that `retag` gives. Returns the freed blocks and the restored ones. If it fails, the
    /// live blocks are as they were.
    pub fn restore(
        &mut self,
        saved: &Checkpoint,
        retag: impl Fn(Tag) -> Tag,
    ) -> Result<[Vec<Allocation>; 2], PoolError> {
        let pool = saved.pool;
        if self.pool_users(pool)? == 0 {
            return Err(misuse(pool, "is not in use"));
        }
        let homes: Option<Vec<_>> = saved.live.iter().map(|block| self.home(block, pool)).collect();
        let homes = homes.ok_or_else(|| misuse(pool, "has lost a segment since the checkpoint"))?;
        self.outwait_other_streams(pool)?;

        let now: Vec<_> = self.checkpoint(pool)?.addresses().collect();
        let freed = now.into_iter().map(|address| self.free(address)).collect::<Result<_, _>>()?;
        // From the top down, each block lies in what is left of its segment's first block.
        let mut restored = Vec::new();
        for (block, first) in saved.live.iter().zip(homes).rev() {
            let id = self.take_from(first, block.address);
            restored.push(self.make_live(id, block.size, block.requested, retag(block.tag)));
        }
        Ok([freed, restored])
    }

    fn blocks_of(&self, pool: PoolId) -> impl Iterator<Item = BlockView> {
        let firsts = self.segments.values().filter(move |&&id| self.key_of(id).pool == Some(pool));
        firsts.flat_map(|&first| self.blocks.chain(first)).map(|(_, block)| block.into())
    }

    /// The first block of the segment of `pool` that has room for `block` at its address.
    fn home(&self, block: &BlockView, pool: PoolId) -> Option<BlockId> {
        let (_, &first) = self.segments.range(..=block.address).next_back()?;
        let reaches =
            self.blocks.chain(first).any(|(_, at)| at.end() >= block.address + block.size);
        (reaches && self.key_of(first).pool == Some(pool)).then_some(first)
    }

    /// Waits until no other stream uses any block of `pool`.
    fn outwait_other_streams(&mut self, pool: PoolId) -> Result<(), PoolError> {
        let shared: Vec<_> =
            self.waiting.shared().filter(|&id| self.key_of(id).pool == Some(pool)).collect();
        if shared.is_empty() {
            return Ok(());
        }
        if self.is_capturing() {
            return Err(misuse(pool, "cannot be restored during a capture: other streams use it"));
        }
        self.reclaim_all(Some(pool))?;
        Ok(shared.into_iter().try_for_each(|id| self.outwait_streams_of(id))?)
    }
}
