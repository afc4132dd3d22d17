//! The container of a recorded trace: a signature, a version, then chunks in the manner of PNG.
//!
//! Each chunk is compressed with DEFLATE and has a CRC-32 of its own, so a file that is cut off or
//! damaged can be read up to its last whole chunk.

use crate::units::MIB;
use crate::util::unpack::read_up_to;
use flate2::Compression;
use flate2::read::{DeflateDecoder, DeflateEncoder};
use std::io::{self, Read};

/// The first bytes of a recording. As in PNG, the high first byte and the line ends reveal a
/// transfer that treated the file as text.
pub const SIGNATURE: &[u8; 14] = b"\x89vramscope\r\n\x1a\n";
/// The version of the format that is written, which is also the newest that is read.
pub const VERSION: u16 = 1;
/// The most bytes that a chunk's contents may have, compressed or not.
const MAX_CHUNK: u64 = 16 * MIB;

/// The four ASCII letters that say what a chunk holds.
pub type ChunkKind = [u8; 4];
/// The first chunk, which holds the `Header` as JSON.
pub const HEAD: ChunkKind = *b"HEAD";
/// A chunk of whole events.
pub const EVENTS: ChunkKind = *b"EVTS";
/// A chunk of definitions, with a JSON object on each line.
pub const DEFINITIONS: ChunkKind = *b"defs";
/// A chunk of notes on the events of the next chunk.
pub const NOTES: ChunkKind = *b"note";
/// The last chunk, which holds the `Ending` as JSON.
pub const END: ChunkKind = *b"DONE";

/// Whether a reader that does not know this kind may pass over it.
pub fn is_optional(kind: ChunkKind) -> bool {
    kind[0].is_ascii_lowercase()
}

fn checksum(kind: ChunkKind, packed: &[u8]) -> u32 {
    let mut sum = flate2::Crc::new();
    sum.update(&kind);
    sum.update(packed);
    sum.sum()
}

/// Compresses `contents` into a whole chunk: its kind, length, checksum and data.
pub fn pack(kind: ChunkKind, contents: &[u8]) -> io::Result<Vec<u8>> {
    let mut packed = Vec::new();
    DeflateEncoder::new(contents, Compression::default()).read_to_end(&mut packed)?;
    let [length, sum] = [packed.len() as u32, checksum(kind, &packed)].map(u32::to_le_bytes);
    Ok([&kind[..], &length, &sum, &packed].concat())
}

/// The outcome of reading one chunk.
pub enum Next {
    /// An intact chunk, with its contents decompressed.
    Whole(ChunkKind, Vec<u8>),
    /// The file ends before another chunk does.
    CutOff,
    /// The chunk is too large, fails its checksum or cannot be decompressed.
    Damaged,
}

/// Reads, checks and decompresses the next chunk.
pub fn next(source: &mut impl Read) -> io::Result<Next> {
    let frame = read_up_to(&mut *source, 12)?;
    let &[kind, length, sum] = frame.as_chunks().0 else { return Ok(Next::CutOff) };
    let length = u32::from_le_bytes(length).into();
    if length > MAX_CHUNK {
        return Ok(Next::Damaged);
    }
    let packed = read_up_to(source, length)?;
    if (packed.len() as u64) < length {
        return Ok(Next::CutOff);
    }
    if checksum(kind, &packed) != u32::from_le_bytes(sum) {
        return Ok(Next::Damaged);
    }
    Ok(match read_up_to(DeflateDecoder::new(&packed[..]), MAX_CHUNK + 1) {
        Ok(contents) if contents.len() as u64 <= MAX_CHUNK => Next::Whole(kind, contents),
        _ => Next::Damaged,
    })
}
