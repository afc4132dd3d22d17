//! Opening a file or a pipe without hanging, and telling its format from its first bytes.

use super::{Format, ReadError};
use crate::util::unpack::unpacked;
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

const HEAD: u64 = 4096;
/// The program at the other end of a named pipe may start after this one.
const WAIT_FOR_WRITER: Duration = Duration::from_secs(1);

pub(super) struct Input<'a> {
    /// The first bytes, decompressed.
    head: Vec<u8>,
    rest: Box<dyn Read + 'a>,
    /// On disk. A pipe has none.
    pub length: Option<u64>,
}

impl<'a> Input<'a> {
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        let about = path.metadata()?;
        let open = |flags| File::options().read(true).custom_flags(flags).open(path);
        match about.file_type() {
            kind if kind.is_file() => Self::new(Box::new(open(0)?), Some(about.len())),
            kind if kind.is_fifo() => {
                let file = open(libc::O_NONBLOCK)?;
                Self::new(Box::new(Pipe { file, unheard_since: Some(Instant::now()) }), None)
            }
            kind if kind.is_dir() => Err(ReadError::of("it is a folder, not a file")),
            _ => Err(ReadError::of("it is a device or a socket, not a file")),
        }
    }

    pub fn new(source: Box<dyn Read + 'a>, length: Option<u64>) -> Result<Self, ReadError> {
        let (mut head, mut rest) = (Vec::new(), unpacked(source)?);
        rest.by_ref().take(HEAD).read_to_end(&mut head)?;
        Ok(Self { head, rest, length })
    }

    /// As UTF-8 with no byte-order mark.
    pub fn text(self) -> impl Read + 'a {
        decoded(Cursor::new(self.head).chain(self.rest))
    }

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

fn decoded(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().build(bytes)
}

/// Opened without blocking, since a pipe with no writer would block for ever.
struct Pipe {
    file: File,
    unheard_since: Option<Instant>,
}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match (self.file.read(buffer), self.unheard_since) {
                (Ok(0), Some(start)) if start.elapsed() > WAIT_FOR_WRITER => {
                    return Err(io::Error::other("it is a pipe, and nothing was written to it"));
                }
                (Ok(0), Some(_)) => {}
                (Err(error), _) if error.kind() == io::ErrorKind::WouldBlock => {}
                (result, _) => {
                    self.unheard_since = None;
                    return result;
                }
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}
