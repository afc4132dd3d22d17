//! Working out the caller of each request in a history, in the form that the tracker needs.
//!
//! A loop such as `for x in xs: model(x)` allocates from one place, so its steps show only as the
//! model's first layer coming again. In a running job, layers are distinguished by their Python
//! objects. In a snapshot they share their stacks, so they are distinguished by their position in
//! the pattern that repeats.

use super::callers::Callers;
use super::start::Start;
use super::values::{HistoryEntry, Values};
use crate::pool::Action;
use crate::units::{KIB, MIB};
use rustc_hash::FxHashMap;

/// The size of cuBLAS's workspace before Hopper cards, which no tensor has by chance.
const PRE_HOPPER_WORKSPACE: u64 = 8 * MIB + 128 * KIB;
/// The size of cuBLAS's workspace on later cards, and of cuBLASLt's. Tensors have these sizes too.
const OTHER_WORKSPACES: [u64; 2] = [32 * MIB, MIB];
/// A pattern must repeat about this often to be taken for calls of a model. One that repeats less
/// often is taken to lie within one call.
const MIN_CALLS: usize = 8;
/// A pattern that repeats more often than this is too long to be a model's stack of equal layers.
const MAX_LAYERS: usize = 128;

/// The caller of one request in the history.
#[derive(Clone, Copy)]
pub struct FileRequest {
    /// The number of its call in [`Callers::calls`].
    pub call: u32,
    /// A number for the outermost model together with the stack that calls it. 0 if no model runs.
    pub place: u32,
    /// The number of the function that stands for the outermost model, or 0.
    pub model: u32,
    /// A number that stands for the innermost layer. It is only ever compared.
    pub layer: u32,
    pub is_workspace: bool,
}

/// Recognises cuBLAS workspaces by their sizes, since Python stacks do not show them. PyTorch keeps
/// one for each stream and thread, or takes one for the length of an operation. The map counts the
/// candidates so far by stream and size.
#[derive(Default)]
struct Workspaces(FxHashMap<(u64, u64), u32>);

impl Workspaces {
    /// Whether a block is taken for a workspace that PyTorch keeps. With a size that a tensor may
    /// have, only the first two on each stream other than the default one are.
    fn is_kept(&mut self, callers: &mut Callers, stack: u32, stream: u64, size: u64) -> bool {
        if stream == 0 || !OTHER_WORKSPACES.contains(&size) || !callers.may_multiply(stack) {
            return size == PRE_HOPPER_WORKSPACE;
        }
        let count = self.0.entry((stream, size)).or_default();
        *count = count.saturating_add(1);
        *count <= 2
    }
}

/// The callers of all of one device's blocks and requests.
pub struct Requests {
    /// The call of each block in [`Start::blocks`], in the same order.
    pub earlier: Vec<u32>,
    /// The caller of each allocation and each out-of-memory error in the history, in order.
    pub later: Vec<FileRequest>,
}

impl Requests {
    /// Finds the callers for the device that `start` describes, and defines their calls in
    /// `callers`.
    pub fn of(start: &Start, values: &Values, callers: &mut Callers) -> Self {
        callers.start_device();
        let (mut workspaces, mut earlier, mut later) = (Workspaces::default(), vec![], vec![]);
        // With no stacks at all, old blocks share a site with those that replace them, which would
        // otherwise look like growth.
        let history = start.history.iter().map(|&at| &values.entries[at as usize]);
        let has_stacks = (history.filter(|it| it.action == Action::Allocate))
            .any(|it| !values.stacks.all[it.stack as usize].is_empty());
        for &(_, stream, block) in &start.blocks {
            let is_workspace = workspaces.is_kept(callers, block.stack, stream, block.requested);
            earlier.push(callers.earlier(block.stack, is_workspace, has_stacks));
        }
        let mut entries = start.history.iter().map(|&at| &values.entries[at as usize]).peekable();
        let mut previous = None;
        while let Some(&HistoryEntry { action, address, stack, stream, size, .. }) = entries.next()
        {
            if !matches!(action, Action::Allocate | Action::OutOfMemory) {
                continue;
            }
            // A workspace for one operation has the previous request's stack, and is freed at once.
            let is_brief = previous.replace(stack) == Some(stack)
                && OTHER_WORKSPACES.contains(&size)
                && entries.peek().is_some_and(|next| next.address == address)
                && stack != 0
                && callers.may_multiply(stack);
            let is_workspace = is_brief || workspaces.is_kept(callers, stack, stream, size);
            later.push(callers.next(stack, is_workspace));
        }
        number_layers(&mut later, callers);
        Self { earlier, later }
    }
}

/// Sets `layer` in each run of successive requests from one place. If the run is periodic because
/// the model is called in a loop, a request's layer is its position in the period. Otherwise each
/// request gets a layer of its own, so that none seems to come again.
fn number_layers(requests: &mut [FileRequest], callers: &Callers) {
    let mut placed: Vec<_> = requests.iter_mut().filter(|it| !it.is_workspace).collect();
    let mut visits = FxHashMap::<u32, usize>::default();
    for run in placed.chunk_by(|a, b| a.place == b.place) {
        *visits.entry(run[0].place).or_default() += 1;
    }
    let mut serial = 0u32;
    for run in placed.chunk_by_mut(|a, b| a.place == b.place).filter(|run| run[0].place != 0) {
        let calls: Vec<_> = run.iter().rev().map(|request| request.call).collect();
        let is_of_calls = |&period: &usize| {
            // A stack of equal layers also repeats, within one call of its model. The sign of that
            // is a job that comes back to the model many times.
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

/// The shortest period of `items`, if it repeats often enough. The last eighth is ignored: the
/// items are in reverse order of time, and a first call does things that no later one does.
fn period(items: &[u32]) -> Option<usize> {
    let items = &items[..items.len() - items.len() / MIN_CALLS];
    // The Knuth-Morris-Pratt failure function: for each prefix, the length of the longest shorter
    // prefix that it ends with.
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
