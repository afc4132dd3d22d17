//! This process's report: making it, writing it, and printing it at the end. The metrics file is
//! written at the same moments.

use super::flusher::ReportFlusher;
use super::metrics::Exporter;
use super::{SETUP, each_device, tracing};
use crate::messages::say;
use crate::sync::lock;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use vramscope::device::News;
use vramscope::report::{DeviceReport, Process, Report, ReportDir, Sources};
use vramscope::settings::RankHints;
use vramscope::util::os::without_signals;

/// The reporting state that a forked child inherits. A fork waits for its lock, so nothing slow is
/// done under that.
#[derive(Default)]
pub(super) struct ForkState {
    /// The parts of [`Process`] that only the caller knows.
    description: Option<Process>,
    /// Set by [`keep_no_report`].
    is_unwanted: bool,
    rank_hints: RankHints,
    reporter: Option<Arc<Reporter>>,
}

/// The process's one [`ForkState`].
pub(super) static FORK_STATE: Mutex<ForkState> = Mutex::new(ForkState {
    description: None,
    is_unwanted: false,
    rank_hints: RankHints { in_group: None, spawned_as: None },
    reporter: None,
});

impl ForkState {
    /// Has a forked child make a reporter of its own. The parent's is leaked rather than dropped,
    /// since its thread is gone and may have held its locks.
    pub(super) fn enter_child(&mut self) {
        std::mem::forget(self.reporter.take());
    }
}

/// Makes and writes one process's reports. Its locks are held across file operations.
#[derive(Default)]
struct Reporter {
    flusher: Arc<ReportFlusher>,
    /// Held from the making of a report to its writing, so that none replaces a later one.
    turn: Mutex<()>,
    dir: Mutex<ReportDir>,
    sources: Mutex<Sources>,
    exporter: Mutex<Exporter>,
    /// The rank as last read from the environment. Only the job's threads read that, never the
    /// flusher, because the job may be changing it.
    rank: Mutex<Option<u32>>,
    has_ended: AtomicBool,
    /// Whether a failure to write has been printed.
    has_warned: AtomicBool,
}

fn reporter() -> Arc<Reporter> {
    lock(&FORK_STATE).reporter.get_or_insert_default().clone()
}

/// Sets the program's name and the versions of Python and PyTorch that reports give.
pub fn describe(program: String, python: String, pytorch: String) {
    lock(&FORK_STATE).description =
        Some(Process { program, python, pytorch, ..Process::default() });
}

/// Switches off the automatic reports, for a process that allocates but is not a job.
pub fn keep_no_report() {
    lock(&FORK_STATE).is_unwanted = true;
}

/// Reads the process's rank from the environment again. Only a thread of the job's may call it.
pub fn read_rank() {
    reporter().read_rank();
}

/// Notes what PyTorch knows of the process's rank. Only a thread of the job's may call it.
pub fn hint_at_rank(hint: impl FnOnce(&mut RankHints)) {
    hint(&mut lock(&FORK_STATE).rank_hints);
    read_rank();
}

/// Has the report written soon. No lock may be held.
pub fn announce(news: News) {
    if lock(&FORK_STATE).is_unwanted {
        return;
    }
    let reporter = reporter();
    let (own, mut written) = (reporter.clone(), None);
    reporter.flusher.announce(news, move |is_news| {
        let activity = Some(each_device().map(|device| device.activity()).collect::<Vec<_>>());
        let _turn = lock(&own.turn);
        if own.has_ended.load(SeqCst) {
            return;
        }
        if is_news || activity != written {
            let report = own.make(DeviceReport::quietly);
            written = report.and_then(|report| own.write(&report).ok()).and(activity);
        }
        // An idle job writes it too, which shows that it has not been killed.
        own.export();
    });
}

/// Writes and prints the report, once, if this process allocated.
pub fn finish() {
    let reporter = reporter();
    if !reporter.has_ended.swap(true, SeqCst) {
        reporter.flusher.stop();
        each_device().filter(|device| device.is_used()).for_each(|mut device| device.finish());
        tracing::finish();
        if !lock(&FORK_STATE).is_unwanted {
            let _ = reporter.publish();
        }
    }
}

