//! Where memory comes from. The only `unsafe` code of this crate is below this module.

mod counted;
#[allow(unsafe_code)]
pub mod cuda;
#[allow(unsafe_code)]
pub mod host;
pub mod model;
#[allow(unsafe_code)]
mod nvml;

pub use counted::Counted;

pub type Address = u64;

/// A queue of device work. Handle 0 is the default stream of its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream {
    pub device: u32,
    pub handle: u64,
}

/// CUDA's handle for "this thread's stream".
pub const PER_THREAD_STREAM: u64 = 2;

/// A mark in a stream, complete once the work queued before it is.
#[derive(Debug)]
pub struct Event {
    device: u32,
    handle: u64,
    /// Its twin in another CUDA context of the device, or 0.
    in_guest: u64,
}

/// Physical memory that has no address until it is mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageHandle(pub u64);

/// Every page, and every address at which one is mapped, is a multiple of this.
pub const PAGE_GRAIN: u64 = 2 << 20;

/// The whole card, whoever uses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Card {
    pub free: u64,
    pub total: u64,
}

/// Another process with memory on the card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Process {
    pub pid: u32,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DriverError {
    #[error("CUDA error: out of memory")]
    OutOfMemory,
    /// The prefix is PyTorch's, because frameworks match on it.
    #[error("CUDA error: {text} ({call} returned {code})")]
    Call { call: &'static str, code: u32, text: String },
    #[error("{0}")]
    Unavailable(String),
}

/// The memory and events of one device.
pub trait Driver: Send {
    /// A new segment, aligned to at least 512 bytes.
    fn allocate(&mut self, size: u64) -> Result<Address, DriverError>;
    /// Gives back a whole segment. This may wait for the device.
    fn release(&mut self, address: Address) -> Result<(), DriverError>;
    fn card(&mut self) -> Result<Card, DriverError>;
    /// As far as the platform tells.
    fn other_processes(&mut self) -> Vec<Process> {
        Vec::new()
    }
    /// Marks the end of the work now queued on `stream`, which may be another device's.
    fn record(&mut self, stream: Stream) -> Result<Event, DriverError>;
    fn is_complete(&mut self, event: &Event) -> Result<bool, DriverError>;
    fn wait(&mut self, event: &Event) -> Result<(), DriverError>;
    /// Takes back an event that is no longer needed.
    fn recycle(&mut self, _event: Event) {}
    /// Whether work queued on `stream` would go into a graph instead of running.
    fn is_capturing(&mut self, _stream: Stream) -> Result<bool, DriverError> {
        Ok(false)
    }
    /// What another process needs to open the segment at `address`.
    fn export(&mut self, _address: Address) -> Result<Vec<u8>, DriverError> {
        Err(DriverError::Unavailable("this driver cannot share memory between processes".into()))
    }
    /// Fails with [`DriverError::Unavailable`] if the device has no virtual memory.
    fn pager(&mut self) -> Result<&mut dyn Pager, DriverError> {
        Err(DriverError::Unavailable("this driver has no virtual memory".into()))
    }
}

/// Addresses and physical memory, taken apart. A page is mapped whole, at any number of addresses.
pub trait Pager {
    /// A range of addresses with no memory behind it.
    fn reserve(&mut self, size: u64) -> Result<Address, DriverError>;
    /// Gives back a whole range in which nothing is mapped.
    fn unreserve(&mut self, address: Address, size: u64) -> Result<(), DriverError>;
    fn create(&mut self, size: u64) -> Result<PageHandle, DriverError>;
    /// Gives back a page that is mapped nowhere.
    fn destroy(&mut self, page: PageHandle) -> Result<(), DriverError>;
    fn map(&mut self, address: Address, size: u64, page: PageHandle) -> Result<(), DriverError>;
    /// Lets the device and its peers use adjacent mappings.
    fn grant(&mut self, address: Address, size: u64) -> Result<(), DriverError>;
    /// Removes adjacent mappings. It does not wait for the work that uses them.
    fn unmap(&mut self, address: Address, size: u64) -> Result<(), DriverError>;
    /// Waits for all work on the device.
    fn synchronize(&mut self) -> Result<(), DriverError>;
    /// Includes `peer` in later grants.
    fn add_peer(&mut self, _peer: u32) {}
    /// What another process needs to map these pages, given with their sizes, one after another.
    fn export_pages(&mut self, _pages: &[(PageHandle, u64)]) -> Result<Vec<u8>, DriverError> {
        Err(DriverError::Unavailable("this driver cannot share memory between processes".into()))
    }
}
