//! The tensor that a model is called with, which tells the batch size.

use super::SiteId;
use rustc_hash::FxHashMap;

/// How many dimensions are kept. The rest are left out.
const MAX_DIMENSIONS: usize = 8;
/// How many allocations of one step may look for an input. A model that takes a list or a
/// dictionary shows a tensor only when it calls its first layer.
const MAX_LOOKS: u32 = 256;
/// How many calls of a model have their largest input remembered.
const MAX_CALLS: usize = 1024;

/// The shape and the size of a model's first tensor argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Input {
    dimensions: [u64; MAX_DIMENSIONS],
    rank: usize,
    bytes: u64,
}

impl Input {
    /// An input whose elements have `item_size` bytes. `None` for a scalar or an empty tensor.
    pub fn new(shape: &[u64], item_size: u64) -> Option<Self> {
        let bytes = shape.iter().try_fold(item_size, |bytes, &it| bytes.checked_mul(it))?;
        let (mut dimensions, rank) = ([0; MAX_DIMENSIONS], shape.len().min(MAX_DIMENSIONS));
        dimensions[..rank].copy_from_slice(&shape[..rank]);
        (rank > 0 && bytes > 0).then_some(Self { dimensions, rank, bytes })
    }

    /// Its dimensions.
    pub fn shape(&self) -> &[u64] {
        &self.dimensions[..self.rank]
    }

    /// Its first dimension, which is taken for the batch size.
    pub fn batch(&self) -> u64 {
        self.dimensions[0]
    }

    /// The bytes of its elements.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

/// The first call of a model in one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ModelCall {
    /// The site that allocated first in it. Steps of one loop have the same.
    pub site: SiteId,
    pub input: Input,
}

/// The input with which one loop's steps have finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fitted {
    pub largest: Input,
    pub steps: u64,
}

/// The input of the open step, and those of earlier steps.
#[derive(Default)]
pub(crate) struct Inputs {
    open: Option<ModelCall>,
    latest: Option<Input>,
    /// The input of the latest model to need new memory in the open step. It need not be the first.
    pub at_miss: Option<Input>,
    looks: u32,
    fitted: FxHashMap<SiteId, Fitted>,
}

impl Inputs {
    /// Whether an allocation in a model should call [`Self::look`].
    #[inline]
    pub(super) fn is_looking(&self) -> bool {
        self.looks < MAX_LOOKS
    }

    /// Notes what `read` shows of the model's input at an allocation from `site`. After the first
    /// few of a step, most allocations are let pass.
    pub(super) fn look(&mut self, site: SiteId, read: impl FnOnce() -> Option<Input>) {
        let input = (self.looks < 4 || self.looks.is_multiple_of(16)).then(read).flatten();
        self.looks = if input.is_some() { MAX_LOOKS } else { self.looks + 1 };
        self.open = input.map(|input| ModelCall { site, input }).or(self.open);
    }

    /// Has the next call of a model replace the open step's input, as after an error.
    pub(super) fn look_again(&mut self) {
        self.looks = 0;
    }

    /// Ends the open step, and returns its call. `is_whole` says that no error cut it short.
    pub(super) fn end_step(&mut self, is_whole: bool) -> Option<ModelCall> {
        (self.looks, self.at_miss) = (0, None);
        self.latest = self.open.map(|call| call.input);
        let call = self.open.take()?;
        if is_whole && (self.fitted.len() < MAX_CALLS || self.fitted.contains_key(&call.site)) {
            let known =
                self.fitted.entry(call.site).or_insert(Fitted { largest: call.input, steps: 0 });
            known.steps += 1;
            known.largest = std::cmp::max_by_key(call.input, known.largest, Input::bytes);
        }
        Some(call)
    }

    /// The open step's first call of a model, if its input could be read.
    pub fn open(&self) -> Option<ModelCall> {
        self.open
    }

    /// The input of the latest step to end.
    pub fn latest(&self) -> Option<Input> {
        self.latest
    }

    /// What earlier steps that began with a call at `site` were given.
    pub fn fitted(&self, site: SiteId) -> Option<Fitted> {
        self.fitted.get(&site).copied()
    }
}