/// Writes and prints a report that the next one replaces. The job's history is left as it is.
pub fn report_now() -> Result<(), String> {
    let reporter = reporter();
    if reporter.has_ended.load(SeqCst) { Ok(()) } else { reporter.publish() }
}

/// The report as it stands, or `None` if this process has not allocated.
pub fn current_report() -> Option<Report> {
    let reporter = reporter();
    reporter.read_rank();
    reporter.make(DeviceReport::new)
}

/// This process's folder for reports and traces. If it has none yet, one is claimed below
/// `run_folder`.
pub(super) fn own_folder(run_folder: &Path) -> std::io::Result<PathBuf> {
    let reporter = reporter();
    if lock(&reporter.rank).is_none() {
        reporter.read_rank();
    }
    let process = reporter.process();
    lock(&reporter.dir).folder(&process, run_folder)
}

impl Reporter {
    fn read_rank(&self) {
        let hints = lock(&FORK_STATE).rank_hints;
        *lock(&self.rank) = hints.rank(|name| std::env::var(name).ok());
    }

    fn process(&self) -> Process {
        let described = lock(&FORK_STATE).description.clone().unwrap_or_else(|| {
            let path = std::env::current_exe().unwrap_or_default();
            let program = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            Process { program, ..Process::default() }
        });
        let (host, pid) = (vramscope::util::os::host_name(), std::process::id());
        Process { host, pid, rank: *lock(&self.rank), ..described }
    }

    /// Builds a report with one `part` for each device that was used, or `None` if none was.
    fn make(&self, part: fn(&mut vramscope::device::Device) -> DeviceReport) -> Option<Report> {
        let notes = lock(&SETUP).as_ref()?.notes.clone();
        let used = each_device().filter(|device| device.is_used());
        let devices: Vec<_> = used.map(|mut device| part(&mut device)).collect();
        if devices.is_empty() {
            return None;
        }
        let mut report = Report::new(self.process(), notes, devices);
        lock(&self.sources).add_excerpts(&mut report);
        report.written = Some(vramscope::units::now());
        report.running = !self.has_ended.load(SeqCst);
        Some(report)
    }

    /// Writes the report, and returns its path. Only the first failure is printed.
    fn write(&self, report: &Report) -> Result<PathBuf, String> {
        let folder = lock(&SETUP).as_ref().map(|setup| setup.settings.report_dir.join(&setup.run));
        let folder = folder.unwrap_or_default();
        let written = lock(&self.dir).write(report, &folder);
        written.map_err(|error| {
            let why = format!(
                "the report was not written to {}: {error}. Set report_dir to a writable folder.",
                folder.display()
            );
            if !self.has_warned.swap(true, SeqCst) {
                say(&vramscope::render::text::render_alert(&format!(
                    "warning: {why} The job goes on."
                )));
            }
            why
        })
    }

    /// Writes the metrics file, if one is asked for.
    fn export(&self) {
        lock(&self.exporter).write(|| self.process(), !self.has_ended.load(SeqCst));
    }

    /// Makes a report, writes it and prints it. It is printed even if it cannot be written.
    fn publish(&self) -> Result<(), String> {
        self.read_rank();
        let _turn = lock(&self.turn);
        let Some(report) = self.make(DeviceReport::new) else { return Ok(()) };
        // A limit on the size of files would send a signal to the thread that writes.
        let path = std::thread::scope(|scope| {
            let write = || {
                let path = self.write(&report);
                self.export();
                path
            };
            let writer = without_signals(|| std::thread::Builder::new().spawn_scoped(scope, write));
            writer.ok().and_then(|writer| writer.join().ok()).unwrap_or_else(write)
        });
        let here = std::env::current_dir().unwrap_or_default();
        let shown = |path: &PathBuf| path.strip_prefix(&here).unwrap_or(path).display().to_string();
        say(&vramscope::render::text::render(
            &report,
            &path.as_ref().map_or("only printed here".into(), shown),
        ));
        crate::messages::flush();
        path.map(drop)
    }
}
