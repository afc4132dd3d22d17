//! `vramscope bench`: getting a trace, and choosing where to replay it.

mod gpu;
mod results;

use crate::exit::{CommandResult, FAILED, Stop, USAGE_ERROR};
use crate::installation::Installation;
use crate::job::{Job, cannot_run};
use crate::traces::{self, OpenedTrace};
use clap::{Args, Parser};
use results::{ALL, Contender, Measured};
use std::io::Read;
use std::num::NonZeroU32;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use vramscope::driver::cuda;
use vramscope::replay::{ROOMY, replay};
use vramscope::settings;
use vramscope::settings::Settings;
use vramscope::util::os::say;

/// The default of `--rounds`.
const ROUNDS: u32 = 3;

#[derive(Args)]
#[command(
    override_usage = "vramscope bench [OPTIONS] TRACE\n       vramscope bench [OPTIONS] SCRIPT [ARGS]...\n       vramscope bench [OPTIONS] -m MODULE [ARGS]...\n       vramscope bench [OPTIONS] COMMAND [ARGS]..."
)]
pub struct Bench {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    job: Job,
}

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Options {
    /// Print JSON, with sizes in bytes
    #[arg(long)]
    json: bool,
    /// Time each allocator this often, and keep the fastest [default: 3]
    #[arg(long, value_name = "N")]
    rounds: Option<NonZeroU32>,
}

impl Bench {
    /// Opens or records a trace, and compares the allocators on it. Without a GPU, only vramscope's
    /// are measured, on the model driver.
    pub fn run(self, Installation { python, .. }: &Installation) -> CommandResult {
        let (OpenedTrace { trace, summary, mut notes }, late) = match self.trace() {
            Some((path, late)) => (traces::open(path)?, Some(late)),
            None => (self.record(python)?, None),
        };
        let options = || late.iter().chain([&self.options]);
        let rounds = options().find_map(|given| given.rounds).map_or(ROUNDS, NonZeroU32::get);
        let failed = |why| Stop(FAILED, format!("the replay failed: {why}"));
        let measured = if cuda::device_count().is_ok_and(|count| count > 0) {
            let (mut replayer, card) = gpu::GpuReplayer::start(python, &trace).map_err(failed)?;
            let replay_on = |contender: &Contender, card| replayer.replay(contender, card);
            Measured::by(replay_on, &ALL, card.free, &trace, rounds).map(|all| all.on(card))
        } else {
            notes.push(
                "No GPU can be used, so PyTorch's allocators were not run. These figures are from \
                 the model driver, without tracking. vramscope's segments place blocks as \
                 PyTorch's default does."
                    .into(),
            );
            let replay_on = |contender: &Contender, card: Option<u64>| {
                let settings = Settings::default().with(contender.settings).map_err(|it| it.0)?;
                replay(&trace, &settings, card.unwrap_or(ROOMY)).map_err(|it| it.to_string())
            };
            Measured::by(replay_on, &ALL[2..], ROOMY, &trace, rounds)
        };
        measured.map_err(failed)?.print(&summary, notes, options().any(|given| given.json));
        Ok(())
    }

    /// The trace and the options that follow it, if the command line names no job.
    fn trace(&self) -> Option<(&Path, Options)> {
        let (path, rest) = self.job.words()?;
        let is_trace = (rest.is_empty() || path.exists()) && !is_program(path);
        Some((path, Options::try_parse_from(rest).ok().filter(|_| is_trace)?))
    }

    /// Runs the job once. Its output goes to standard error, which leaves ours for the results.
    fn record(&self, python: &Path) -> Result<OpenedTrace, Stop> {
        let settings = settings::choose(&[], Some("trace:True"));
        let settings = settings.map_err(|error| Stop(USAGE_ERROR, error.0))?.unwrap_or_default();
        let run = format!("bench-{}", settings::run_name().replace('@', "-"));
        let mut job = self.job.command(python, &settings, &run);
        let status = job.stdout(std::io::stderr()).status();
        let status = status.map_err(|error| cannot_run(&job, error))?;
        let folder = settings.report_dir.join(run);
        if !folder.exists() {
            let why = format!("the job left no trace ({status}), so there is nothing to replay");
            return Err(Stop(FAILED, why));
        }
        say("vramscope: replaying the job's trace\n");
        let mut found = traces::open(&folder)?;
        if !status.success() && found.trace.fatal.is_none() {
            found.notes.push(format!("The job failed ({status}), so this is only its start."));
        }
        Ok(found)
    }
}

/// Whether `path` is an executable ELF file or `#!` script. Some file systems mark every file
/// executable, so the content must agree.
fn is_program(path: &Path) -> bool {
    let mut start = [0; 4];
    path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
        && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && matches!(&start, b"\x7fELF" | [b'#', b'!', ..])
}
