//! Reading files that may be compressed with gzip or xz. The first bytes decide, not the name.

use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;
use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;

const GZIP: &[u8] = b"\x1f\x8b";
const XZ: &[u8] = b"\xfd7zXZ\0";
/// The most memory that the xz decoder may use: four times what `xz -9` needs.
const XZ_MEMORY_KIB: u32 = 256 << 10;
/// How many bytes [`peek`] returns, which is enough to recognise every format.
const PEEK: u64 = 16;
const BYTES_BETWEEN_REPORTS: u64 = 1 << 20;

/// A reader of `source` that decompresses it if it is gzip or xz, and otherwise passes it through.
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

/// A decompressor with the name of its format, which it uses to reword errors for the user.
struct Unpacking<R>(&'static str, R);

impl<R: Read> Read for Unpacking<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.read(buffer).map_err(|error| {
            io::Error::other(format!("its {} data is cut off or damaged ({error})", self.0))
        })
    }
}

/// Reads the next `limit` bytes, or all that are left if they are fewer.
pub fn read_up_to(source: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Returns the first bytes of `source`, and a reader of the whole that starts with them again.
pub fn peek(mut source: impl Read) -> io::Result<(Vec<u8>, impl Read)> {
    let start = read_up_to(&mut source, PEEK)?;
    Ok((start.clone(), Cursor::new(start).chain(source)))
}

/// A reader that calls `watcher` after each read with the total bytes so far. An error from
/// `watcher` fails that read.
pub struct CountingReader<R, F> {
    source: R,
    watcher: F,
    done: u64,
}

impl<R, F: FnMut(u64) -> io::Result<()>> CountingReader<R, F> {
    /// Wraps `source`, counting from zero.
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

/// Opens a file. About once a MiB, and at the end, `progress` gets the bytes read and the file's
/// size.
pub fn open(path: &Path, progress: &mut dyn FnMut(u64, u64)) -> io::Result<impl Read> {
    let (file, mut reported) = (std::fs::File::open(path)?, 0);
    let total = file.metadata()?.len();
    Ok(CountingReader::new(file, move |done| {
        if done >= reported + BYTES_BETWEEN_REPORTS || (done == total && reported != total) {
            reported = done;
            progress(done, total.max(done));
        }
        Ok(())
    }))
}
