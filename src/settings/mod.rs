//! The allocator's settings, in the syntax of `PYTORCH_CUDA_ALLOC_CONF`.
#![forbid(unsafe_code)]

mod driver_choice;
mod environment;
mod rank;
mod rewriting;
mod run_name;
mod syntax;
mod values;

pub use driver_choice::{refuse_rocm, uses_cuda};
pub use environment::{
    INHERITED, SUBSTITUTE, VARIABLES, anchored, choose, for_library, other_backend,
};
pub use rank::{RankHints, ranks_on_host};
pub use rewriting::{Changes, environment, for_launch, set_aside, step_aside};
pub use run_name::{RUN, run_name};
pub use syntax::quote;

use crate::pool::Policy;
use crate::units::MIB;
use std::collections::BTreeSet;
use std::ffi::CStr;
use std::path::PathBuf;

/// The value of the `backend` key that selects vramscope.
pub const BACKEND: &str = "vramscope";

/// Keys that PyTorch does not know, and must not see.
const OWN_KEYS: [&str; 12] = [
    "backend",
    "call_itself",
    "report_dir",
    "driver",
    "host_capacity_mb",
    "holders",
    "metrics_file",
    "native_stacks",
    "rescue",
    "spill_limit_mb",
    "trace",
    "trace_limit_mb",
];
/// The default of `trace_limit_mb`, in bytes.
const TRACE_LIMIT: u64 = 100 * MIB;
/// PyTorch's keys that vramscope implements.
const POLICY_KEYS: [&str; 8] = [
    "expandable_segments",
    "throw_on_cudamalloc_oom",
    "max_split_size_mb",
    "max_non_split_rounding_mb",
    "large_segment_size_mb",
    "roundup_power2_divisions",
    "garbage_collection_threshold",
    "per_process_memory_fraction",
];
/// PyTorch's switches for which vramscope has only the behaviour of `False`.
const UNBUILT_FLAGS: [&str; 2] =
    ["release_lock_on_cudamalloc", "graph_capture_record_stream_reuse"];
/// These size the address range that PyTorch reserves for each stream. The heap has one for all.
const RANGE_KEYS: [&str; 2] =
    ["expandable_segments_reserve", "expandable_segments_reserve_by_class"];
/// These tune PyTorch's allocator of pinned host memory, which stays in place.
const PINNED_FLAGS: [&str; 3] =
    ["pinned_use_cuda_host_register", "pinned_use_background_threads", "pinned_free_catch_all"];
const PINNED_NUMBERS: [&str; 4] = [
    "pinned_num_register_threads",
    "pinned_reserve_segment_size_mb",
    "pinned_max_round_threshold_mb",
    "pinned_max_cached_size_mb",
];

static KEYS: [&[&str]; 6] =
    [&OWN_KEYS, &POLICY_KEYS, &UNBUILT_FLAGS, &RANGE_KEYS, &PINNED_FLAGS, &PINNED_NUMBERS];

/// Why the settings cannot be used, as a message for the user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SettingsError(pub String);

/// The value of the `driver` key, which says where memory comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DriverChoice {
    /// CUDA if there is a GPU, else the host.
    #[default]
    Auto,
    /// CUDA. It is an error if PyTorch is built without it, or no NVIDIA driver is installed.
    Cuda,
    /// The host's memory, for CPU tensors.
    Host,
}

/// The value of the `rescue` key, which says when a request that would fail is rescued.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RescueMode {
    /// Never.
    #[default]
    Off,
    /// In a job that has been running steadily.
    Steady,
    /// From the first request on.
    Always,
}

/// All the settings of a process, parsed and checked.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The folder under which each run gets its folder of reports.
    pub report_dir: PathBuf,
    /// The name that `torch.cuda.get_allocator_backend()` gives.
    pub backend_name: &'static CStr,
    /// Which driver was asked for.
    pub driver: DriverChoice,
    /// The bytes that the host driver may hand out. `None` means the machine's physical memory.
    pub host_capacity: Option<u64>,
    /// Whether a copy of the job is searched for what holds its memory.
    pub holders: bool,
    /// The Prometheus text file in which the metrics are kept, or a folder for it.
    pub metrics_file: Option<PathBuf>,
    /// Whether stacks have C++ frames as well as Python's.
    pub native_stacks: bool,
    /// When a request that would fail is rescued.
    pub rescue: RescueMode,
    /// The most bytes that the process may spill. `None` means a share of the host's free memory.
    pub spill_limit: Option<u64>,
    /// Whether each device's events are recorded in a trace file.
    pub trace: bool,
    /// The most bytes that a device's trace file may have.
    pub trace_limit: u64,
    /// The pool's placement rules.
    pub policy: Policy,
    /// The share of the card that the pool may reserve, from 0 to 1.
    pub memory_fraction: f64,
    /// PyTorch's own keys, each once, with their values spelt as PyTorch demands.
    pytorch: Vec<(String, String)>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            report_dir: "vramscope-reports".into(),
            backend_name: c"vramscope",
            driver: DriverChoice::Auto,
            host_capacity: None,
            holders: true,
            metrics_file: None,
            native_stacks: false,
            rescue: RescueMode::Off,
            spill_limit: None,
            trace: false,
            trace_limit: TRACE_LIMIT,
            policy: Policy::default(),
            memory_fraction: 1.0,
            pytorch: Vec::new(),
        }
    }
}

