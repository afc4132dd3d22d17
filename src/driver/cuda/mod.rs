//! The CUDA driver. Every call into it is in this module.

mod api;
mod context;
mod devices;
mod events;
mod host_memory;
mod ipc;
mod pages;
mod processes;

pub use api::{OUT_OF_MEMORY, is_installed};
pub use devices::{describe, device_count, device_of, is_in_use, synchronize, uuid, version};
pub use events::is_capturing;
pub use ipc::Import;

use super::{Address, Card, Driver, DriverError, Event, HostAllocator, Pager, Process, Stream};
use api::{Api, NOT_READY, call};
use context::{on_device, wait_for_guest};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// `cudaMalloc` and `cudaFree` of the CUDA runtime that the job uses. Each works on the current
/// context, and returns CUDA's status code.
pub trait Runtime: Send {
    /// Allocates `size` bytes, and stores where they are in `address`.
    fn malloc(&self, size: u64, address: &mut Address) -> u32;
    /// Frees the allocation at `address`.
    fn free(&self, address: Address) -> u32;
}

/// One CUDA device. It touches the driver only when first used, so idle devices get no context.
pub struct CudaDriver {
    device: u32,
    /// Where segments come from, if not from the driver itself.
    runtime: Option<Box<dyn Runtime>>,
    /// This process's id in NVML's lists, once that is known.
    listed_as: Option<u32>,
    /// Events to reuse, by device.
    spare_events: FxHashMap<u32, Vec<u64>>,
    /// `None` until the device is found to have virtual memory.
    paging: Option<pages::Features>,
    /// The other devices that may use mapped memory.
    peers: Vec<u32>,
    /// For each mapping, how many devices have access to it, counting this device and then `peers`
    /// in order.
    granted: BTreeMap<Address, usize>,
    exports: ipc::Exports,
}

impl CudaDriver {
    /// A driver for the device with this index. It makes no CUDA call, so the index is not checked.
    pub fn new(device: u32) -> Self {
        let (spare_events, paging, peers, granted, exports) = Default::default();
        Self {
            device,
            runtime: None,
            listed_as: None,
            spare_events,
            paging,
            peers,
            granted,
            exports,
        }
    }

    /// Takes segments through `runtime`, where tools that interpose `cudaMalloc` see them.
    pub fn through(self, runtime: Option<Box<dyn Runtime>>) -> Self {
        Self { runtime, ..self }
    }
}

impl Driver for CudaDriver {
    fn allocate(&mut self, size: u64) -> Result<Address, DriverError> {
        let mut address = 0;
        on_device(self.device, |api| match &self.runtime {
            Some(runtime) => api.check("cudaMalloc", Some(runtime.malloc(size, &mut address))),
            None => call!(api.cuMemAlloc_v2(&mut address, size as usize)),
        })?;
        Ok(address)
    }

    fn release(&mut self, address: Address) -> Result<(), DriverError> {
        wait_for_guest(self.device)?;
        on_device(self.device, |api| match &self.runtime {
            Some(runtime) => api.check("cudaFree", Some(runtime.free(address))),
            None => call!(api.cuMemFree_v2(address)),
        })
    }

    fn card(&mut self) -> Result<Card, DriverError> {
        let (mut free, mut total) = (0, 0);
        on_device(self.device, |api| call!(api.cuMemGetInfo_v2(&mut free, &mut total)))?;
        Ok(Card { free: free as u64, total: total as u64 })
    }

    fn other_processes(&mut self) -> Vec<Process> {
        self.list_others().unwrap_or_default()
    }

    fn record(&mut self, stream: Stream) -> Result<Event, DriverError> {
        self.record_event(stream)
    }

    fn is_complete(&mut self, event: &Event) -> Result<bool, DriverError> {
        let query = |api: &Api| event.handles().try_for_each(|it| call!(api.cuEventQuery(it)));
        match on_device(event.device, query) {
            Err(DriverError::Call { code: NOT_READY, .. }) => Ok(false),
            queried => queried.map(|()| true),
        }
    }

    fn wait(&mut self, event: &Event) -> Result<(), DriverError> {
        let wait = |api: &Api| event.handles().try_for_each(|it| call!(api.cuEventSynchronize(it)));
        on_device(event.device, wait)
    }

    fn recycle(&mut self, event: Event) {
        self.recycle_event(event);
    }

    fn is_capturing(&mut self, stream: Stream) -> Result<bool, DriverError> {
        is_capturing(stream)
    }

    fn export(&mut self, address: Address) -> Result<Vec<u8>, DriverError> {
        self.export_segment(address)
    }

    fn pager(&mut self) -> Result<&mut dyn Pager, DriverError> {
        if self.paging.is_none() {
            self.paging = Some(self.paging_features()?);
        }
        Ok(self)
    }

    fn host_memory(&mut self) -> Result<&mut dyn HostAllocator, DriverError> {
        self.check_host_memory()?;
        Ok(self)
    }
}
