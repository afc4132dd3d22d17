//! The `vramscope` command. Each subcommand is one file, and one line of the table below.
#![deny(missing_docs)]
#![forbid(unsafe_code)]

// The layers, lowest first. Each imports only those above it in this list.
mod installation;
mod layout;
mod exit;
mod output;
mod probe;
mod job;
mod source;
mod traces;
mod run;
mod report;
mod watch;
mod diff;
mod export;
mod whatif;
mod bench;
mod doctor;
mod build;
mod locate;

pub use installation::Installation;

use clap::{CommandFactory, Parser, Subcommand};
use exit::{CommandResult, Stop};
use std::ffi::OsString;
use vramscope::util::os::say;

/// Declares the subcommands and dispatches to them. Each type holds its command's options, and has
/// `fn run(self, &Installation) -> CommandResult`.
macro_rules! commands {
    ($($(#[$help:meta])* $module:ident::$name:ident,)*) => {
        #[derive(Subcommand)]
        enum Command {
            $($(#[$help])* $name($module::$name),)*
        }

        impl Command {
            fn run(self, installation: &Installation) -> CommandResult {
                match self {
                    $(Self::$name(command) => command.run(installation),)*
                }
            }
        }
    };
}

commands! {
    /// Run a script, a module or any command on vramscope
    run::Run,
    /// Say why a run used the memory that it did, from its reports, a trace or a PyTorch snapshot
    report::Report,
    /// Follow a running job until it ends
    watch::Watch,
    /// Show which lines hold or leak more in one run than in another
    diff::Diff,
    /// Write a run as a snapshot that PyTorch's memory viewer opens
    export::Export,
    /// Replay a recorded job under other settings, and print the smallest card for each
    whatif::Whatif,
    /// Compare PyTorch's allocators with vramscope's, on a trace or a job
    bench::Bench,
    /// Check that vramscope can run here, and say what to do about each problem
    doctor::Doctor,
    /// Compile the PyTorch adapter now, for instance while a container image is built
    build::Build,
    /// Print where the C header and the library are
    locate::Locate,
}

/// A CUDA caching allocator for PyTorch that says why a job runs out of GPU memory
#[derive(Parser)]
#[command(name = "vramscope", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// Runs the command that `arguments` give, which exclude the program's name, and returns its exit
/// code. It does not return if `vramscope run` replaces the process with the job.
pub fn main(arguments: Vec<OsString>, installation: &Installation) -> i32 {
    let name = Cli::command().get_name().into();
    match Cli::try_parse_from([name].into_iter().chain(arguments)) {
        Ok(cli) => cli.command.run(installation).map_or_else(
            |Stop(code, why)| {
                say(&format!("vramscope: {why}\n"));
                code
            },
            |()| 0,
        ),
        Err(error) => {
            let _ = error.print();
            error.exit_code()
        }
    }
}
