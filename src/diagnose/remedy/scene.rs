//! All that remedies are drawn from, and the one test of whether an edit is enough.

use super::libraries::{self, Edit};
use super::{Class, Proposal, Remedy, RemedyKind};
use crate::diagnose::card::CardLedger;
use crate::diagnose::census::{Inventory, Optimizer, Part, TensorRole};
use crate::diagnose::finding::Holders;
use crate::diagnose::fit::Fit;
use crate::diagnose::moment::Moment;
use crate::diagnose::stack::Line;
use crate::thresholds::SUBSTANTIAL;
use crate::track::{Amount, Role, SiteId, Topic, Tracker, Work};
use rustc_hash::FxHashMap;

/// A pass matters to an error outside the model if it has made one part in this many of the demand.
const SHARE_OF_A_PASS: u64 = 200;

/// An error with its census.
pub(crate) struct Scene<'a> {
    pub moment: &'a Moment,
    pub card: &'a CardLedger,
    pub shortfall: u64,
    pub parts: Vec<Part<'a>>,
    /// What a copy saw at this error.
    pub inventory: Option<&'a Inventory>,
    pub holders: &'a Holders,
    pub tracker: &'a Tracker,
    /// The sites and the excess of a spike that would explain the error.
    pub spike: Option<(&'a crate::diagnose::Finding, u64)>,
}

