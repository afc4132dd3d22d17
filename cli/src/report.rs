//! `vramscope report`: shows a run as text, JSON or an HTML page. The `--fail-on` check, which
//! `watch` shares, is here too.

use crate::exit::{CommandResult, FAILED, FOUND, Stop};
use crate::installation::Installation;
use crate::output::{self, Target};
use crate::source::{self, Selection};
use clap::Args;
use std::path::PathBuf;
use vramscope::diagnose::Verdict::{self, Healthy};
use vramscope::load::{Format, Run};
use vramscope::render::html;
use vramscope::units::count;

#[derive(Args)]
pub struct Report {
    /// A run's folder, a report, a trace or a PyTorch snapshot; several are merged as ranks
    /// [default: the latest run in report_dir]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also write it as a page that needs no network
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    part: Selection,
    #[command(flatten)]
    fail_on: FailOn,
}

impl Report {
    /// Writes the page if one is asked for, prints the report unless the page took standard output,
    /// and then applies `--fail-on`.
    pub fn run(self, _: &Installation) -> CommandResult {
        let found = source::find(&self.paths)?;
        let precious = [Format::Report, Format::Trace, Format::Snapshot];
        let page = self.html.as_ref().map(|path| Target::new(path, &found.files, &precious));
        let page = page.transpose()?;
        let mut reader = self.part.reader();
        let view = source::view(&mut reader, &found)?;
        if let Some(page) = &page {
            let html = output::with_progress("drawing", |progress| {
                html::render_run(&view.run, view.ranks.shown, view.report(), &mut reader, progress)
            });
            page.write(|out| {
                out.write_all(html.as_bytes()).map_err(|it| Stop(FAILED, it.to_string()))
            })?;
        }
        if page.is_none_or(|page| !page.is_standard_output()) {
            output::print(&match self.json {
                true => view.json() + "\n",
                false => {
                    let mut sheet = view.text(output::style());
                    self.html.iter().for_each(|path| sheet.path_row("page", path));
                    sheet.into()
                }
            })?;
        }
        self.fail_on.check(&view.run)
    }
}

#[derive(Args)]
pub struct FailOn {
    /// Exit with 3 if a process has a finding of these kinds, such as leak,garbage, or any
    #[arg(long = "fail-on", value_name = "VERDICTS", value_delimiter = ',', value_parser = problem)]
    verdicts: Vec<Option<Verdict>>,
}

/// A verdict as `--fail-on` spells it, such as `stream_cache`.
fn spelt(verdict: Verdict) -> String {
    verdict.title().to_lowercase().replace(' ', "_")
}

/// Parses one word of `--fail-on`. `Ok(None)` stands for `any`.
fn problem(word: &str) -> Result<Option<Verdict>, String> {
    let word = word.trim().to_lowercase().replace(['-', ' '], "_");
    let problems = Verdict::PROBLEMS.iter().copied();
    match problems.clone().find(|&verdict| spelt(verdict) == word) {
        None if word != "any" => {
            Err(format!("it takes {} or any", Vec::from_iter(problems.map(spelt)).join(", ")))
        }
        verdict => Ok(verdict),
    }
}

impl FailOn {
    /// Fails with [`FOUND`] if any process has a finding of a named kind. If kinds are named and
    /// none is found, an unreadable file fails with [`FAILED`], since it could hide one.
    pub fn check(&self, run: &Run) -> CommandResult {
        let is_named = |kind: &Verdict| {
            *kind != Healthy && self.verdicts.iter().any(|it| it.is_none_or(|it| it == *kind))
        };
        let members = run.members.iter();
        let hits = members.filter_map(|it| it.digest.kinds.iter().copied().find(is_named));
        match (&Vec::from_iter(hits)[..], run.members.len()) {
            (&[kind], 1) => Err(Stop(FOUND, format!("--fail-on: found {}", spelt(kind)))),
            (hits @ &[kind, ..], all) => {
                let (kind, hits) = (spelt(kind), hits.len());
                Err(Stop(FOUND, format!("--fail-on: found {kind}; {hits} of {all} processes fail")))
            }
            _ if self.verdicts.is_empty() || run.faults.is_empty() => Ok(()),
            _ => {
                let files = count(run.faults.len() as u64, "file");
                Err(Stop(FAILED, format!("--fail-on: {files} of the run could not be checked")))
            }
        }
    }
}
