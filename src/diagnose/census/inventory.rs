//! What a copy of the job found when it matched the live blocks with Python's objects.
//!
//! These are observations, which `python/vramscope/_census` makes. What follows from them is decided
//! in `roles.rs` and in the remedies.

use super::TensorRole;
use serde::Deserialize;

/// The observations of one copy about one device.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Inventory {
    pub(crate) groups: Vec<Group>,
    /// The largest tensors, and the largest of each large site.
    pub(crate) tensors: Vec<SeenTensor>,
    pub(crate) keepers: Vec<Keeper>,
    /// The outermost modules, largest first.
    pub(crate) models: Vec<Model>,
    pub(crate) optimizers: Vec<Optimizer>,
    /// Which of `backward`, `step`, `zero_grad` and `train` the running code has yet to call, in the
    /// order of its text. `torch.autograd.grad` counts as `backward`.
    pub(crate) ahead: Vec<String>,
    /// The tensors that the user's innermost running line names.
    pub(crate) operands: Vec<Operand>,
    /// The last dimension of the result that a running linear layer has asked for, or 0.
    pub(crate) layer_width: u64,
    /// The indices of the latest batch of the data loader that is being read.
    pub(crate) samples: Vec<u64>,
    /// The module of the largest parameter that a graph leads to and that no optimizer has.
    pub(crate) untrained: Option<String>,
    /// Whether a backward pass is running.
    pub(crate) in_backward: bool,
    /// Whether the request came from a thread other than the main one.
    pub(crate) in_thread: bool,
}

impl Inventory {
    /// Whether the running code will call `first`, and before any call of `second`.
    pub(crate) fn comes_before(&self, first: &str, second: &str) -> bool {
        self.ahead.iter().find(|it| *it == first || *it == second).is_some_and(|it| it == first)
    }

    /// The outermost module that is being called or moved.
    pub(crate) fn running_model(&self) -> Option<&Model> {
        self.models.iter().find(|model| model.is_running)
    }
}

/// The blocks of one site that are alike in all that was observed.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Group {
    pub site: u32,
    pub bytes: u64,
    /// Their role, if a module, an optimizer, a graph or a name shows it.
    pub role: Option<TensorRole>,
    pub module: Option<String>,
    /// Whether they are from an earlier step, or are data of which the model is given a small
    /// slice.
    pub is_old: bool,
    /// Whether a tensor was found on them.
    pub is_seen: bool,
    /// Whether one of the user's variables has them, directly or in a container.
    pub is_named: bool,
    /// Whether they belong to work that is under way, or to a model that a variable has. A search
    /// for their holder would then add nothing.
    pub is_in_use: bool,
    /// Whether they are parameters that an optimizer updates.
    pub is_trained: bool,
    /// Whether they serve only the gradients of parameters that no optimizer updates.
    pub is_unowned: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct SeenTensor {
    /// An index into the groups.
    pub group: usize,
    pub bytes: u64,
    pub shape: Vec<u64>,
    pub dtype: String,
    pub name: Option<String>,
}

/// What sort of thing a [`Keeper`] is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum KeeperKind {
    /// Variables that the running code does not read again.
    #[default]
    Variables,
    /// A notebook's variables that the running cell does not read. A later cell may.
    CellVariables,
    /// The frames of the exception that is being handled.
    Handler,
    /// The frames of the last exception that reached an interactive shell.
    Shell,
    /// The frames of any other exception that has been kept.
    Exception,
}

/// Something that the job is done with, and the blocks that would be freed if it went.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Keeper {
    pub kind: KeeperKind,
    /// The variables, all of which must go. For an exception, those that hold it.
    pub names: Vec<String>,
    /// Where they are, as in `local to train (job.py:12)`.
    pub place: String,
    /// Whether the running code assigns the first of them again.
    pub is_reassigned: bool,
    /// Whether most of the bytes are kept through an autograd graph.
    pub through_graph: bool,
    /// Whether a reference cycle would keep the blocks until the next collection.
    pub in_cycle: bool,
    /// Each site, with the bytes and the number of its blocks.
    pub sites: Vec<(u32, u64, u64)>,
}

/// A module that is no other's child.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Model {
    /// Its variable, or else its class.
    pub name: String,
    /// The package that defines the most of it outside PyTorch, such as `transformers`.
    pub library: String,
    /// The site of its largest parameter, and whether all are from earlier steps.
    pub site: Option<u32>,
    pub is_old: bool,
    /// The bytes of its parameters on this device, and wherever they are.
    pub bytes: u64,
    pub bytes_anywhere: u64,
    /// The type of most of those bytes.
    pub dtype: String,
    pub is_running: bool,
    pub is_training: bool,
    /// Whether it has layers with `gradient_checkpointing` set that are in training mode, and any
    /// that are not.
    pub checkpoints: bool,
    pub checkpoints_in_vain: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Optimizer {
    pub class: String,
    /// Its variable, if it has one.
    pub name: Option<String>,
    pub fused: Option<bool>,
    pub foreach: Option<bool>,
    pub has_momentum: bool,
    /// The bytes on this device of its parameters that need gradients, of their gradients and of
    /// its state.
    pub parameters: u64,
    pub gradients: u64,
    pub state: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Operand {
    pub name: String,
    pub shape: Vec<u64>,
}
