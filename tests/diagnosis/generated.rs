//! Seeded jobs whose truth is known, and how often the verdict matches it.
//! `cargo test --test diagnosis generated -- --nocapture` prints the figures.
//! `FIRST_SEED` chooses other jobs.

use crate::job::{At, Job, line};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use std::collections::{BTreeMap, HashMap, VecDeque};
use vramscope::diagnose::Verdict;
use vramscope::track::Role;
use vramscope::units::{GIB, MIB};

const JOBS: u64 = 3000;
const LEAK: At = At(45, Role::Plain);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Leak {
    EveryStep,
    TinyBlocks,
    GrowingBlock,
    InBackward,
    EveryNth,
    AtRandom,
    EachEpoch,
    InEvaluation,
    UnderClearedOutputs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Benign {
    LateUnfreezing,
    Accumulation,
    BoundedQueue,
    TopK,
    RequestCache,
    ClearedEachEpoch,
    Resizing,
    Autotuning,
    GrowOnlyBuffer,
    BatchSizeFinder,
    VaryingBlockCount,
}

use {Benign::*, Leak::*};
const LEAKS: [Leak; 9] = [
    EveryStep,
    TinyBlocks,
    GrowingBlock,
    InBackward,
    EveryNth,
    AtRandom,
    EachEpoch,
    InEvaluation,
    UnderClearedOutputs,
];
const BENIGN: [Benign; 11] = [
    LateUnfreezing,
    Accumulation,
    BoundedQueue,
    TopK,
    RequestCache,
    ClearedEachEpoch,
    Resizing,
    Autotuning,
    GrowOnlyBuffer,
    BatchSizeFinder,
    VaryingBlockCount,
];

struct TraceReplayer {
    job: Job,
    random: SmallRng,
    leak: Option<Leak>,
    benign: Vec<Benign>,
    trains: bool,
    epochs: u64,
    epoch_steps: u64,
    eval_steps: u64,
    /// Batch sizes vary by up to this factor.
    noise: f64,
    /// The step of the main loop at which the leak starts, and that at which it was announced.
    onset: u64,
    announced: Option<u64>,
    period: u64,
    bound: usize,
    leak_size: u64,
    held: HashMap<u32, VecDeque<u64>>,
    request_left: u64,
    largest: u64,
}

impl TraceReplayer {
    fn new(seed: u64) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        let leak = seed.is_multiple_of(2).then(|| LEAKS[(seed / 2) as usize % LEAKS.len()]);
        let (epochs, epoch_steps) = (random.random_range(4..14), random.random_range(30..120));
        let benign_count = random.random_range(1..4);
        let benign: Vec<_> = BENIGN.choose_multiple(&mut random, benign_count).copied().collect();
        let evaluates = leak == Some(InEvaluation) || random.random_bool(0.5);
        Self {
            job: Job::new(400 * GIB),
            leak,

            trains: matches!(leak, Some(InBackward | InEvaluation))
                || benign.contains(&LateUnfreezing)
                || random.random_bool(0.75),
            benign,
            epochs,
            epoch_steps,
            eval_steps: if evaluates { random.random_range(4..30) } else { 0 },
            noise: *[1.0, 1.3, 4.0, 30.0].choose(&mut random).unwrap(),
            onset: if random.random_bool(0.5) {
                0
            } else {
                random.random_range(0..epochs * epoch_steps / 2)
            },
            announced: None,
            period: random.random_range(2..12),
            bound: random.random_range(3..epochs * epoch_steps * 3 / 4) as usize,
            leak_size: 1 << random.random_range(2..23),
            held: HashMap::new(),
            request_left: 0,
            largest: 0,
            random,
        }
    }

    fn noisy(&mut self, size: u64) -> u64 {
        (size as f64 * self.noise.powf(self.random.random())) as u64
    }

    /// Allocates at `at`, and keeps at most `bound` of that line's blocks.
    fn keep(&mut self, at: At, size: u64, bound: usize) {
        let block = self.job.take(at, size);
        let queue = self.held.entry(at.0).or_default();
        queue.push_back(block);
        self.job.free(queue.drain(..queue.len().saturating_sub(bound)));
    }

    fn clear(&mut self, line: u32) {
        self.job.free(self.held.remove(&line).unwrap_or_default());
    }

    fn benign_work(&mut self, pattern: Benign, step: u64, size: u64) {
        let (epoch, at) = (step / self.epoch_steps, line(32 + pattern as u32));
        match pattern {
            LateUnfreezing if step.is_multiple_of(self.epoch_steps) => {
                self.keep(At(at.0, Role::Optimizer), MIB, usize::MAX)
            }
            Accumulation if step.is_multiple_of(self.period) => self.clear(at.0),
            Accumulation => self.keep(at, size, usize::MAX),
            BoundedQueue => self.keep(at, size, self.bound),
            TopK if self.random.random_range(0..=step) < self.period => {
                self.keep(at, size, self.period as usize)
            }
            RequestCache => {
                if self.request_left == 0 {
                    (self.request_left, self.largest) = (self.random.random_range(10..40), 0);
                }
                (self.request_left, self.largest) = (self.request_left - 1, self.largest + 4096);
                self.keep(at, self.largest, 1);
            }
            ClearedEachEpoch => {
                if step.is_multiple_of(self.epoch_steps) {
                    self.clear(at.0);
                }
                self.keep(at, size, usize::MAX);
            }
            Resizing => self.keep(at, (epoch + 1) * MIB, 1),
            Autotuning if step < 3 => self.job.touch(at, GIB >> step),
            GrowOnlyBuffer if self.random.random_range(0..=step) == 0 => {
                self.keep(at, (step + 1) * 4096, 1)
            }
            VaryingBlockCount => {
                self.clear(at.0);
                (0..self.random.random_range(1..7)).for_each(|_| self.keep(at, size, usize::MAX));
            }
            _ => {}
        }
    }

    fn leak_work(&mut self, leak: Leak, step: u64) {
        let (size, age) = (self.noisy(self.leak_size), step - self.onset);
        if self
            .job
            .said
            .iter()
            .any(|(_, said)| said.contains("keeps growing") && said.contains("job.py:45 "))
        {
            self.announced.get_or_insert(step);
        }
        match leak {
            EveryStep => self.keep(LEAK, size, usize::MAX),
            TinyBlocks => (0..40).for_each(|_| self.keep(LEAK, 4, usize::MAX)),
            GrowingBlock => self.keep(LEAK, (age + 1) * self.leak_size.max(512), 1),
            InBackward => self.keep(At(LEAK.0, Role::Backward), size, usize::MAX),
            EveryNth if age.is_multiple_of(self.period) => self.keep(LEAK, size, usize::MAX),
            AtRandom if self.random.random_range(0..self.period) == 0 => {
                self.keep(LEAK, size, usize::MAX)
            }
            UnderClearedOutputs => {
                if age.is_multiple_of(self.period) {
                    self.held.entry(LEAK.0).or_default().pop_back();
                    self.clear(LEAK.0);
                }
                self.keep(LEAK, size, usize::MAX);
            }
            _ => {}
        }
    }

    fn play(&mut self) {
        if self.benign.contains(&BatchSizeFinder) {
            let fits = (0..)
                .map(|halvings| (1600 * GIB) >> halvings)
                .find_map(|size| self.job.try_on(0, line(5), size).ok());
            self.job.free(fits);
            self.job.device.pool.empty_cache(None).unwrap();
        }
        self.benign.sort();
        for step in 0..self.epochs * self.epoch_steps {
            let size = self.noisy(MIB / 4);
            self.keep(line(10), size, 1);
            self.job.touch(At(20, Role::Model), 4 * size);
            if self.trains {
                self.job.touch(At(30, Role::Backward), 4 * size);
            }
            self.benign
                .clone()
                .into_iter()
                .for_each(|pattern| self.benign_work(pattern, step, size));
            if let Some(leak) = self.leak.filter(|_| step >= self.onset) {
                self.leak_work(leak, step);
            }
            if (step + 1).is_multiple_of(self.epoch_steps) {
                self.end_epoch();
            }
        }
    }

    fn end_epoch(&mut self) {
        for _ in 0..self.eval_steps {
            let size = self.noisy(MIB / 4);
            self.job.evaluate(size);
            if self.leak == Some(InEvaluation) {
                self.keep(line(75), size, usize::MAX);
            }
        }
        if self.leak == Some(EachEpoch) {
            self.keep(line(80), self.leak_size, usize::MAX);
        }
    }
}