/// The backend that `text` asks for, in lower case.
pub fn backend(text: &str) -> Result<Option<String>, SettingsError> {
    let named = syntax::items(text)?.into_iter().rfind(|(key, _)| key == "backend");
    Ok(named.map(|(_, value)| value.to_lowercase()))
}

impl Settings {
    /// A copy of these settings, overridden by those in `text`.
    pub fn with(&self, text: &str) -> Result<Self, SettingsError> {
        let mut settings = self.clone();
        for (key, value) in syntax::items(text)? {
            let spelt = settings.set(&key, &value).map_err(|expected| {
                SettingsError(format!("`{key}:{value}` is not valid; {key} takes {expected}"))
            })?;
            let spelt = spelt.ok_or_else(|| unknown_key(&key))?;
            if !OWN_KEYS.contains(&key.as_str()) {
                settings.pytorch.retain(|(other, _)| *other != key);
                // It goes first, as PyTorch checks the other sizes against it while parsing.
                let at = if key == "large_segment_size_mb" { 0 } else { settings.pytorch.len() };
                settings.pytorch.insert(at, (key, spelt));
            }
        }
        settings.reconcile()?;
        Ok(settings)
    }

    /// As [`Self::with`], for a change made while the job runs. As in PyTorch, three keys go back
    /// to their defaults unless `text` names them again.
    pub fn changed_to(&self, text: &str) -> Result<Self, SettingsError> {
        let (mut settings, default) = (self.clone(), Policy::default());
        settings.policy.max_split_size = default.max_split_size;
        settings.policy.divisions = default.divisions;
        settings.policy.collection_threshold = default.collection_threshold;
        let reset =
            ["max_split_size_mb", "roundup_power2_divisions", "garbage_collection_threshold"];
        settings.pytorch.retain(|(key, _)| !reset.contains(&key.as_str()));
        settings.with(text)
    }

    /// Applies one item, and returns its value as PyTorch spells it, or `None` for an unknown key.
    /// An error says what kind of value was expected.
    fn set(&mut self, key: &str, value: &str) -> Result<Option<String>, String> {
        let policy = &mut self.policy;
        match key {
            "backend" if value.eq_ignore_ascii_case(BACKEND) => {}
            "backend" => {
                return Err("only vramscope here, with a comma before the next setting".into());
            }
            "call_itself" => {
                self.backend_name = match value.to_lowercase().as_str() {
                    BACKEND => c"vramscope",
                    "native" => c"native",
                    _ => return Err("vramscope or native".into()),
                }
            }
            "report_dir" => self.report_dir = values::folder(value)?,
            "driver" => {
                self.driver = match value.to_lowercase().as_str() {
                    "auto" => DriverChoice::Auto,
                    "cuda" => DriverChoice::Cuda,
                    "host" => DriverChoice::Host,
                    _ => return Err("auto, cuda or host".into()),
                }
            }
            "host_capacity_mb" => self.host_capacity = Some(values::mebibytes(value, 2)?),
            "holders" => self.holders = values::flag(value)?,
            "metrics_file" => self.metrics_file = values::optional_file(value)?,
            "native_stacks" => self.native_stacks = values::flag(value)?,
            "rescue" => {
                self.rescue = match value.to_lowercase().as_str() {
                    "false" => RescueMode::Off,
                    "true" => RescueMode::Steady,
                    "always" => RescueMode::Always,
                    _ => return Err("True, False or always".into()),
                }
            }
            "spill_limit_mb" => self.spill_limit = Some(values::mebibytes(value, 0)?),
            "trace" => self.trace = values::flag(value)?,
            "trace_limit_mb" => self.trace_limit = values::mebibytes(value, 1)?,
            "max_split_size_mb" => policy.max_split_size = values::mebibytes(value, 0)?,
            "max_non_split_rounding_mb" => {
                policy.max_non_split_rounding = values::mebibytes(value, 0)?
            }
            "large_segment_size_mb" => {
                policy.large_segment = values::mebibytes(value, 11)?.min(1 << 50)
            }
            "roundup_power2_divisions" => policy.divisions = values::divisions(value)?,
            "garbage_collection_threshold" => {
                policy.collection_threshold = values::fraction(value, false)?
            }
            "per_process_memory_fraction" => self.memory_fraction = values::fraction(value, true)?,
            _ if PINNED_NUMBERS.contains(&key) => _ = values::whole(value)?,
            _ if RANGE_KEYS.contains(&key) => {}
            "expandable_segments" => {
                policy.paged = values::flag(value)?;
                return values::pytorch_flag(value).map(Some);
            }
            "throw_on_cudamalloc_oom" => {
                policy.reject_above = values::flag(value)?.then_some(1.0);
                return values::pytorch_flag(value).map(Some);
            }
            _ if PINNED_FLAGS.contains(&key) || UNBUILT_FLAGS.contains(&key) => {
                return values::pytorch_flag(value).map(Some);
            }
            _ => return Ok(None),
        }
        Ok(Some(value.split_whitespace().collect()))
    }

