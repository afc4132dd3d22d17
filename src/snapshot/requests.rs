//! Who made each request of a history, as the tracker wants to be told.
//!
//! A loop such as `for x in xs: model(x)` allocates from one place, so its steps show only as the
//! model's first layer coming again. A job tells layers apart by their objects. In a snapshot they
//! share their stacks, and are told apart by their place in the pattern that repeats.

use super::callers::Callers;
use super::start::Start;
use super::values::{HistoryEntry, Values};
use crate::pool::Action;
use crate::units::{KIB, MIB};
use rustc_hash::FxHashMap;

/// The size of cuBLAS's workspace before Hopper cards, which no tensor has by chance.
const PLAIN_WORKSPACE: u64 = 8 * MIB + 128 * KIB;
/// Its size on later cards, and that of cuBLASLt's.
const OTHER_WORKSPACES: [u64; 2] = [32 * MIB, MIB];
/// A pattern that comes less often than this is within one call.
const MIN_CALLS: usize = 8;
const MAX_LAYERS: usize = 128;

#[derive(Clone, Copy)]
pub struct FileRequest {
    pub call: u32,
    /// Stands for the model and the line that calls it. 0 is none.
    pub place: u32,
    pub model: u32,
    pub layer: u32,
    pub is_workspace: bool,
}

/// Python stacks do not show workspaces, so they are told by their sizes. PyTorch keeps one for
/// each stream and thread, or takes one for the length of an operation.
#[derive(Default)]
struct Workspaces(FxHashMap<(u64, u64), u32>);

impl Workspaces {
    fn is_kept(&mut self, callers: &mut Callers, stack: u32, stream: u64, size: u64) -> bool {
        if stream == 0 || !OTHER_WORKSPACES.contains(&size) || !callers.may_multiply(stack) {
            return size == PLAIN_WORKSPACE;
        }
        let count = self.0.entry((stream, size)).or_default();
        *count = count.saturating_add(1);
        *count <= 2
    }
}

pub struct Requests {
    /// The calls of the blocks that are live at the start.
    pub earlier: Vec<u32>,
    /// One for each allocation and each error.
    pub later: Vec<FileRequest>,
}

impl Requests {
    pub fn of(start: &Start, values: &Values, callers: &mut Callers) -> Self {
        callers.start_device();
        let (mut workspaces, mut earlier, mut later) = (Workspaces::default(), vec![], vec![]);
        for &(_, stream, block) in &start.blocks {
            let is_workspace = workspaces.is_kept(callers, block.stack, stream, block.requested);
            earlier.push(callers.earlier(block.stack, is_workspace));
        }
        let mut entries = start.history.iter().map(|&at| &values.entries[at as usize]).peekable();
        let mut previous = None;
        while let Some(&HistoryEntry { action, address, stack, stream, size, .. }) = entries.next()
        {
            if !matches!(action, Action::Allocate | Action::OutOfMemory) {
                continue;
            }
            let is_brief = previous.replace(stack) == Some(stack)
                && OTHER_WORKSPACES.contains(&size)
                && entries.peek().is_some_and(|next| next.address == address)
                && stack != 0
                && callers.may_multiply(stack);
            let is_workspace = is_brief || workspaces.is_kept(callers, stack, stream, size);
            later.push(callers.next(stack, is_workspace));
        }
        tell_layers_apart(&mut later, callers);
        Self { earlier, later }
    }
}

fn tell_layers_apart(requests: &mut [FileRequest], callers: &Callers) {
    let mut placed: Vec<_> = requests.iter_mut().filter(|it| !it.is_workspace).collect();
    let mut visits = FxHashMap::<u32, usize>::default();
    for run in placed.chunk_by(|a, b| a.place == b.place) {
        *visits.entry(run[0].place).or_default() += 1;
    }
    let mut serial = 0u32;
    for run in placed.chunk_by_mut(|a, b| a.place == b.place).filter(|run| run[0].place != 0) {
        let calls: Vec<_> = run.iter().rev().map(|request| request.call).collect();
        let is_of_calls = |&period: &usize| {
            // A stack of equal layers repeats too. A job comes back to such a model many times.
            let may_be_layers = callers.share_a_layer_call(&calls[..period]);
            let is_seldom = visits[&run[0].place] <= 2 || calls.len() / period > MAX_LAYERS;
            !may_be_layers || (period > 1 && is_seldom)
        };
        let period = period(&calls).filter(is_of_calls);
        for (at, request) in run.iter_mut().enumerate() {
            serial = serial.wrapping_add(1);
            request.layer = period.map_or(serial, |period| (at % period) as u32);
        }
    }
}

/// The shortest period of all but the last few items, if it comes often enough. Those are the
/// first in time, and a first call does things that no later one does.
fn period(items: &[u32]) -> Option<usize> {
    let items = &items[..items.len() - items.len() / MIN_CALLS];
    // For each prefix, the longest shorter one that it ends with.
    let mut borders = vec![0u32; items.len()];
    for at in 1..items.len() {
        let mut border = borders[at - 1] as usize;
        while border > 0 && items[at] != items[border] {
            border = borders[border - 1] as usize;
        }
        borders[at] = border as u32 + u32::from(items[at] == items[border]);
    }
    let period = items.len() - *borders.last()? as usize;
    (items.len() / period >= MIN_CALLS - 1).then_some(period)
}
