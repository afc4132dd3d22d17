//! Reading a trace: detecting its format from the first bytes, and decoding the recorded format.
//!
//! Both formats are streamed into a [`Sink`], so a diagnosis need not hold the file in memory.

use super::builder::Builder;
use super::chunks::{self, DEFINITIONS, END, EVENTS, HEAD, NOTES, Next, SIGNATURE, VERSION};
use super::notes::Note;
use super::records::{FileEvent, Request};
use super::{Ending, Header, Trace, TraceError, text};
use crate::util::unpack::{peek, read_up_to, unpacked};
use std::io::Read;
use std::path::Path;

const CUT_OFF: &str = "the file is cut off";

/// The result of checking part of a file. The error is a phrase, to which the caller adds where in
/// the file it arose.
pub type Checked<T = ()> = Result<T, String>;

/// Receives a file's contents in order. A block's `id` is the number by which the file names it.
pub trait Sink {
    /// Whether the sink has reached its limit, so that the rest of the file is to be left unread.
    fn is_full(&self) -> bool;
    /// Receives a recording's header. A text trace has none.
    fn header(&mut self, header: Header);
    /// A request was granted, and its block is called `id`.
    fn allocate(&mut self, id: u64, request: Request) -> Checked;
    /// A request ran out of memory.
    fn refuse(&mut self, request: Request) -> Checked;
    /// The block `id` was freed.
    fn free(&mut self, id: u64) -> Checked;
    /// The live block `id` is also used by `stream`.
    fn record_stream(&mut self, id: u64, stream: u64) -> Checked;
    /// The job asked for the cache to be released.
    fn empty_cache(&mut self);
    /// A private pool lost its last user.
    fn drop_pool(&mut self, pool: u64);
    /// A step of the job ended.
    fn end_step(&mut self);
    /// Receives a chunk of definitions, with a JSON object on each line.
    fn define(&mut self, _lines: &[u8]) -> Checked {
        Ok(())
    }
    /// Receives a note. `allocations` is the id of the latest block, from which ages count back.
    fn note(&mut self, _note: Note, _allocations: u64) {}
}

/// Reads and checks the trace at `path`. See [`read_from`] for the formats.
pub fn read(path: &Path) -> Result<Trace, TraceError> {
    read_from(std::fs::File::open(path)?)
}

/// Reads and checks a trace in the recorded or the text format, which may be compressed with gzip
/// or xz.
pub fn read_from(source: impl Read) -> Result<Trace, TraceError> {
    let mut builder = Builder::default();
    let ending = feed(source, &mut builder)?;
    builder.finish(ending)
}

/// Passes all that the file holds to `sink`.
///
/// The outer error means that the file is refused. The inner result is the file's last chunk, or
/// why the reading stopped short of it: a recording that is cut off or has a damaged chunk is still
/// usable up to there.
pub fn feed(source: impl Read, sink: &mut impl Sink) -> Result<Checked<Ending>, TraceError> {
    let (start, mut source) = peek(unpacked(source)?)?;
    let why = match start.strip_prefix(SIGNATURE) {
        Some(&[low, high]) => match u16::from_le_bytes([low, high]) {
            ..=VERSION => {
                read_up_to(&mut source, start.len() as u64)?;
                return read_chunks(source, sink);
            }
            newer => format!(
                "it is in trace format {newer}, and this vramscope reads up to {VERSION}; update it"
            ),
        },
        _ if start.is_empty() => "the file is empty".into(),
        _ if start.iter().zip(SIGNATURE).all(|(found, wanted)| found == wanted) => CUT_OFF.into(),
        _ if start.starts_with(&SIGNATURE[..SIGNATURE.len() - 4]) => {
            "its line ends were converted, as if it were text; copy it again as binary".into()
        }
        _ => return text::read(source, sink).map(|()| Ok(Ending::default())),
    };
    Err(TraceError(why))
}

/// Reads the chunks that follow the signature and the version. The result is as for [`feed`].
fn read_chunks(mut source: impl Read, sink: &mut impl Sink) -> Result<Checked<Ending>, TraceError> {
    let (mut notes, mut allocations) = (Vec::new(), 0);
    let damaged = |why: String| TraceError(format!("it is damaged: {why}"));
    let not_json = |error: serde_json::Error| damaged(error.to_string());
    while !sink.is_full() {
        let Next::Whole(kind, contents) = (match chunks::next(&mut source)? {
            Next::CutOff => return Ok(Err(CUT_OFF.into())),
            whole_or_damaged => whole_or_damaged,
        }) else {
            return Ok(Err("a chunk of the file is damaged".into()));
        };
        // Notes belong to the next chunk if that has events, and otherwise stand alone.
        let events = if kind == EVENTS { &contents[..] } else { &[] };
        add_events(sink, events, &std::mem::take(&mut notes), &mut allocations).map_err(damaged)?;
        match kind {
            HEAD => sink.header(serde_json::from_slice(&contents).map_err(not_json)?),
            END => return Ok(Ok(serde_json::from_slice(&contents).map_err(not_json)?)),
            DEFINITIONS => sink.define(&contents).map_err(damaged)?,
            NOTES => notes = contents,
            _ if kind == EVENTS || chunks::is_optional(kind) => {}
            _ => {
                return Err(TraceError(format!(
                    "it has a chunk of the newer kind {}; update vramscope",
                    kind.escape_ascii()
                )));
            }
        }
    }
    Ok(Ok(Ending::default()))
}

/// Passes on a chunk of events, with each of `notes` at its place among them.
fn add_events(
    to: &mut impl Sink,
    mut events: &[u8],
    mut notes: &[u8],
    allocations: &mut u64,
) -> Checked {
    while let Some((events_before, note)) = Note::decode(&mut notes) {
        for _ in 0..events_before {
            if events.is_empty() {
                return Ok(());
            }
            add_event(to, &mut events, allocations)?;
        }
        to.note(note, *allocations);
    }
    while !events.is_empty() {
        add_event(to, &mut events, allocations)?;
    }
    Ok(())
}

/// Passes on the event at the front of `bytes`. A block's id is its allocation's number, from 1.
fn add_event(to: &mut impl Sink, bytes: &mut &[u8], allocations: &mut u64) -> Checked {
    let id = |age| allocations.checked_sub(age).ok_or("a block is older than the trace");
    match FileEvent::decode(bytes).ok_or("an event cannot be decoded")? {
        FileEvent::Allocate(request) => {
            *allocations += 1;
            to.allocate(*allocations, request)?
        }
        FileEvent::Refuse(request) => to.refuse(request)?,
        FileEvent::Free { age } => to.free(id(age)?)?,
        FileEvent::Share { age, stream } => to.record_stream(id(age)?, stream)?,
        FileEvent::EmptyCache => to.empty_cache(),
        FileEvent::DropPool(pool) => to.drop_pool(pool),
        FileEvent::EndStep => to.end_step(),
    }
    Ok(())
}
