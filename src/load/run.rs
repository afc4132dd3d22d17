//! Reading all the files of a run. Only a digest of each is kept, so that 512 take little memory.

use super::folder::rank_in;
use super::{Digest, Found, Life, Loaded, Progress, ReadError, read};
use crate::util::os::without_signals;
use rustc_hash::FxHashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

const MAX_THREADS: usize = 8;
/// How many process ids a message lists.
const MAX_IDS: usize = 8;

/// The part of a run that the user asks about.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Choice {
    /// The only rank to read, or `None` for all. If no process has a rank, they are numbered from 0
    /// in the order of their paths.
    pub rank: Option<u32>,
    /// The only device to show, such as `cuda:1`, or `None` for all.
    pub device: Option<String>,
}

/// One process of a run, whose file could be read.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    /// Its report, trace or snapshot.
    pub path: PathBuf,
    /// The rank that the report states, or failing that the one in `path`.
    pub rank: Option<u32>,
    /// Whether the process is still there.
    pub life: Life,
    /// The summary of its report.
    pub digest: Digest,
}

impl Member {
    /// Whether `name` is its process id, or the end of the path of its file or its folder.
    fn is_called(&self, name: &str) -> bool {
        let mut paths = self.path.ancestors().take(2);
        name.parse() == Ok(self.digest.pid)
            || !name.is_empty() && paths.any(|it| it.ends_with(name))
    }
}

/// A file that could not be read, or a run that lacks the chosen process.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {why}", path.display())]
pub struct Fault {
    /// The file, or the run's folder.
    pub path: PathBuf,
    /// What is wrong with it.
    pub why: ReadError,
}

impl Fault {
    /// The rank that the path names, if any.
    pub fn rank(&self) -> Option<u32> {
        rank_in(&self.path)
    }
}

/// The processes of one launch, as their files showed them at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    /// The processes in the order of their ranks, with any that have none last. There is at least
    /// one.
    pub members: Vec<Member>,
    /// The files that could not be read.
    pub faults: Vec<Fault>,
    /// The deepest folder that holds all the run's files.
    pub folder: PathBuf,
    /// How many runs were found. This one is the latest.
    pub runs: usize,
    /// When it was read, in seconds since 1970.
    pub now: f64,
}

/// A file's inode, size and modification time, which show when it has been rewritten. A pipe has
/// none, so it is read only once.
type Stamp = Option<(u64, u64, i64, i64)>;

fn stamp(path: &Path) -> Stamp {
    let file = path.metadata().ok().filter(|file| file.is_file())?;
    Some((file.ino(), file.len(), file.mtime(), file.mtime_nsec()))
}

/// Reads a run any number of times, and each file only when it has changed.
#[derive(Default)]
pub struct RunReader {
    /// The rank and the device to narrow the run to.
    pub choice: Choice,
    /// The only process to show, by its id or by the name of its folder or file.
    pub process: Option<String>,
    /// This host's name, if processes may be looked for on it.
    pub host: Option<String>,
    /// The result for each file, with the stamp that it had before it was read.
    digests: FxHashMap<PathBuf, (Stamp, Result<Digest, ReadError>)>,
    /// The latest file that was read in full.
    whole: Option<(PathBuf, Stamp, Arc<Loaded>)>,
}

impl RunReader {
    /// A reader with nothing cached yet.
    pub fn new(choice: Choice, host: Option<String>) -> Self {
        Self { choice, host, ..Self::default() }
    }

