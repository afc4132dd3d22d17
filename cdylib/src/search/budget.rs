//! When a job can afford a search, and the host a copy of the job.

use std::time::Duration;
use vramscope::device::SearchReason;
use vramscope::units::{GIB, MIB};
use vramscope::util::host_memory::HostMemory;

/// The share of the job's time for which a copy may run beside it.
const RUNNING_SHARE: f64 = 0.01;
/// About what a fork takes for each GiB of private memory, in small pages.
const PAUSE_PER_GIB: Duration = Duration::from_millis(15);
/// What a search of a large heap comes to use, mostly in pages whose reference counts it touches.
const MEMORY_PER_SEARCH: u64 = 2 * GIB;
/// The most copies that search at once on a host. The others wait for their turn.
const MAX_TURNS: u64 = 4;

/// The longest that an error waits for its search, and the share of the job's time that all errors
/// together may wait beyond that.
const WAIT_AT_ERROR: Duration = Duration::from_secs(5);
const WAITING_SHARE: f64 = 0.004;

/// What the searches of one process have cost so far.
#[derive(Default)]
pub struct Budget {
    /// How long the job was paused.
    pub paused: Duration,
    /// How long errors have waited for their searches.
    pub waited: Duration,
    /// How long the copies that have ended were running.
    pub searched: Duration,
    /// How many copies exist or are being taken.
    pub running: usize,
    /// The job's private memory in bytes, when it was last read.
    pub resident: u64,
}

/// Why a search is put off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delay {
    /// Enough copies are running.
    Crowded,
    /// The job has not run long enough to pay for it.
    Costly,
}

impl Budget {
    /// How long an error may wait for its search in a job of this `age`.
    pub fn wait_at_error(&self, age: Duration) -> Duration {
        (WAIT_AT_ERROR + age.mul_f64(WAITING_SHARE)).saturating_sub(self.waited).min(WAIT_AT_ERROR)
    }

    /// Whether a job of this `age` can afford a search. Each reason has a head start on the shares,
    /// so that repeated searches cannot use up what a new leak or an error needs.
    pub fn allows(&self, reason: SearchReason, age: Duration) -> Result<(), Delay> {
        let pause = PAUSE_PER_GIB.mul_f64(self.resident as f64 / GIB as f64).as_secs_f64();
        // A pause is followed by a fault at the job's first write to each page, which can cost as
        // much again. So the shares of its time that it may be paused for stay under half of 1%.
        let (copies, paused_share, free_pause, free_running) = match reason {
            SearchReason::Grown => (1, 0.001, 0.04, 2.0),
            SearchReason::Unsearched => (2, 0.004, 0.5, 20.0),
            // The job is likely to end here, so even a very large one is worth a pause.
            SearchReason::Error => (3, 0.004, (2.0 * pause).clamp(1.0, 10.0), 40.0),
        };
        let age = age.as_secs_f64();
        if self.running >= copies {
            Err(Delay::Crowded)
        } else if self.paused.as_secs_f64() + pause > free_pause + paused_share * age
            || self.searched.as_secs_f64() > free_running + RUNNING_SHARE * age
        {
            Err(Delay::Costly)
        } else {
            Ok(())
        }
    }
}

/// The host memory that is left to the job: a copy is ended rather than eat into it.
fn reserve(memory: HostMemory) -> u64 {
    (memory.total / 50).clamp(128 * MIB, 2 * GIB)
}

/// The bytes that copies may still use, or `None` if they must end.
pub fn spare(memory: HostMemory) -> Option<u64> {
    memory.available.checked_sub(reserve(memory))
}

/// How many copies may search at once, or `None` if there is too little memory to take one.
pub fn turns(memory: HostMemory) -> Option<u64> {
    let spare = spare(memory).filter(|&spare| spare >= reserve(memory))?;
    Some((spare / MEMORY_PER_SEARCH).clamp(1, MAX_TURNS))
}
