//! What a frame is called, in every view. `docs/names.md` has the rules.

use crate::util::cells;
use std::borrow::Cow;
use std::fmt;

/// The file of a placeholder, whose function says what it stands for.
pub(crate) const PLACEHOLDER: &str = "<vramscope>";
/// The file of the placeholder for a backward pass whose caller is not known.
pub(crate) const UNKNOWN_BACKWARD: &str = "<autograd>";
/// The file of code that `exec` or `python -c` was given as text.
pub(super) const EXECUTED_TEXT: &str = "<string>";
/// How the files of cells begin in terminal IPython and in Colab. A number and a hash follow, or only
/// the hash.
const CELL_PREFIX: &str = "ipython-input-";
/// How the folders begin in which Jupyter's kernels name a cell by its hash.
const KERNEL_FOLDERS: [&str; 2] = ["ipykernel_", "xpython_"];
/// The files of the code that IPython's `%time` and `%timeit` run.
const TIMED: [&str; 3] = ["<timed exec>", "<timed eval>", "<magic-timeit>"];
/// How many characters of its hash tell apart the cells whose numbers are not known.
const SHORT_HASH: usize = 4;
/// How many of a name's brackets are tried as the start of its parameters.
const MAX_BRACKETS: usize = 8;
/// Inductor names a file `c` and a hash, in this many characters, and its folder by the hash's first
/// two.
const INDUCTOR_NAME: usize = 52;

/// The last 512 bytes or so of a name, so that a huge one costs no more to look at than another.
pub(crate) fn tail(name: &str) -> &str {
    let starts = name.len().saturating_sub(512)..;
    starts.into_iter().find_map(|start| name.get(start..)).unwrap_or_default()
}

/// The names of a file's folder and of the file itself.
fn last_parts(file: &str) -> (&str, &str) {
    let mut parts = file.rsplit('/');
    let name = parts.next().unwrap_or_default();
    (parts.next().unwrap_or_default(), name)
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit())
}

/// If `file` is named as a cell is: the number that the name has, if any, and its hash.
fn as_cell(file: &str) -> Option<(Option<u32>, &str)> {
    let (folder, name) = last_parts(tail(file));
    let stem = name.trim_start_matches('<').trim_end_matches('>').trim_end_matches(".py");
    if let Some(rest) = stem.strip_prefix(CELL_PREFIX) {
        let numbered = rest.split_once('-').map(|(number, hash)| (number.parse().ok(), hash));
        return numbered.or(Some((None, rest)));
    }
    let is_kernels = KERNEL_FOLDERS.iter().any(|it| folder.strip_prefix(it).is_some_and(is_number));
    (is_kernels && is_number(stem)).then_some((None, stem))
}

/// Whether `file` is the name of a notebook's cell.
pub fn is_cell(file: &str) -> bool {
    as_cell(file).is_some() || cells::number(file).is_some()
}

/// The number that the cell with the name `file` had when it last ran, if that is known.
pub fn cell_number(file: &str) -> Option<u32> {
    cells::number(file).or_else(|| as_cell(file)?.0)
}

/// Whether `torch.compile` or `torch.fx` wrote this file, wherever its cache is.
fn is_compiled(file: &str) -> bool {
    let (folder, name) = last_parts(tail(file));
    let stem = name.strip_suffix(".py").unwrap_or_default();
    let is_inductors = stem.len() == INDUCTOR_NAME && stem.starts_with('c');
    is_inductors && stem.get(1..3) == Some(folder)
        || file.starts_with("<eval_with_key>")
        || name.starts_with("fx_generated_")
        || tail(file).contains("/torchinductor_")
}

/// Whether a program wrote this file: a compiler, or a library such as attrs, which says so in the
/// name.
pub fn is_generated(file: &str) -> bool {
    let says_so = || ["generated", "-gen-"].iter().any(|it| tail(file).contains(it));
    is_compiled(file) || file.starts_with('<') && says_so()
}

/// Whether a frame with this file stands for no code of its own.
pub(crate) fn is_placeholder(file: &str) -> bool {
    file == PLACEHOLDER || file == UNKNOWN_BACKWARD
}

/// A frame as people read it, such as `train.py:12 in main` or `Cell 7, line 3`.
#[derive(Clone, Copy, Debug)]
pub struct Label<'a> {
    file: &'a str,
    line: u32,
    function: &'a str,
    cell: Option<u32>,
}

impl<'a> Label<'a> {
    /// A `line` of 0 and an empty `function` are left out.
    pub fn new(file: &'a str, line: u32, function: &'a str) -> Self {
        Self { file, line, function, cell: cell_number(file) }
    }

    /// The same for a frame that may bring the number of its cell along.
    pub fn in_cell(self, number: Option<u32>) -> Self {
        Self { cell: number.or(self.cell), ..self }
    }

    fn is_in_cell(&self) -> bool {
        self.cell.is_some() || as_cell(self.file).is_some() || TIMED.contains(&self.file)
    }

    /// What the file is called: `train.py`, `Cell 7` or `compiled code`. It is empty for a placeholder,
    /// and for native code whose file is not known.
    pub fn file_name(&self) -> Cow<'a, str> {
        let name = last_parts(self.file).1;
        match (self.cell, as_cell(self.file)) {
            (Some(number), _) => format!("Cell {number}").into(),
            (None, Some((_, hash))) => format!("Cell ? (id {hash:.SHORT_HASH$})").into(),
            _ if TIMED.contains(&self.file) => "the timed code".into(),
            _ if is_compiled(self.file) => "compiled code".into(),
            _ if is_placeholder(self.file) || name.trim_matches('?').is_empty() => "".into(),
            _ => name.into(),
        }
    }

    /// What the function is called. `None` where its name would add nothing to [`Self::place`].
    pub fn function(&self) -> Option<&'a str> {
        let is_top = self.function == "<module>" || self.function.starts_with("<cell line: ");
        let is_known = self.function.is_empty() || is_top && self.is_in_cell();
        (!is_known && !self.file_name().is_empty()).then(|| plain_name(self.function))
    }

    /// The file and the line, as in `train.py:12`. With no file, it is the function.
    pub fn place(&self) -> String {
        match (self.file_name(), self.line) {
            (name, _) if name.is_empty() => plain_name(self.function).into(),
            (name, 0) => name.into(),
            (name, line) if self.is_in_cell() || is_compiled(self.file) => {
                format!("{name}, line {line}")
            }
            (name, line) => format!("{name}:{line}"),
        }
    }
}

impl fmt::Display for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.place())?;
        self.function().map_or(Ok(()), |name| write!(f, " in {name}"))
    }
}

/// A function's name without what a compiler has added: the parameters of one in C++, or the marks on
/// the part of one that Dynamo resumes after a graph break.
fn plain_name(mut name: &str) -> &str {
    while let Some(resumed) = name.strip_prefix("torch_dynamo_resume_in_") {
        name = resumed.rsplit_once("_at_").map_or(resumed, |(name, _)| name);
    }
    let is_symbol = |name: &str| {
        name.contains("::") || name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_')
    };
    let is_parameters =
        |&at: &usize| at > 0 && !name[at..].starts_with("(anonymous") && is_symbol(&name[..at]);
    let mut brackets = name.match_indices('(').map(|it| it.0).take(MAX_BRACKETS);
    brackets.find(is_parameters).map_or(name, |at| &name[..at])
}
