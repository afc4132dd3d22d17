//! Pages of host memory: parts of one in-memory file (a memfd), each of which can be mapped any
//! number of times.
//!
//! Such mappings are shared, so a forked child would write into its parent's tensors. It gets a
//! copy of the file instead, made while the fork waits.

use super::HostDriver;
use crate::driver::{Address, DriverError, PageHandle, Pager};
use crate::util::{os::KeptFile, stderr::Stderr};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// The file that holds every page, with a record of where each is mapped.
struct Store {
    file: KeptFile,
    /// The file's length. It only grows: a destroyed page leaves a hole, and its offset is not
    /// reused.
    length: u64,
    /// The size of each page by its offset in the file, which is also its handle.
    pages: BTreeMap<u64, u64>,
    /// The size of each reserved range, by address.
    ranges: BTreeMap<Address, u64>,
    /// The offset of the page that is mapped at each address.
    mappings: BTreeMap<Address, u64>,
}

/// One store serves every host driver, because a fork has to copy the pages of the whole process.
static STORE: Mutex<Option<Store>> = Mutex::new(None);

fn store() -> MutexGuard<'static, Option<Store>> {
    STORE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn with_store<T>(work: impl FnOnce(&mut Store) -> io::Result<T>) -> Result<T, DriverError> {
    let result = store().as_mut().map_or(Err(io::ErrorKind::NotFound.into()), work);
    result.map_err(|error| match error.kind() {
        io::ErrorKind::OutOfMemory => DriverError::OutOfMemory,
        _ => DriverError::Unavailable(format!("the host driver cannot map pages ({error})")),
    })
}

fn memory_file() -> io::Result<KeptFile> {
    // SAFETY: the name is a C string, and the new descriptor has no other owner.
    unsafe {
        match libc::memfd_create(c"vramscope".as_ptr(), libc::MFD_CLOEXEC) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => KeptFile::new(File::from_raw_fd(descriptor)),
        }
    }
}

/// Creates the store, unless it exists.
pub(super) fn open() -> Result<(), DriverError> {
    let mut store = store();
    if store.is_none() {
        let file = memory_file().map_err(|error| {
            DriverError::Unavailable(format!("the host has no files in memory ({error})"))
        })?;
        let (length, pages, ranges, mappings) = Default::default();
        *store = Some(Store { file, length, pages, ranges, mappings });
    }
    Ok(())
}

impl Store {
    /// Maps the page at `offset` at `address`. With `None`, it makes the addresses inaccessible and
    /// keeps them reserved.
    fn place(&self, address: Address, size: u64, offset: Option<u64>) -> io::Result<()> {
        let range = self.ranges.range(..=address).next_back();
        if range.is_none_or(|(start, length)| address + size > start + length) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let (access, flags, file) = match offset {
            Some(_) => {
                (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, self.file.get()?.as_raw_fd())
            }
            None => (libc::PROT_NONE, UNBACKED, -1),
        };
        let (flags, offset) = (flags | libc::MAP_FIXED, offset.unwrap_or(0) as i64);
        // SAFETY: the addresses are in a range of ours, in which no Rust value lives.
        checked(unsafe {
            libc::mmap(address as *mut _, size as usize, access, flags, file, offset)
        })
        .map(drop)
    }

    /// A new file with the contents of every page, at the same offsets.
    fn copy(&self) -> io::Result<KeptFile> {
        let copy = memory_file()?;
        let (mut from, mut to) = (self.file.get()?, copy.get()?);
        to.set_len(self.length)?;
        for (&offset, &size) in &self.pages {
            from.seek(SeekFrom::Start(offset))?;
            to.seek(SeekFrom::Start(offset))?;
            io::copy(&mut from.take(size), &mut to)?;
        }
        Ok(copy)
    }

    /// Switches to `file`, and maps every mapping again from it.
    fn move_to(&mut self, file: KeptFile) -> io::Result<()> {
        self.file = file;
        let mut mappings = self.mappings.iter();
        mappings.try_for_each(|(&at, &offset)| self.place(at, self.pages[&offset], Some(offset)))
    }
}

/// The `mmap` flags for addresses with no memory behind them.
const UNBACKED: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

