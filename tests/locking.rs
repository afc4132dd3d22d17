//! Shuttle explores the interleavings of the engine's locks and atomics, in the engine's own source.

#[path = "../cdylib/src/engine/flusher.rs"]
mod flusher;
#[path = "../cdylib/src/engine/owners.rs"]
mod owners;

use shuttle::thread;
use std::collections::BTreeMap;
use sync::{Arc, Mutex, lock};
use vramscope::device::{Device, DeviceError, DeviceName, News};
use vramscope::driver::model::ModelDriver;
use vramscope::pool::{Policy, Pool, TieBreak};
use vramscope::track::{Caller, Context, Frame, Models};
use vramscope::units::MIB;

const SCHEDULES: usize = 2000;

mod sync {
    pub use shuttle::sync::*;

    pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }

    pub fn spawn(_: &str, work: impl FnOnce() + Send + 'static) -> Result<(), ()> {
        shuttle::thread::spawn(work);
        Ok(())
    }
}

shuttle::lazy_static! {
    static ref OWNERS: owners::Owners = owners::Owners::new();
}

struct Nobody;

impl Caller for Nobody {
    fn fingerprint(&self) -> u64 {
        0
    }

    fn models(&self) -> Models {
        Models::default()
    }

    fn frames(&self) -> Vec<Frame> {
        Vec::new()
    }

    fn context(&self) -> Context {
        Context::default()
    }
}

/// Two devices that draw on one small range of addresses, which so passes between them.
struct Machine {
    devices: [Mutex<Device>; 2],
    card: ModelDriver,
    /// The end of each live block, by its start. Shuttle does not see this lock.
    live: std::sync::Mutex<BTreeMap<u64, u64>>,
}

impl Machine {
    fn new(paged: bool) -> Self {
        let card = ModelDriver::prompt(48 * MIB);
        let device = |index| {
            let policy = Policy { paged, ..Policy::default() };
            let mut pool =
                Pool::new(index, Box::new(card.clone()), policy, TieBreak::LowestAddress);
            pool.set_registry(|device, start, is_held| OWNERS.register(device, start, is_held));
            Mutex::new(Device::new(DeviceName::Cuda(index), pool))
        };
        Self { devices: [0, 1].map(device), card, live: Default::default() }
    }

    /// In the adapter's order: a miss unlocks the device before it goes to the driver.
    fn allocate(&self, index: usize, size: u64) -> Option<u64> {
        let cached = lock(&self.devices[index]).allocate_cached(size, 0, &Nobody).unwrap();
        let block = match cached.or_else(|miss| lock(&self.devices[index]).allocate_missed(miss)) {
            Err(DeviceError::OutOfMemory { .. }) => return None,
            block => block.unwrap(),
        };
        let (mut live, end) = (self.live.lock().unwrap(), block.address + size);
        assert!(live.range(..end).next_back().is_none_or(|(_, &end)| end <= block.address));
        live.insert(block.address, end);
        Some(block.address)
    }

    fn free(&self, address: u64) {
        self.live.lock().unwrap().remove(&address);
        lock(&self.devices[OWNERS.owner_of(address) as usize]).free(address).unwrap();
    }

    fn empty_cache(&self, index: usize) {
        let mut device = lock(&self.devices[index]);
        device.pool.empty_cache(None).unwrap();
        device.pool.validate().unwrap();
    }
}

fn threads_share_two_devices(paged: bool) {
    let machine = Arc::new(Machine::new(paged));
    let handed_over = Arc::new(Mutex::new(None));
    let worker = |turn: usize| {
        let (machine, handed_over) = (machine.clone(), handed_over.clone());
        thread::spawn(move || {
            for (round, size) in [3 * MIB, 14 * MIB, 4096].into_iter().enumerate() {
                let index = (turn + round) % 2;
                let block = machine.allocate(index, size);
                let earlier = std::mem::replace(&mut *lock(&handed_over), block);
                earlier.into_iter().for_each(|address| machine.free(address));
                machine.empty_cache(1 - index);
            }
        })
    };
    [0, 1, 2].map(worker).into_iter().for_each(|thread| thread.join().unwrap());
    lock(&handed_over).take().into_iter().for_each(|address| machine.free(address));
    (0..2).for_each(|index| machine.empty_cache(index));
    assert_eq!(machine.card.used(), 0);
}

#[test]
fn a_free_finds_its_device_and_no_byte_is_handed_out_twice() {
    for paged in [false, true] {
        shuttle::check_random(move || threads_share_two_devices(paged), SCHEDULES);
        shuttle::check_pct(move || threads_share_two_devices(paged), SCHEDULES, 4);
    }
}

/// Shuttle's waits never time out, so a lost wake-up is a deadlock here.
#[test]
fn grave_news_is_written_before_its_bearer_goes_on() {
    let scenario = || {
        let flusher = Arc::new(flusher::ReportFlusher::default());
        let (device, disk) = (Arc::new(Mutex::new(0)), Arc::new(Mutex::new(0)));
        let bearer = |news| {
            let (flusher, device, disk) = (flusher.clone(), device.clone(), disk.clone());
            thread::spawn(move || {
                let change = {
                    let mut changes = lock(&device);
                    *changes += 1;
                    *changes
                };
                let written = disk.clone();
                flusher.announce(news, move |_| {
                    let seen = *lock(&device);
                    *lock(&written) = seen;
                });
                assert!(news == News::Plain || *lock(&disk) >= change);
            })
        };
        let bearers = [News::Grave, News::Plain, News::Grave].map(bearer);
        bearers.into_iter().for_each(|thread| thread.join().unwrap());
        flusher.stop();
    };
    shuttle::check_random(scenario, SCHEDULES);
}
