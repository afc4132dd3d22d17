//! Sharing device memory between processes, through CUDA IPC handles or file descriptors.
//!
//! A handle is a version byte, a kind byte and a body. For a segment the three are PyTorch's, so
//! the other process may use either allocator. For pages the kind is ours, and the body is 64-bit
//! words: the process id, then a serial number, a file descriptor and a size for each page.

use super::CudaDriver;
use super::api::{IpcHandle, call};
use super::context::{on_device, wait_for_guest};
use super::pages::DESCRIPTOR;
use crate::driver::{Address, DriverError, PageHandle, Pager};
use rustc_hash::FxHashMap;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

const VERSION: u8 = 1;
const SEGMENT: u8 = b'c';
const PYTORCH_PAGES: u8 = b'e';
const PAGES: u8 = b'v';
const LAZY_PEER_ACCESS: u32 = 1;

/// The file descriptors of exported pages. Each stays open as long as its page exists, since
/// another process may ask for it at any time.
#[derive(Default)]
pub(super) struct Exports {
    /// Each page's serial number and descriptor. Descriptor numbers are reused, so the serial
    /// number keeps the handles of two pages apart.
    open: FxHashMap<PageHandle, (u64, OwnedFd)>,
    serial: u64,
}

impl Exports {
    /// Closes the page's descriptor, if it was exported.
    pub fn forget(&mut self, page: PageHandle) {
        self.open.remove(&page);
    }
}

impl CudaDriver {
    /// The handle of the segment at `address`, in PyTorch's format.
    pub(super) fn export_segment(&mut self, address: Address) -> Result<Vec<u8>, DriverError> {
        let mut handle = IpcHandle([0; 64]);
        on_device(self.device, |api| call!(api.cuIpcGetMemHandle(&mut handle, address)))?;
        Ok([&[VERSION, SEGMENT][..], &handle.0].concat())
    }

    /// The handle of these pages, given with their sizes. A page gets its descriptor when it is
    /// first exported.
    pub(super) fn export_descriptors(
        &mut self,
        pages: &[(PageHandle, u64)],
    ) -> Result<Vec<u8>, DriverError> {
        let mut words = vec![u64::from(std::process::id())];
        for &(page, size) in pages {
            if !self.exports.open.contains_key(&page) {
                let mut descriptor = -1;
                on_device(self.device, |api| {
                    call!(api.cuMemExportToShareableHandle(&mut descriptor, page.0, DESCRIPTOR, 0))
                })?;
                self.exports.serial += 1;
                // SAFETY: the driver has just opened the descriptor, and leaves closing it to us.
                let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor) };
                self.exports.open.insert(page, (self.exports.serial, descriptor));
            }
            let (serial, descriptor) = &self.exports.open[&page];
            words.extend([*serial, descriptor.as_raw_fd() as u64, size]);
        }
        Ok([VERSION, PAGES]
            .into_iter()
            .chain(words.into_iter().flat_map(u64::to_le_bytes))
            .collect())
    }
}

/// Another process's memory, open in this one until [`Self::close`].
pub struct Import {
    driver: CudaDriver,
    address: Address,
    /// For pages: the bytes reserved, and those mapped. `None` for a segment.
    mapped: Option<(u64, u64)>,
    /// An imported page whose handle the driver has yet to take back.
    page: Option<PageHandle>,
}

impl Import {
    /// Opens `handle` for `device` and its `peers`.
    pub fn open(handle: &[u8], device: u32, peers: &[u32]) -> Result<Self, DriverError> {
        let driver = CudaDriver::new(device);
        let mut import = Self { driver, address: 0, mapped: None, page: None };
        peers.iter().for_each(|&peer| import.driver.add_peer(peer));
        match handle {
            _ if handle.len() == 64 => import.open_segment(handle)?,
            [_, SEGMENT, body @ ..] => import.open_segment(body)?,
            [VERSION, PAGES, body @ ..] => {
                if let Err(error) = import.open_pages(body) {
                    // A failure to clean up must not hide the error that caused it.
                    let _ = import.mapped.is_some().then(|| import.close());
                    return Err(error);
                }
            }
            [_, PYTORCH_PAGES, ..] => return Err(DriverError::Unavailable(
                "the tensor is in expandable segments of PyTorch's own allocator, which vramscope cannot open; use one allocator in both processes, or expandable_segments:False in the sender".into(),
            )),
            _ => return Err(malformed()),
        }
        Ok(import)
    }

