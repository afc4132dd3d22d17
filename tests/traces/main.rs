//! Recording, reading, replaying and diagnosing traces. `test_traces.py` covers the commands.

mod diagnosing;
mod format;
#[allow(dead_code)]
#[path = "../common/job.rs"]
mod job;
#[path = "../common/mutation.rs"]
mod mutation;
mod recording;
mod replaying;

use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use vramscope::driver::model::ModelDriver;
use vramscope::pool::{Policy, Pool, TieBreak};
use vramscope::trace::{self, Destination, Ending, Header, Opened, Recorder, Trace};

/// A file in memory, on a disk of `room` bytes.
#[derive(Clone)]
struct Disk {
    file: Arc<Mutex<Vec<u8>>>,
    warnings: Arc<Mutex<Vec<String>>>,
    room: usize,
    limit: u64,
    settings: String,
    /// While a test holds this, the disk hangs.
    gate: Arc<Mutex<()>>,
}

impl Default for Disk {
    fn default() -> Self {
        let (file, warnings, gate, settings) = Default::default();
        Self { file, warnings, gate, settings, room: usize::MAX, limit: u64::MAX }
    }
}

impl Write for Disk {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        drop(self.gate.lock());
        let mut file = self.file.lock().unwrap();
        match bytes.len().min(self.room - file.len()) {
            0 => Err(io::ErrorKind::StorageFull.into()),
            fitting => file.write(&bytes[..fitting]),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Destination for Disk {
    fn device(&self) -> u32 {
        0
    }

    fn open(&mut self) -> io::Result<Opened> {
        let (vramscope, device) = (env!("CARGO_PKG_VERSION").into(), "cuda:0".into());
        let header =
            Header { vramscope, device, settings: self.settings.clone(), ..Header::default() };
        Ok(Opened { file: Box::new(self.clone()), header, limit: self.limit })
    }

    fn stopped(&mut self, why: &str) {
        self.warnings.lock().unwrap().push(why.into());
    }
}

impl Disk {
    /// A pool on a card of this size, recorded here.
    fn pool(&self, card: u64, policy: Policy) -> Pool {
        let driver = Box::new(ModelDriver::prompt(card));
        let mut pool = Pool::new(0, driver, policy, TieBreak::OldestSegment);
        Recorder::attach(&mut pool, Box::new(self.clone()));
        pool
    }

    fn finish(&self, pool: &mut Pool, out_of_memory_in: Option<u64>) -> Vec<u8> {
        let ending = Ending { stopped: None, out_of_memory_in };
        pool.listener::<Recorder>().unwrap().end(ending)().unwrap();
        self.file.lock().unwrap().clone()
    }
}

fn read(bytes: impl AsRef<[u8]>) -> Result<Trace, String> {
    trace::read_from(bytes.as_ref()).map_err(|error| error.0)
}
