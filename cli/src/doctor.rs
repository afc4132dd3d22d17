//! `vramscope doctor`: checks each thing that vramscope needs, and says how to fix what is wrong.
//!
//! The facts about Python, PyTorch, the compiler and the adapter come from the probe's child
//! process. Each `of_*` function judges one row of the checklist.

use crate::exit::{CommandResult, FAILED, Stop};
use crate::installation::Installation;
use crate::layout::show;
use crate::probe::{Answer, Answers, PyTorch};
use clap::Args;
use serde::Deserialize;
use std::path::Path;
use vramscope::driver::{DriverError, cuda};
use vramscope::render::text::{Style, wide};
use vramscope::settings;
use vramscope::settings::{DriverChoice, Settings};
use vramscope::units::{count, size};
use vramscope::util::os;

/// The code of `CUDA_ERROR_NO_DEVICE`.
const NO_DEVICE: u32 = 100;

#[derive(Args)]
pub struct Doctor {}

/// The result of one check, with the text of its row. Only a problem fails the command.
enum Check {
    Fine(String),
    /// vramscope runs, but perhaps not as the user expects.
    Warning(String),
    Problem(String),
}

use Check::{Fine, Problem, Warning};

impl From<Answer<Check>> for Check {
    fn from(answer: Answer<Check>) -> Self {
        answer.unwrap_or_else(Problem)
    }
}

#[derive(Deserialize)]
struct Python {
    version: String,
    /// Whether Python ran `vramscope-hook.pth` when it started.
    has_hook: bool,
}

#[derive(Deserialize)]
struct Adapter {
    kind: String,
    path: String,
    /// Whether the adapter existed before this check.
    was_built: bool,
}

/// Prints each row as soon as it is known, and counts the problems.
#[derive(Default)]
struct Checklist {
    problems: u64,
}

impl Checklist {
    fn row(&mut self, topic: &str, state: impl Into<Check>) {
        let (mark, text) = match state.into() {
            Fine(text) => ("ok", text),
            Warning(text) => ("warning", text),
            Problem(text) => {
                self.problems += 1;
                ("PROBLEM", text)
            }
        };
        show(&wide::paragraph(&format!("{mark:9}{topic:11}"), &text, Style::of_locale()));
    }
}

impl Doctor {
    /// Prints the checklist, and fails if any row is a problem.
    pub fn run(self, Installation { python, .. }: &Installation) -> CommandResult {
        let mut checklist = Checklist::default();
        checklist.row("vramscope", Fine(env!("CARGO_PKG_VERSION").into()));
        let settings = settings::choose(&[], Some("")).map(Option::unwrap_or_default);
        checklist.row("settings", settings.as_ref().map(of_settings).map_err(ToString::to_string));
        let settings = settings.unwrap_or_default();
        checklist.row("reports", of_reports(&settings.report_dir));

        let answers = Answers::to(python, &["doctor", &spelt(&settings)]);
        checklist.row("Python", answers.get("python").map(|about| of_python(about, python)));
        let pytorch: Answer<PyTorch> = answers.get("pytorch");
        checklist.row("PyTorch", pytorch.as_ref().map(of_pytorch).map_err(Clone::clone));
        checklist.row("driver", of_driver(&settings, pytorch.as_ref().ok()));
        let adapter: Answer<Adapter> = answers.get("adapter");
        // A child that crashed has said so in an earlier row.
        if answers.has("compiler") {
            checklist.row("compiler", of_compiler(answers.get("compiler"), &adapter));
        }
        if pytorch.is_ok() {
            checklist.row("adapter", adapter.as_ref().map(of_adapter).map_err(Clone::clone));
        }
        if adapter.is_ok() {
            let served = |device: String| Fine(format!("vramscope served a tensor on {device}"));
            checklist.row("trial", answers.get("trial").map(served));
        }
        match checklist.problems {
            0 => Ok(()),
            problems => Err(Stop(FAILED, format!("{} to fix", count(problems, "problem")))),
        }
    }
}

/// The settings as one `key:value,...` string.
fn spelt(settings: &Settings) -> String {
    format!("{},{}", settings.for_children(), settings.for_pytorch()).trim_end_matches(',').into()
}