fn checked(address: *mut libc::c_void) -> io::Result<Address> {
    if address == libc::MAP_FAILED {
        Err(io::Error::last_os_error())
    } else {
        Ok(address as Address)
    }
}

impl Pager for HostDriver {
    fn reserve(&mut self, size: u64) -> Result<Address, DriverError> {
        with_store(|store| {
            // SAFETY: a new anonymous mapping at an address of the kernel's choice aliases nothing.
            let address = checked(unsafe {
                libc::mmap(std::ptr::null_mut(), size as usize, libc::PROT_NONE, UNBACKED, -1, 0)
            })?;
            store.ranges.insert(address, size);
            Ok(address)
        })
    }

    fn unreserve(&mut self, address: Address, _size: u64) -> Result<(), DriverError> {
        with_store(|store| {
            let size = store.ranges.remove(&address).ok_or(io::ErrorKind::InvalidInput)?;
            // SAFETY: the range is exactly one that `reserve` made; no Rust value lives in it.
            unsafe { libc::munmap(address as *mut _, size as usize) };
            Ok(())
        })
    }

    fn create(&mut self, size: u64) -> Result<PageHandle, DriverError> {
        if size > self.capacity - self.used {
            return Err(DriverError::OutOfMemory);
        }
        with_store(|store| {
            let offset = store.length;
            store.file.get()?.set_len(offset + size)?;
            store.pages.insert(offset, size);
            (store.length, self.used) = (offset + size, self.used + size);
            Ok(PageHandle(offset))
        })
    }

    fn destroy(&mut self, PageHandle(offset): PageHandle) -> Result<(), DriverError> {
        with_store(|store| {
            let &size = store.pages.get(&offset).ok_or(io::ErrorKind::InvalidInput)?;
            let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
            // SAFETY: fallocate takes no pointers.
            if unsafe {
                libc::fallocate(store.file.get()?.as_raw_fd(), mode, offset as i64, size as i64)
            } != 0
            {
                return Err(io::Error::last_os_error());
            }
            store.pages.remove(&offset);
            self.used -= size;
            Ok(())
        })
    }

    fn map(&mut self, address: Address, size: u64, page: PageHandle) -> Result<(), DriverError> {
        with_store(|store| {
            store
                .place(address, size, Some(page.0))
                .map(|()| _ = store.mappings.insert(address, page.0))
        })
    }

    fn grant(&mut self, _address: Address, _size: u64) -> Result<(), DriverError> {
        Ok(())
    }

    fn unmap(&mut self, address: Address, size: u64) -> Result<(), DriverError> {
        with_store(|store| {
            store.place(address, size, None)?;
            while let Some((&start, _)) = store.mappings.range(address..address + size).next() {
                store.mappings.remove(&start);
            }
            Ok(())
        })
    }

    fn synchronize(&mut self) -> Result<(), DriverError> {
        Ok(())
    }
}

/// What is held across a fork: the store's lock, and the child's copy of the file if there is one.
type Fork = (MutexGuard<'static, Option<Store>>, Option<io::Result<KeptFile>>);

thread_local! {
    static FORK: Cell<Option<Fork>> = const { Cell::new(None) };
}

/// Registers, once, the fork handlers that give a child its own pages. Handlers that are registered
/// later run earlier before a fork, so a caller's locks are taken before the store's.
pub(super) fn prepare_for_forks() {
    extern "C" fn before() {
        let store = store();
        let copy = store.as_ref().map(Store::copy);
        let _ = FORK.try_with(|fork| fork.set(Some((store, copy))));
    }
    extern "C" fn in_parent() {
        let _ = FORK.try_with(Cell::take);
    }
    extern "C" fn in_child() {
        let Ok(Some((mut store, Some(copy)))) = FORK.try_with(Cell::take) else { return };
        if let Some(Err(error)) = store.as_mut().map(|store| store.move_to(copy?)) {
            // Going on would corrupt the parent.
            let why = "vramscope: a forked process cannot have its own copy of the host's pages";
            Stderr::now().write(&format!("{why} ({error}); use expandable_segments:False\n"));
            std::process::abort();
        }
    }
    static ONCE: Once = Once::new();
    // SAFETY: the handlers are ordinary functions that last as long as the process.
    ONCE.call_once(|| unsafe {
        _ = libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child))
    });
}
