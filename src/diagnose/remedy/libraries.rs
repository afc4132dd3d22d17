//! What is known about frameworks: which of their settings makes each edit.

use crate::diagnose::census::Optimizer;
use crate::track::Function;

/// An edit that frameworks have their own words for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Edit {
    /// The name of the batch size, and a clause to follow it.
    Batch,
    Accumulate,
    Checkpoint,
    FusedOptimizer,
    SmallerOptimizer,
    NarrowWeights,
    QuantisedWeights,
    TrainFewer,
    Offload,
    Attention,
    /// For logits that a backward pass needs, and for those that none does.
    Loss,
    Logits,
    Pieces,
    ShorterCache,
    CapInput,
    Gather,
    /// The whole fix for a block that the framework keeps replacing with a larger one.
    StopGrowth,
}

/// An edit, what marks the framework, and the edit in its words. The mark is a part of a file's path
/// on the stack, with a function's name after any colon, or else the package of the job's model.
/// The first row that applies is used.
const SETTINGS: &[(Edit, &str, &str)] = {
    use Edit::*;
    const TRAINER: &str = "/transformers/trainer.py";
    const EVALUATION: &str = "/transformers/trainer.py:evaluation_loop";
    const GENERATE: &str = "/transformers/generation/utils.py";
    const LIGHTNING: &str = "/trainer/trainer.py";
    const WITHOUT_MASK: &str = "Here sdpa stores a dense mask or its scores. Pass sequences that need no padding, or load the model in bfloat16 with attn_implementation=\"flash_attention_2\"";
    &[
        (Batch, EVALUATION, "per_device_eval_batch_size"),
        (Batch, GENERATE, "the number of prompts times num_beams"),
        (
            Batch,
            "/trl/trainer/dpo_trainer.py",
            "the model's batch, which is twice per_device_train_batch_size,",
        ),
        (Batch, TRAINER, "per_device_train_batch_size"),
        (Batch, "/ultralytics/", "batch="),
        (Batch, LIGHTNING, "the DataLoader's batch_size"),
        (Accumulate, TRAINER, "and raise gradient_accumulation_steps to match"),
        (Accumulate, "/ultralytics/", "or lower imgsz="),
        (Accumulate, LIGHTNING, "and raise accumulate_grad_batches to match"),
        (Checkpoint, TRAINER, "Set gradient_checkpointing=True in the training arguments"),
        (Checkpoint, "transformers", "Call gradient_checkpointing_enable() on the model"),
        (Checkpoint, "diffusers", "Call enable_gradient_checkpointing() on the model"),
        (Checkpoint, "timm", "Call set_grad_checkpointing() on the model"),
        (FusedOptimizer, TRAINER, "Set optim=\"adamw_torch_fused\" in the training arguments"),
        (
            SmallerOptimizer,
            TRAINER,
            "Set optim=\"adafactor\" or optim=\"adamw_bnb_8bit\" in the training arguments",
        ),
        (SmallerOptimizer, "/ultralytics/", "Pass optimizer=\"SGD\" to train()"),
        (
            NarrowWeights,
            "transformers",
            "Pass dtype=torch.bfloat16 to from_pretrained or from_config",
        ),
        (NarrowWeights, "diffusers", "Pass torch_dtype=torch.bfloat16 to from_pretrained"),
        (NarrowWeights, LIGHTNING, "Set precision=\"bf16-true\" in the Trainer"),
        (
            QuantisedWeights,
            "transformers",
            "Load the weights with quantization_config=BitsAndBytesConfig(load_in_4bit=True), or spread them with device_map=\"auto\"",
        ),
        (
            QuantisedWeights,
            "diffusers",
            "Call enable_sequential_cpu_offload() on the pipeline, or quantise them",
        ),
        (TrainFewer, "transformers", "train a LoRA adapter with peft"),
        (TrainFewer, "diffusers", "train a LoRA adapter with peft"),
        (
            Offload,
            "/diffusers/pipelines/",
            "Call enable_model_cpu_offload() on the pipeline in place of .to(\"cuda\")",
        ),
        (
            Offload,
            "/trl/trainer/dpo",
            "Set precompute_ref_log_probs=True, or train a peft adapter, which needs no reference model",
        ),
        (Attention, "/transformers/integrations/sdpa_attention.py", WITHOUT_MASK),
        (Attention, "/transformers/masking_utils.py:sdpa", WITHOUT_MASK),
        (
            Attention,
            "/transformers/",
            "Load the model with attn_implementation=\"sdpa\", and leave output_attentions off",
        ),
        (
            Attention,
            "/diffusers/",
            "Use the default AttnProcessor2_0, or call enable_attention_slicing()",
        ),
        (
            Attention,
            "/torch/nn/functional.py:multi_head_attention_forward",
            "Pass need_weights=False to MultiheadAttention",
        ),
        (
            Loss,
            TRAINER,
            "Set use_liger_kernel=True in the training arguments, or compute the loss on slices of the tokens",
        ),
        (Logits, EVALUATION, "Lower per_device_eval_batch_size, or set prediction_loss_only=True"),
        (
            Pieces,
            "/diffusers/models/autoencoders/",
            "Call enable_tiling() and enable_slicing() on the VAE",
        ),
        (
            Pieces,
            "/ultralytics/engine/predictor.py",
            "Pass fewer images to each call of predict(), or lower imgsz=",
        ),
        (
            Pieces,
            "/torchmetrics/",
            "Give the metric thresholds= or compute_on_cpu=True, or update it with smaller pieces",
        ),
        (
            ShorterCache,
            GENERATE,
            "Lower max_new_tokens, num_beams or the number of prompts, or pass cache_implementation=\"offloaded\" to generate()",
        ),
        (CapInput, "/trl/", "Lower max_length"),
        (CapInput, "/transformers/", "Tokenise with truncation=True and a max_length"),
        (CapInput, "/ultralytics/", "Lower imgsz=, or drop that sample"),
        (
            Gather,
            "/fsdp/",
            "Shard each block by itself, with fully_shard or an auto_wrap_policy, and keep reshard_after_forward on",
        ),
        (
            Gather,
            "/torch/nn/parallel/distributed.py",
            "Pass gradient_as_bucket_view=True to DistributedDataParallel",
        ),
        (StopGrowth, "/transformers/trainer_pt_utils.py:nested_concat", GATHERED),
        (StopGrowth, "/transformers/cache_utils.py:update", CACHED),
    ]
};

