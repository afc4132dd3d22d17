//! The native half of `vramscope.report`. Reports cross as JSON, so that Python's can be pickled.

use super::Error;
use crate::engine;
use crate::search::{self, Subject};
use pyo3::prelude::*;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use vramscope::diagnose::Kind;
use vramscope::load::{self, Choice, Digest, Fault, Found, RunReader};
use vramscope::render::html;
use vramscope::render::text::{Style, View, printable};
use vramscope::report::{Process, Report};

/// Serialises a report. A failure becomes `vramscope.Error`.
pub fn to_json(report: &Report) -> PyResult<String> {
    serde_json::to_string(report).map_err(|error| Error::new_err(error.to_string()))
}

fn from_json(json: &str) -> PyResult<Report> {
    serde_json::from_str(json).map_err(|error| Error::new_err(error.to_string()))
}

/// The report of a process that has allocated nothing.
#[pyfunction]
pub fn empty_report() -> PyResult<String> {
    let process = Process { pid: std::process::id(), ..Process::default() };
    to_json(&Report { running: true, ..Report::new(process, Vec::new(), Vec::new()) })
}

/// Waits for the searches under way, then searches with `find` for the holders of the findings.
#[pyfunction]
pub fn search_findings(py: Python<'_>, find: Py<PyAny>) -> PyResult<()> {
    search::wait_for_answers(py)?;
    if suspect_findings() { search::search_now(py, Subject::Suspects, find) } else { Ok(()) }
}

/// Has the next search cover the sites of the present findings. Returns whether there are any.
///
/// A site that has since freed half of those bytes or more is left out, because an earlier search
/// saw more of its blocks.
fn suspect_findings() -> bool {
    let Some(report) = engine::current_report() else { return false };
    let mut is_wanted = false;
    for mut device in engine::each_device() {
        let name = device.name.to_string();
        let here = report.findings.iter().filter(|entry| entry.device == name);
        let problems = here.filter(|entry| entry.finding.kind != Kind::Survivor);
        let live = |site| Some(device.history()?.tracker.ledger().site(site)?.live.all.bytes);
        let sites: Vec<_> = (problems.flat_map(|entry| &entry.finding.sites))
            .filter(|share| live(share.site).is_some_and(|bytes| 2 * bytes > share.bytes))
            .map(|share| share.site)
            .collect();
        is_wanted |= !sites.is_empty();
        if !sites.is_empty() {
            device.suspect_sites(sites.into_iter());
        }
    }
    is_wanted
}

/// The short text of a report that is in no file.
#[pyfunction]
pub fn render_text(json: &str) -> PyResult<String> {
    let text = vramscope::render::text::render(&from_json(json)?, "");
    Ok(text.trim_end().into())
}

/// The HTML page of a report. If `run` has the report's own file and all those of its run, the page
/// has the other processes as they are now. Otherwise, or if the files are gone, `preface` has
/// sentences about what the report itself cannot know.
#[pyfunction]
#[pyo3(signature = (json, preface, run = None))]
pub fn render_page(
    py: Python<'_>,
    json: &str,
    preface: Vec<String>,
    run: Option<(PathBuf, Vec<PathBuf>)>,
) -> PyResult<String> {
    let report = from_json(json)?;
    let with_others = |(own, files): (PathBuf, Vec<PathBuf>)| {
        let mut reader = reader();
        let mut run = reader.run(&Found { files, runs: 1 }, &mut |_, _| ()).ok()?;
        let shown = run.members.iter().position(|member| member.path == own)?;
        // A running job may have rewritten the file since `report` was read from it.
        run.members[shown].digest = Digest::of(&report);
        Some(html::render_run(&run, shown, &report, &mut reader, &mut |_, _| ()))
    };
    let run = run.filter(|(_, files)| files.len() > 1 || report.running);
    Ok(py.detach(|| run.and_then(with_others).unwrap_or_else(|| html::render(&report, &preface))))
}

/// What `vramscope report` makes of a path.
#[derive(IntoPyObject)]
pub struct Opened {
    /// The report, with every field of the current format.
    json: String,
    /// The report as `--json` prints it.
    printed_json: String,
    text: String,
    preface: Vec<String>,
    /// The file of the process that is shown.
    path: OsString,
    /// The file of each process of the run.
    members: Vec<OsString>,
    /// The absolute paths of the shown file and of all the run's, the unreadable ones included.
    run: (OsString, Vec<OsString>),
}

/// Reads a run's folder, a report, a trace or a snapshot, with the GIL released.
#[pyfunction]
pub fn open_report(py: Python<'_>, path: PathBuf) -> PyResult<Opened> {
    let view = py.detach(|| view(&path));
    let view =
        view.map_err(|fault| Error::new_err(printable(&fault.to_string(), Style::default())))?;
    let absolute = |path: &PathBuf| std::path::absolute(path).map(OsString::from);
    let files = view.run.members.iter().map(|it| &it.path);
    let files = files.chain(view.run.faults.iter().map(|it| &it.path));
    let mut files = files.map(absolute).collect::<Result<Vec<_>, _>>()?;
    files.sort_by(|a, b| Path::new(a).cmp(Path::new(b)));
    Ok(Opened {
        run: (absolute(&view.shown().path)?, files),
        json: to_json(view.report())?,
        printed_json: view.json(),
        text: String::from(view.text(Style::of_locale())).trim_end().into(),
        preface: view.preface(),
        path: view.shown().path.clone().into(),
        members: view.run.members.iter().map(|member| member.path.clone().into()).collect(),
    })
}

fn reader() -> RunReader {
    RunReader::new(Choice::default(), Some(vramscope::util::os::host_name()))
}

fn view(path: &Path) -> Result<View, Fault> {
    let mut reader = reader();
    let run = reader.run(&load::find(path)?, &mut |_, _| ())?;
    View::new(run, &mut reader, &mut |_, _| ())
}
