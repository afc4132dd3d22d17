//! The text format: `a ID BYTES STREAM` allocates, `f ID` frees, and `s` ends a step.

use super::TraceError;
use super::reading::Sink;
use super::records::Request;
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::io::{BufRead, BufReader, Read};

/// A line must be shorter than this many bytes.
const MAX_LINE: u64 = 1 << 16;
const FORMS: &str = "`a ID BYTES STREAM`, `f ID` or `s`";

/// Passes a text trace to `sink`. It is UTF-8, or UTF-16 with a byte-order mark. Blank lines and
/// those that start with `#` are skipped, and the first bad line ends the reading with an error.
pub fn read(source: impl Read, sink: &mut impl Sink) -> Result<(), TraceError> {
    let mut source = BufReader::new(DecodeReaderBytesBuilder::new().build(source));
    let (mut line, mut is_trace) = (Vec::new(), false);
    for number in 1u64.. {
        line.clear();
        let length = source.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)?;
        if length == 0 || sink.is_full() {
            break;
        }
        let text = String::from_utf8_lossy(&line);
        let text = text.trim();
        let outcome = match text.chars().next() {
            _ if length as u64 == MAX_LINE => None,
            None | Some('#') => continue,
            Some(_) => add_line(sink, text),
        };
        let why = match outcome {
            Some(Ok(())) => {
                is_trace = true;
                continue;
            }
            Some(Err(why)) => format!("in line {number}, {why}"),
            None if !is_trace => {
                format!("it is not a trace: it is no recording, and line {number} is not {FORMS}")
            }
            None if !line.ends_with(b"\n") && (length as u64) < MAX_LINE => {
                format!("the file is cut off in line {number}, {}", excerpt(text))
            }
            None => format!("line {number}, {}, is not {FORMS}", excerpt(text)),
        };
        return Err(TraceError(why));
    }
    Ok(())
}

/// Passes one line's event to the sink. `None` if the line has none of the three forms.
fn add_line(to: &mut impl Sink, line: &str) -> Option<Result<(), String>> {
    let mut words = line.split_whitespace();
    let letter = words.next()?;
    let numbers: Vec<u64> = words.map(|word| word.parse().ok()).collect::<Option<_>>()?;
    match (letter, &numbers[..]) {
        ("a", &[id, size, stream]) => Some(to.allocate(id, Request { size, stream, pool: 0 })),
        ("f", &[id]) => Some(to.free(id)),
        ("s", []) => {
            to.end_step();
            Some(Ok(()))
        }
        _ => None,
    }
}

/// The start of a line, quoted for an error message.
fn excerpt(line: &str) -> String {
    format!("{:?}", line.chars().take(40).collect::<String>())
}
