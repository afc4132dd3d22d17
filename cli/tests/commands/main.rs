//! The commands that need no Python, run as a user would. tests/python covers the others.

mod replaying;
mod reporting;

use std::path::Path;
use std::process::Command;
use tempfile::TempDir;

/// A job that does not fit, with a small leak beside.
const REPORT: &str = include_str!("../../../tests/reports/format1.json");

struct Done {
    code: i32,
    out: String,
    err: String,
}

impl Done {
    fn json(&self) -> serde_json::Value {
        assert_eq!(self.code, 0, "{}", self.err);
        serde_json::from_str(&self.out).unwrap()
    }

    #[track_caller]
    fn fails(&self, code: i32, words: &str) {
        assert!(self.code == code && self.err.contains(words), "{}: {}", self.code, self.err);
    }
}

fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, contents) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }
    folder
}

/// Runs `line`, split at spaces, with no variables but these and a `PATH`.
fn run_with(variables: &[(&str, &str)], folder: impl AsRef<Path>, line: &str) -> Done {
    let mut command = Command::new(env!("CARGO_BIN_EXE_vramscope-for-tests"));
    command.env_clear().env("PATH", "/usr/bin:/bin").envs(variables.iter().copied());
    let output = command.current_dir(&folder).args(line.split(' ')).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Done { code: output.status.code().unwrap(), out, err }
}

fn run(folder: impl AsRef<Path>, line: &str) -> Done {
    run_with(&[], folder, line)
}

/// Comments on the types of the options would otherwise reach users unnoticed.
#[test]
fn the_help_is_pinned() {
    let commands = "help run report watch diff export whatif bench doctor build locate";
    let help = |name| run(".", format!("help {name}").trim_end_matches(" help")).out;
    let text = Vec::from_iter(commands.split(' ').map(help)).join("\n");
    insta::assert_snapshot!(text);
}

#[test]
fn run_becomes_the_job_with_the_settings_in_its_environment() {
    let folder = folder_with(&[]);
    let done = run(&folder, "run --driver host --max-split-size-mb 64 --trace env");
    let variable = |name| done.out.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    assert_eq!(variable("PYTORCH_CUDA_ALLOC_CONF="), "backend:vramscope,max_split_size_mb:64");
    let own = variable("VRAMSCOPE_CONF=");
    assert!(own.contains("driver:host") && own.contains("trace:True"), "{own}");
    assert_eq!(run(&folder, "run false").code, 1);
    run(&folder, "run train.py").fails(127, "cannot run /nowhere/python");
    run(&folder, "run --set max_split_size:64 env").fails(2, "did you mean `max_split_size_mb`?");
}

#[test]
fn locate_starts_from_the_library() {
    let locate = |what| run_with(&[("TEST_LIBRARY", "/pkg/_native.so")], ".", what).out;
    assert_eq!(locate("locate cflags"), "-I/pkg/include\n");
    assert_eq!(locate("locate libs"), "-L/pkg -l:_native.so -Wl,-rpath,/pkg\n");
    run(".", "locate library").fails(1, "does not say where the library is");
}

#[test]
fn doctor_goes_on_after_a_problem_and_keeps_text_as_text() {
    let bad = [("PYTORCH_CUDA_ALLOC_CONF", "driver:\x1b[2J")];
    let done = run_with(&bad, folder_with(&[]), "doctor");
    done.fails(1, "problems to fix");
    assert!(done.out.contains("PROBLEM  settings   in PYTORCH_CUDA_ALLOC_CONF, `driver:\\x1b[2J`"));
    assert!(done.out.contains("PROBLEM  Python     cannot run /nowhere/python"), "{}", done.out);
    assert!(done.out.lines().all(|line| line.len() <= 100));
}
