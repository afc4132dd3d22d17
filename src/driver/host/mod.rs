//! CPU memory in the role of a card. Host work is synchronous, so events are always complete.

mod pages;

use super::{Address, Card, Driver, DriverError, Event, Pager, Stream};
use rustc_hash::FxHashMap;

/// A driver whose segments are anonymous `mmap` regions, up to a fixed capacity.
pub struct HostDriver {
    capacity: u64,
    /// The bytes of all its segments and pages.
    used: u64,
    /// The size of each segment, by address.
    mappings: FxHashMap<Address, u64>,
}

impl HostDriver {
    /// A driver with `capacity` bytes to give. With `None`, the machine's physical memory is the
    /// limit.
    pub fn new(capacity: Option<u64>) -> Self {
        pages::prepare_for_forks();
        Self {
            capacity: capacity.unwrap_or_else(physical_memory),
            used: 0,
            mappings: FxHashMap::default(),
        }
    }
}

fn physical_memory() -> u64 {
    // SAFETY: sysconf takes no pointers.
    let [pages, page_size] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    u64::try_from(pages).map_or(u64::MAX, |pages| pages * page_size as u64)
}

impl Driver for HostDriver {
    fn allocate(&mut self, size: u64) -> Result<Address, DriverError> {
        if size > self.capacity - self.used {
            return Err(DriverError::OutOfMemory);
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping at an address of the kernel's choice aliases nothing.
        let address =
            unsafe { libc::mmap(std::ptr::null_mut(), size as usize, access, flags, -1, 0) };
        if address == libc::MAP_FAILED {
            return Err(DriverError::OutOfMemory);
        }
        self.used += size;
        self.mappings.insert(address as Address, size);
        Ok(address as Address)
    }

    fn release(&mut self, address: Address) -> Result<(), DriverError> {
        let failure = |why| DriverError::Unavailable(format!("cannot unmap {address:#x}: {why}"));
        let &size =
            self.mappings.get(&address).ok_or_else(|| failure("not a segment".to_string()))?;
        // SAFETY: the range is exactly one mapping made by `allocate`; no Rust value lives in it.
        if unsafe { libc::munmap(address as *mut _, size as usize) } != 0 {
            return Err(failure(std::io::Error::last_os_error().to_string()));
        }
        self.mappings.remove(&address);
        self.used -= size;
        Ok(())
    }

    fn card(&mut self) -> Result<Card, DriverError> {
        Ok(Card { free: self.capacity - self.used, total: self.capacity })
    }

    fn record(&mut self, stream: Stream) -> Result<Event, DriverError> {
        Ok(Event { device: stream.device, handle: 0, in_guest: 0 })
    }

    fn is_complete(&mut self, _event: &Event) -> Result<bool, DriverError> {
        Ok(true)
    }

    fn wait(&mut self, _event: &Event) -> Result<(), DriverError> {
        Ok(())
    }

    fn pager(&mut self) -> Result<&mut dyn Pager, DriverError> {
        pages::open()?;
        Ok(self)
    }
}
