//! Building a [`Trace`]: checking a file's events, and turning them into operations.
//!
//! Blocks, streams and pools get dense numbers, so that a replay can index arrays with them.

use super::reading::{Checked, Sink};
use super::records::Request;
use super::{Ending, Fatal, Header, Op, Trace, TraceError};
use crate::units::{GIB, grouped, size};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;

/// The most operations that are read, which take 2 GiB. The rest of a file is left unread.
pub const MAX_OPS: usize = 1 << 27;
/// The most bytes that a trace may have live at once, far beyond any card. It bounds the work of a
/// replay, which creates every page.
pub const MAX_LIVE: u64 = 2048 * GIB;

/// A request that ran out of memory, and may turn out to have ended the job.
struct Refused {
    /// How many operations came before it.
    at: usize,
    size: u64,
    stream: u16,
    /// Whether no allocation has followed it.
    is_last_request: bool,
}

/// Numbers a file's streams without gaps.
#[derive(Default)]
pub struct Streams(FxHashMap<u64, u16>);

impl Streams {
    /// The number of the stream that the file calls `name`. The default stream stays 0, and others
    /// count from 1 in order of appearance. It fails beyond 65,535 of those.
    pub fn number(&mut self, name: u64) -> Checked<u16> {
        let next = u16::try_from(self.0.len() + 1);
        match self.0.entry(name) {
            _ if name == 0 => Ok(0),
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(new) => next
                .map(|next| *new.insert(next))
                .map_err(|_| format!("there are more than {} streams", grouped(u16::MAX.into()))),
        }
    }
}

/// A [`Sink`] that collects a file's events into a [`Trace`].
#[derive(Default)]
pub struct Builder {
    header: Header,
    ops: Vec<Op>,
    /// The slot of each live block, by its id in the file. A block of no bytes has no slot.
    live: FxHashMap<u64, Option<u32>>,
    /// How many slots have been used so far.
    slots: u32,
    /// The slots of freed blocks, which are reused before any new one.
    vacant: Vec<u32>,
    streams: Streams,
    /// The number of each private pool that has a user, by its name in the file. A pool that comes
    /// back after it was dropped gets a new number.
    pools: FxHashMap<u64, u32>,
    pools_ever: u32,
    /// The private pool that allocations now go to, and whether it had a user before it was
    /// entered.
    entered: Option<(u32, bool)>,
    refusals: u64,
    latest_refusal: Option<Refused>,
}

impl Sink for Builder {
    fn header(&mut self, header: Header) {
        self.header = header;
    }

    fn is_full(&self) -> bool {
        self.ops.len() >= MAX_OPS
    }

    fn allocate(&mut self, id: u64, Request { size, stream, pool }: Request) -> Checked {
        let stream = self.streams.number(stream)?;
        self.route_to(pool);
        let Entry::Vacant(entry) = self.live.entry(id) else {
            return Err(format!("block {id} is allocated while it is live"));
        };
        let slot = (size > 0).then(|| self.vacant.pop().unwrap_or(self.slots));
        if let Some(slot) = *entry.insert(slot) {
            self.slots = self.slots.max(slot + 1);
            self.ops.push(Op::Allocate { slot, stream, size });
        }
        if let Some(refused) = &mut self.latest_refusal {
            refused.is_last_request = false;
        }
        Ok(())
    }

    fn refuse(&mut self, Request { size, stream, pool }: Request) -> Checked {
        let stream = self.streams.number(stream)?;
        self.route_to(pool);
        let (at, size) = (self.ops.len(), size.max(1));
        self.latest_refusal = Some(Refused { at, size, stream, is_last_request: true });
        self.refusals += 1;
        self.empty_cache();
        Ok(())
    }

    fn free(&mut self, id: u64) -> Checked {
        let slot = self.live.remove(&id);
        let slot = slot.ok_or_else(|| format!("block {id} is freed, but is not live"))?;
        self.vacant.extend(slot);
        self.ops.extend(slot.map(|slot| Op::Free { slot }));
        Ok(())
    }

    fn record_stream(&mut self, id: u64, stream: u64) -> Checked {
        let stream = self.streams.number(stream)?;
        let slot = self.live.get(&id);
        let slot = slot.ok_or_else(|| format!("block {id} is used, but is not live"))?;
        self.ops.extend(slot.map(|slot| Op::RecordStream { slot, stream }));
        Ok(())
    }

