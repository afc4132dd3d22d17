//! Finding and reading the run that a command is about, from its paths and the options that choose
//! a part of it.

use crate::exit::{Stop, USAGE_ERROR};
use crate::layout;
use crate::output::with_progress;
use clap::Args;
use std::path::{Path, PathBuf};
use vramscope::load::{self, Choice, Found, RunReader};
use vramscope::render::text::View;
use vramscope::settings;
use vramscope::settings::Settings;
use vramscope::util::os;

#[derive(Args, Clone)]
pub struct Selection {
    /// Only this rank; processes without ranks count from 0 [default: the one that failed first, or the odd one out]
    #[arg(long, value_name = "N")]
    pub rank: Option<u32>,
    /// Only this process, by its id or the name of its folder
    #[arg(long, value_name = "NAME", conflicts_with = "rank")]
    process: Option<String>,
    /// Only this device, such as cuda:1 or 1 [default: the one with the problem]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
}

impl Selection {
    /// A reader for the chosen process and device. A bare number `N` means the device `cuda:N`.
    pub fn reader(&self) -> RunReader {
        let device = self.device.as_ref().map(|name| match name.trim().parse::<u32>() {
            Ok(index) => format!("cuda:{index}"),
            Err(_) => name.trim().to_lowercase(),
        });
        let mut reader = RunReader::new(Choice { rank: self.rank, device }, Some(os::host_name()));
        reader.process = self.process.clone();
        reader
    }

    /// Reads the chosen part of a run once, with a new reader.
    pub fn view(&self, found: &Found) -> Result<View, Stop> {
        view(&mut self.reader(), found)
    }
}

/// Reads a run and then the whole report of the process to show, with a progress bar.
pub fn view(reader: &mut RunReader, found: &Found) -> Result<View, Stop> {
    let run = with_progress("reading", |progress| reader.run(found, progress))?;
    Ok(with_progress("reading", |progress| View::new(run, reader, progress))?)
}

/// The folder that a job started here would write its reports to. It is given as a relative path if
/// it lies below the working folder.
pub fn report_dir() -> Result<PathBuf, Stop> {
    let folder = match settings::choose(&[], Some("")) {
        Ok(settings) => settings.unwrap_or_default().report_dir,
        // The settings are meant for another allocator.
        Err(_) if settings::choose(&[], None).is_ok() => Settings::default().report_dir,
        Err(error) => {
            let why = format!("{error}. Mend that, or name the run's folder");
            return Err(Stop(USAGE_ERROR, layout::printable(&why)));
        }
    };
    let here = std::env::current_dir().unwrap_or_default();
    let below = folder.strip_prefix(here).ok().filter(|it| *it != Path::new(""));
    Ok(below.unwrap_or(&folder).into())
}

/// The files of all the paths together, or with no path those of the latest run.
pub fn find(paths: &[PathBuf]) -> Result<Found, Stop> {
    match paths {
        [] => {
            let (folder, hint) =
                (report_dir()?, "; run a job with `vramscope run`, or name a path");
            find_one(&folder).map_err(|Stop(code, why)| Stop(code, why + hint))
        }
        [only] => find_one(only),
        _ => {
            let mut files = Vec::new();
            for path in paths {
                // A bad path is kept, so that the run's reader reports it beside the good ones.
                files.extend(find_one(path).map_or_else(|_| vec![path.clone()], |it| it.files));
            }
            files.sort();
            files.dedup();
            Ok(Found { files, runs: 1 })
        }
    }
}

/// The files of the run at `path`, or of the latest if it holds several. `-` is standard input.
pub fn find_one(path: &Path) -> Result<Found, Stop> {
    Ok(load::find(if path == Path::new("-") { Path::new("/dev/stdin") } else { path })?)
}
