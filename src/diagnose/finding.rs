//! The words of a diagnosis. Their serialised form is part of the report format.

use super::stack::Stack;
use crate::track::{Amount, Holding, Ledger, Outlier, SiteId, Tracker, Work};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    #[default]
    Healthy,
    Leak,
    Garbage,
    Spike,
    Capacity,
    Fragmentation,
    StreamCache,
    Pending,
    Outside,
}

impl Verdict {
    /// Every verdict but [`Self::Healthy`].
    pub const PROBLEMS: &[Self] = {
        use Verdict::*;
        &[Leak, Garbage, Spike, Capacity, Fragmentation, StreamCache, Pending, Outside]
    };

    pub fn title(self) -> &'static str {
        match self {
            Self::Healthy => "HEALTHY",
            Self::Leak => "LEAK",
            Self::Garbage => "GARBAGE",
            Self::Spike => "SPIKE",
            Self::Capacity => "CAPACITY",
            Self::Fragmentation => "FRAGMENTATION",
            Self::StreamCache => "STREAM CACHE",
            Self::Pending => "PENDING",
            Self::Outside => "OUTSIDE",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Blocks that outlive steps and do no harm.
    #[default]
    Survivor,
    #[serde(untagged)]
    Problem(Verdict),
}

/// What a site's blocks are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Parameters,
    OptimizerState,
    Gradients,
    Workspace,
    #[default]
    #[serde(other)]
    Other,
}

impl Purpose {
    pub fn of(site: SiteId, tracker: &Tracker) -> Self {
        match tracker.stacks().work(site) {
            _ if tracker.stacks().is_workspace(site) => Self::Workspace,
            Work::Parameters => Self::Parameters,
            Work::Optimizer => Self::OptimizerState,
            Work::Backward => Self::Gradients,
            Work::Plain | Work::Loader | Work::Model => Self::Other,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Parameters => "parameters",
            Self::OptimizerState => "optimizer state",
            Self::Gradients => "gradients",
            Self::Workspace => "workspaces",
            Self::Other => "other tensors",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HolderKind {
    Python,
    Traceback,
    Cycle,
    Autograd,
    #[serde(other)]
    Unknown,
}

/// What keeps a site's blocks alive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub kind: HolderKind,
    pub path: String,
    /// The fix for this kind of holder, which becomes the finding's advice.
    #[serde(skip)]
    pub advice: String,
}

impl Holder {
    /// Whether the search found out anything.
    pub fn is_known(&self) -> bool {
        self.kind != HolderKind::Unknown
    }
}

pub type Holders = rustc_hash::FxHashMap<SiteId, Holder>;

/// A site's part in a finding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub bytes: u64,
    pub blocks: u64,
    pub stack: Stack,
    #[serde(skip)]
    pub site: SiteId,
}

impl Share {
    pub fn new(site: SiteId, Amount { bytes, blocks }: Amount, tracker: &Tracker) -> Self {
        Self { bytes, blocks, stack: Stack::of(site, tracker), site }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Age {
    /// How many step ends the blocks have lived through, on average.
    pub mean_steps: f64,
    pub blocks_from_earlier_steps: u64,
    pub blocks_from_earlier_epochs: u64,
}

impl Age {
    pub(super) fn of(holding: &Holding, ledger: &Ledger) -> Self {
        Self {
            mean_steps: ledger.mean_age(holding),
            blocks_from_earlier_steps: holding.all.blocks - holding.this_step.blocks,
            blocks_from_earlier_epochs: holding.all.blocks - holding.this_epoch.blocks,
        }
    }

    /// Of several sets of blocks, each with its count.
    pub(super) fn merge(parts: impl Iterator<Item = (Self, u64)> + Clone) -> Self {
        let blocks: u64 = parts.clone().map(|(_, blocks)| blocks).sum();
        Self {
            mean_steps: parts
                .clone()
                .map(|(age, blocks)| age.mean_steps * blocks as f64)
                .sum::<f64>()
                / blocks.max(1) as f64,
            blocks_from_earlier_steps: parts
                .clone()
                .map(|(age, _)| age.blocks_from_earlier_steps)
                .sum(),
            blocks_from_earlier_epochs: parts.map(|(age, _)| age.blocks_from_earlier_epochs).sum(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Growth {
    pub since_step: u64,
    /// How much has been added since then.
    pub bytes: u64,
    pub blocks_per_step: f64,
    /// For growth that comes at intervals: the mean number of steps between rises.
    pub every_steps: Option<f64>,
    pub steps_until_full: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: Kind,
    pub summary: String,
    pub bytes: u64,
    pub blocks: u64,
    pub bytes_per_step: Option<f64>,
    /// That of the first of `sites`.
    pub stack: Stack,
    pub holder: Option<Holder>,
    pub advice: String,
    pub purpose: Purpose,
    pub age: Option<Age>,
    pub growth: Option<Growth>,
    pub outlier: Option<Outlier>,
    /// The sites concerned, largest first.
    pub sites: Vec<Share>,
}

impl Finding {
    const MAX_SITES: usize = 12;

    /// A finding about these sites, with nothing said yet.
    pub(super) fn about(kind: Kind, mut sites: Vec<(SiteId, Amount)>, tracker: &Tracker) -> Self {
        sites.sort_by_key(|&(site, amount)| (std::cmp::Reverse(amount.bytes), site));
        let shares = sites.iter().take(Self::MAX_SITES);
        let shares: Vec<_> =
            shares.map(|&(site, amount)| Share::new(site, amount, tracker)).collect();
        Self {
            kind,
            bytes: sites.iter().map(|(_, amount)| amount.bytes).sum(),
            blocks: sites.iter().map(|(_, amount)| amount.blocks).sum(),
            stack: shares.first().map(|share| share.stack.clone()).unwrap_or_default(),
            purpose: sites.first().map_or(Purpose::Other, |top| Purpose::of(top.0, tracker)),
            sites: shares,
            ..Self::default()
        }
    }

    pub fn verdict(&self) -> Verdict {
        match self.kind {
            Kind::Survivor => Verdict::Healthy,
            Kind::Problem(verdict) => verdict,
        }
    }
}
