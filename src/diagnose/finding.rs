//! Verdicts, findings and their parts. Their serialised form is part of the report format.

use super::remedy::Remedy;
use super::stack::Stack;
use super::sums::{self, Room};
use crate::track::{Amount, Holding, Ledger, Outlier, SiteId, Tracker, Work};
use serde::{Deserialize, Serialize};

/// The kind of problem that a job has, if any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// No problem was found.
    #[default]
    Healthy,
    /// A site's live bytes keep rising.
    Leak,
    /// The memory is unreachable, and only waits for Python's cycle collector.
    Garbage,
    /// A block was far larger than its site's usual size.
    Spike,
    /// The live bytes and the request do not fit on the card, and no other cause explains it.
    Capacity,
    /// Free cached bytes would have covered the request, had they been in one piece.
    Fragmentation,
    /// Much of the card is idle cache that only other streams may use.
    StreamCache,
    /// Freed blocks wait for other streams, because of `record_stream`.
    Pending,
    /// Memory that this allocator does not own fills the card.
    Outside,
}

impl Verdict {
    /// Every verdict but [`Self::Healthy`].
    pub const PROBLEMS: &[Self] = {
        use Verdict::*;
        &[Leak, Garbage, Spike, Capacity, Fragmentation, StreamCache, Pending, Outside]
    };

    /// The verdict in capitals, as headlines and error messages show it.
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

/// What a finding is about: a problem, or harmless survivors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Blocks that outlive steps and do no harm.
    #[default]
    Survivor,
    /// A problem, which is serialised as its verdict alone.
    #[serde(untagged)]
    Problem(Verdict),
}

/// What a site's blocks are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// A model's parameters.
    Parameters,
    /// What an optimizer allocates.
    OptimizerState,
    /// What a backward pass allocates.
    Gradients,
    /// Scratch space that a maths library such as cuBLAS keeps.
    Workspace,
    /// Anything else, including a purpose that only a newer release knows.
    #[default]
    #[serde(other)]
    Other,
}

impl Purpose {
    /// Infers the purpose from the work that the site's stack is doing.
    pub fn of(site: SiteId, tracker: &Tracker) -> Self {
        match tracker.stacks().work(site) {
            _ if tracker.stacks().is_workspace(site) => Self::Workspace,
            Work::Parameters => Self::Parameters,
            Work::Optimizer => Self::OptimizerState,
            Work::Backward => Self::Gradients,
            Work::Plain | Work::Loader | Work::Model => Self::Other,
        }
    }

    /// The purpose as a noun phrase, for sentences such as "2.0 MiB of gradients".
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

/// The sort of thing that keeps a site's blocks alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HolderKind {
    /// A Python variable, attribute or container.
    Python,
    /// The frames of a stored exception.
    Traceback,
    /// An unreachable reference cycle that awaits the collector.
    Cycle,
    /// An autograd graph, or a cycle inside autograd that has no Python owner.
    Autograd,
    /// The search found no holder, or only a newer release knows this kind.
    #[serde(other)]
    Unknown,
}

/// What keeps a site's blocks alive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    /// The sort of holder.
    pub kind: HolderKind,
    /// The variables and functions that lead to the blocks, in words.
    pub path: String,
    /// The fix for this kind of holder, which becomes the finding's advice.
    #[serde(skip)]
    pub advice: String,
}

impl Holder {
    /// The holder of blocks that could not be searched for. `why` is a clause.
    pub fn unknown(why: &str) -> Self {
        let advice = "follow the tensor from the line that allocated it".into();
        Self { kind: HolderKind::Unknown, path: format!("something unknown, since {why}"), advice }
    }

    /// The holder of blocks that only the garbage collector was seen to free.
    pub(crate) fn of_collected() -> Self {
        Self {
            kind: HolderKind::Cycle,
            path: "a reference cycle, since only the collector frees these blocks".into(),
            advice: "break the cycle (del, or weakref), or call gc.collect() every few steps"
                .into(),
        }
    }

