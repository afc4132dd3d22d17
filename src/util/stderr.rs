//! Writing to a job's stderr, and to nothing else that has come to be descriptor 2.
//!
//! A job that has no stderr gets that number for the next file it opens. Such a file is told from a
//! redirection by its close-on-exec flag: Python and Rust set it on all that they open, `dup2`
//! clears it, and no inherited descriptor has it.

use super::os::FileId;
use std::io;
use std::os::fd::RawFd;

const STDERR: RawFd = libc::STDERR_FILENO;
/// How many descriptors are searched for the source of a redirection.
const SEARCHED: RawFd = 256;

/// What descriptor 2 was when the job started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stderr {
    /// It was this file.
    Open(FileId),
    /// The job was started without one, or had closed it before vramscope could look.
    Closed,
}

fn is_inheritable(descriptor: RawFd) -> bool {
    // SAFETY: the call takes no pointer, and fails for a descriptor that is not open.
    unsafe { libc::fcntl(descriptor, libc::F_GETFD) == 0 }
}

impl Stderr {
    /// Takes descriptor 2 as it is now for the one that the job started with.
    pub fn now() -> Self {
        FileId::of(STDERR).filter(|_| is_inheritable(STDERR)).map_or(Self::Closed, Self::Open)
    }

    /// Whether descriptor 2 is the job's first stderr, or one that it has redirected on purpose.
    fn is_meant(self) -> bool {
        let Some(file) = FileId::of(STDERR) else { return false };
        match self {
            Self::Open(first) => file == first || is_inheritable(STDERR),
            // A C library opens files without the flag, so this also takes the source of a `dup2`.
            Self::Closed => {
                let mut others = (0..SEARCHED).filter(|&other| other != STDERR);
                is_inheritable(STDERR) && others.any(|other| FileId::of(other) == Some(file))
            }
        }
    }

    /// Writes `text`, or drops it if the job has no stderr. This waits for a full pipe and raises
    /// `SIGPIPE` at a broken one, so it belongs on a thread from [`super::os::spawn`].
    pub fn write(self, text: &str) {
        let mut rest = text.as_bytes();
        while !rest.is_empty() && self.is_meant() {
            // SAFETY: the pointer and the length are those of a slice.
            let count = unsafe { libc::write(STDERR, rest.as_ptr().cast(), rest.len()) };
            match usize::try_from(count).map_err(|_| io::Error::last_os_error().kind()) {
                Ok(count @ 1..) => rest = &rest[count..],
                Err(io::ErrorKind::WouldBlock) => {
                    let mut room = libc::pollfd { fd: STDERR, events: libc::POLLOUT, revents: 0 };
                    // SAFETY: the pointer is to one entry.
                    unsafe { libc::poll(&mut room, 1, -1) };
                }
                _ => return,
            }
        }
    }
}
