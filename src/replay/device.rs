//! A device on which a file's events are acted out, and the report that comes of it.

use crate::device::{Device, DeviceName};
use crate::driver::model::ModelDriver;
use crate::driver::{Address, Card, Driver, DriverError, Event, Pager, Stream};
use crate::pool::import::Owner;
use crate::pool::{Policy, Pool, Refusal, Tag, TieBreak};
use crate::report::{DeviceReport, Origin, Process, Report, Sources};
use crate::trace::{Header, MAX_LIVE, Room};
use crate::track::{Caller, Signal, SiteId};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

/// A file that has more than this reserved on one device is refused.
pub const MAX_RESERVED: u64 = 4 * MAX_LIVE;

/// It grants every request, since the job's were granted, and describes the card as it is told to.
struct ReplayDriver {
    card: Arc<Mutex<Option<Card>>>,
    next: Address,
    model: ModelDriver,
}

impl Driver for ReplayDriver {
    fn allocate(&mut self, size: u64) -> Result<Address, DriverError> {
        let address = self.next;
        self.next = address.checked_add(size).ok_or(DriverError::OutOfMemory)?;
        Ok(address)
    }

    fn release(&mut self, _address: Address) -> Result<(), DriverError> {
        Ok(())
    }

    fn card(&mut self) -> Result<Card, DriverError> {
        let card = *self.card.lock().unwrap_or_else(PoisonError::into_inner);
        card.ok_or_else(|| DriverError::Unavailable("the file does not describe the card".into()))
    }

    fn record(&mut self, stream: Stream) -> Result<Event, DriverError> {
        self.model.record(stream)
    }

    fn is_complete(&mut self, event: &Event) -> Result<bool, DriverError> {
        self.model.is_complete(event)
    }

    fn wait(&mut self, event: &Event) -> Result<(), DriverError> {
        self.model.wait(event)
    }

    fn pager(&mut self) -> Result<&mut dyn Pager, DriverError> {
        self.model.pager()
    }
}

pub struct ReplayDevice {
    pub device: Device,
    pub room: Option<Room>,
    /// Whether the job was under way when the file's history began.
    pub starts_late: bool,
    card: Arc<Mutex<Option<Card>>>,
}

/// For a trace with no header.
impl Default for ReplayDevice {
    fn default() -> Self {
        Self::new(DeviceName::Cuda(0), Policy::default(), Header::default().tie_break())
    }
}

impl ReplayDevice {
    pub fn new(name: DeviceName, policy: Policy, tie_break: TieBreak) -> Self {
        let card = Arc::<Mutex<_>>::default();
        // The model's pages start at 2^50. PyTorch's viewer is exact below 2^53.
        let model = ModelDriver::prompt(super::ROOMY);
        let driver = Box::new(ReplayDriver { card: card.clone(), next: 1 << 52, model });
        let device = Device::new(name, Pool::new(0, driver, policy, tie_break));
        Self { device, room: None, starts_late: false, card }
    }

    pub fn reserved(&self) -> u64 {
        self.device.pool.stats().reserved_bytes.now()
    }

    pub fn set_room(&mut self, room: Option<Room>) -> Option<Card> {
        let reserved = self.reserved();
        let card = room.map(|Room { total, outside, .. }| Card {
            free: total.saturating_sub(outside).saturating_sub(reserved),
            total,
        });
        self.device.pool.replace_limit(room.and_then(|room| room.limit));
        *self.card.lock().unwrap_or_else(PoisonError::into_inner) = card;
        card
    }

    pub fn request(&mut self, size: u64, caller: &impl Caller) -> Tag {
        self.set_room(self.room);
        let tag = self.device.note_request(size, caller);
        self.device.take_alerts();
        tag
    }

    pub fn signal(&mut self, signal: &Signal) {
        self.set_room(self.room);
        self.device.signal(signal);
        self.device.take_alerts();
    }

    /// A request for a block of `size` ran out of memory. The pool has already released its cache.
    pub fn refuse(&mut self, size: u64, owner: Owner, site: SiteId, time: Option<f64>) {
        let refusal = Refusal {
            block_size: size,
            segment_size: self.device.pool.policy().segment_size(size),
            stream: owner.stream,
            pool: owner.pool,
            card: self.set_room(self.room).unwrap_or_default(),
            limit: self.device.pool.limit(),
            rejected: false,
        };
        self.device.note_refusal(&refusal, site, time, self.starts_late);
    }

    pub fn report(&mut self) -> DeviceReport {
        self.set_room(self.room);
        self.device.finish();
        DeviceReport::new(&mut self.device)
    }
}

/// The report of the file at `path`.
pub fn report_of(
    path: &Path,
    origin: Origin,
    notes: Vec<String>,
    devices: Vec<DeviceReport>,
) -> Report {
    let program = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    Report { origin, ..Report::new(Process { program, ..Process::default() }, notes, devices) }
}

/// Adds source lines from this machine to the report of a trace or a snapshot.
pub fn add_excerpts(report: &mut Report) {
    Sources::only_python().add_excerpts(report);
    if !report.excerpts.is_empty() {
        report.notes.push(
            "Source lines are from this machine's files, which may have changed since the job ran."
                .into(),
        );
    }
}
