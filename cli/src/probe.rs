//! Asking `vramscope._cli._probe` about PyTorch. It runs in a child, since a broken PyTorch can crash.

use serde::de::DeserializeOwned;
use std::path::Path;
use std::process::{Command, Stdio};
use vramscope::settings;

const PREFIX: &str = "vramscope-answer ";

/// One answer, or the child's reason for having none.
pub type Answer<T> = Result<T, String>;

/// A Python that runs `main` of one of our modules, with vramscope off. Its stderr is ours, so that
/// a long compilation announces itself.
pub fn child(python: &Path, module: &str) -> Command {
    // The working folder is taken off the path, as it is for the `vramscope` script itself.
    let source = format!(
        "import sys; sys.path[:] = filter(None, sys.path); \
         from vramscope.{module} import main; main()"
    );
    let mut child = Command::new(python);
    child.args(["-c", &source]).stderr(Stdio::inherit());
    for name in settings::VARIABLES.into_iter().chain([settings::INHERITED]) {
        child.env_remove(name);
    }
    child
}

/// The question and the answer, if this line of a child's output has them.
pub fn parse(line: &str) -> Option<(String, serde_json::Value)> {
    serde_json::from_str(line.split_once(PREFIX)?.1).ok()
}

pub fn typed<T: DeserializeOwned>(answer: serde_json::Value) -> Answer<T> {
    serde_json::from_value(answer).unwrap_or_else(|error| Err(error.to_string()))
}

pub struct Answers {
    given: serde_json::Map<String, serde_json::Value>,
    /// What became of the child, for a question that it did not get to.
    silence: String,
}

impl Answers {
    pub fn to(python: &Path, arguments: &[&str]) -> Self {
        let output = child(python, "_cli._probe").args(arguments).stdin(Stdio::null()).output();
        let (text, silence) = match output {
            Ok(output) => (output.stdout, format!("Python stopped here ({})", output.status)),
            Err(error) => (Vec::new(), format!("cannot run {}: {error}", python.display())),
        };
        let given = String::from_utf8_lossy(&text).lines().filter_map(parse).collect();
        Self { given, silence }
    }

    pub fn has(&self, question: &str) -> bool {
        self.given.contains_key(question)
    }

    pub fn get<T: DeserializeOwned>(&self, question: &str) -> Answer<T> {
        let answer = self.given.get(question).ok_or_else(|| self.silence.clone())?;
        typed(answer.clone())
    }
}

#[derive(serde::Deserialize)]
pub struct PyTorch {
    pub version: String,
    pub folder: String,
    /// The CUDA release that it was built for.
    pub cuda: Option<String>,
    pub is_newer_than_tested: bool,
}
