//! Standard output, the progress line, and files that a command writes.

use crate::exit::{CommandResult, FAILED, Stop};
use std::fs::{self, File};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use vramscope::load::{self, Format};
use vramscope::render::text::Style;
use vramscope::util::os::say;

/// How long work must take before its progress is shown.
const PROGRESS_DELAY: Duration = Duration::from_millis(300);
/// The width of the progress bar, in columns.
const BAR: usize = 24;
const CLEAR_LINE: &str = "\r\x1b[K";

/// Whether `stream` is a terminal that understands escape sequences.
pub fn is_screen(stream: impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// The style for standard output. It has colour on a terminal, unless `NO_COLOR` is set.
pub fn style() -> Style {
    let is_wanted = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    Style { colour: is_wanted && is_screen(io::stdout()), ..Style::of_locale() }
}

/// Writes to standard output, and returns false if nobody reads it any more, as after `| head`. A
/// closed pipe is no failure, but a full disk is.
pub fn print(text: &str) -> Result<bool, Stop> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Stop(FAILED, format!("standard output cannot be written: {error}"))),
    }
}

/// Runs `work`, with a bar on standard error if that is a terminal and the work takes a while.
pub fn with_progress<T>(doing: &str, work: impl FnOnce(load::Progress) -> T) -> T {
    let (start, is_wanted, mut shown) = (Instant::now(), is_screen(io::stderr()), None);
    let result = work(&mut |done, total| {
        let part = (done as f64 / total.max(1) as f64).min(1.0);
        let percent = Some((100.0 * part) as u8);
        if is_wanted && shown != percent && start.elapsed() >= PROGRESS_DELAY {
            shown = percent;
            let bar = "#".repeat((part * BAR as f64) as usize);
            say(&format!("{CLEAR_LINE}vramscope: {doing} [{bar:BAR$}] {}%", (100.0 * part) as u8));
        }
    });
    if shown.is_some() {
        say(CLEAR_LINE);
    }
    result
}

/// A file that the user has named for a command's result.
pub struct Target<'a>(&'a Path);

impl<'a> Target<'a> {
    /// Checks that `path` may be replaced. It refuses a folder, one of the `inputs`, and any file
    /// in one of the `precious` formats.
    pub fn new(path: &'a Path, inputs: &[PathBuf], precious: &[Format]) -> Result<Self, Stop> {
        let identity = |path: &Path| {
            path.metadata().ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()))
        };
        let own = identity(path);
        let why = match load::format(path).ok().filter(|it| precious.contains(it)) {
            _ if path.is_dir() => "it is a folder",
            _ if own.is_some() && inputs.iter().any(|it| identity(it) == own) => "it is an input",
            Some(Format::Report) => "it holds a report or other JSON",
            Some(Format::Trace) => "it holds a trace",
            Some(Format::Snapshot) => "it holds a snapshot",
            None => return Ok(Self(path)),
        };
        Err(Stop::at(path, format!("{why}, so it is not replaced; name another file")))
    }

    /// Whether the user named `-` or `/dev/stdout`.
    pub fn is_standard_output(&self) -> bool {
        ["-", "/dev/stdout"].map(Path::new).contains(&self.0)
    }

    /// Writes what `fill` produces. An ordinary file is written under a temporary name and renamed,
    /// so it appears whole or not at all. A pipe or a device is written directly.
    pub fn write(&self, fill: impl FnOnce(&mut dyn Write) -> CommandResult) -> CommandResult {
        let unwritable = |error| Stop::at(self.0, format!("it cannot be written: {error}"));
        let into = |file: Box<dyn Write>| {
            let mut out = FirstError { out: BufWriter::new(file), error: None };
            let outcome = fill(&mut out);
            match out.error.take().map_or_else(|| out.out.flush(), Err) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
                written => written.map_err(unwritable).and(outcome),
            }
        };
        if self.is_standard_output() {
            return into(Box::new(io::stdout()));
        }
        if self.0.metadata().is_ok_and(|it| !it.is_file()) {
            return into(Box::new(File::options().write(true).open(self.0).map_err(unwritable)?));
        }
        let path = self.0.canonicalize().unwrap_or_else(|_| self.0.into());
        let partial = path.with_file_name(format!(".vramscope-{}.partial", std::process::id()));
        let file = File::create_new(&partial).map_err(unwritable)?;
        if let Ok(old) = path.metadata() {
            let _ = file.set_permissions(old.permissions());
        }
        into(Box::new(file))
            .and_then(|()| fs::rename(&partial, &path).map_err(unwritable))
            .inspect_err(|_| _ = fs::remove_file(&partial))
    }
}

/// A writer that keeps its first error, so that a full disk is not taken for a fault of the input.
struct FirstError<W> {
    out: W,
    error: Option<io::Error>,
}

impl<W: Write> FirstError<W> {
    fn note<T>(&mut self, result: io::Result<T>) -> io::Result<T> {
        result.map_err(|error| self.error.get_or_insert(error).kind().into())
    }
}

impl<W: Write> Write for FirstError<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let result = self.out.write_all(bytes).map(|()| bytes.len());
        self.note(result)
    }

    fn flush(&mut self) -> io::Result<()> {
        let result = self.out.flush();
        self.note(result)
    }
}