    fn empty_cache(&mut self) {
        self.route_to(0);
        self.ops.push(Op::EmptyCache);
    }

    fn drop_pool(&mut self, pool: u64) {
        self.route_to(0);
        self.ops.extend(self.pools.remove(&pool).map(Op::ReleasePool));
    }

    fn end_step(&mut self) {
        self.ops.push(Op::EndStep);
    }
}

impl Builder {
    /// Adds the operations that send allocations to the pool `name`, where 0 is the shared cache.
    /// Entering a pool adds a user, so leaving releases that user unless it was the first.
    fn route_to(&mut self, name: u64) {
        let known = self.pools.get(&name).copied();
        if let Some((pool, had_user)) = self.entered.take_if(|(pool, _)| Some(*pool) != known) {
            self.ops.push(Op::LeavePool(pool));
            self.ops.extend(had_user.then_some(Op::ReleasePool(pool)));
        }
        if name != 0 && self.entered.is_none() {
            let pool = *self.pools.entry(name).or_insert(self.pools_ever);
            self.pools_ever += u32::from(known.is_none());
            self.entered = Some((pool, known.is_some()));
            self.ops.push(Op::EnterPool(pool));
        }
    }

    /// Completes the trace. `ending` is the file's last chunk, or why the reading stopped short of
    /// it. If a refused request ended the job, it becomes the last operation.
    pub fn finish(mut self, ending: Checked<Ending>) -> Result<Trace, TraceError> {
        let (partial, room, was_cut) = match ending {
            _ if self.is_full() => (Some(too_many_events()), None, false),
            Ok(Ending { stopped, out_of_memory_in }) => (stopped, out_of_memory_in, false),
            Err(why) => (Some(why), None, true),
        };
        let was_fatal = |last: &Refused| room.is_some() || (was_cut && last.is_last_request);
        let fatal =
            self.latest_refusal.filter(was_fatal).map(|Refused { at, size, stream, .. }| {
                self.ops.truncate(at);
                self.ops.push(Op::Allocate { slot: self.slots, stream, size });
                self.slots += 1;
                Fatal { requested: size, room }
            });
        let survived = self.refusals - u64::from(fatal.is_some());
        let (header, ops, slots) = (self.header, self.ops, self.slots as usize);
        tally(Trace { header, ops, slots, fatal, survived, partial, ..Trace::default() })
    }
}

/// Counts the trace's allocations, steps and peak. It refuses a trace that has no allocation, or
/// more than [`MAX_LIVE`] live at once.
fn tally(mut trace: Trace) -> Result<Trace, TraceError> {
    let (mut sizes, mut live, mut in_step) = (vec![0; trace.slots], 0u64, false);
    for op in &trace.ops {
        match *op {
            Op::Allocate { slot, size: bytes, .. } => {
                (sizes[slot as usize], live, in_step) = (bytes, live.saturating_add(bytes), true);
                trace.allocations += 1;
                trace.peak_live = trace.peak_live.max(live);
                if live > MAX_LIVE {
                    return Err(TraceError(too_much(bytes)));
                }
            }
            Op::Free { slot } => live -= sizes[slot as usize],
            Op::EndStep => (trace.steps, in_step) = (trace.steps + 1, false),
            _ => {}
        }
    }
    trace.steps += u64::from(in_step);
    if trace.allocations == 0 { Err(nothing_in_it(trace.partial)) } else { Ok(trace) }
}

/// The message for a request of `bytes` that takes the live total past [`MAX_LIVE`].
pub fn too_much(bytes: u64) -> String {
    let (bytes, most) = (size(bytes), size(MAX_LIVE));
    format!("a request for {bytes} takes the job past {most} at once, which no card holds")
}

/// The error for a trace with no allocation. `partial` is why it ends early, if it does.
pub fn nothing_in_it(partial: Option<String>) -> TraceError {
    let why = partial.map(|why| format!(", because {why}"));
    TraceError(format!("it holds no allocation{}", why.unwrap_or_default()))
}

/// The reason given for a trace that is read only up to [`MAX_OPS`].
pub fn too_many_events() -> String {
    format!("only its first {} events are read", grouped(MAX_OPS as u64))
}