const GATHERED: &str = "Trainer keeps every batch's outputs on the card until evaluation ends. Set eval_accumulation_steps=1 in the training arguments, or pass preprocess_logits_for_metrics to keep less";
const CACHED: &str = "The key-value cache grows with each token. Lower max_new_tokens or the number of prompts, pass cache_implementation=\"offloaded\" to generate(), or start a new cache";

/// A part of the name of a class, or of `function:variable`, that a holder's path goes through, and
/// the whole fix. The first row that applies is used.
const OWNERS: &[(&str, &str)] = &[
    ("transformers.trainer_pt_utils.EvalLoopContainer", GATHERED),
    ("nested_concat:", GATHERED),
    ("torch_pad_and_concatenate:", GATHERED),
    (
        "torchmetrics.metric.Metric",
        "The metric stores every update. Call its reset() after each epoch, or create it with compute_on_cpu=True, or with thresholds= where it takes them",
    ),
    ("transformers.cache_utils.Cache", CACHED),
    (
        "_sample:scores",
        "Pass output_scores=False to generate(), which otherwise keeps them for every token",
    ),
    (
        "_sample:raw_logits",
        "Pass output_logits=False to generate(), which otherwise keeps them for every token",
    ),
    (
        "_sample:decoder_hidden_states",
        "Pass output_hidden_states=False to generate(), which otherwise keeps them for every token",
    ),
    (
        "_sample:decoder_attentions",
        "Pass output_attentions=False to generate(), which otherwise keeps them for every token",
    ),
    (
        "loops.prediction_loop._PredictionLoop",
        "Lightning keeps what predict_step returns. Return less, or pass return_predictions=False to predict() and write batches with a BasePredictionWriter",
    ),
    (
        "ultralytics.engine.results.Results",
        "Each result keeps its tensors. Pass stream=True to predict() and keep result.cpu(), or only what you need of it",
    ),
    (
        "IPython.core.displayhook.DisplayHook",
        "The notebook keeps the value of each cell. Run %reset -f out, and end such cells with a semicolon",
    ),
    (
        "torch.optim.lbfgs.LBFGS",
        "LBFGS keeps two copies of the parameters for each step of its history. Lower its history_size",
    ),
    (
        "torch.optim.optimizer.Optimizer",
        "The optimizer keeps state for every parameter that it has had. Create it once, or del it together with its model",
    ),
];

/// The fix for a holder that belongs to a library, as sentences with no final stop. `owners` has the
/// classes on the holder's path with their bases, and its first variable as `function:variable`.
pub fn advice_for_owner(owners: &[String]) -> Option<&'static str> {
    OWNERS.iter().find(|(mark, _)| owners.iter().any(|it| it.contains(mark))).map(|it| it.1)
}

/// The words for `edit` of the framework that `functions` pass through, or of `package`.
pub(super) fn setting<'a, I: Iterator<Item = &'a Function>>(
    edit: Edit,
    functions: impl Fn() -> I,
    package: &str,
) -> Option<&'static str> {
    let applies = |mark: &str| {
        let (file, name) = mark.split_once(':').unwrap_or((mark, ""));
        let folder = if file.starts_with('/') { file.into() } else { format!("/{file}/") };
        mark == package
            || functions()
                .any(|it| it.library && it.file.contains(&folder) && it.name.contains(name))
    };
    SETTINGS.iter().find(|it| it.0 == edit && applies(it.1)).map(|it| it.2)
}

/// How many tensors of a parameter's size the optimizer is sure to keep for each.
pub(super) fn states_per_parameter(optimizer: &Optimizer) -> u64 {
    match &*optimizer.class {
        "Adam" | "AdamW" | "Adamax" | "NAdam" | "RAdam" | "Adadelta" | "Rprop" => 2,
        "Adagrad" | "RMSprop" | "ASGD" | "Muon" => 1,
        "SGD" => optimizer.has_momentum.into(),
        _ => 0,
    }
}

/// Whether the optimizer takes `fused=True`.
pub(super) fn can_fuse(class: &str) -> bool {
    ["Adam", "AdamW", "SGD"].contains(&class)
}
