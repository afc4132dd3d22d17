//! Replaying a trace on a GPU through PyTorch's interface, in a child that runs
//! `vramscope._cli._replay`.
//!
//! The child is sent the operations once, and then one line of JSON for each replay.

use super::results::Contender;
use crate::probe::{self, Answer};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Stdio};
use vramscope::replay::Run;
use vramscope::trace::{Op, Trace};

/// The GPU that the replays run on, as the child describes it.
#[derive(Deserialize, Serialize)]
pub struct Gpu {
    /// The name of its model.
    pub name: String,
    /// Its free bytes before any replay.
    pub free: u64,
    /// The version of PyTorch that the child runs.
    pub pytorch: String,
}

/// A child process that holds one trace, and replays it on request.
pub struct GpuReplayer {
    child: Child,
    answers: BufReader<ChildStdout>,
}

/// Packs an operation into the 16 bytes of `Op` in `replay.cpp`.
fn encode(op: Op) -> u128 {
    let (kind, stream, slot_or_pool, size): (u16, u16, u32, u64) = match op {
        Op::Allocate { slot, stream, size } => (0, stream, slot, size),
        Op::Free { slot } => (1, 0, slot, 0),
        Op::RecordStream { slot, stream } => (2, stream, slot, 0),
        Op::EmptyCache => (3, 0, 0, 0),
        Op::EnterPool(pool) => (4, 0, pool, 0),
        Op::LeavePool(pool) => (5, 0, pool, 0),
        Op::ReleasePool(pool) => (6, 0, pool, 0),
        Op::EndStep => (7, 0, 0, 0),
    };
    let fields = [(kind.into(), 0), (stream.into(), 16), (slot_or_pool.into(), 32), (size, 64)];
    fields.into_iter().map(|(field, shift)| u128::from(field) << shift).sum()
}

impl GpuReplayer {
    /// Starts the child and sends it the trace. The child answers with a description of the GPU.
    pub fn start(python: &Path, trace: &Trace) -> Answer<(Self, Gpu)> {
        let mut child = probe::child(python, "_cli._replay");
        let mut child = (child.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn())
            .map_err(|error| format!("cannot run {}: {error}", python.display()))?;
        let answers = BufReader::new(child.stdout.take().ok_or("Python has no output")?);
        let mut replayer = Self { child, answers };
        let card = replayer.ask(|to| {
            writeln!(to, "{}", trace.ops.len() * size_of::<u128>())?;
            trace.ops.iter().try_for_each(|&op| to.write_all(&encode(op).to_le_bytes()))
        })?;
        Ok((replayer, card))
    }

    /// Replays the trace under one allocator, and gives `None` if it runs out of memory. A `card`
    /// size in bytes is imposed as a memory fraction; without one, the whole GPU is used.
    pub fn replay(&mut self, contender: &Contender, card: Option<u64>) -> Answer<Option<Run>> {
        let request = serde_json::json!([contender.is_ours, contender.settings, card]);
        self.ask(|to| writeln!(to, "{request}"))
            .map_err(|why| format!("under {}, {why}", contender.name))
    }

    /// Sends the request that `write` produces, and waits for the answer.
    fn ask<T: DeserializeOwned>(
        &mut self,
        write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>,
    ) -> Answer<T> {
        // A failed write is ignored, since a child that has stopped reading says why in its answer.
        let _ = self.child.stdin.as_mut().map(|pipe| write(&mut BufWriter::new(pipe)));
        let mut lines = (&mut self.answers).split(b'\n').map_while(Result::ok);
        match lines.find_map(|line| probe::parse(&String::from_utf8_lossy(&line))) {
            Some((_, answer)) => probe::typed(answer),
            None => Err(self.child.wait().map_or_else(
                |error| error.to_string(),
                |status| format!("Python stopped ({status})"),
            )),
        }
    }
}

impl Drop for GpuReplayer {
    /// Waiting closes the child's input, which ends it.
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
