//! What a site's stack alone says about its blocks. It is worked out once, when the site is new.

use super::landmarks::Landmarks;
use super::position::Work;
use super::roles::{Function, Role};
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;

/// What the library code at the top of a stack deals in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Topic {
    /// Loading, sharding or quantising a model's weights.
    Weights,
    /// Reading tensors from a file, for whatever use.
    Checkpoint,
    /// Buckets of gradients, and gathered parameters.
    Communication,
    KvCache,
    /// An optimizer's arithmetic, as opposed to setting up its state.
    Update,
    /// A loss or a softmax over all classes.
    Logits,
    /// Attention that stores its scores.
    Attention,
}

/// A part of a file's path and a part of a function's name, for each topic. The first match counts.
const TOPICS: &[(&str, &str, Topic)] = {
    use Topic::*;
    &[
        ("/fsdp/", "_init_sharded_param", Weights),
        ("/fsdp/", "_move_states_to_device", Weights),
        ("/fsdp/_flat_param.py", "flatten_tensors", Weights),
        ("/fsdp/_flat_param.py", "_get_shard", Weights),
        ("/fsdp/", "", Communication),
        ("/torch/nn/parallel/", "", Communication),
        ("/torch/distributed/algorithms/", "", Communication),
        ("/torch/distributed/distributed_c10d.py", "", Communication),
        ("/torch/distributed/_functional_collectives.py", "", Communication),
        ("/transformers/cache_utils.py", "", KvCache),
        ("/transformers/core_model_loading.py", "", Weights),
        ("/modeling_utils.py", "from_pretrained", Weights),
        ("/accelerate/utils/modeling.py", "", Weights),
        ("/bitsandbytes/nn/", "_quantize", Weights),
        ("/torch/serialization.py", "", Checkpoint),
        ("/safetensors/", "", Checkpoint),
        ("/torch/optim/", "_tensor_", Update),
        ("/transformers/loss/", "", Logits),
        ("", "cross_entropy", Logits),
        ("", "log_softmax", Logits),
        ("", "logsumexp", Logits),
        ("", "kl_div", Logits),
        ("", "eager_attention", Attention),
        ("/torch/nn/functional.py", "multi_head_attention", Attention),
    ]
};

/// Hashes of a stack's [`Landmarks`]. Sites are added up where they agree in one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LineKeys {
    /// Of its own line.
    pub own: u64,
    /// Of the user's line, or else of its own.
    pub users: u64,
    /// Of all of them, and so of the library's line too.
    pub layer: u64,
}

impl LineKeys {
    fn of(lines: &[(&Function, u32, u32)]) -> Self {
        let Landmarks { own, users, layer, framework } =
            Landmarks::of(lines.iter().map(|&(function, _, line)| (function, line).into()));
        let [own, users, layer, framework] = [own, users.or(own), layer, framework]
            .map(|at| FxBuildHasher.hash_one(at.map(|at| (lines[at].1, lines[at].2))));
        Self { own, users, layer: FxBuildHasher.hash_one((own, users, layer, framework)) }
    }
}

/// The facts of one site.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Traits {
    /// As [`Work::of`], except that a backward pass or an optimizer within a model counts as such.
    pub work: Work,
    /// As [`Work::of`].
    pub outer_work: Work,
    pub topic: Option<Topic>,
    /// Whether a model is being called again in a backward pass, as checkpointing does.
    pub is_recomputed: bool,
    /// Whether the innermost call of a module is one of PyTorch's own layers.
    pub is_layer: bool,
    /// The function's number and the line of the user's innermost frame. Sites that agree in it are
    /// one line to the user.
    pub own_line: Option<(u32, u32)>,
    pub keys: LineKeys,
    /// The innermost module that was running when the site was new, or 0.
    pub module: u64,
}

impl Default for Traits {
    fn default() -> Self {
        Self::of(&[], 0)
    }
}

impl Traits {
    /// `lines` has each frame's function, that function's number and the line, innermost first.
    pub(super) fn of(lines: &[(&Function, u32, u32)], module: u64) -> Self {
        let roles = Vec::from_iter(lines.iter().rev().map(|(function, ..)| function.role));
        let last = |role| roles.iter().rposition(|&it| it == role);
        let outer_work = Work::of(&roles).0;
        let work = match outer_work {
            Work::Model if last(Role::Backward).is_some() => Work::Backward,
            Work::Model if last(Role::Optimizer) > last(Role::Model) => Work::Optimizer,
            work => work,
        };
        // Wrappers such as DDP lie around the whole model, so only the innermost module is read.
        let near = || lines.iter().map(|it| it.0).take_while(|it| it.role != Role::Model);
        let topic = |function: &Function| {
            let matches = |(file, name, _): &&(&str, &str, _)| {
                function.name.contains(name) && function.file.contains(file)
            };
            TOPICS.iter().find(matches).map(|it| it.2)
        };
        Self {
            work,
            outer_work,
            keys: LineKeys::of(lines),
            // What is read from a file for a model is that model's weights.
            topic: near().filter_map(topic).min_by_key(|&it| it != Topic::Weights),
            is_recomputed: work == Work::Backward && last(Role::Model) > last(Role::Backward),
            is_layer: near().last().is_some_and(|it| it.file.contains("/torch/nn/modules/")),
            own_line: lines.iter().find(|it| !it.0.library).map(|&(_, id, line)| (id, line)),
            module,
        }
    }
}