impl Scene<'_> {
    /// The bytes of the parts that `is_wanted` picks.
    pub fn bytes(&self, is_wanted: impl Fn(&Part) -> bool) -> u64 {
        self.parts.iter().filter(|part| is_wanted(part)).map(|part| part.bytes).sum()
    }

    /// The bytes that have this role.
    pub fn of_role(&self, role: TensorRole) -> u64 {
        self.bytes(|part| part.role == role)
    }

    /// The sites of the parts that `is_wanted` picks. A site's blocks are divided by its bytes.
    pub fn sites(&self, is_wanted: impl Fn(&Part) -> bool) -> Vec<(SiteId, Amount)> {
        let mut sites = FxHashMap::<SiteId, (u64, Amount)>::default();
        for part in self.parts.iter().filter(|part| is_wanted(part)) {
            sites.entry(part.stock.site).or_insert((0, part.stock.held)).0 += part.bytes;
        }
        let amount = |(site, (bytes, held)): (_, (u64, Amount))| {
            let blocks = (held.blocks as f64 * bytes as f64 / held.bytes.max(1) as f64).ceil();
            (site, Amount { bytes, blocks: blocks as u64 })
        };
        sites.into_iter().map(amount).collect()
    }

    /// `sites`, as they would be if the request had been met.
    pub fn with_request(&self, mut sites: Vec<(SiteId, Amount)>) -> Vec<(SiteId, Amount)> {
        let (site, asked) =
            (self.moment.asking.site, Amount { bytes: self.moment.request, blocks: 1 });
        match sites.iter_mut().find(|it| it.0 == site) {
            Some((_, amount)) => *amount += asked,
            None => sites.push((site, asked)),
        }
        sites
    }

    /// The live bytes and the request together.
    pub fn demand(&self) -> u64 {
        self.card.live + self.moment.request
    }

    /// Whether the request is for weights, as when a model is built, loaded or moved.
    pub fn asks_for_weights(&self) -> bool {
        let traits = self.moment.asking.traits;
        traits.work == Work::Parameters
            || matches!(traits.topic, Some(Topic::Weights | Topic::Checkpoint))
    }

    /// Whether the request's size depends on the batch.
    pub fn request_scales(&self) -> bool {
        let traits = self.moment.asking.traits;
        !self.asks_for_weights()
            && traits.work != Work::Optimizer
            && traits.topic != Some(Topic::Communication)
    }

    /// The largest optimizer that a copy saw.
    pub fn optimizer(&self) -> Option<&Optimizer> {
        self.inventory?.optimizers.iter().max_by_key(|it| it.parameters)
    }

    /// The bytes of gradients and of state that the optimizer is sure to add to what it has.
    pub fn yet_to_come(&self) -> (u64, u64) {
        let is_training = self.moment.asking.traits.work == Work::Optimizer
            || self.inventory.is_some_and(|it| {
                it.comes_before("backward", "train") || it.comes_before("step", "train")
            });
        self.optimizer().filter(|_| is_training).map_or((0, 0), |it| {
            // A parameter that has no gradient after a backward pass may never get one.
            let in_update = self.moment.asking.traits.work == Work::Optimizer;
            let trained = if in_update { it.gradients } else { it.parameters };
            let state = trained.saturating_mul(libraries::states_per_parameter(it));
            (trained.saturating_sub(it.gradients), state.saturating_sub(it.state))
        })
    }

    /// The bytes that the job needs whatever its batch: all that lasts, once its optimizer has run.
    pub fn standing_need(&self) -> u64 {
        use TensorRole::*;
        let (gradients, state) = self.yet_to_come();
        let lasts = |it: &Part| {
            it.role != Activations
                && (it.is_old || !matches!(it.role, Temporaries | Inputs | KvCache))
        };
        crate::units::total([self.bytes(lasts), gradients, state])
    }

    /// Whether the step would finish with `saved` fewer bytes live. It is sure not to if the request
    /// or what lasts still exceeds the card. It is sure to only if a step like it has finished.
    pub fn is_enough(&self, saved: u64) -> Option<bool> {
        let room = self.card.room();
        if self.demand().max(self.standing_need()).saturating_sub(saved) > room {
            return Some(false);
        }
        let unusable = self.card.reserved() - self.card.live;
        let fits = |need: &u64| need.saturating_add(unusable).saturating_sub(saved) <= room;
        self.moment.need.filter(fits).map(|_| true)
    }

    /// A proposal that frees the bytes of `sites`. Where the run cannot tell if that is enough, it
    /// is credible only if it is a substantial part of what is live.
    pub fn freeing(
        &self,
        (kind, class): (RemedyKind, Class),
        claim: String,
        edit: String,
        sites: Vec<(SiteId, Amount)>,
    ) -> Proposal {
        let bytes = crate::units::total(sites.iter().map(|(_, amount)| amount.bytes));
        let enough = self.is_enough(bytes);
        let is_large = bytes >= self.card.live / 100 * SUBSTANTIAL;
        let is_credible = enough.unwrap_or(is_large);
        let (weight, bytes) = (bytes, Some(bytes));
        Proposal {
            kind,
            class,
            claim,
            edit,
            bytes,
            enough,
            states_gain: true,
            weight,
            is_credible,
            sites,
            holder: None,
        }
    }

    /// A remedy of the cause that the verdict blames, as a proposal. `at` is its place among those.
    pub fn blamed(&self, remedy: &Remedy, at: usize) -> Proposal {
        let is_stated = remedy.kind == RemedyKind::Setting;
        let judged = remedy.bytes.filter(|_| !is_stated).and_then(|bytes| self.is_enough(bytes));
        Proposal {
            bytes: remedy.bytes,
            // The verdict has found that these bytes cover the request.
            enough: remedy.enough.or(judged.filter(|&it| it && at == 0)),
            states_gain: !is_stated,
            weight: u64::MAX - at as u64,
            is_credible: true,
            ..self.freeing(
                (remedy.kind, Class::Blamed),
                String::new(),
                remedy.text.clone(),
                Vec::new(),
            )
        }
    }

    /// The proposal for gaps that cover the request, in a step that probably needs more.
    pub fn gaps(&self) -> Proposal {
        let edit = format!(
            "expandable_segments:True in PYTORCH_CUDA_ALLOC_CONF may win back up to {} of gaps. That would meet this request, and probably not the rest of the step.",
            crate::units::size(self.card.cached)
        );
        let proposal =
            self.freeing((RemedyKind::Setting, Class::Size), String::new(), edit, Vec::new());
        let enough = self.moment.need.map(|_| false);
        Proposal {
            bytes: Some(self.card.cached),
            enough,
            states_gain: false,
            is_credible: false,
            ..proposal
        }
    }

    /// Whether the request comes from a model's pass, or beside what one has made. An error between
    /// two passes, as in saving a checkpoint, has nothing to do with their batch.
    pub fn concerns_the_batch(&self) -> bool {
        let is_of_a_pass = |it: &Part| match it.role {
            TensorRole::Activations => true,
            TensorRole::Temporaries | TensorRole::KvCache => it.stock.traits.work != Work::Plain,
            _ => it.role == TensorRole::Inputs && !it.is_old,
        };
        self.moment.asking.traits.work != Work::Plain
            || self.moment.asking.habits.feeds_model
            || self.bytes(is_of_a_pass) >= self.demand() / SHARE_OF_A_PASS
    }

    /// The batch of the step that failed, and the largest that fits.
    pub fn fit(&self) -> Option<Fit> {
        use TensorRole::*;
        let input = self.moment.input.filter(|_| self.concerns_the_batch())?;
        let is_fixed = |it: &Part| {
            matches!(it.role, Parameters | Buffers | Gradients | OptimizerState | Workspace)
        };
        let fixed =
            self.bytes(is_fixed) + if self.request_scales() { 0 } else { self.moment.request };
        // The optimizer's state will be there in the next step, whatever the batch.
        let (scaling, lasting) =
            (self.demand().saturating_sub(fixed), fixed.saturating_add(self.yet_to_come().1));
        let ceiling = Fit::ceiling(input, lasting, scaling, self.card.room());
        // An estimate that this very error contradicts is no use.
        let estimate =
            self.moment.estimate.clone().filter(|it| it.largest_batch <= ceiling.largest_batch);
        Some(match estimate {
            Some(it) => Fit {
                need_bytes: self.moment.need,
                bound: it.bound,
                largest_batch: it.largest_batch,
                ..ceiling
            },
            None => ceiling,
        })
    }

    /// How the framework that runs the job, or that made its model, spells an edit.
    pub fn setting(&self, edit: Edit) -> Option<&'static str> {
        self.setting_at(edit, self.moment.asking.site)
    }

    /// As [`Self::setting`], for the framework on the stack of `site`.
    pub fn setting_at(&self, edit: Edit, site: SiteId) -> Option<&'static str> {
        let models =
            self.inventory.into_iter().flat_map(|it| it.running_model().or(it.models.first()));
        let lines = || self.tracker.stacks().lines(site).map(|it| it.0);
        libraries::setting(edit, lines, models.map(|it| &*it.library).next().unwrap_or_default())
    }

    /// The own line of a site, as in `job.py:12`.
    pub fn line(&self, site: SiteId) -> Option<String> {
        crate::diagnose::Stack::of(site, self.tracker).own_line().map(Line::place)
    }

    /// The user's line that calls the model in which a site lies, or else as [`Self::line`].
    pub fn calling_line(&self, site: SiteId) -> Option<String> {
        let lines = Vec::from_iter(self.tracker.stacks().lines(site));
        let outside = lines.iter().rposition(|it| it.0.role == Role::Model).map_or(0, |at| at + 1);
        let own = lines[outside..].iter().find(|it| !it.0.library);
        own.map(|&it| Line::of(it).place()).or_else(|| self.line(site))
    }
}

/// The site with the most bytes.
pub(super) fn largest(sites: &[(SiteId, Amount)]) -> Option<SiteId> {
    sites.iter().max_by_key(|(site, amount)| (amount.bytes, *site)).map(|it| it.0)
}

/// ` at job.py:12`, or nothing for a site with no stack.
pub(super) fn at(line: Option<String>) -> String {
    line.map(|line| format!(" at {line}")).unwrap_or_default()
}
