//! What a stretch of a job leaves behind.
//!
//! A *scope* listens to the pool and keeps books of its own, so the job's history is untouched.
//! It does not use the job's steps either: a loop of three turns is too short for the clock, and in
//! a test suite the clock follows some earlier test.
#![forbid(unsafe_code)]

mod blocks;
mod findings;
mod series;
mod verdict;

pub use findings::report;
pub use verdict::{Claim, Claims};

use crate::device::Device;
use crate::diagnose::Holder;
use crate::driver::Address;
use crate::pool::{Action, Change, Listener};
use crate::track::{Caller, SiteId, Stacks, Work};
use rustc_hash::FxHashMap;
use series::{Counts, PILE, Series};

/// Beyond this many spots, the layers of a model are no longer told apart.
const MAX_KEYS: usize = 1 << 16;
/// Holders are looked for when a spot begins to grow, so many times, and whenever the growth has
/// doubled: the tensors may be gone by the end.
const MAX_FIRST_SEARCHES: u64 = 8;
const MAX_PILES: usize = 64;

/// One call in the code, in one layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct SiteKey {
    pub site: SiteId,
    exact: u64,
    layer: u64,
}

impl SiteKey {
    pub fn of(caller: &impl Caller, stacks: &mut Stacks) -> Self {
        let layer = caller.models().innermost;
        stacks.with_call(caller, |call| Self { site: call.site, exact: call.exact, layer })
    }
}

/// What a scope asks of the process, on the allocating thread and with the device locked.
#[derive(Clone, Copy)]
pub struct GuardHooks {
    /// The default spot stands for code whose frames cannot be read, and `None` ignores the block.
    pub locate: fn(&mut Stacks) -> Option<SiteKey>,
    /// Whether a collector of garbage is at work.
    pub is_collecting: fn() -> bool,
    pub ask_for_holders: fn(),
}

/// The sites whose holder is looked for as one: the scope's own, or the job's where it has none.
pub type Group = (bool, u32);

/// A sample of a group's live blocks, and whether they were made in grad mode.
pub type Wanted = (Group, Vec<Address>, bool);

#[derive(Default)]
struct Scope {
    keys: FxHashMap<SiteKey, usize>,
    series: Vec<(SiteId, Series)>,
    /// The series and the requested size of each live block that was born in the scope.
    live: FxHashMap<Address, (usize, u64)>,
    /// How many older blocks of each size were let go, which new ones may have replaced.
    released: FxHashMap<u64, u64>,
    counts: Counts,
    /// The series that allocated last, and those whose blocks a large one may have gathered.
    latest: Option<usize>,
    piles: Vec<usize>,
    searches: u64,
    searched_at: u64,
    holders: FxHashMap<Group, Holder>,
}

impl Scope {
    /// Returns whether it is time to look for holders.
    fn allocated(&mut self, mut key: SiteKey, change: Change, stacks: &Stacks) -> bool {
        if self.keys.len() >= MAX_KEYS && !self.keys.contains_key(&key) {
            key.layer = 0;
        }
        let at = *self.keys.entry(key).or_insert_with(|| {
            let is_own = stacks.lines(key.site).next().is_some_and(|(it, _)| !it.library);
            let work = if key.site == SiteId::UNKNOWN { None } else { Some(stacks.work(key.site)) };
            self.series.push((key.site, Series::new(work, is_own)));
            self.series.len() - 1
        });
        self.piles.retain(|&pile| pile == at || self.series[pile].1.outlasts(change.size));
        let series = &mut self.series[at].1;
        series.allocated(change.size, self.latest.replace(at) != Some(at), self.counts);
        self.counts.count(series.work.unwrap_or(Work::Plain));
        if series.rises >= PILE && self.piles.len() < MAX_PILES && !self.piles.contains(&at) {
            self.piles.push(at);
        }
        self.live.insert(change.address, (at, change.size));
        let pace = series.pace();
        let is_new = pace > 0 && !std::mem::replace(&mut series.is_noticed, true);
        let is_unexplained = is_new
            && self.searches < MAX_FIRST_SEARCHES
            && !self.holders.contains_key(&(true, key.site.0));
        let is_due = is_unexplained || pace > 0 && pace >= 2 * self.searched_at;
        if is_due {
            (self.searches, self.searched_at) = (self.searches + 1, self.searched_at.max(pace));
        }
        is_due
    }

    fn freed(&mut self, change: Change, by_collector: bool) {
        match self.live.remove(&change.address) {
            Some((at, size)) => self.series[at].1.freed(size, by_collector),
            None if by_collector => {}
            None => *self.released.entry(change.size).or_default() += 1,
        }
    }
}

struct Scopes {
    hooks: GuardHooks,
    stacks: Stacks,
    open: Vec<(u64, Scope)>,
}

impl Listener for Scopes {
    fn hear(&mut self, change: Change) {
        if self.open.is_empty() {
            return;
        }
        let scopes = self.open.iter_mut().map(|(_, scope)| scope);
        match change.action {
            Action::Allocate => {
                let Some(key) = (self.hooks.locate)(&mut self.stacks) else { return };
                let mut is_due = false;
                scopes.for_each(|scope| is_due |= scope.allocated(key, change, &self.stacks));
                is_due.then(self.hooks.ask_for_holders);
            }
            Action::FreeRequested => {
                let by_collector = (self.hooks.is_collecting)();
                scopes.for_each(|scope| scope.freed(change, by_collector));
            }
            _ => {}
        }
    }
}

impl Device {
    /// Scopes may overlap in any way. The caller numbers them.
    pub fn open_scope(&mut self, id: u64, hooks: GuardHooks) {
        let opened = (id, Scope::default());
        match self.pool.listener::<Scopes>() {
            Some(scopes) => scopes.open.push(opened),
            None => {
                let scopes = Scopes { hooks, stacks: Stacks::default(), open: vec![opened] };
                self.pool.add_listener(Box::new(scopes));
            }
        }
    }

    /// Returns how many allocations it saw.
    pub fn close_scope(&mut self, id: u64) -> u64 {
        let seen = self.scope(id).map_or(0, |scope| scope.counts.all);
        if let Some(scopes) = self.pool.listener::<Scopes>() {
            scopes.open.retain(|(open, _)| *open != id);
            if scopes.open.is_empty() {
                scopes.stacks = Stacks::default();
            }
        }
        seen
    }

    fn scope(&mut self, id: u64) -> Option<&mut Scope> {
        let open = &mut self.pool.listener::<Scopes>()?.open;
        open.iter_mut().find(|(open, _)| *open == id).map(|(_, scope)| scope)
    }

    /// A search that cannot tell does not erase one that could.
    pub fn set_scope_holder(&mut self, id: u64, group: Group, holder: Holder) {
        let is_news = |it: &&mut Scope| holder.is_known() || !it.holders.contains_key(&group);
        if let Some(scope) = self.scope(id).filter(is_news) {
            scope.holders.insert(group, holder);
        }
    }
}