    /// Where `path` has a count, as in `a list of 212 tensors`, the range of ` of 212 tensors` and of
    /// any step that follows.
    fn count(path: &str) -> Option<std::ops::Range<usize>> {
        let is_count = |&(at, of): &(usize, &str)| {
            path[at + of.len()..].starts_with(|it: char| it.is_ascii_digit())
        };
        let (start, _) = path.match_indices(" of ").find(is_count)?;
        Some(start..path[start..].find(", ").map_or(path.len(), |end| start + end))
    }

    /// Makes a holder's `path` say in which step its items were counted, if it may have more later.
    pub fn counted_in(mut path: String, step: Option<u64>) -> String {
        if let Some((count, step)) = Self::count(&path).zip(step) {
            path.insert_str(count.end, &format!(" in step {}", crate::units::grouped(step)));
        }
        path
    }

    /// Whether the two are one object, even if they were counted at different times.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|it| {
            let count = Self::count(&it.path).unwrap_or(it.path.len()..it.path.len());
            (it.kind, &it.path[..count.start], &it.path[count.end..])
        });
        ours == theirs
    }

    /// Whether it is a global variable itself, and no attribute of one.
    pub(crate) fn is_a_global(&self) -> bool {
        let (name, rest) = self.path.split_once(',').unwrap_or_default();
        self.kind == HolderKind::Python && !name.contains('.') && rest.contains(" global in ")
    }

    /// Whether the search found out anything.
    pub fn is_known(&self) -> bool {
        self.kind != HolderKind::Unknown
    }
}

/// The holder of each site that has been searched.
pub type Holders = rustc_hash::FxHashMap<SiteId, Holder>;

/// A site's part in a finding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    /// The bytes that the finding attributes to the site.
    pub bytes: u64,
    /// How many of the site's blocks are concerned.
    pub blocks: u64,
    /// The site's call stack.
    pub stack: Stack,
    /// The tracker's id for the site. A stored report does not have it.
    #[serde(skip)]
    pub site: SiteId,
}

impl Share {
    /// A share of the given amount, with the site's stack looked up in `tracker`.
    pub fn new(site: SiteId, Amount { bytes, blocks }: Amount, tracker: &Tracker) -> Self {
        Self { bytes, blocks, stack: Stack::of(site, tracker), site }
    }
}

/// How long a set of live blocks has lived.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Age {
    /// How many step ends the blocks have lived through, on average.
    pub mean_steps: f64,
    /// How many were allocated before the latest step.
    pub blocks_from_earlier_steps: u64,
    /// How many were allocated before the latest epoch.
    pub blocks_from_earlier_epochs: u64,
}

impl Age {
    /// The age of one site's blocks.
    pub(super) fn of(holding: &Holding, ledger: &Ledger) -> Self {
        Self {
            mean_steps: ledger.mean_age(holding),
            blocks_from_earlier_steps: holding.all.blocks - holding.this_step.blocks,
            blocks_from_earlier_epochs: holding.all.blocks - holding.this_epoch.blocks,
        }
    }

    /// Combines the ages of several sets of blocks. Each comes with its number of blocks, which
    /// weights the mean.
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

/// How a leak has grown, and when it will fill the card.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Growth {
    /// The step at whose end the growth began.
    pub since_step: u64,
    /// How many bytes have been added since then.
    pub bytes: u64,
    /// The mean number of blocks gained in a step.
    pub blocks_per_step: f64,
    /// For growth that comes at intervals: the mean number of steps between rises.
    pub every_steps: Option<f64>,
    /// A forecast from the rate of all the device's leaks together. `None` if the card's room is
    /// not known, or the card has already filled.
    pub steps_until_full: Option<u64>,
}

