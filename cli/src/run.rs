//! `vramscope run`: turns its options into allocator settings, and starts the job with them.

use crate::exit::{CommandResult, Stop, USAGE_ERROR};
use crate::installation::Installation;
use crate::job::{Job, cannot_run};
use clap::Args;
use std::os::unix::process::CommandExt;
use vramscope::settings;
use vramscope::settings::quote;

#[derive(Args)]
#[command(
    override_usage = "vramscope run [OPTIONS] SCRIPT [ARGS]...\n       vramscope run [OPTIONS] -m MODULE [ARGS]...\n       vramscope run [OPTIONS] COMMAND [ARGS]..."
)]
pub struct Run {
    /// Where reports go [default: vramscope-reports]
    #[arg(long, value_name = "PATH")]
    report_dir: Option<String>,
    /// Serve CUDA tensors (cuda), CPU tensors (host), or CUDA if there is a GPU (auto)
    #[arg(long, value_name = "NAME")]
    driver: Option<String>,
    /// The size of the card that the host driver pretends to be
    #[arg(long, value_name = "MIB")]
    host_capacity_mb: Option<String>,
    /// Never split blocks of this size or more
    #[arg(long, value_name = "MIB")]
    max_split_size_mb: Option<String>,
    /// Record every allocation beside the report, for `whatif` and `bench`
    #[arg(long)]
    trace: bool,
    /// The most that one trace may take on disk [default: 100]
    #[arg(long, value_name = "MIB")]
    trace_limit_mb: Option<String>,
    /// Any setting of PYTORCH_CUDA_ALLOC_CONF; may be repeated
    #[arg(long, value_name = "KEY:VALUE")]
    set: Vec<String>,
    #[command(flatten)]
    job: Job,
}

impl Run {
    /// Replaces this process with the job, so that signals and the exit code are the job's own.
    pub fn run(self, Installation { python, .. }: &Installation) -> CommandResult {
        let settings = settings::choose(&[], Some(&self.settings()));
        let settings = settings.map_err(|error| Stop(USAGE_ERROR, error.0))?.unwrap_or_default();
        let mut job = self.job.command(python, &settings, &settings::run_name());
        let error = job.exec();
        Err(cannot_run(&job, error))
    }

    /// The options as one string of settings. The named options follow those of `--set`.
    fn settings(&self) -> String {
        let options = [
            ("report_dir", &self.report_dir),
            ("driver", &self.driver),
            ("host_capacity_mb", &self.host_capacity_mb),
            ("max_split_size_mb", &self.max_split_size_mb),
            ("trace", &self.trace.then(|| "True".into())),
            ("trace_limit_mb", &self.trace_limit_mb),
        ];
        let options = options
            .into_iter()
            .filter_map(|(key, value)| Some(format!("{key}:{}", quote(value.as_ref()?))));
        self.set.iter().cloned().chain(options).collect::<Vec<_>>().join(",")
    }
}