    fn open_segment(&mut self, body: &[u8]) -> Result<(), DriverError> {
        let handle = IpcHandle(body.try_into().map_err(|_| malformed())?);
        on_device(self.driver.device, |api| {
            call!(api.cuIpcOpenMemHandle_v2(&mut self.address, handle, LAZY_PEER_ACCESS))
        })
    }

    /// Takes each page's descriptor from the sender, and maps the pages side by side in a new
    /// range.
    fn open_pages(&mut self, body: &[u8]) -> Result<(), DriverError> {
        let (words, []) = body.as_chunks() else { return Err(malformed()) };
        let words: Vec<_> = words.iter().copied().map(u64::from_le_bytes).collect();
        let (&owner, pages) = words.split_first().ok_or_else(malformed)?;
        let (pages @ [_, ..], []) = pages.as_chunks() else { return Err(malformed()) };
        let total = pages.iter().try_fold(0u64, |sum, &[_, _, size]| sum.checked_add(size));
        let total = total.ok_or_else(malformed)?;

        let (process, driver) =
            (descriptor_from(libc::SYS_pidfd_open, owner, 0)?, &mut self.driver);
        self.address = driver.reserve(total)?;
        let (_, mapped) = self.mapped.insert((total, 0));
        for &[_, theirs, size] in pages {
            let ours = descriptor_from(libc::SYS_pidfd_getfd, process.as_raw_fd() as u64, theirs)?;
            let (mut page, number) = (0, ours.as_raw_fd() as usize);
            on_device(driver.device, |api| {
                call!(api.cuMemImportFromShareableHandle(&mut page, number, DESCRIPTOR))
            })?;
            let page = *self.page.insert(PageHandle(page));
            driver.map(self.address + *mapped, size, page)?;
            *mapped += size;
            // The mapping keeps the memory alive.
            driver.destroy(page)?;
            self.page = None;
        }
        driver.grant(self.address, total)
    }

    /// Where the memory starts in this process.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Lets `peer` use imported pages, if they were opened for `device`. A segment needs no grant.
    pub fn add_peer(&mut self, device: u32, peer: u32) -> Result<(), DriverError> {
        let Some((size, _)) = self.mapped.filter(|_| device == self.driver.device) else {
            return Ok(());
        };
        self.driver.add_peer(peer);
        self.driver.grant(self.address, size)
    }

    /// Closes the memory, which waits for the device. Nobody else can give it back, so a failure
    /// gets a second try.
    pub fn close(mut self) -> Result<(), DriverError> {
        self.close_the_rest().or_else(|_| self.close_the_rest())
    }

    /// Undoes whatever is still open. After a failure, another call goes on from the step that
    /// failed.
    fn close_the_rest(&mut self) -> Result<(), DriverError> {
        let (driver, address) = (&mut self.driver, self.address);
        let Some((reserved, mapped)) = &mut self.mapped else {
            wait_for_guest(driver.device)?;
            return on_device(driver.device, |api| call!(api.cuIpcCloseMemHandle(address)));
        };
        if let Some(page) = self.page {
            driver.destroy(page)?;
            self.page = None;
        }
        if *mapped > 0 {
            driver.synchronize()?;
            driver.unmap(address, *mapped)?;
            *mapped = 0;
        }
        driver.unreserve(address, *reserved)
    }
}

fn malformed() -> DriverError {
    DriverError::Unavailable("the CUDA IPC handle is damaged, or from a later release".into())
}

/// Makes the system call `pidfd_open` or `pidfd_getfd`, and returns the new descriptor.
fn descriptor_from(call: libc::c_long, first: u64, second: u64) -> Result<OwnedFd, DriverError> {
    // SAFETY: both calls take only numbers, and return a new descriptor that nobody else owns.
    match unsafe { libc::syscall(call, first, second, 0u64) } {
        // SAFETY: as above.
        descriptor @ 0.. => Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) }),
        _ => Err(DriverError::Unavailable(format!(
            "cannot get the pages of a shared tensor from the process that sent it ({}). That needs Linux 5.6 and leave to trace the sender, which must still be running; or use expandable_segments:False in the sender",
            std::io::Error::last_os_error()
        ))),
    }
}
