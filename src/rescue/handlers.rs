//! Finding the statement that would catch an out-of-memory error: a `try`, or a `with suppress(...)`.
//!
//! The interpreter cannot be asked, since that needs the GIL. Python's blocks are marked by
//! indentation, so the source text shows enough. Libraries catch every exception for all sorts of
//! reasons, so theirs count only if they speak of memory.

use crate::diagnose::Line;
use crate::track::{Function, SiteId, Tracker};
use crate::util::source;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// How many files are remembered. With more, all are forgotten.
const MAX_FILES: usize = 256;
/// The exceptions that an out-of-memory error is one of, and that do not speak of memory.
const GENERAL: [&str; 3] = ["RuntimeError", "Exception", "BaseException"];

/// Code that may catch the error of a request made within it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Handler {
    file: String,
    /// The lines of the statement's body. Where the file cannot be read, as in a notebook, it is
    /// the name of a function, any line of which might be in one.
    extent: Result<Range<u32>, String>,
}

impl Handler {
    fn encloses(&self, (function, line): (&Function, u32)) -> bool {
        let is_within = match &self.extent {
            Ok(lines) => lines.contains(&line),
            Err(name) => function.name == *name,
        };
        is_within && function.file == self.file
    }

    /// Whether it is known to be such a statement.
    pub fn is_certain(&self) -> bool {
        self.extent.is_ok()
    }

    /// In how many steps the busiest site under it has allocated.
    pub fn steps(&self, tracker: &Tracker) -> u64 {
        tracker.ledger().sites().fold(0, |most, (id, site)| {
            let is_under = || tracker.stacks().lines(id).any(|line| self.encloses(line));
            if site.active_steps > most && is_under() { site.active_steps } else { most }
        })
    }
}

/// The catching statements of each file, or `None` for a file that cannot be read.
#[derive(Default)]
pub(super) struct Handlers(FxHashMap<String, Option<Vec<Range<u32>>>>);

impl Handlers {
    /// The innermost handler around `site`, and the line that is in it.
    pub fn around(&mut self, site: SiteId, tracker: &Tracker) -> Option<(Handler, Line)> {
        if self.0.len() > MAX_FILES {
            self.0.clear();
        }
        tracker.stacks().lines(site).find_map(|(function, line)| {
            let read = || {
                source::read_file(&function.file)
                    .map(|text| catching_bodies(&text, function.library))
            };
            let extent = match self.0.entry(function.file.clone()).or_insert_with(read) {
                Some(bodies) => Ok(bodies.iter().rfind(|body| body.contains(&line))?.clone()),
                None if function.library => return None,
                None => Err(function.name.clone()),
            };
            Some((Handler { file: function.file.clone(), extent }, Line::of((function, line))))
        })
    }
}

/// A line of code: its number, its indentation, and its text without that or a comment.
type Code<'a> = (u32, usize, &'a str);

/// The lines of the body of each statement that may swallow the error, in order.
fn catching_bodies(text: &str, is_library: bool) -> Vec<Range<u32>> {
    let code = (1..).zip(text.lines()).filter_map(|(number, line)| {
        let code = line.split('#').next()?.trim();
        (!code.is_empty()).then(|| (number, line.len() - line.trim_start().len(), code))
    });
    let code = Vec::from_iter(code);
    let counts = |lines: &[Code]| !is_library || lines.iter().any(|it| speaks_of_memory(it.2));
    let body = |at: usize| {
        let ((start, depth, head), rest) = (code[at], &code[at + 1..]);
        if is_any(head, &["with"]) && head.contains("suppress(") {
            let end = rest.iter().find(|it| it.1 <= depth).map_or(u32::MAX, |it| it.0);
            return (can_match(head) && counts(&code[at..=at])).then_some(start..end);
        }
        let is_clause = |it: &Code| it.1 == depth && is_any(it.2, &["except", "finally"]);
        let rest = &rest[is_any(head, &["try"]).then(|| rest.iter().position(is_clause))??..];
        let clauses = rest.chunk_by(|_, next| next.1 > depth || next.2.starts_with(')'));
        let mut clauses = clauses.take_while(|it| it[0].1 == depth && is_any(it[0].2, &["except"]));
        clauses.any(|it| swallows(it) && counts(it)).then_some(start..rest[0].0)
    };
    (0..code.len()).filter_map(body).collect()
}

