//! Keeping one process's metrics in a file that no other running process writes.
//!
//! A rank has its number in the file's name. Processes that would still share a name, such as two
//! jobs or a job and its child, take the first free one of `NAME.prom`, `NAME.2.prom` and so on. A
//! name is free again once its writer is gone, so files do not pile up from run to run.
//!
//! The first line of a file names its writer. The temporary file is also the lock, as in git: it is
//! created exclusively, and renamed over the file. So no descriptor stays open in the job.

use super::Exposition;
use crate::util::os::KeptFile;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The file's name where the setting gives a folder.
const DEFAULT_NAME: &str = "vramscope.prom";
/// How a file begins. The writer's process id, whether it runs, and its place follow.
const SIGNATURE: &str = "# vramscope process ";
/// A file or a lock of this age has been abandoned. A running job writes several times as often.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);
/// How many names are tried.
const MAX_NAMES: u32 = 1000;

/// Whether node_exporter reads a file of this name.
pub fn is_collected(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "prom")
}

/// Keeps track of a process's file between writes.
#[derive(Default)]
pub struct MetricsFile {
    /// The first name that the process would take, and the one that it has.
    claimed: Option<(PathBuf, PathBuf)>,
}

impl MetricsFile {
    /// Replaces the process's file atomically, and returns its path. `asked` is the setting: a file,
    /// or a folder for it. If that or the rank has changed, the earlier file is removed. After an
    /// error, it is still there.
    pub fn write(&mut self, exposition: &Exposition, asked: &Path) -> io::Result<PathBuf> {
        let is_folder = asked.is_dir() || asked.as_os_str().as_encoded_bytes().ends_with(b"/");
        let mut first = if is_folder { asked.join(DEFAULT_NAME) } else { asked.into() };
        if let Some(rank) = exposition.process.rank {
            first = marked(&first, &format!("rank{rank}"));
        }
        (first.parent().map_or(Ok(()), fs::create_dir_all))
            .map_err(|error| io::Error::other(format!("its folder cannot be made: {error}")))?;
        let writer = Writer::of(exposition);
        let own = self.claimed.clone().filter(|it| it.0 == first).map(|it| it.1);
        let numbered = (2..=MAX_NAMES).map(|number| marked(&first, &number.to_string()));
        for path in own.into_iter().chain([first.clone()]).chain(numbered) {
            if !writer.try_replace(&path, exposition)? {
                continue;
            }
            let old = self.claimed.replace((first.clone(), path.clone())).map(|it| it.1);
            let is_left = |old: &PathBuf| {
                !is_same_file(old, &path)
                    && Writer::read(old).is_ok_and(|it| writer.is(it.as_ref()))
            };
            if let Some(old) = old.filter(is_left) {
                let _ = fs::remove_file(old);
            }
            return Ok(path);
        }
        Err(io::Error::other(format!("{MAX_NAMES} other processes have taken its names")))
    }
}

/// `path` with `mark` before its extension.
fn marked(path: &Path, mark: &str) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    for part in [mark.as_ref()].into_iter().chain(path.extension()) {
        name.extend([".".as_ref(), part]);
    }
    path.with_file_name(name)
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let id = |path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    a == b || id(a) == id(b)
}

fn is_abandoned(path: &Path) -> bool {
    let modified = fs::symlink_metadata(path).and_then(|it| it.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER))
}

/// The process that writes a file.
struct Writer {
    pid: u32,
    is_running: bool,
    /// Where the id has its meaning: the namespace of ids and the host.
    place: String,
}

impl Writer {
    fn of(exposition: &Exposition) -> Self {
        let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |it| it.ino());
        let place = format!("{namespace}@{}", exposition.process.host.escape_default());
        Self { pid: exposition.process.pid, is_running: exposition.is_running, place }
    }

    fn line(&self) -> String {
        let state = if self.is_running { "running" } else { "ended" };
        format!("{SIGNATURE}{} {state} {}\n", self.pid, self.place)
    }

    /// The writer of the file at `path`, if that exists and has one. It is an error if something is
    /// there that must not be replaced.
    fn read(path: &Path) -> io::Result<Option<Self>> {
        match fs::symlink_metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Ok(found) if !found.is_file() => {
                return Err(io::Error::other("it is not a regular file"));
            }
            found => found?,
        };
        let mut head = Vec::new();
        match File::open(path).and_then(KeptFile::new) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?.get()?.take(1024).read_to_end(&mut head)?,
        };
        let writer = Self::parse(&String::from_utf8_lossy(&head));
        if writer.is_none() && !head.is_empty() && !is_collected(path) {
            return Err(io::Error::other("it holds something other than metrics"));
        }
        Ok(writer)
    }

    fn parse(text: &str) -> Option<Self> {
        let (pid, rest) = text.lines().next()?.strip_prefix(SIGNATURE)?.split_once(' ')?;
        let (state, place) = rest.split_once(' ')?;
        Some(Self { pid: pid.parse().ok()?, is_running: state == "running", place: place.into() })
    }

    fn is(&self, other: Option<&Self>) -> bool {
        other.is_some_and(|other| (other.pid, &other.place) == (self.pid, &self.place))
    }

    /// Whether another process that is still running has the file at `path`.
    fn must_leave(&self, path: &Path) -> io::Result<bool> {
        let Some(other) = Self::read(path)? else { return Ok(false) };
        let is_killed = other.place == self.place
            && Path::new("/proc/self").exists()
            && !Path::new(&format!("/proc/{}", other.pid)).exists();
        Ok(other.is_running && !self.is(Some(&other)) && !is_killed && !is_abandoned(path))
    }

    /// Replaces the file at `path` unless it is another's. Returns whether it did.
    fn try_replace(&self, path: &Path, exposition: &Exposition) -> io::Result<bool> {
        if self.must_leave(path)? {
            return Ok(false);
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let lock = path.with_file_name(format!(".{name}.lock"));
        if is_abandoned(&lock) {
            let _ = fs::remove_file(&lock);
        }
        let file = match File::create_new(&lock) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(false),
            file => file?,
        };
        let replace = || {
            let mut file = KeptFile::new(file)?;
            if self.must_leave(path)? {
                return Ok(false);
            }
            // node_exporter runs as another user. Some file systems have no permissions to set.
            let _ = file.get()?.set_permissions(Permissions::from_mode(0o644));
            file.write_all((self.line() + &exposition.render(&name)).as_bytes())?;
            // A network file system shows the bytes to other hosts only once the file is closed.
            drop(file);
            match fs::rename(&lock, path) {
                // A folder that all users share lets none of them replace another's file.
                Err(error) if error.kind() == ErrorKind::PermissionDenied && path.exists() => {
                    Ok(false)
                }
                renamed => renamed.map(|()| true),
            }
        };
        let replaced = replace();
        if !matches!(replaced, Ok(true)) {
            let _ = fs::remove_file(&lock);
        }
        replaced
    }
}
