//! The trace file: recording what a job asks of one device's pool, and reading it back.
//!
//! A [`Recorder`] writes a file in the format of `docs/internals/trace-format.md`. [`read`] turns
//! that, or the text format, into a [`Trace`]: a checked list of operations that any allocator can
//! perform.
#![forbid(unsafe_code)]

mod builder;
mod calls;
mod chunks;
mod definitions;
mod encoding;
mod interner;
mod notes;
mod queue;
mod reading;
mod recorder;
mod records;
mod text;
mod writer;

#[cfg(not(test))]
#[doc(hidden)]
pub use crate::compat::trace::*;
pub use reading::{read, read_from};
pub use recorder::Recorder;
pub use writer::{Destination, Opened};

pub(crate) use builder::{MAX_LIVE, MAX_OPS, Streams, nothing_in_it, too_many_events, too_much};
pub(crate) use calls::{CallDef, Calls, FrameDef, numbered};
pub(crate) use chunks::SIGNATURE;
pub(crate) use definitions::Definitions;
pub(crate) use notes::{Note, Room};
pub(crate) use reading::{Checked, Sink, feed};
pub(crate) use records::Request;

use crate::pool::TieBreak;
use serde::{Deserialize, Serialize};

/// The extension of a recorded trace's file name, without the dot.
pub const EXTENSION: &str = "trace";

/// The first chunk of a recording: what is known about the job before its first event.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    /// The release of vramscope that made the recording.
    pub vramscope: String,
    /// The device's name, such as `cuda:0` or `host`.
    pub device: String,
    /// The job's allocator settings, in the syntax of `PYTORCH_CUDA_ALLOC_CONF`. Only PyTorch's own
    /// keys are included.
    pub settings: String,
    /// Whether the lowest address won among equal free blocks. Otherwise the oldest segment did.
    pub ties_by_address: bool,
}

impl Header {
    /// The rule by which the job's pool chose among equal free blocks.
    pub fn tie_break(&self) -> TieBreak {
        if self.ties_by_address { TieBreak::LowestAddress } else { TieBreak::OldestSegment }
    }
}

/// The last chunk of a recording, which says how it ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ending {
    /// Why the recording ended before the job did. `None` if it did not.
    pub stopped: Option<String>,
    /// The most bytes that the pool could reserve, if the last refused request ended the job.
    pub out_of_memory_in: Option<u64>,
}

/// One operation of a trace.
///
/// Blocks are named by *slots*: indices into a table that the replay keeps, each of which holds one
/// live block at a time. Streams and private pools are numbered without gaps; stream 0 is the
/// default one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// Allocates a block.
    Allocate {
        /// The vacant slot that the block goes into.
        slot: u32,
        /// The stream that it is allocated on.
        stream: u16,
        /// The bytes requested, before rounding. Never 0.
        size: u64,
    },
    /// Frees a block.
    Free {
        /// The block's slot, which becomes vacant.
        slot: u32,
    },
    /// Marks a live block as used by another stream, like PyTorch's `record_stream`.
    RecordStream {
        /// The block's slot.
        slot: u32,
        /// The stream that uses it.
        stream: u16,
    },
    /// Releases the cache, for `empty_cache` or for a refused request that the job survived.
    EmptyCache,
    /// Allocations go to this private pool, which gains a user, until [`Op::LeavePool`].
    EnterPool(u32),
    /// Allocations stop going to this private pool, which keeps its users.
    LeavePool(u32),
    /// This private pool loses a user.
    ReleasePool(u32),
    /// A step of the job ends.
    EndStep,
}

/// The refused request that ended the job. It is the trace's last operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Fatal {
    /// The size of the request, in bytes.
    pub requested: u64,
    /// The most bytes that the job's pool could reserve, if the file says.
    pub room: Option<u64>,
}

/// A trace file, checked and held in memory as operations that are ready to replay.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    /// The job's device and settings. A text trace has the default.
    pub header: Header,
    /// The operations, in the job's order.
    pub ops: Vec<Op>,
    /// How many slots a replay needs. Every slot in `ops` is below this.
    pub slots: usize,
    /// How many of the operations are [`Op::Allocate`].
    pub allocations: u64,
    /// The number of steps, counting an unfinished last one that allocates. It is at least 1.
    pub steps: u64,
    /// The most bytes that were requested and not yet freed.
    pub peak_live: u64,
    /// The request that ended the job, if it died for lack of memory.
    pub fatal: Option<Fatal>,
    /// How many refused requests the job recovered from. Each is replayed as the release of the
    /// cache that it caused.
    pub survived: u64,
    /// Why the trace covers only the start of the job. `None` if it covers all of it.
    pub partial: Option<String>,
}

/// Why a trace cannot be read: one line, worded to follow the file's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct TraceError(pub String);

impl From<std::io::Error> for TraceError {
    fn from(error: std::io::Error) -> Self {
        Self(match error.kind() {
            std::io::ErrorKind::NotFound => "there is no such file".into(),
            _ => format!("it cannot be read: {error}"),
        })
    }
}
