//! The thread that turns a recorder's queue into a file.

use super::chunks::{self, ChunkKind, DEFINITIONS, END, EVENTS, HEAD, NOTES, SIGNATURE, VERSION};
use super::encoding::Encoder;
use super::queue::{BATCH, Batch, Queue};
use super::{Ending, Header};
use crate::units::size;
use std::io::{self, Write};

/// This many bytes below the file's limit are kept free for the last chunk.
const ROOM_FOR_THE_END: u64 = 256;
/// A chunk of definitions ends after this many bytes.
const DEFINITIONS_PER_CHUNK: usize = 1 << 20;

/// Where a trace goes. Its methods run on the writer's thread, with no lock held.
pub trait Destination: Send {
    /// The index of the device whose pool is recorded.
    fn device(&self) -> u32;
    /// Creates the file. It is called once, when the writer starts at the job's first request.
    fn open(&mut self) -> io::Result<Opened>;
    /// Reports why the trace ends before the job does. It is called at most once.
    fn stopped(&mut self, why: &str);
}

/// A newly created trace file, with its header and its size limit.
pub struct Opened {
    /// The file. It must not buffer, so that each chunk survives if the process is killed.
    pub file: Box<dyn Write>,
    /// The header to write as the first chunk.
    pub header: Header,
    /// The most bytes that the file may have.
    pub limit: u64,
}

/// The body of the writer's thread, which writes the file until the recording ends.
pub(super) fn run(queue: &Queue, mut destination: Box<dyn Destination>) {
    let stopped = write(queue, &mut *destination)
        .unwrap_or_else(|error| Some(format!("it cannot be written: {error}")));
    // If writing stopped early, this ends the queueing and frees what is still queued.
    queue.end(Ending::default());
    queue.take(&mut Batch::default());
    stopped.inspect(|why| destination.stopped(why));
}

/// Writes the whole file. Returns why the recording stopped before the job, if it did.
fn write(queue: &Queue, destination: &mut dyn Destination) -> io::Result<Option<String>> {
    let Opened { mut file, header, limit } = destination.open()?;
    let head = chunks::pack(HEAD, &serde_json::to_vec(&header)?)?;
    let start = [&SIGNATURE[..], &VERSION.to_le_bytes(), &head].concat();
    file.write_all(&start)?;
    let mut output = ChunkWriter { file, left: limit.saturating_sub(start.len() as u64) };
    let (mut encoder, mut batch) = (Encoder::new(destination.device()), Batch::default());
    let ending = loop {
        let ending = queue.take(&mut batch);
        if !output.add_batch(&mut batch, &mut encoder)? {
            let stopped = Some(format!("it reached trace_limit_mb, {}", size(limit)));
            break Ending { stopped, ..Ending::default() };
        }
        if let Some(ending) = ending {
            break ending;
        }
    };
    output.file.write_all(&chunks::pack(END, &serde_json::to_vec(&ending)?)?)?;
    Ok(ending.stopped)
}

/// Writes chunks within the file's size limit. Its methods return whether there was room.
struct ChunkWriter {
    file: Box<dyn Write>,
    /// How many more bytes the file may have.
    left: u64,
}

impl ChunkWriter {
    /// Writes a chunk for each part that is not empty: all of them, or none if they do not fit.
    fn add(&mut self, parts: &[(ChunkKind, &[u8])]) -> io::Result<bool> {
        let mut bytes = Vec::new();
        for &(kind, contents) in parts.iter().filter(|(_, contents)| !contents.is_empty()) {
            bytes.extend(chunks::pack(kind, contents)?);
        }
        if bytes.len() as u64 + ROOM_FOR_THE_END > self.left {
            return Ok(false);
        }
        self.left -= bytes.len() as u64;
        self.file.write_all(&bytes).map(|()| true)
    }

    /// Writes `batch` and empties it. Definitions come before the notes that refer to them, so the
    /// file can be cut anywhere.
    fn add_batch(&mut self, batch: &mut Batch, encoder: &mut Encoder) -> io::Result<bool> {
        let (mut lines, mut definitions) = (Vec::new(), batch.definitions.drain(..).peekable());
        while let Some(definition) = definitions.next() {
            serde_json::to_writer(&mut lines, &definition)?;
            lines.push(b'\n');
            let is_whole = lines.len() >= DEFINITIONS_PER_CHUNK || definitions.peek().is_none();
            if is_whole && !self.add(&[(DEFINITIONS, &std::mem::take(&mut lines))])? {
                return Ok(false);
            }
        }
        for queued in batch.events.chunks(BATCH) {
            let (notes, events) = encoder.encode(queued);
            if !self.add(&[(NOTES, notes), (EVENTS, events)])? {
                return Ok(false);
            }
        }
        batch.events.clear();
        Ok(true)
    }
}
