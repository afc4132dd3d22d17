//! Delaying the reuse of blocks that other streams use (`record_stream`).
//!
//! When such a block is freed, an event is recorded on each of those streams, and the block stays
//! pending until all have completed. An event recorded during a graph capture could never be
//! queried, so then the recording itself waits for the capture to end.

use super::block::{BlockId, State};
use super::{JobEvent, Pool, PoolError, PoolId};
use crate::driver::{Address, DriverError, Event, Stream};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// The other streams' uses of one block. A freed block is reusable when none is left of either
/// kind.
#[derive(Default)]
struct Uses {
    /// The streams on which no event has been recorded for it yet.
    unrecorded: Vec<Stream>,
    /// How many recorded events have yet to be seen complete.
    outstanding: usize,
}

/// The blocks that other streams use, and the events that the pending ones wait for.
#[derive(Default)]
pub(super) struct Waiting {
    /// Every pending block, and every live block that another stream uses.
    uses: FxHashMap<BlockId, Uses>,
    /// Pending blocks that still have unrecorded streams.
    deferred: Vec<BlockId>,
    /// The recorded events with their blocks, oldest first. Each stream has its own queue, so that
    /// a slow stream holds up no other. No queue is empty.
    queues: Vec<(Stream, VecDeque<(Event, BlockId)>)>,
}

impl Waiting {
    /// Whether any pending block waits for an event, recorded or not.
    #[inline]
    pub(super) fn has_blocks(&self) -> bool {
        !self.queues.is_empty() || !self.deferred.is_empty()
    }

    /// Whether a stream other than its own may use the block.
    #[inline]
    pub(super) fn is_shared(&self, id: BlockId) -> bool {
        !self.uses.is_empty() && self.uses.contains_key(&id)
    }

    /// The pending blocks that are queued or deferred. A block may come more than once.
    pub(super) fn blocks(&self) -> impl Iterator<Item = BlockId> {
        let queued = self.queues.iter().flat_map(|(_, queue)| queue);
        queued.map(|&(_, id)| id).chain(self.deferred.iter().copied())
    }

    /// Every pending block, and every live block that another stream uses.
    pub(super) fn shared(&self) -> impl Iterator<Item = BlockId> {
        self.uses.keys().copied()
    }

    fn uses_of(&mut self, id: BlockId) -> &mut Uses {
        self.uses.get_mut(&id).expect("a pending block has uses")
    }
}

impl Pool {
    /// Notes that `stream` uses the live block at `address`.
    pub fn record_stream(&mut self, address: Address, stream: Stream) -> Result<(), PoolError> {
        let id = self.live_block(address)?;
        let own = Stream { device: self.device, handle: self.key_of(id).stream };
        if stream != own {
            let streams = &mut self.waiting.uses.entry(id).or_default().unrecorded;
            if !streams.contains(&stream) {
                streams.push(stream);
                self.notify_job_event(JobEvent::RecordStream(address, stream));
            }
        }
        Ok(())
    }

    /// Waits for the other streams that use the live block `id`, and forgets them.
    pub(super) fn outwait_streams_of(&mut self, id: BlockId) -> Result<(), DriverError> {
        for &stream in self.waiting.uses.get(&id).map_or(&[][..], |uses| &uses.unrecorded) {
            let event = self.driver.record(stream)?;
            let waited = self.driver.wait(&event);
            self.driver.recycle(event);
            waited?;
        }
        self.waiting.uses.remove(&id);
        Ok(())
    }

    /// Makes a freed block pending, and records its events. During a capture, or if the driver
    /// fails, the recording is deferred.
    pub(super) fn hold_for_streams(&mut self, id: BlockId) {
        self.blocks[id].state = State::Pending;
        if self.is_capturing() || self.record_events(id).is_err() {
            self.waiting.deferred.push(id);
        }
    }

    fn record_events(&mut self, id: BlockId) -> Result<(), DriverError> {
        while let Some(&stream) = self.waiting.uses_of(id).unrecorded.last() {
            let event = (self.driver.record(stream)?, id);
            let uses = self.waiting.uses_of(id);
            uses.unrecorded.pop();
            uses.outstanding += 1;
            match self.waiting.queues.iter_mut().find(|(on, _)| *on == stream) {
                Some((_, queue)) => queue.push_back(event),
                None => self.waiting.queues.push((stream, [event].into())),
            }
        }
        Ok(())
    }

    /// Frees the pending blocks whose streams are done with them.
    pub(super) fn reclaim_completed(&mut self) -> Result<(), DriverError> {
        self.reclaim(|pool, queue| pool.driver.is_complete(&pool.waiting.queues[queue].1[0].0))
    }

    /// Waits for every pending block, or for those of one private pool, and frees them.
    pub(super) fn reclaim_all(&mut self, only: Option<PoolId>) -> Result<(), DriverError> {
        self.reclaim(|pool, queue| {
            let queue = &pool.waiting.queues[queue].1;
            if only.is_some() && !queue.iter().any(|&(_, id)| pool.key_of(id).pool == only) {
                return Ok(false);
            }
            pool.driver.wait(&queue[0].0).map(|()| true)
        })
    }

    /// Records the deferred events, then pops each queue for as long as `head_is_done` says so of
    /// its index. A block is freed when its last event is popped.
    fn reclaim(
        &mut self,
        head_is_done: impl Fn(&mut Self, usize) -> Result<bool, DriverError>,
    ) -> Result<(), DriverError> {
        while let Some(&id) = self.waiting.deferred.last() {
            self.record_events(id)?;
            self.waiting.deferred.pop();
        }
        let mut at = 0;
        while at < self.waiting.queues.len() {
            if !head_is_done(self, at)? {
                at += 1;
                continue;
            }
            let queue = &mut self.waiting.queues[at].1;
            let (event, id) = queue.pop_front().expect("no queue is empty");
            if queue.is_empty() {
                self.waiting.queues.swap_remove(at);
            }
            self.driver.recycle(event);
            let uses = self.waiting.uses_of(id);
            uses.outstanding -= 1;
            if uses.outstanding == 0 {
                self.waiting.uses.remove(&id);
                self.make_free(id);
            }
        }
        Ok(())
    }
}
