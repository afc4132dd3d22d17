//! A file's bytes, unpacked if they are compressed.

use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;
use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;

const GZIP: &[u8] = b"\x1f\x8b";
const XZ: &[u8] = b"\xfd7zXZ\0";
/// Four times what `xz -9` needs.
const XZ_MEMORY_KIB: u32 = 256 << 10;
/// Enough to tell every format.
const PEEK: u64 = 16;
const BYTES_BETWEEN_REPORTS: u64 = 1 << 20;

/// The bytes of a plain file, or of one compressed with gzip or xz.
pub fn unpacked<'a>(source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let (start, source) = peek(source)?;
    let source = BufReader::new(source);
    Ok(if start.starts_with(GZIP) {
        Box::new(Unpacking("gzip", MultiGzDecoder::new(source)))
    } else if start.starts_with(XZ) {
        Box::new(Unpacking("xz", XzReader::new_mem_limit(source, true, XZ_MEMORY_KIB)))
    } else {
        Box::new(source)
    })
}

/// A file's extension, or the one before `.gz` or `.xz`.
pub fn unpacked_extension(path: &Path) -> Option<&str> {
    let name = path.file_name()?.as_encoded_bytes().utf8_chunks().last()?.valid();
    Some(name.trim_end_matches(".gz").trim_end_matches(".xz").rsplit_once('.')?.1)
}

/// Puts a decompressor's errors in words.
struct Unpacking<R>(&'static str, R);

impl<R: Read> Read for Unpacking<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.read(buffer).map_err(|error| {
            io::Error::other(format!("its {} data is cut off or damaged ({error})", self.0))
        })
    }
}

/// The next `limit` bytes, or all that are left.
pub fn read_up_to(source: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The first bytes, and all of them again.
pub fn peek(mut source: impl Read) -> io::Result<(Vec<u8>, impl Read)> {
    let start = read_up_to(&mut source, PEEK)?;
    Ok((start.clone(), Cursor::new(start).chain(source)))
}

/// Shows `watcher` how many bytes have been read, after each read. It may stop the reading.
pub struct CountingReader<R, F> {
    source: R,
    watcher: F,
    done: u64,
}

impl<R, F: FnMut(u64) -> io::Result<()>> CountingReader<R, F> {
    pub fn new(source: R, watcher: F) -> Self {
        Self { source, watcher, done: 0 }
    }
}

impl<R: Read, F: FnMut(u64) -> io::Result<()>> Read for CountingReader<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.done += length as u64;
        (self.watcher)(self.done).map(|()| length)
    }
}

/// Opens a file. `progress` hears now and then how many of its bytes are read, and of how many.
pub fn open(path: &Path, progress: &mut dyn FnMut(u64, u64)) -> io::Result<impl Read> {
    let (file, mut told) = (std::fs::File::open(path)?, 0);
    let total = file.metadata()?.len();
    Ok(CountingReader::new(file, move |done| {
        if done >= told + BYTES_BETWEEN_REPORTS || (done == total && told != total) {
            told = done;
            progress(done, total.max(done));
        }
        Ok(())
    }))
}
