//! Finding the files that a path means.
//!
//! Jobs write `REPORT_DIR/RUN/PROCESS/report.json`, and the user may name any of these levels, or a
//! folder above them. The search is breadth first, and stops at the first level that has reports.

use super::ReadError;
use crate::report::FILE_NAME;
use crate::trace;
use crate::units::grouped;
use crate::util::unpacked_extension;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// How deep the search goes. This is enough for a folder of hosts, each with its folder of runs.
const MAX_LEVELS: usize = 5;
/// The search gives up after this many directory entries.
const MAX_ENTRIES: u64 = 1_000_000;
/// The extensions that a folder with no `report.json` is searched for, in order of preference.
const OTHER_FILES: [&[&str]; 3] = [&["pickle", "pkl"], &[trace::EXTENSION], &["json"]];

/// The files of one run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Found {
    /// Their paths, sorted.
    pub files: Vec<PathBuf>,
    /// How many runs were found. These files are those of the latest.
    pub runs: usize,
}

impl Found {
    /// The deepest folder that holds all the files.
    pub fn folder(&self) -> &Path {
        let holds_all = |folder: &&Path| self.files.iter().all(|file| file.starts_with(folder));
        let folders = self.files.first().into_iter().flat_map(|file| file.ancestors().skip(1));
        folders.into_iter().find(holds_all).unwrap_or(Path::new(""))
    }
}

/// Finds the files to read at `path`. A file stands for itself. A folder gives the reports that are
/// nearest below it, from the latest run if there are several. `None` if it holds nothing to read.
pub fn locate(path: &Path) -> Result<Option<Found>, ReadError> {
    if !path.metadata()?.is_dir() {
        return Ok(Some(Found { files: vec![path.into()], runs: 1 }));
    }
    fs::read_dir(path)?;
    let (mut folders, mut seen, mut entries) = (vec![path.to_owned()], FxHashSet::default(), 0);
    let mut others = None;
    for level in 0..MAX_LEVELS {
        // Links can lead to a folder twice.
        folders.sort_by_cached_key(|folder| (folder.is_symlink(), folder.clone()));
        folders.retain(|it| it.metadata().is_ok_and(|it| seen.insert((it.dev(), it.ino()))));
        let reports = folders.iter().map(|folder| folder.join(FILE_NAME));
        let reports = Vec::from_iter(reports.filter(|file| file.symlink_metadata().is_ok()));
        if !reports.is_empty() {
            return Ok(latest(reports, level));
        }
        let mut files = Vec::new();
        for entry in std::mem::take(&mut folders).iter().flat_map(fs::read_dir).flatten().flatten()
        {
            entries += 1;
            if entries > MAX_ENTRIES {
                return Err(ReadError(format!(
                    "there is no report among its first {} entries; name the run's folder",
                    grouped(MAX_ENTRIES)
                )));
            }
            let path = entry.path();
            match entry.file_type() {
                _ if entry.file_name().as_encoded_bytes().starts_with(b".") => {}
                Ok(kind) if kind.is_dir() || kind.is_symlink() && path.is_dir() => {
                    folders.push(path)
                }
                _ => files.push(path),
            }
        }
        others = others.or_else(|| other_files(&files, level));
    }
    Ok(others)
}

/// The fallback where there is no report: snapshots of many ranks, traces whose reports are lost,
/// or reports that were renamed. Since any program may have written a pickle or JSON, those must
/// lie in the named folder itself.
fn other_files(files: &[PathBuf], level: usize) -> Option<Found> {
    let has =
        |endings: &[&str], file| unpacked_extension(file).is_some_and(|it| endings.contains(&it));
    let kinds = OTHER_FILES.iter().filter(|&&kind| level == 0 || kind == [trace::EXTENSION]);
    let mut kinds =
        kinds.map(|kind| Vec::from_iter(files.iter().filter(|it| has(kind, it)).cloned()));
    latest(kinds.find(|files| !files.is_empty())?, level)
}

/// Groups files that lie `level` folders below the named one into runs, and returns the latest.
///
/// Run folders of one name are one run, gathered from the disks of several hosts. So are the latest
/// folders if no rank is in two of them: ranks that know nothing of each other each name their own.
fn latest(files: Vec<PathBuf>, level: usize) -> Option<Found> {
    let mut runs = BTreeMap::<_, Vec<PathBuf>>::new();
    for file in files {
        let run = file.ancestors().nth(2).filter(|_| level >= 2).and_then(Path::file_name);
        runs.entry(run.map(OsStr::to_owned)).or_default().push(file);
    }
    let mut runs = Vec::from_iter(runs.into_values());
    runs.sort_by_cached_key(|files| last_change(files));
    let ranks =
        |files: &[PathBuf]| Option::<FxHashSet<u32>>::from_iter(files.iter().map(|it| rank_in(it)));
    let mut files = runs.pop()?;
    if let Some(mut seen) = ranks(&files) {
        while let Some(more) =
            runs.last().and_then(|run| ranks(run)).filter(|it| it.is_disjoint(&seen))
        {
            seen.extend(more);
            files.extend(runs.pop()?);
        }
    }
    files.sort();
    Some(Found { files, runs: runs.len() + 1 })
}

/// A key that orders runs by time: when the newest file was written, in milliseconds since 1970,
/// and then its exact modification time.
fn last_change(files: &[PathBuf]) -> Option<(i64, (i64, i64))> {
    let times = files.iter().filter_map(|file| {
        let about = file.metadata().ok().filter(fs::Metadata::is_file)?;
        Some(((about.mtime(), about.mtime_nsec()), file))
    });
    let (modified, file) = times.max()?;
    let milliseconds = modified.0.saturating_mul(1000).saturating_add(modified.1 / 1_000_000);
    Some((written(file).unwrap_or(milliseconds), modified))
}

/// Reads the rank from a path such as `rank3-host-42/report.json` or `snapshot_rank_3.pickle`.
pub(super) fn rank_in(path: &Path) -> Option<u32> {
    path.iter().rev().take(2).find_map(|name| {
        let name = name.to_string_lossy();
        let (before, rest) = name.split_once("rank")?;
        let mut numbers = rest.trim_start_matches('_').split(|it: char| !it.is_ascii_digit());
        numbers.next().filter(|_| !before.ends_with(char::is_alphabetic))?.parse().ok()
    })
}

/// The `written` field near the start of a report, in milliseconds since 1970. Unlike the file's
/// modification time, it survives copying.
fn written(file: &Path) -> Option<i64> {
    let mut head = Vec::new();
    fs::File::open(file).ok()?.take(512).read_to_end(&mut head).ok()?;
    let head = String::from_utf8_lossy(&head);
    let (number, _) = head.split_once("\"written\":")?.1.split_once(',')?;
    Some((number.trim().parse::<f64>().ok()? * 1000.0) as i64)
}
