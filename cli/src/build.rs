//! `vramscope build`: compiles the PyTorch adapter before any job needs it.

use crate::exit::{CommandResult, FAILED, Stop};
use crate::installation::Installation;
use crate::layout::show;
use crate::probe::{Answers, PyTorch};
use clap::Args;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

#[derive(Args)]
pub struct Build {
    /// Build only this driver's adapter [default: each that this PyTorch can use]
    #[arg(long, value_name = "NAME", value_parser = ["cuda", "host"])]
    driver: Option<String>,
}

impl Build {
    /// Has a Python child build each adapter, and prints where it is.
    pub fn run(self, Installation { python, .. }: &Installation) -> CommandResult {
        let stop = |why| Stop(FAILED, why);
        let kinds = self.driver.as_deref().map_or(vec!["cuda", "host"], |kind| vec![kind]);
        let answers = Answers::to(python, &[&["build"], &kinds[..]].concat());
        let pytorch: PyTorch = answers.get("pytorch").map_err(stop)?;
        for kind in kinds {
            if kind == "cuda" && pytorch.cuda.is_none() && self.driver.is_none() {
                show(&format!("cuda  not needed: PyTorch {} has no CUDA", pytorch.version));
                continue;
            }
            let path: PathBuf = answers.get(kind).map_err(stop)?;
            let audience = if is_public(&path) { "" } else { " (other users cannot read it)" };
            show(&format!("{kind}  {}{audience}", path.display()));
        }
        Ok(())
    }
}

/// Whether other users may read the file and its folder, and enter every folder above it.
fn is_public(file: &Path) -> bool {
    let others_may = |path: &Path, bits| {
        path.metadata().is_ok_and(|about| about.permissions().mode() & bits == bits)
    };
    let (read, enter) = (0o4, 0o1);
    file.ancestors().take(2).all(|path| others_may(path, read))
        && file.ancestors().skip(1).all(|folder| others_may(folder, enter))
}
