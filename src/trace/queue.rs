//! What the recorder has heard and the writer has not yet taken.

use super::Ending;
use super::calls::Definition;
use super::notes::Note;
use crate::pool::{Change, JobEvent};
use crate::track::{Models, SiteId};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// The writer takes the queue when it is this long, and at least this often.
pub const BATCH: usize = 1 << 16;
const FLUSH_INTERVAL: Duration = Duration::from_secs(1);
/// A job never waits for the disk. With this many events unwritten, the recording stops.
const BACKLOG: usize = 1 << 21;

#[derive(Clone, Copy)]
pub enum QueuedEvent {
    Change(Change),
    /// An allocation or a refusal, with the number of its call.
    Request(Change, u32, Models),
    /// A block that was live before the recording. Its call is known once its site is named.
    Inherited(Change, Result<u32, SiteId>),
    JobEvent(JobEvent),
    Note(Note),
}

#[derive(Default)]
pub struct Batch {
    pub definitions: Vec<Definition>,
    pub events: Vec<QueuedEvent>,
}

#[derive(Default)]
struct Pending {
    batch: Batch,
    is_urgent: bool,
    /// Once it is set, nothing more is queued.
    ending: Option<Ending>,
}

pub struct Queue {
    waiting: Mutex<Pending>,
    due: Condvar,
    backlog: usize,
}

impl Queue {
    pub fn new(events: Vec<QueuedEvent>) -> Self {
        let backlog = BACKLOG + 2 * events.len();
        let batch = Batch { events, definitions: Vec::new() };
        let waiting = Mutex::new(Pending { batch, ..Pending::default() });
        Self { waiting, due: Condvar::new(), backlog }
    }

    fn lock(&self) -> MutexGuard<'_, Pending> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `definitions` are those that the event may need. They are taken.
    pub fn push(&self, event: QueuedEvent, definitions: &mut Vec<Definition>, is_urgent: bool) {
        let mut waiting = self.lock();
        if waiting.ending.is_some() {
            return definitions.clear();
        }
        waiting.batch.definitions.append(definitions);
        waiting.batch.events.push(event);
        let length = waiting.batch.events.len();
        if length >= self.backlog {
            let stopped = Some("the disk could not keep up with the job".into());
            waiting.ending = Some(Ending { stopped, ..Ending::default() });
        }
        if !waiting.is_urgent && (is_urgent || length >= BATCH) {
            waiting.is_urgent = true;
            self.due.notify_one();
        }
    }

    pub fn name_inherited(&self, mut call_of: impl FnMut(SiteId) -> u32) {
        for event in &mut self.lock().batch.events {
            if let QueuedEvent::Inherited(_, call) = event {
                *call = Ok(call.unwrap_or_else(&mut call_of));
            }
        }
    }

    pub fn end(&self, ending: Ending) {
        self.lock().ending.get_or_insert(ending);
        self.due.notify_one();
    }

    /// Waits until events are due, and swaps them for the empty `batch`. Says if they are the last.
    pub fn take(&self, batch: &mut Batch) -> Option<Ending> {
        let can_wait = |waiting: &mut Pending| !waiting.is_urgent && waiting.ending.is_none();
        let woken = self.due.wait_timeout_while(self.lock(), FLUSH_INTERVAL, can_wait);
        let mut waiting = woken.unwrap_or_else(PoisonError::into_inner).0;
        waiting.is_urgent = false;
        std::mem::swap(&mut waiting.batch, batch);
        waiting.ending.clone()
    }
}
