//! The memory that a job shares with its copy. A pipe would put a descriptor in the job, which the
//! job could close, or pass on to its children.

use std::io;
use std::ptr::{NonNull, null, null_mut};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

/// How far the copy has come. It ends in one of the last three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It may still have the job's descriptors, and has not shown that it can start a thread.
    Born,
    Running,
    Done,
    Stuck,
    Crashed,
}

const STAGES: [Stage; 5] = [Stage::Born, Stage::Running, Stage::Done, Stage::Stuck, Stage::Crashed];

/// The start of the shared memory. All zeros is its first state.
#[repr(C)]
pub struct Header {
    /// The copy's process id, or the negated error number if the system refused to make it.
    pub pid: AtomicI32,
    /// Counters that each side advances to show that it is alive.
    pub job_beats: AtomicU32,
    pub copy_beats: AtomicU32,
    /// Whether the copy is to end.
    pub is_cancelled: AtomicBool,
    stage: AtomicU32,
    /// A futex that counts the changes of `stage` and `latest`.
    changes: AtomicU32,
    /// Where the latest message starts, in the high half, and where it ends.
    latest: AtomicU64,
}

impl Header {
    pub fn stage(&self) -> Stage {
        STAGES.get(self.stage.load(SeqCst) as usize).copied().unwrap_or(Stage::Crashed)
    }

    /// Sets the stage, and wakes the job. A signal handler may call it.
    pub fn set_stage(&self, stage: Stage) {
        self.stage.store(stage as u32, SeqCst);
        self.wake();
    }

    fn wake(&self) {
        self.changes.fetch_add(1, SeqCst);
        // SAFETY: the address is that of an aligned 32-bit word.
        unsafe {
            libc::syscall(libc::SYS_futex, self.changes.as_ptr(), libc::FUTEX_WAKE, i32::MAX)
        };
    }

    /// Waits up to `limit` until there have been more changes than `seen`. Returns their number.
    pub fn wait(&self, seen: u32, limit: Duration) -> u32 {
        let limit =
            libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos() as _ };
        let word = self.changes.as_ptr();
        // SAFETY: as in `wake`, with a time that outlives the call.
        unsafe {
            libc::syscall(libc::SYS_futex, word, libc::FUTEX_WAIT, seen, &limit, null::<u32>(), 0)
        };
        self.changes.load(SeqCst)
    }
}

/// A [`Header`], then the copy's messages. Each is appended, and supersedes those before it.
pub struct Mailbox {
    header: NonNull<Header>,
    /// The bytes for messages.
    room: usize,
}

// SAFETY: the header is atomic, and a message's bytes are never written once it is published.
unsafe impl Send for Mailbox {}
// SAFETY: as above. Only the copy's one searching thread posts.
unsafe impl Sync for Mailbox {}

impl Mailbox {
    /// A mailbox with `room` bytes for messages. Only the pages that are written cost memory.
    pub fn new(room: u32) -> io::Result<Self> {
        let (room, access) = (room as usize, libc::PROT_READ | libc::PROT_WRITE);
        let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
        let start =
            unsafe { libc::mmap(null_mut(), size_of::<Header>() + room, access, flags, -1, 0) };
        let header = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
        Ok(Self { header: header.ok_or_else(io::Error::last_os_error)?, room })
    }

    pub fn header(&self) -> &Header {
        // SAFETY: the mapping is aligned and lives as long as `self`, and any bits are a header but
        // for the flag, which is only stored as a `bool`.
        unsafe { self.header.as_ref() }
    }

    fn messages(&self) -> *mut u8 {
        self.header.as_ptr().wrapping_add(1).cast()
    }

    /// Publishes a message. Returns whether there was room.
    pub fn post(&self, message: &[u8]) -> bool {
        let start = self.header().latest.load(SeqCst) as u32 as usize;
        let end = start + message.len();
        if end <= self.room {
            // SAFETY: the bytes lie in the mapping, after all that the job may be reading.
            unsafe { self.messages().add(start).copy_from(message.as_ptr(), message.len()) };
            self.header().latest.store((start as u64) << 32 | end as u64, SeqCst);
            self.header().wake();
        }
        end <= self.room
    }

    /// The latest message, if it ends after `read`, which then moves to its end.
    pub fn take(&self, read: &mut usize) -> Option<Vec<u8>> {
        let latest = self.header().latest.load(SeqCst);
        let (start, end) = ((latest >> 32) as usize, latest as u32 as usize);
        if end <= *read || start > end || end > self.room {
            return None;
        }
        *read = end;
        // SAFETY: the range was checked above, so even a copy that has run wild cannot misplace it.
        Some(
            unsafe { std::slice::from_raw_parts(self.messages().add(start), end - start) }.to_vec(),
        )
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // SAFETY: the range is the mapping that `new` made, and no reference into it outlives `self`.
        unsafe { libc::munmap(self.header.as_ptr().cast(), size_of::<Header>() + self.room) };
    }
}