#[test]
fn generated_jobs_get_their_true_verdict() {
    let (mut missed, mut false_alarms) = (BTreeMap::<_, u64>::new(), BTreeMap::<_, u64>::new());
    let (mut delays, mut unwithdrawn) = (Vec::new(), 0);
    let first: u64 = std::env::var("FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    for seed in first..first + JOBS {
        let mut story = TraceReplayer::new(seed);
        story.play();
        let report = story.job.report();
        let blamed = |line| {
            report.findings.iter().any(|entry| {
                entry.finding.growth.is_some()
                    && entry
                        .finding
                        .sites
                        .iter()
                        .any(|share| share.stack.own_line().unwrap().line == line)
            })
        };
        match story.leak {
            Some(leak) => {
                let line = match leak {
                    InEvaluation => 75,
                    EachEpoch => 80,
                    _ => LEAK.0,
                };
                if report.verdict != Verdict::Leak || !blamed(line) {
                    *missed.entry(leak).or_default() += 1;
                }
            }
            None if report.verdict != Verdict::Healthy => {
                let line = report.findings[0].finding.stack.own_line().unwrap().line;
                *false_alarms
                    .entry(BENIGN.get((line as usize).wrapping_sub(32)).copied())
                    .or_default() += 1;
            }
            None => {
                let count =
                    |words| story.job.said.iter().filter(|(_, said)| said.contains(words)).count();
                unwithdrawn += u64::from(count("keeps growing") > count("withdrawn"));
            }
        }
        if matches!(story.leak, Some(EveryStep | TinyBlocks | GrowingBlock | InBackward)) {
            delays.push(story.announced.map_or(u64::MAX, |step| step - story.onset));
        }
    }
    let (each, misses, alarms) =
        (JOBS / 2, missed.values().sum::<u64>(), false_alarms.values().sum::<u64>());
    delays.sort();
    println!("leaks found: {} of {each}; missed: {missed:?}", each - misses);
    println!(
        "false alarms: {alarms} of {each}: {false_alarms:?}; warnings left standing: {unwithdrawn}"
    );
    let late = delays.iter().filter(|&&delay| delay > 50).count();
    println!(
        "steady leaks: {}, warned after a median of {} steps, at most {}; late: {late}",
        delays.len(),
        delays[delays.len() / 2],
        delays[delays.len() - 1]
    );
    assert!(100 * misses <= each);
    assert!(200 * alarms <= each);
    assert_eq!(late, 0);
}
