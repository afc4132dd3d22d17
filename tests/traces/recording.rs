//! The recorder, on a pool.

use crate::{Disk, read};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use vramscope::driver::Stream;
use vramscope::pool::{JobEvent, Listener, Policy, Pool, PoolId, Tag};
use vramscope::replay::ROOMY;
use vramscope::trace::Op::{self, *};
use vramscope::trace::{Destination, Opened, Recorder};
use vramscope::units::MIB;

pub const EVERY_KIND: [Op; 17] = [
    Allocate { slot: 0, stream: 0, size: 1000 },
    Allocate { slot: 1, stream: 1, size: 3 * MIB },
    RecordStream { slot: 0, stream: 1 },
    Free { slot: 0 },
    EnterPool(0),
    Allocate { slot: 0, stream: 1, size: 600 },
    LeavePool(0),
    EmptyCache,
    EndStep,
    EnterPool(0),
    Allocate { slot: 2, stream: 0, size: 700 },
    Free { slot: 2 },
    LeavePool(0),
    ReleasePool(0),
    ReleasePool(0),
    EmptyCache,
    Allocate { slot: 3, stream: 0, size: 200 * MIB },
];

fn take(pool: &mut Pool, size: u64, stream: u64) -> Option<u64> {
    pool.allocate(size, stream, Tag::default()).ok().map(|block| block.address)
}

/// Events that hardly compress.
fn churn(pool: &mut Pool, allocations: usize) {
    let mut random = SmallRng::seed_from_u64(1);
    for _ in 0..allocations {
        let block = take(pool, random.random_range(1..MIB), 0).unwrap();
        pool.free(block).unwrap();
    }
}

#[test]
fn every_kind_of_event_is_recorded() {
    let (disk, side, graph) = (Disk::default(), 0x7f00_1234_5600, PoolId(5, 0));
    let pool = &mut disk.pool(100 * MIB, Policy::default());
    let capture = |pool: &mut Pool, size, stream| {
        pool.begin_capture(graph, Box::new(|_| Ok(true))).unwrap();
        let block = take(pool, size, stream).unwrap();
        pool.end_capture(graph).unwrap();
        block
    };
    let first = take(pool, 1000, 0).unwrap();
    let second = take(pool, 3 * MIB, side).unwrap();
    pool.record_stream(first, Stream { device: 0, handle: side }).unwrap();
    pool.free(first).unwrap();
    capture(pool, 600, side);
    assert_eq!(take(pool, 500 * MIB, 0), None);
    pool.listener::<Recorder>().unwrap().hear_deed(JobEvent::EndStep);
    let captured = capture(pool, 700, 0);
    pool.free(captured).unwrap();
    (0..2).for_each(|_| pool.release_pool(graph).unwrap());
    pool.empty_cache(None).unwrap();
    assert_eq!(take(pool, 200 * MIB, 0), None);
    pool.free(second).unwrap();
    assert_eq!(read(disk.finish(pool, Some(100 * MIB))).unwrap().ops, EVERY_KIND);
    assert!(disk.warnings.lock().unwrap().is_empty());
}

#[test]
fn a_later_recorder_starts_from_the_live_blocks_and_waits_for_a_request() {
    let (parent, idle, child) = <(Disk, Disk, Disk)>::default();
    let pool = &mut parent.pool(ROOMY, Policy::default());
    let [kept, freed] = [1000, 2000].map(|size| take(pool, size, 0).unwrap());
    parent.finish(pool, None);
    Recorder::attach(pool, Box::new(idle.clone()));
    pool.free(freed).unwrap();
    assert!(idle.finish(pool, None).is_empty());

    Recorder::attach(pool, Box::new(child.clone()));
    pool.free(kept).unwrap();
    take(pool, 5, 0);
    let [old, new] = [1000, 5].map(|size| Allocate { slot: 0, stream: 0, size });
    assert_eq!(read(child.finish(pool, None)).unwrap().ops, [old, Free { slot: 0 }, new]);
}

#[test]
fn a_repeating_step_takes_almost_no_room() {
    let disk = Disk::default();
    let pool = &mut disk.pool(ROOMY, Policy::default());
    (0..200).for_each(|_| churn(pool, 500));
    let file = disk.finish(pool, None);
    assert_eq!(read(&file).unwrap().ops.len(), 200_000);
    assert!(file.len() < 200_000 / 4, "{}", file.len());
}

#[test]
fn the_limit_or_a_full_disk_costs_one_warning() {
    for (disk, warning, partial) in [
        (Disk { limit: 300_000, ..Disk::default() }, "trace_limit_mb", "trace_limit_mb"),
        (Disk { room: 300_000, ..Disk::default() }, "cannot be written", "cut off"),
    ] {
        let pool = &mut disk.pool(ROOMY, Policy::default());
        churn(pool, 200_000);
        let file = disk.finish(pool, Some(MIB));
        let trace = read(&file).unwrap();
        assert!(file.len() <= 300_000 && trace.allocations > 30_000, "{}", trace.allocations);
        assert!(trace.partial.unwrap().contains(partial) && trace.fatal.is_none());
        let warnings = disk.warnings.lock().unwrap();
        assert!(matches!(&warnings[..], [only] if only.contains(warning)), "{warnings:?}");
    }
}

#[test]
fn a_hung_disk_holds_up_no_allocation() {
    let disk = Disk::default();
    let pool = &mut disk.pool(ROOMY, Policy::default());
    let hang = disk.gate.lock();
    for _ in 0..1_100_000 {
        let block = take(pool, 512, 0).unwrap();
        pool.free(block).unwrap();
    }
    drop(hang);
    let trace = read(disk.finish(pool, None)).unwrap();
    assert_eq!(trace.ops.len(), 1 << 21);
    assert_eq!(*disk.warnings.lock().unwrap(), ["the disk could not keep up with the job"]);
}

#[test]
fn the_writer_takes_none_of_the_jobs_signals() {
    /// The calling thread's blocked signals, as a bit for each.
    fn blocked() -> u64 {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
        u64::from_str_radix(mask.trim(), 16).unwrap()
    }
    struct Spy(Disk, std::sync::mpsc::Sender<u64>);
    impl Destination for Spy {
        fn device(&self) -> u32 {
            0
        }
        fn open(&mut self) -> std::io::Result<Opened> {
            self.1.send(blocked()).unwrap();
            self.0.open()
        }
        fn stopped(&mut self, _why: &str) {}
    }
    let (disk, before, (sender, masks)) = (Disk::default(), blocked(), std::sync::mpsc::channel());
    let pool = &mut disk.pool(ROOMY, Policy::default());
    Recorder::attach(pool, Box::new(Spy(disk.clone(), sender)));
    take(pool, 1, 0);
    let mask = masks.recv().unwrap();
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGALRM, libc::SIGCHLD] {
        assert_eq!(mask >> (signal - 1) & 1, 1, "signal {signal}");
    }
    assert_eq!(blocked(), before);
}
