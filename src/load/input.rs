//! Opening a file or a pipe without hanging, and recognising its format by its first bytes.

use super::{Format, ReadError};
use crate::util::unpack::unpacked;
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

/// How many bytes are read ahead to recognise the format.
const HEAD: u64 = 4096;
/// How long a named pipe may have no writer, since that program may start after this one.
const WAIT_FOR_WRITER: Duration = Duration::from_secs(1);

/// An open file or pipe, decompressed, with its first bytes read ahead.
pub(super) struct Input<'a> {
    /// The first bytes, decompressed.
    head: Vec<u8>,
    rest: Box<dyn Read + 'a>,
    /// The file's size on disk, in bytes. A pipe has none.
    pub length: Option<u64>,
}

impl<'a> Input<'a> {
    /// Opens an ordinary file or a pipe, and refuses anything else.
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        let about = path.metadata()?;
        let open = |flags| File::options().read(true).custom_flags(flags).open(path);
        match about.file_type() {
            kind if kind.is_file() => Self::new(Box::new(open(0)?), Some(about.len())),
            kind if kind.is_fifo() => {
                let file = open(libc::O_NONBLOCK)?;
                Self::new(Box::new(Pipe { file, waiting_since: Some(Instant::now()) }), None)
            }
            kind if kind.is_dir() => Err(ReadError::of("it is a folder, not a file")),
            _ => Err(ReadError::of("it is a device or a socket, not a file")),
        }
    }

    /// Wraps `source` in a decompressor if it needs one, and reads its first bytes.
    pub fn new(source: Box<dyn Read + 'a>, length: Option<u64>) -> Result<Self, ReadError> {
        let (mut head, mut rest) = (Vec::new(), unpacked(source)?);
        rest.by_ref().take(HEAD).read_to_end(&mut head)?;
        Ok(Self { head, rest, length })
    }

    /// The whole input as UTF-8, with no byte-order mark.
    pub fn text(self) -> impl Read + 'a {
        decoded(Cursor::new(self.head).chain(self.rest))
    }

    /// Recognises the format by the first bytes. The error names some common wrong kinds of file.
    pub fn format(&self) -> Result<Format, ReadError> {
        let head = &self.head[..];
        if head.starts_with(&crate::trace::SIGNATURE[..2]) {
            return Ok(Format::Trace);
        }
        if crate::snapshot::is_snapshot(head) {
            return Ok(Format::Snapshot);
        }
        let mut text = Vec::new();
        decoded(head).read_to_end(&mut text)?;
        let text = String::from_utf8_lossy(&text);
        // A text trace is known by its first line that is neither blank nor a comment.
        let event = text.lines().map(str::trim).find(|it| !it.is_empty() && !it.starts_with('#'));
        let words = Vec::from_iter(event.unwrap_or_default().split_whitespace());
        let is_whole = (head.len() as u64) < HEAD;
        let what = match (text.trim_start().chars().next(), &words[..]) {
            (None, _) if is_whole => return Err(ReadError::of("the file is empty")),
            (Some('{') | None, _) => return Ok(Format::Report),
            (_, [] | ["s"]) => return Ok(Format::Trace),
            (_, ["a" | "f", id, ..]) if id.parse::<u64>().is_ok() => return Ok(Format::Trace),

            _ if head.starts_with(b"PK\x03\x04") => "a zip archive, as torch.save writes, and ",
            _ if head.iter().all(|&byte| byte == 0) => "filled with zeros, and ",
            (Some('<'), _) => "HTML or XML, and ",
            _ => "",
        };
        Err(ReadError(format!("it is {what}not a report, a trace or a PyTorch memory snapshot")))
    }
}

/// Converts UTF-16 that has a byte-order mark to UTF-8, and drops the mark.
fn decoded(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().build(bytes)
}

/// A pipe that is opened without blocking and then polled, since opening one that has no writer
/// would block for ever.
struct Pipe {
    file: File,
    /// When the pipe was opened, until its first bytes arrive. Until then, a read of nothing means
    /// that there is no writer yet, and not that the input has ended.
    waiting_since: Option<Instant>,
}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match (self.file.read(buffer), self.waiting_since) {
                (Ok(0), Some(start)) if start.elapsed() > WAIT_FOR_WRITER => {
                    return Err(io::Error::other("it is a pipe, and nothing was written to it"));
                }
                (Ok(0), Some(_)) => {}
                (Err(error), _) if error.kind() == io::ErrorKind::WouldBlock => {}
                (result, _) => {
                    self.waiting_since = None;
                    return result;
                }
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}
