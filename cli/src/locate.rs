//! `vramscope locate`: prints the paths and flags that a program needs to use the C interface.

use crate::exit::{CommandResult, FAILED, Stop};
use crate::installation::Installation;
use crate::layout::show;
use clap::{Args, ValueEnum};

#[derive(Args)]
pub struct Locate {
    what: What,
}

#[derive(Clone, ValueEnum)]
enum What {
    /// The shared library
    Library,
    /// The folder that holds vramscope.h
    Include,
    /// The compiler's flags
    Cflags,
    /// The linker's flags
    Libs,
}

impl Locate {
    /// Prints the path or the flags, all of which follow from where the shared library is.
    pub fn run(self, installation: &Installation) -> CommandResult {
        let lost = || Stop(FAILED, "the loader does not say where the library is".into());
        let library = installation.library.as_ref().and_then(|path| std::path::absolute(path).ok());
        let library = library.ok_or_else(lost)?;
        let (folder, name) = library.parent().zip(library.file_name()).ok_or_else(lost)?;
        let (folder, name) = (folder.display(), name.display());
        show(&match self.what {
            What::Library => library.display().to_string(),
            What::Include => format!("{folder}/include"),
            What::Cflags => format!("-I{folder}/include"),
            What::Libs => format!("-L{folder} -l:{name} -Wl,-rpath,{folder}"),
        });
        Ok(())
    }
}
