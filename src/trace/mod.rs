//! The trace file: recording what a job asks of one device's pool, and reading it back.
//!
//! A [`Recorder`] writes a file in the format of `docs/traces.md`. [`read`] turns that, or the text
//! format, into a [`Trace`]: a checked list of operations that any allocator can perform.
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

pub const EXTENSION: &str = "trace";

/// What is known before the first event.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    pub vramscope: String,
    pub device: String,
    /// PyTorch's own keys, as the job had them.
    pub settings: String,
    pub ties_by_address: bool,
}

impl Header {
    pub fn tie_break(&self) -> TieBreak {
        if self.ties_by_address { TieBreak::LowestAddress } else { TieBreak::OldestSegment }
    }
}

/// Why the recording ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ending {
    /// Why it ended before the job did.
    pub stopped: Option<String>,
    /// If the job never got over its last refused request, the most that its pool could reserve.
    pub out_of_memory_in: Option<u64>,
}

/// A *slot* holds one live block at a time. Streams and private pools are numbered without gaps;
/// stream 0 is the default one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Allocate {
        slot: u32,
        stream: u16,
        size: u64,
    },
    Free {
        slot: u32,
    },
    RecordStream {
        slot: u32,
        stream: u16,
    },
    EmptyCache,
    /// Allocations go to this private pool, which gains a user, until [`Op::LeavePool`].
    EnterPool(u32),
    LeavePool(u32),
    /// The pool loses a user.
    ReleasePool(u32),
    EndStep,
}

/// The request that ended the job. It is the trace's last operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Fatal {
    pub requested: u64,
    /// The most that the job's pool could reserve, if the file says.
    pub room: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    pub header: Header,
    pub ops: Vec<Op>,
    pub slots: usize,
    pub allocations: u64,
    /// At least 1.
    pub steps: u64,
    /// The most bytes that were requested and not yet freed.
    pub peak_live: u64,
    pub fatal: Option<Fatal>,
    /// Refused requests that the job got over. Each is replayed as the release of the cache that
    /// it caused.
    pub survived: u64,
    /// Why the trace covers only the start of the job.
    pub partial: Option<String>,
}

/// One line, which follows the file's name.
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
