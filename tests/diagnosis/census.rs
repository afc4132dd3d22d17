//! The census by stacks alone, and the largest batch.

use super::*;
use vramscope::diagnose::{Bound, Fit, TensorRole::*};
use vramscope::driver::{Address, Driver, DriverError};
use vramscope::pool::Upstream;
use vramscope::track::Input;

/// A call of the model, with an input of this many rows.
struct Forward(u64);

impl Caller for Forward {
    fn fingerprint(&self) -> u64 {
        1
    }
    fn models(&self) -> Models {
        At(20, Role::Model).models()
    }
    fn frames(&self) -> Vec<Frame> {
        At(20, Role::Model).frames()
    }
    fn context(&self) -> Context {
        Context { grad_mode: true, ..Context::default() }
    }
    fn input(&self) -> Option<Input> {
        Input::new(&[self.0, 1024], 4)
    }
}

const LAYERS: u64 = 8;
const WEIGHT: u64 = 12 * MIB;
/// What one row needs in one layer.
const ROW: u64 = 700 << 10;

/// Trains with Adam for `steps`, with the batch size that `batch` gives for each. Returns whether it
/// finished.
pub fn train(job: &mut Job, steps: u64, batch: impl Fn(u64) -> u64) -> bool {
    (0..LAYERS).for_each(|_| _ = job.take(At(1, Role::Parameters), WEIGHT));
    let mut step = |number| {
        let rows = batch(number);
        let input = job.try_on(0, line(10), rows * 4096).ok()?;
        let kept = (0..LAYERS).map(|_| job.device.allocate(rows * ROW, 0, &Forward(rows)).ok());
        let (kept, mut gradients) = (kept.collect::<Option<Vec<_>>>()?, Vec::new());
        for block in kept.iter().rev() {
            let passing = job.try_on(0, At(30, Role::Backward), rows * ROW).ok()?;
            gradients.push(job.try_on(0, At(30, Role::Backward), WEIGHT).ok()?);
            job.free([block.address, passing]);
        }
        for _ in 0..if number == 0 { 2 * LAYERS } else { 0 } {
            job.try_on(0, At(40, Role::Optimizer), WEIGHT).ok()?;
        }
        let temporary = job.try_on(0, At(41, Role::Optimizer), WEIGHT).ok()?;
        job.free(gradients.into_iter().chain([temporary, input]));
        Some(())
    };
    (0..steps).all(|number| step(number).is_some())
}

fn fit_after(steps: u64, batch: impl Fn(u64) -> u64) -> Fit {
    let mut job = Job::new(GIB);
    train(&mut job, steps, batch);
    job.report().devices[0].fit.clone().unwrap()
}

fn fits(batch: u64) -> bool {
    train(&mut Job::new(GIB), 5, |_| batch)
}

#[test]
fn the_peak_is_divided_by_where_blocks_are_born_and_what_they_outlive() {
    let mut job = Job::new(GIB);
    assert!(train(&mut job, 5, |_| 64));
    let device = &job.report().devices[0];
    let census = device.census.as_ref().unwrap();
    assert_eq!(
        (census.roles.values().sum::<u64>(), census.searched),
        (device.peak_allocated, false)
    );
    assert_eq!(
        [census.roles[&Parameters], census.roles[&OptimizerState]],
        [1, 2].map(|it| it * LAYERS * WEIGHT)
    );
    assert!(census.roles[&Activations].abs_diff(64 * ROW * LAYERS) <= LAYERS * MIB);
    assert_eq!(census.roles[&Inputs], 64 * 4096);
}

#[test]
fn the_estimate_runs_and_is_near_the_limit_from_any_batch_and_any_length() {
    let limit = (1..200).rev().find(|&batch| fits(batch)).unwrap();
    for (steps, batch) in [(1, 2), (2, 2), (4, 2), (4, 30), (100, 30), (1, 90), (4, limit)] {
        let fit = fit_after(steps, |_| batch);
        assert_eq!((fit.batch, fit.bound), (batch, Bound::Estimate));
        assert!(fits(fit.largest_batch) && 10 * fit.largest_batch >= 9 * limit, "{fit:?} {limit}");
    }
}

