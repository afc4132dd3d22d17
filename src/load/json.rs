//! Parsing `report.json` within limits of size and depth, and explaining why a file is not a report
//! that this release can read.

use super::input::Input;
use super::{Loaded, ReadError};
use crate::diagnose::Kind;
use crate::report::{FORMAT, Origin, Report};
use crate::units::{MIB, size};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use std::io::Read;

/// The most JSON that is read, after decompression. One device takes 1 or 2 MiB.
pub const MAX_BYTES: u64 = 256 * MIB;
/// The deepest nesting of JSON that is accepted. A report has 9 levels.
pub const MAX_DEPTH: usize = 64;
/// The most characters quoted in an error. serde quotes a value that it rejects, however long.
const MAX_COMPLAINT: usize = 160;

/// The fields that every format of report has, by which an unreadable one is recognised.
#[derive(Deserialize)]
struct Head {
    format: Option<Value>,
    vramscope: Option<Value>,
    verdict: Option<IgnoredAny>,
    findings: Option<IgnoredAny>,
}

/// Parses the input as a report, and keeps its text. Invalid UTF-8 is replaced, not refused.
pub(super) fn read(input: Input) -> Result<Loaded, ReadError> {
    let too_large =
        || ReadError(format!("it is JSON of over {}, a report's limit", size(MAX_BYTES)));
    let length = input.length.unwrap_or(0);
    if length > MAX_BYTES {
        return Err(too_large());
    }
    let mut bytes = Vec::with_capacity(length as usize + 1);
    if input.text().take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(too_large());
    }
    if is_too_deep(&bytes) {
        return Err(ReadError(format!("its JSON nests over {MAX_DEPTH} levels, a report's limit")));
    }
    let text = String::from_utf8(bytes)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned());
    match serde_json::from_str::<Report>(&text) {
        Ok(report) if report.format == FORMAT => Ok(Loaded { report, json: Some(text) }),
        Ok(report) => Err(explain(&text, format!("there is no format {}", report.format))),
        Err(error) => Err(explain(&text, error.to_string())),
    }
}

/// Whether the JSON nests deeper than [`MAX_DEPTH`]. serde_json has a limit of its own, but not in
/// the fields that it skips.
fn is_too_deep(json: &[u8]) -> bool {
    let (mut bytes, mut depth) = (json.iter(), 0usize);
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => {
                while bytes.find(|&&byte| byte == b'"' || byte == b'\\') == Some(&b'\\') {
                    bytes.next();
                }
            }
            b'[' | b'{' if depth == MAX_DEPTH => return true,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    false
}

/// Says why `text` was refused: it is cut off, not JSON, not a report, from a newer release, or
/// damaged. `complaint` is the parser's own message.
fn explain(text: &str, complaint: String) -> ReadError {
    let short = |text: &str| text.chars().take(MAX_COMPLAINT).collect::<String>();
    // A file system that loses the end of a file can leave zeros there.
    let text_alone = text.trim_end_matches(|it: char| it == '\0' || it.is_ascii_whitespace());
    let head = match serde_json::from_str::<Head>(text_alone) {
        Ok(head) => head,
        Err(error) if error.is_eof() => {
            return ReadError::of("the file is cut off: its JSON is truncated");
        }
        Err(error) => return ReadError(format!("it is not valid JSON: {error}")),
    };
    let writer = head.vramscope.as_ref().and_then(Value::as_str);
    ReadError(match head.format.as_ref().map(Value::as_u64) {
        Some(Some(newer)) if newer > FORMAT.into() => format!(
            "it is in the newer report format {newer}, and this vramscope reads up to {FORMAT}; \
             update it"
        ),
        _ if writer.is_none() && (head.verdict.is_none() || head.findings.is_none()) => {
            "it is JSON, but not a vramscope report".into()
        }
        _ => match (serde_json::from_str(text_alone).ok().and_then(|it| unknown_word(&it)), writer)
        {
            (Some(word), _) => {
                format!("it has the {}, from a newer vramscope; update this one", short(&word))
            }
            (None, Some(writer)) if version(writer) > version(env!("CARGO_PKG_VERSION")) => {
                format!(
                    "it needs the newer vramscope {}, which wrote it; update this one ({})",
                    short(writer),
                    short(&complaint)
                )
            }
            (None, _) => format!("the report is damaged: {}", short(&complaint)),
        },
    })
}

/// The first verdict or origin that this release does not know, such as ``verdict `stall` ``.
fn unknown_word(json: &Value) -> Option<String> {
    let in_field = |(key, value): (&String, &Value)| match (key.as_str(), value.as_str()) {
        ("verdict" | "kind", Some(word)) if Kind::deserialize(value).is_err() => {
            Some(format!("verdict `{word}`"))
        }
        ("origin", Some(word)) if Origin::deserialize(value).is_err() => {
            Some(format!("origin `{word}`"))
        }
        ("findings" | "devices" | "errors" | "causes" | "near_misses", _) => {
            value.as_array()?.iter().find_map(unknown_word)
        }
        _ => None,
    };
    json.as_object()?.iter().find_map(in_field)
}

/// The numbers of a version such as `1.2.3-rc1`, which compare as releases do.
fn version(text: &str) -> Vec<u64> {
    text.split(['.', '-', '+']).map_while(|number| number.parse().ok()).collect()
}