/// Whether the code has the error's name, its words or their abbreviation.
fn speaks_of_memory(code: &str) -> bool {
    let code = code.to_lowercase();
    code.replace([' ', '_'], "").contains("outofmemory")
        || words(&code).flat_map(|it| it.split('_')).any(|it| it == "oom")
}

/// Whether the exceptions that the code names may include the error.
fn can_match(code: &str) -> bool {
    speaks_of_memory(code) || words(code).any(|it| GENERAL.contains(&it))
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|it: char| !it.is_alphanumeric() && it != '_')
}

/// Whether the code begins with one of these keywords.
fn is_any(code: &str, keywords: &[&str]) -> bool {
    words(code).next().is_some_and(|first| keywords.contains(&first))
}

/// Whether an `except` clause can match the error, and does not always raise it again.
fn swallows(clause: &[Code]) -> bool {
    let text = Vec::from_iter(clause.iter().map(|it| it.2)).join("\n");
    let (head, body) = text.split_once(':').unwrap_or((&text, ""));
    let (_, depth, last) = clause[clause.len() - 1];
    let is_unconditional = clause[1..].iter().all(|it| it.1 >= depth);
    let last = if clause.len() == 1 { body.trim() } else { last };
    let leaves = words(body).any(|it| ["continue", "break", "return"].contains(&it));
    (head.trim() == "except" || can_match(head))
        && (leaves || !is_unconditional || !is_any(last, &["raise"]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn catches(clauses: &str) -> bool {
        let text = format!("def f():\n    try:\n        work(\n)\n    {clauses}\n    after()\n");
        let bodies = catching_bodies(&text, false);
        assert!(bodies.iter().all(|body| *body == (2..5)));
        !bodies.is_empty()
    }

    #[test]
    fn a_clause_counts_if_it_can_match_and_may_go_on() {
        for clauses in [
            "except torch.cuda.OutOfMemoryError: size //= 2",
            "except:  # anything\n        pass",
            "except KeyError:\n        raise\n    except (OSError, RuntimeError) as e:\n        pass",
            "except (\n        OSError,\n        Exception,\n    ):\n        pass",
            "except RuntimeError as e:\n        if full(e):\n            n += 1\n        else:\n            raise",
            "except RuntimeError as e:\n        if full(e):\n            return False\n        raise",
            "except OOM_ERRORS:\n        pass",
        ] {
            assert!(catches(clauses), "{clauses}");
        }
        for clauses in [
            "finally:\n        close()",
            "except KeyboardInterrupt:\n        save()  # not for an Exception",
            "except StopException: pass",
            "except Exception:\n        log()\n        raise",
            "except Exception: raise",
        ] {
            assert!(!catches(clauses), "{clauses}");
        }
    }

    #[test]
    fn nested_statements_and_those_of_one_line_have_their_own_lines() {
        let text = "try:\r\n\ttry: a()\r\n\texcept: pass\r\n\ttrying = 1\r\nexcept: pass\r\ntry:";
        assert_eq!(catching_bodies(text, false), [1..5, 2..3]);
    }

    #[test]
    fn a_library_must_speak_of_memory_and_suppress_is_a_handler_too() {
        let text = "with suppress(RuntimeError):\n  a()\nwith suppress(OSError):\n  b()\n\
                    try: c()\nexcept Exception: zoom()\n\
                    try: d()\nexcept RuntimeError as e:\n  if not is_oom_error(e): raise\n\
                    with contextlib.suppress(torch.OutOfMemoryError):\n  e()";
        assert_eq!(catching_bodies(text, false), [1..3, 5..6, 7..8, 10..u32::MAX]);
        assert_eq!(catching_bodies(text, true), [7..8, 10..u32::MAX]);
    }
}