    /// Reads the files that have changed, and returns the run as it is now. It fails only if no
    /// file can be read, or none is of the chosen rank or process.
    pub fn run(&mut self, found: &Found, progress: Progress) -> Result<Run, Fault> {
        let wanted = self.choice.rank;
        // If paths name the chosen rank, only those files are read. Otherwise all must be.
        let named = found.files.iter().filter(|file| wanted.is_some() && rank_in(file) == wanted);
        let named = Vec::from_iter(named.cloned());
        let files = if named.is_empty() { &found.files } else { &named };
        self.refresh(files, progress);
        let now = crate::units::now();
        let life =
            |file| Some(Life::of(self.digests[file].1.as_ref().ok()?, self.host.as_deref(), now));
        let lives = Vec::from_iter(files.iter().map(life));
        if lives.contains(&Some(Life::Killed)) {
            // It may have ended normally since its report was read.
            self.refresh(files, progress);
        }
        let folder = found.folder().to_owned();
        let mut run = Run { members: vec![], faults: vec![], folder, runs: found.runs, now };
        for (path, life) in files.iter().cloned().zip(lives) {
            match self.digests[&path].1.clone() {
                Ok(digest) => {
                    let life = if digest.running { life } else { Some(Life::Ended) };
                    let (life, rank) =
                        (life.unwrap_or(Life::Running), digest.rank.or(rank_in(&path)));
                    run.members.push(Member { path, rank, life, digest });
                }
                Err(why) => run.faults.push(Fault { path, why }),
            }
        }
        run.members.sort_by_key(|member| (member.rank.is_none(), member.rank));
        let fault = |run: Run, why: String| {
            let path = if let [only] = &files[..] { only.clone() } else { run.folder };
            run.faults.into_iter().next().unwrap_or(Fault { path, why: ReadError(why) })
        };
        if run.members.is_empty() {
            return Err(fault(run, "it has no report".into()));
        }
        if let Some(rank) = wanted.filter(|_| named.is_empty()) {
            let mut why = format!("it has no report of rank {rank}");
            if run.members.iter().all(|member| member.rank.is_none()) {
                // An unreadable file keeps its number, so that the others' do not change.
                let file = files.get(rank as usize);
                run.faults.retain(|fault| Some(&fault.path) == file);
                run.members.retain(|member| Some(&member.path) == file);
                why +=
                    &format!("; with no ranks, its processes count from 0 to {}", files.len() - 1);
            } else {
                run.faults.clear();
                run.members.retain(|member| member.rank == wanted);
            }
            if run.members.is_empty() {
                return Err(fault(run, why));
            }
        }
        if let Some(name) = &self.process {
            let ids = run.members.iter().take(MAX_IDS).map(|it| it.digest.pid.to_string());
            let more = if run.members.len() > MAX_IDS { " and more" } else { "" };
            let ids = Vec::from_iter(ids).join(", ") + more;
            run.faults.retain(|it| it.path.ancestors().take(2).any(|it| it.ends_with(name)));
            run.members.retain(|member| member.is_called(name));
            if run.members.is_empty() {
                return Err(fault(run, format!("it has no process {name}, only {ids}")));
            }
        }
        Ok(run)
    }

    /// Reads one file in full, narrowed to the chosen device. The latest result is cached.
    pub fn whole(&mut self, path: &Path, progress: Progress) -> Result<Arc<Loaded>, Fault> {
        let now = stamp(path);
        if let Some((.., loaded)) = self.whole.as_ref().filter(|it| (&*it.0, it.1) == (path, now)) {
            return Ok(loaded.clone());
        }
        let loaded = load(path, &self.choice, progress);
        let loaded = Arc::new(loaded.map_err(|why| Fault { path: path.into(), why })?);
        self.whole = Some((path.into(), now, loaded.clone()));
        Ok(loaded)
    }

    /// Updates the digests of the files that have changed. Reports are read in parallel.
    fn refresh(&mut self, files: &[PathBuf], progress: Progress) {
        let is_stale = |(file, now): &(&PathBuf, Stamp)| {
            self.digests.get(*file).is_none_or(|(then, _)| then != now)
        };
        let stale = Vec::from_iter(files.iter().map(|file| (file, stamp(file))).filter(is_stale));
        // A run's only file is cached in full, so that showing it needs no second read.
        if let ([(file, stamp)], [_]) = (&stale[..], files) {
            let digest = self.whole(file, progress).map(|loaded| Digest::of(&loaded.report));
            self.digests.insert(file.into(), (*stamp, digest.map_err(|fault| fault.why)));
            return;
        }
        // One snapshot can take much of a machine's memory, so other files are read one at a time.
        let are_reports = files.iter().all(|file| file.extension() == Some("json".as_ref()));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = if are_reports { cores.min(MAX_THREADS) } else { 1 };
        let (next, (sender, results)) = (&AtomicUsize::new(0), mpsc::channel());
        let (stale, choice) = (&stale, &self.choice);
        let work = move || {
            while let Some(&(file, stamp)) = stale.get(next.fetch_add(1, Ordering::Relaxed)) {
                let digest = load(file, choice, &mut |_, _| ()).map(|it| Digest::of(&it.report));
                let _ = sender.send((file.clone(), (stamp, digest)));
            }
        };
        std::thread::scope(|scope| {
            let start =
                |_: &usize| std::thread::Builder::new().spawn_scoped(scope, work.clone()).is_ok();
            if without_signals(|| (0..threads.min(stale.len())).filter(start).count()) == 0 {
                work();
            }
            drop(work);
            for (done, (file, result)) in results.iter().enumerate() {
                self.digests.insert(file, result);
                progress(done as u64 + 1, stale.len() as u64);
            }
        });
    }
}

/// Reads a file, and narrows it to the chosen device.
fn load(path: &Path, choice: &Choice, progress: Progress) -> Result<Loaded, ReadError> {
    let loaded = read(path, progress)?;
    match &choice.device {
        Some(device) => loaded.of_device(device),
        None => Ok(loaded),
    }
}