fn of_settings(settings: &Settings) -> Check {
    match settings.notices() {
        notices if notices.is_empty() => Fine(spelt(settings)),
        notices => Warning(notices.join(" ")),
    }
}

fn of_reports(folder: &Path) -> Check {
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    if nearest.is_dir() && os::is_writable(nearest) {
        return Fine(folder.display().to_string());
    }
    Warning(format!(
        "{} cannot be written, so reports are only printed; set report_dir to a writable folder",
        folder.display()
    ))
}

fn of_python(Python { version, has_hook }: Python, python: &Path) -> Check {
    let about = format!("{version} at {}", python.display());
    if has_hook {
        return Fine(about);
    }
    Problem(format!(
        "{about} does not run vramscope-hook.pth, so backend:vramscope cannot work; install \
         vramscope into this Python's site-packages, not onto PYTHONPATH"
    ))
}

fn of_pytorch(pytorch: &PyTorch) -> Check {
    let build = pytorch.cuda.as_ref().map_or("without CUDA".into(), |at| format!("for CUDA {at}"));
    let about = format!("{} {build} at {}", pytorch.version, pytorch.folder);
    if pytorch.is_newer_than_tested {
        return Warning(format!(
            "{about} is newer than any that vramscope is tested with; if it fails, update vramscope"
        ));
    }
    Fine(about)
}

fn of_driver(settings: &Settings, pytorch: Option<&PyTorch>) -> Check {
    let without_gpu = |why: String, cure: &str| match settings.driver {
        DriverChoice::Host => Fine(format!("{why}, and driver:host needs none")),
        DriverChoice::Auto => Warning(format!("{why}, so vramscope serves CPU tensors; {cure}")),
        DriverChoice::Cuda => Problem(format!("{why}, but driver:cuda is asked for; {cure}")),
    };
    let (major, minor) = match cuda::version() {
        Ok(version) => version,
        Err(DriverError::Unavailable(_)) => {
            let cure = "for a GPU, install NVIDIA's driver, or start the container with --gpus";
            return without_gpu("no NVIDIA driver is found".into(), cure);
        }
        Err(error) => return without_gpu(error.to_string(), "reinstall NVIDIA's driver"),
    };
    let driver = format!("NVIDIA's driver for CUDA {major}.{minor}");
    let cards = cuda::device_count()
        .and_then(|count| (0..count).map(cuda::describe).collect::<Result<Vec<_>, _>>());
    let cards = match cards {
        Ok(cards) if !cards.is_empty() => cards,
        Ok(_) | Err(DriverError::Call { code: NO_DEVICE, .. }) => {
            let cure = "check CUDA_VISIBLE_DEVICES and nvidia-smi";
            return without_gpu(format!("{driver} sees no GPU"), cure);
        }
        Err(error) => {
            let cure = "check nvidia-smi; after a driver update, restart the machine";
            return without_gpu(format!("{driver} does not start: {error}"), cure);
        }
    };
    let cards = cards.iter().map(|(name, bytes)| format!("{name} ({})", size(*bytes)));
    let about = format!("{driver}: {}", cards.collect::<Vec<_>>().join(", "));
    let Some(pytorch) = pytorch.filter(|_| settings.driver != DriverChoice::Host) else {
        return Fine(about);
    };
    let needed = pytorch.cuda.as_ref().and_then(|at| at.split('.').next()?.parse::<i32>().ok());
    match needed {
        None => without_gpu(format!("{about}. PyTorch has no CUDA"), "install a build that has"),
        Some(needed) if needed > major => Problem(format!(
            "{about}. PyTorch needs CUDA {needed}; update the driver, or install a PyTorch that is \
             built for CUDA {major}"
        )),
        Some(_) => Fine(about),
    }
}

fn of_compiler(compiler: Answer<String>, adapter: &Answer<Adapter>) -> Check {
    match compiler {
        Ok(about) => Fine(about),
        Err(_) if adapter.is_ok() => {
            Fine("none that runs, and none is needed until PyTorch or vramscope changes".into())
        }
        Err(why) => Problem(why),
    }
}

fn of_adapter(Adapter { kind, path, was_built }: &Adapter) -> Check {
    let when = if *was_built { "already built" } else { "built just now" };
    Fine(format!("{kind}, {when}: {path}"))
}
