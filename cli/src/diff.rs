//! `vramscope diff`: reads two runs, chooses a process of each, and prints how they differ.

use crate::exit::CommandResult;
use crate::installation::Installation;
use crate::source::{self, Selection};
use crate::{layout, output};
use clap::Args;
use std::path::PathBuf;
use vramscope::diagnose::Verdict;
use vramscope::render::text;
use vramscope::util::os::say;

#[derive(Args)]
pub struct Diff {
    /// The run before: its folder, a report, a trace or a PyTorch snapshot
    a: PathBuf,
    /// The run after
    b: PathBuf,
    /// Print JSON, with sizes in bytes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    part: Selection,
}

impl Diff {
    /// Prints the comparison. Unreadable files are left out, and the first of each run is named.
    pub fn run(self, _: &Installation) -> CommandResult {
        let found = [source::find_one(&self.a)?, source::find_one(&self.b)?];
        let mut runs = [self.part.view(&found[0])?, self.part.view(&found[1])?];
        for fault in runs.iter().filter_map(|view| view.run.faults.first()) {
            say(&format!("vramscope: left out {}\n", layout::printable(&fault.to_string())));
        }
        // Ranks can do different work, so a healthy run (the follower) is read at the rank that the
        // other run shows. If both are healthy, B follows A.
        let is_healthy = runs.each_ref().map(|view| view.report().verdict == Verdict::Healthy);
        let follower = usize::from(is_healthy[1] || !is_healthy[0]);
        let (rank, own) = (runs[1 - follower].shown().rank, &runs[follower]);
        let has_it = rank.is_some() && own.run.members.iter().any(|member| member.rank == rank);
        if is_healthy[follower] && has_it && own.shown().rank != rank {
            let mut part = self.part.clone();
            part.rank = rank;
            runs[follower] = part.view(&found[follower])?;
        }
        let diff = text::Diff::new(runs[0].report(), runs[1].report());
        let paths = runs.each_ref().map(|view| &*view.shown().path);
        let text =
            if self.json { diff.json(paths) + "\n" } else { diff.text(paths, output::style()) };
        output::print(&text).map(drop)
    }
}