/// One thing that a report has to say: what is wrong, where, and how to fix it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// The problem's verdict, or that the blocks are harmless survivors.
    pub kind: Kind,
    /// The evidence, in a sentence or two.
    pub summary: String,
    /// The bytes concerned. For fragmentation, these are the gaps that the blocks pin. For a spike
    /// or lack of capacity, they include the refused request.
    pub bytes: u64,
    /// The number of blocks concerned, including those of sites that `sites` leaves out.
    pub blocks: u64,
    /// A leak's rate, over the steps of the kind in which it grows. Other findings have none.
    pub bytes_per_step: Option<f64>,
    /// The stack of the first of `sites`. For an error with no such site, that of the request.
    pub stack: Stack,
    /// What keeps the blocks alive. `None` if there was no search, or it would not help to know.
    pub holder: Option<Holder>,
    /// The suggested fix, which is the text of the first of `remedies` if there are any.
    pub advice: String,
    /// At most three edits, best first. Survivors have none.
    #[serde(default)]
    pub remedies: Vec<Remedy>,
    /// What the blocks of the first of `sites` are for.
    pub purpose: Purpose,
    /// How old the blocks are. Only leaks and survivors have this.
    pub age: Option<Age>,
    /// The history and forecast of a leak.
    pub growth: Option<Growth>,
    /// For a spike, the outsized block beside its site's usual sizes.
    pub outlier: Option<Outlier>,
    /// The sites concerned, largest first, except that a site of the line that holds the most leads
    /// the finding behind an error. Of more than 12, eight are listed and the rest are added up by
    /// line, into four at most.
    pub sites: Vec<Share>,
}

impl Finding {
    const MAX_SITES: usize = 12;
    /// Of more sites than that, this many are listed one by one.
    const SINGLE_SITES: usize = 8;

    /// A finding with the totals, stack and purpose of these sites. The caller adds the rest.
    pub(super) fn about(kind: Kind, mut sites: Vec<(SiteId, Amount)>, tracker: &Tracker) -> Self {
        sites.sort_by_key(|&(site, amount)| (std::cmp::Reverse(amount.bytes), site));
        Self::in_order(kind, &sites, tracker)
    }

    /// As [`Self::about`], but led by the line that holds the most. One line can have many
    /// sites, each of which is smaller than another line's only one.
    pub(super) fn by_line(kind: Kind, mut sites: Vec<(SiteId, Amount)>, tracker: &Tracker) -> Self {
        sites.sort_by_key(|&(site, amount)| (std::cmp::Reverse(amount.bytes), site));
        let line = |site| tracker.stacks().line_keys(site).own;
        let mut lines = rustc_hash::FxHashMap::<_, u64>::default();
        sites.iter().for_each(|&(site, it)| *lines.entry(line(site)).or_default() += it.bytes);
        let most = lines.values().max();
        if let Some(lead) = sites.iter().position(|&(site, _)| lines.get(&line(site)) == most) {
            sites[..=lead].rotate_right(1);
        }
        Self::in_order(kind, &sites, tracker)
    }

    /// The finding with these remedies, of which the first is its advice.
    pub(crate) fn with_remedies(self, remedies: Vec<Remedy>) -> Self {
        let advice = remedies.first().map_or(self.advice, |first| first.text.clone());
        Self { advice, remedies, ..self }
    }

    fn in_order(kind: Kind, sites: &[(SiteId, Amount)], tracker: &Tracker) -> Self {
        let is_short = sites.len() <= Self::MAX_SITES;
        let (single, rest) =
            sites.split_at(if is_short { sites.len() } else { Self::SINGLE_SITES });
        let mut shares: Vec<_> =
            single.iter().map(|&(site, amount)| Share::new(site, amount, tracker)).collect();
        if !is_short {
            let room = Room { by_layer: 0, by_line: Self::MAX_SITES - Self::SINGLE_SITES };
            shares.extend(sums::shares(rest.to_vec(), room, tracker));
            shares[1..].sort_by_key(|share| std::cmp::Reverse(share.bytes));
        }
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

    /// The verdict that this finding supports. Survivors are healthy.
    pub fn verdict(&self) -> Verdict {
        match self.kind {
            Kind::Survivor => Verdict::Healthy,
            Kind::Problem(verdict) => verdict,
        }
    }
}
