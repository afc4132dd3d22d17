//! Choosing a process's folder, and writing `report.json` into it atomically.
//!
//! Ranks on several hosts arrive at one folder for their run through the file system alone.

use super::{Process, Report};
use crate::util::os::KeptFile;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

/// The name of the report in a process's folder.
pub const FILE_NAME: &str = "report.json";

/// Writes the report into a new folder below `run_folder`, and returns the file's path. The file
/// appears whole or not at all.
pub fn write(report: &Report, run_folder: &Path) -> io::Result<PathBuf> {
    replace(report, &claim_folder(&report.process, run_folder)?)
}

/// Writes the report to a temporary file in `folder`, and renames that over any earlier report.
pub(super) fn replace(report: &Report, folder: &Path) -> io::Result<PathBuf> {
    let (partial, path) = (folder.join(".report.partial"), folder.join(FILE_NAME));
    let fill = |mut file: KeptFile| {
        file.write_all(&serde_json::to_vec_pretty(report)?)?;
        // A network file system may report a full disk only at the sync. Some others cannot sync.
        let cannot = [io::ErrorKind::InvalidInput, io::ErrorKind::Unsupported];
        file.get()?
            .sync_data()
            .or_else(|error| if cannot.contains(&error.kind()) { Ok(()) } else { Err(error) })
    };
    fs::File::create(&partial)
        .and_then(KeptFile::new)
        .and_then(fill)
        .and_then(|()| fs::rename(&partial, &path))
        .inspect_err(|_| _ = fs::remove_file(&partial))?;
    Ok(path)
}

/// Makes a folder below `run_folder` that is named after the process. A process id can come round
/// again, so a taken name gets a suffix.
///
/// A `run_folder` called `KEY@START` stands for `KEY-1`, `KEY-2` and so on. Every run at one
/// rendezvous address has the same key, and `START` tells them apart: it is when this rank began,
/// in milliseconds since 1970 by its own clock.
pub fn claim_folder(process: &Process, run_folder: &Path) -> io::Result<PathBuf> {
    let rank = process.rank.map(|rank| format!("rank{rank}-")).unwrap_or_default();
    let name = format!("{rank}{}-{}", process.host.replace('/', "_"), process.pid);
    let run_folder = &match shared_run(run_folder) {
        Some((parent, key, start)) => current_run(parent, key, start, &name)?,
        None => run_folder.to_owned(),
    };
    fs::create_dir_all(run_folder)?;
    let mut folder = run_folder.join(&name);
    for attempt in 2.. {
        match fs::create_dir(&folder) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                folder = run_folder.join(format!("{name}-{attempt}"))
            }
            result => {
                result?;
                break;
            }
        }
    }
    Ok(folder)
}

/// Splits a path of the form `PARENT/KEY@START` into those parts. `None` for any other path.
fn shared_run(run_folder: &Path) -> Option<(&Path, &str, SystemTime)> {
    let (key, start) = run_folder.file_name()?.to_str()?.rsplit_once('@')?;
    let start = SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(start.parse().ok()?))?;
    Some((run_folder.parent()?, key, start))
}

/// The `N` of a folder called `KEY-N`.
fn run_number(folder: &Path, key: &str) -> Option<u32> {
    folder.file_name()?.to_str()?.strip_prefix(key)?.strip_prefix('-')?.parse().ok()
}

/// Whether `run_folder` is of the form `KEY@START`, and the numbered folder after the one that
/// holds `own` exists.
pub(super) fn has_later_run(run_folder: &Path, own: &Path) -> bool {
    let next = || {
        let (parent, key, _) = shared_run(run_folder)?;
        Some(parent.join(format!("{key}-{}", u64::from(run_number(own.parent()?, key)?) + 1)))
    };
    next().is_some_and(|next| next.is_dir())
}

/// Chooses the `KEY-N` folder for a rank that began at `start`: the latest if it has changed since
/// then, and otherwise the next. Ranks that race here agree, whichever of them creates it.
fn current_run(parent: &Path, key: &str, start: SystemTime, process: &str) -> io::Result<PathBuf> {
    fs::create_dir_all(parent)?;
    let number = |entry: fs::DirEntry| run_number(&entry.path(), key);
    let folder = |number: u64| parent.join(format!("{key}-{number}"));
    let Some(latest) = fs::read_dir(parent)?.flatten().filter_map(number).max().map(u64::from)
    else {
        return Ok(folder(1));
    };
    // Hosts disagree about the time, so the folder's age is read from the file server's clock.
    let probe = parent.join(format!(".clock-{process}"));
    let now = fs::File::create(&probe)?.metadata().and_then(|probe| probe.modified());
    let _ = fs::remove_file(probe);
    let age = now?.duration_since(fs::metadata(folder(latest))?.modified()?).unwrap_or_default();
    Ok(folder(latest + u64::from(age > start.elapsed().unwrap_or_default())))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    /// Writes as a process that began `ago`, and returns its run's folder and its own.
    fn write_as(parent: &Path, host: &str, ago: Duration) -> String {
        let start = (SystemTime::UNIX_EPOCH.elapsed().unwrap() - ago).as_millis();
        let process = Process { host: host.into(), pid: 7, ..Process::default() };
        let report = Report::new(process, Vec::new(), Vec::new());
        let path = write(&report, &parent.join(format!("head-29500@{start}"))).unwrap();
        path.parent().unwrap().strip_prefix(parent).unwrap().display().to_string()
    }

    #[test]
    fn ranks_share_a_folder_and_the_next_run_gets_another() {
        let parent = tempfile::tempdir().unwrap();
        let parent = parent.path();
        assert_eq!(write_as(parent, "a", MINUTE), "head-29500-1/a-7");
        assert_eq!(write_as(parent, "b", 2 * MINUTE), "head-29500-1/b-7");
        assert_eq!(write_as(parent, "b", MINUTE), "head-29500-1/b-7-2");

        let first = fs::File::open(parent.join("head-29500-1")).unwrap();
        first.set_modified(SystemTime::now() - 10 * MINUTE).unwrap();
        assert_eq!(write_as(parent, "b", MINUTE), "head-29500-2/b-7");
        assert_eq!(write_as(parent, "a", 2 * MINUTE), "head-29500-2/a-7");
        assert_eq!(fs::read_dir(parent).unwrap().count(), 2);
    }

    #[test]
    fn ranks_that_race_agree() {
        let parent = tempfile::tempdir().unwrap();
        std::thread::scope(|ranks| {
            for _ in 0..16 {
                ranks.spawn(|| write_as(parent.path(), "a", MINUTE));
            }
        });
        assert_eq!(fs::read_dir(parent.path().join("head-29500-1")).unwrap().count(), 16);
    }
}
