//! The sparse files that hold device memory: this process's own, and those it imports from.
//!
//! Far above the memory, a file has a *ticket* for each page: the size and device of the exported
//! memory that starts there, or zeros. An exported descriptor's position is the memory's offset.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::model::{GRANULARITY, OWN_FILE, Place, Share};

const LENGTH: u64 = 1 << 60;
const WORD: usize = size_of::<usize>();

pub struct Files(Mutex<Vec<File>>);

impl Files {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"standin".as_ptr(), libc::MFD_CLOEXEC) };
        check(descriptor >= 0)?;
        // SAFETY: the descriptor is open and has no other owner.
        let file = unsafe { File::from_raw_fd(descriptor) };
        file.set_len(LENGTH)?;
        Ok(Self(Mutex::new(vec![file])))
    }

    /// Stays open for the life of the process.
    pub fn descriptor(&self, file: usize) -> c_int {
        self.all()[file].as_raw_fd()
    }

    /// A size of 0 withdraws the ticket.
    pub fn write_ticket(&self, offset: usize, size: usize, device: usize) -> io::Result<()> {
        let ticket = [size, device].map(usize::to_le_bytes);
        self.all()[OWN_FILE].write_all_at(ticket.as_flattened(), ticket_position(offset))
    }

    pub fn read_ticket(&self, place: Place) -> Option<Share> {
        let mut ticket = [[0; WORD]; 2];
        let position = ticket_position(place.offset);
        self.all()[place.file].read_exact_at(ticket.as_flattened_mut(), position).ok()?;
        let [size, device] = ticket.map(usize::from_le_bytes);
        (size > 0).then_some(Share { place, size, device })
    }

    /// A new descriptor, owned by the caller, that stands for the memory at `place`.
    pub fn export(&self, place: Place) -> io::Result<c_int> {
        let mut file = reopen("self", self.descriptor(place.file))?;
        file.seek(SeekFrom::Start(place.offset as u64))?;
        Ok(file.into_raw_fd())
    }

    /// What a descriptor from `export` stands for. The caller keeps the descriptor.
    pub fn import(&self, descriptor: c_int) -> Option<Share> {
        // SAFETY: the call takes no pointer, and only reads the position.
        let offset = unsafe { libc::lseek(descriptor, 0, libc::SEEK_CUR) };
        self.find("self", descriptor, offset.try_into().ok()?)
    }

    /// What is exported at `offset` of the file that `process` has open as `descriptor`.
    pub fn find(&self, process: &str, descriptor: c_int, offset: usize) -> Option<Share> {
        let file = self.number(reopen(process, descriptor).ok()?)?;
        self.read_ticket(Place { file, offset })
    }

    fn number(&self, file: File) -> Option<usize> {
        let inode = file.metadata().ok().filter(|it| it.len() == LENGTH)?.ino();
        let mut all = self.all();
        let known = all.iter().position(|it| it.metadata().is_ok_and(|it| it.ino() == inode));
        known.or_else(|| {
            all.push(file);
            Some(all.len() - 1)
        })
    }

    fn all(&self) -> MutexGuard<'_, Vec<File>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Unlike a duplicate, the result has a position of its own.
fn reopen(process: &str, descriptor: c_int) -> io::Result<File> {
    File::options().read(true).write(true).open(format!("/proc/{process}/fd/{descriptor}"))
}

fn ticket_position(offset: usize) -> u64 {
    LENGTH / 2 + (offset / GRANULARITY * 2 * WORD) as u64
}

pub fn check(succeeded: bool) -> io::Result<()> {
    if succeeded { Ok(()) } else { Err(io::Error::last_os_error()) }
}