    /// Derives the settings that depend on others, and checks the sizes against the large segment.
    fn reconcile(&mut self) -> Result<(), SettingsError> {
        self.policy.reject_above = self.policy.reject_above.and(Some(self.memory_fraction));
        if !self.pytorch.iter().any(|(key, _)| key == "max_non_split_rounding_mb") {
            self.policy.max_non_split_rounding = self.policy.large_segment;
        }
        let Policy { max_split_size, max_non_split_rounding, large_segment, .. } = self.policy;
        for (key, bytes) in [
            ("max_split_size_mb", max_split_size),
            ("max_non_split_rounding_mb", max_non_split_rounding),
        ] {
            if bytes < large_segment {
                let (given, least) = (bytes / MIB, large_segment / MIB);
                return Err(SettingsError(format!(
                    "`{key}:{given}` is too small; it must be at least {least}, the size of a large segment"
                )));
            }
        }
        Ok(())
    }

    /// The settings that PyTorch may see, as `key:value` text.
    pub fn for_pytorch(&self) -> String {
        let items: Vec<_> =
            self.pytorch.iter().map(|(key, value)| format!("{key}:{value}")).collect();
        items.join(",")
    }

    /// The settings that only vramscope knows, as text for child processes. With
    /// [`Self::for_pytorch`] on top, it gives these settings again.
    pub fn for_children(&self) -> String {
        let driver = format!("{:?}", self.driver).to_lowercase();
        let folder = quote(&self.report_dir.to_string_lossy());
        let items = [
            Some(format!("backend:{BACKEND},driver:{driver},report_dir:{folder}")),
            self.host_capacity.map(|bytes| format!("host_capacity_mb:{}", bytes / MIB)),
            (self.backend_name == c"native").then(|| "call_itself:native".into()),
            (!self.holders).then(|| "holders:False".into()),
            (self.metrics_file.as_ref())
                .map(|path| format!("metrics_file:{}", quote(&path.to_string_lossy()))),
            self.native_stacks.then(|| "native_stacks:True".into()),
            (self.rescue == RescueMode::Steady).then(|| "rescue:True".into()),
            (self.rescue == RescueMode::Always).then(|| "rescue:always".into()),
            self.spill_limit.map(|bytes| format!("spill_limit_mb:{}", bytes / MIB)),
            self.trace.then(|| "trace:True".into()),
            (self.trace_limit != TRACE_LIMIT)
                .then(|| format!("trace_limit_mb:{}", self.trace_limit / MIB)),
        ];
        items.into_iter().flatten().collect::<Vec<_>>().join(",")
    }

    /// What the user should know about settings that are accepted and have no effect.
    pub fn notices(&self) -> Vec<String> {
        let is_idle = self.spill_limit.is_some() && self.rescue == RescueMode::Off;
        (self.pytorch.iter())
            .filter(|(key, value)| UNBUILT_FLAGS.contains(&key.as_str()) && value == "True")
            .map(|(key, _)| {
                format!("{key}:True is not built yet, so this job runs as with {key}:False.")
            })
            .chain(is_idle.then(|| "spill_limit_mb has no effect without rescue:True.".into()))
            .collect()
    }
}

/// The error for an unknown key. It suggests the nearest key by Levenshtein distance, if one is
/// close.
fn unknown_key(key: &str) -> SettingsError {
    let known: BTreeSet<&str> = KEYS.iter().flat_map(|keys| keys.iter().copied()).collect();
    let distances = known.iter().map(|other| (strsim::levenshtein(key, other), other));
    SettingsError(match distances.min().filter(|(distance, other)| 3 * distance <= other.len()) {
        Some((_, nearest)) => format!("`{key}` is not a setting; did you mean `{nearest}`?"),
        None => format!(
            "`{key}` is not a setting; the settings are {}",
            Vec::from_iter(known).join(", ")
        ),
    })
}
