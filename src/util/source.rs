//! Reading the job's source files.

/// Larger files are not source code.
const MAX_FILE: u64 = 16 << 20;

/// The text of a cell that ran in this process, or else of the file.
pub(crate) fn read(file: &str) -> Option<String> {
    super::cells::source(file).map(|text| text.to_string()).or_else(|| read_file(file))
}

/// The text of a source file, but only of an ordinary one: `/dev/stdin` could hang.
pub(crate) fn read_file(file: &str) -> Option<String> {
    std::fs::metadata(file).ok().filter(|file| file.is_file() && file.len() < MAX_FILE)?;
    let text = String::from_utf8_lossy(&std::fs::read(file).ok()?).replace("\r\n", "\n");
    // Python takes a carriage return alone for the end of a line too.
    Some(text.trim_start_matches('\u{feff}').replace('\r', "\n"))
}
