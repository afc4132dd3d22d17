//! The file's frame: a signature, a version, then compressed chunks with a checksum each.

use crate::units::MIB;
use crate::util::unpack::read_up_to;
use flate2::Compression;
use flate2::read::{DeflateDecoder, DeflateEncoder};
use std::io::{self, Read};

/// As in PNG, the ends show a transfer that took the file for text.
pub const SIGNATURE: &[u8; 14] = b"\x89vramscope\r\n\x1a\n";
pub const VERSION: u16 = 1;
/// Of a chunk's contents, packed or not.
const MAX_CHUNK: u64 = 16 * MIB;

pub type ChunkKind = [u8; 4];
pub const HEAD: ChunkKind = *b"HEAD";
pub const EVENTS: ChunkKind = *b"EVTS";
pub const DEFINITIONS: ChunkKind = *b"defs";
pub const NOTES: ChunkKind = *b"note";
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

pub fn pack(kind: ChunkKind, contents: &[u8]) -> io::Result<Vec<u8>> {
    let mut packed = Vec::new();
    DeflateEncoder::new(contents, Compression::default()).read_to_end(&mut packed)?;
    let [length, sum] = [packed.len() as u32, checksum(kind, &packed)].map(u32::to_le_bytes);
    Ok([&kind[..], &length, &sum, &packed].concat())
}

pub enum Next {
    Whole(ChunkKind, Vec<u8>),
    /// The file ends before another chunk does.
    CutOff,
    Damaged,
}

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
