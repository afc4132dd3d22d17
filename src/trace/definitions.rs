//! Reading a trace's definitions: the functions, stacks, phases and holders that notes refer to.

use super::calls::{Calls, Definition, HolderDef};
use super::interner::{MAX_DEPTH, MAX_FRAMES};
use super::reading::Checked;
use crate::track::Function;
use crate::units::{MIB, size};

/// A trace with more bytes of definitions than this is refused.
const MAX_DEFINED: u64 = 512 * MIB;
/// Names, paths and advice are cut to this many characters.
const MAX_NAME: usize = 4096;

/// What a trace has defined so far.
#[derive(Default)]
pub struct Definitions {
    pub calls: Calls,
    pub phases: Vec<String>,
    pub holders: Vec<HolderDef>,
    bytes: u64,
}

impl Definitions {
    /// Adds a chunk of definitions. A line that is of an unknown kind or cannot be parsed is
    /// skipped, and a stack that is too deep becomes an empty one.
    pub fn add(&mut self, lines: &[u8]) -> Checked {
        self.bytes += lines.len() as u64;
        if self.bytes > MAX_DEFINED || self.calls.calls.len() > MAX_FRAMES {
            return Err(format!("its stacks take more than {}", size(MAX_DEFINED)));
        }
        let cut = |text: String| text.chars().take(MAX_NAME).collect();
        let lines = lines.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
        for definition in lines.filter_map(|line| serde_json::from_slice(line).ok()) {
            match definition {
                Definition::Function(it) => {
                    let function = Function { file: cut(it.file), name: cut(it.name), ..it };
                    self.calls.functions.push(function.into())
                }
                Definition::Call(call) if call.frames.len() + call.inner.len() > MAX_DEPTH => {
                    self.calls.calls.push(Default::default())
                }
                Definition::Call(call) => self.calls.calls.push(call),
                Definition::Phase(name) => self.phases.push(cut(name)),
                Definition::Holder(it) => self.holders.push(HolderDef {
                    path: cut(it.path),
                    advice: cut(it.advice),
                    ..it
                }),
            }
        }
        Ok(())
    }
}