#[test]
fn a_first_step_that_fails_gives_a_ceiling_and_a_second_an_estimate() {
    let limit = (1..200).rev().find(|&batch| fits(batch)).unwrap();
    let ceiling = fit_after(4, |_| 3 * limit);
    assert_eq!((ceiling.bound, ceiling.need_bytes), (Bound::AtMost, None));
    assert!((limit..3 * limit).contains(&ceiling.largest_batch));

    let estimate = fit_after(4, |_| limit + 12);
    assert_eq!(estimate.bound, Bound::Estimate);
    assert!(estimate.need_bytes > Some(900 * MIB) && fits(estimate.largest_batch), "{estimate:?}");
}

#[test]
fn the_batch_is_that_of_the_highest_step() {
    let fit = fit_after(60, |step| if step == 50 { 40 } else { 8 });
    assert_eq!(fit.batch, 40);
    assert!(fit.largest_batch.abs_diff(fit_after(4, |_| 40).largest_batch) <= 8, "{fit:?}");
}

#[test]
fn with_no_input_there_is_no_batch() {
    assert_eq!(trained(GIB, 20).report().devices[0].fit, None);
}

/// A pool's own allocator whose memory is not on the card, as after vLLM has gone to sleep.
struct Asleep(vramscope::driver::model::ModelDriver);

impl Upstream for Asleep {
    fn allocate(&mut self, size: u64) -> Result<Address, DriverError> {
        Ok(self.0.allocate(size)? + (1 << 45))
    }
    fn release(&mut self, _: Address) -> Result<(), DriverError> {
        Ok(())
    }
}

#[test]
fn memory_that_a_pool_has_unmapped_is_not_live_and_the_card_keeps_its_size() {
    let (mut job, id) = (Job::new(GIB), PoolId(0, 1));
    job.card.occupy(50 * MIB);
    let elsewhere = vramscope::driver::model::ModelDriver::new(GIB);
    job.device.pool.retain_upstream_pool(id, Box::new(Asleep(elsewhere)));
    job.device.pool.begin_capture(id, Box::new(|_| Ok(true))).unwrap();
    job.take(line(1), 900 * MIB);
    job.device.pool.end_capture(id).unwrap();
    job.take(line(2), 800 * MIB);
    let report = fails_with(Verdict::Capacity, &mut job, line(3), 300 * MIB);
    let (device, card) = (&report.devices[0], &report.devices[0].errors[0].failure.card);
    assert_eq!((card.total, card.live, card.outside), (GIB, 800 * MIB, 50 * MIB));
    assert_eq!(device.census.as_ref().unwrap().roles.values().sum::<u64>(), 800 * MIB);
    assert!(report.findings[0].finding.sites.iter().all(|it| it.stack.0[0].line != 1));
}

#[test]
fn a_peak_is_asked_for_until_a_copy_is_taken_and_then_only_if_it_rises() {
    let (mut job, mut asked) = (Job::new(4 * GIB), Vec::new());
    for step in 1..=30 {
        job.train(if step <= 20 { 100 * MIB } else { 400 * MIB });
        if job.device.take_peak() {
            asked.push(step);
            (step > 3).then(|| job.device.note_copy_at_peak());
        }
    }
    assert_eq!(asked, [3, 4, 22]);
    assert!(!trained(GIB, 30).device.take_peak());
}

#[test]
fn evaluation_in_the_log_does_not_change_the_estimate() {
    // This optimizer allocates nothing, so the log stays open beyond the training steps.
    let estimate = |evaluations| {
        let mut job = Job::new(GIB);
        for step in 0..10 + evaluations {
            let kept = job.device.allocate(8 * ROW, 0, &Forward(8)).unwrap().address;
            if step < 10 {
                let passing = job.try_on(0, At(30, Role::Backward), 8 * ROW).unwrap();
                job.free([passing]);
            }
            job.free([kept]);
            job.device.signal(&vramscope::track::Signal::Step);
        }
        job.report().devices[0].fit.as_ref().unwrap().largest_batch
    };
    assert!(estimate(0) > 500);
    assert_eq!(estimate(30), estimate(0));
}
