//! Telling a file's format from its first bytes, and reading the recorded one.

use super::builder::Builder;
use super::chunks::{self, DEFINITIONS, END, EVENTS, HEAD, NOTES, Next, SIGNATURE, VERSION};
use super::notes::Note;
use super::records::{FileEvent, Request};
use super::{Ending, Header, Trace, TraceError, text};
use crate::util::unpack::{peek, read_up_to, unpacked};
use std::io::Read;
use std::path::Path;

const CUT_OFF: &str = "the file is cut off";

/// The reason is a phrase, to which the caller adds the place.
pub type Checked<T = ()> = Result<T, String>;

/// Takes a file's contents in order. A block's `id` is the file's name for it.
pub trait Sink {
    /// Whether the rest is to be left unread.
    fn is_full(&self) -> bool;
    fn header(&mut self, header: Header);
    fn allocate(&mut self, id: u64, request: Request) -> Checked;
    fn refuse(&mut self, request: Request) -> Checked;
    fn free(&mut self, id: u64) -> Checked;
    fn record_stream(&mut self, id: u64, stream: u64) -> Checked;
    fn empty_cache(&mut self);
    fn drop_pool(&mut self, pool: u64);
    fn end_step(&mut self);
    fn define(&mut self, _lines: &[u8]) -> Checked {
        Ok(())
    }
    /// `allocations` is the id of the latest block.
    fn note(&mut self, _note: Note, _allocations: u64) {}
}

pub fn read(path: &Path) -> Result<Trace, TraceError> {
    read_from(std::fs::File::open(path)?)
}

/// Either format, plain or compressed with gzip or xz.
pub fn read_from(source: impl Read) -> Result<Trace, TraceError> {
    let mut builder = Builder::default();
    let ending = feed(source, &mut builder)?;
    builder.finish(ending)
}

/// Gives `sink` all that the file holds. Returns its last chunk, or what is wrong with it instead.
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
