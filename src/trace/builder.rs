//! Checking a file's events, and turning them into operations.

use super::reading::{Checked, Sink};
use super::records::Request;
use super::{Ending, Fatal, Header, Op, Trace, TraceError};
use crate::units::{GIB, grouped, size};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;

/// 2 GiB of operations. What follows them is left unread.
pub const MAX_OPS: usize = 1 << 27;
/// Far beyond any card. It bounds the work of a replay, which makes every page.
pub const MAX_LIVE: u64 = 2048 * GIB;

struct Refused {
    /// How many operations came before it.
    at: usize,
    size: u64,
    stream: u16,
    is_last_request: bool,
}

/// Numbers a file's streams without gaps.
#[derive(Default)]
pub struct Streams(FxHashMap<u64, u16>);

impl Streams {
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

#[derive(Default)]
pub struct Builder {
    header: Header,
    ops: Vec<Op>,
    /// By the file's name for each live block. One of no bytes has no slot.
    live: FxHashMap<u64, Option<u32>>,
    slots: u32,
    vacant: Vec<u32>,
    streams: Streams,
    /// The private pools that have a user. One that comes back after it was dropped is a new one.
    pools: FxHashMap<u64, u32>,
    pools_ever: u32,
    /// The pool that allocations now go to, and whether it had a user before.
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

    /// `ending` is the file's last chunk, or what is wrong with the file instead.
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

pub fn too_much(bytes: u64) -> String {
    let (bytes, most) = (size(bytes), size(MAX_LIVE));
    format!("a request for {bytes} takes the job past {most} at once, which no card holds")
}

pub fn nothing_in_it(partial: Option<String>) -> TraceError {
    let why = partial.map(|why| format!(", because {why}"));
    TraceError(format!("it holds no allocation{}", why.unwrap_or_default()))
}

pub fn too_many_events() -> String {
    format!("only its first {} events are read", grouped(MAX_OPS as u64))
}
