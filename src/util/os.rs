//! The few operating system calls that the standard library lacks.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::thread::JoinHandle;

/// The name of this machine, or an empty string if the system gives none.
pub fn host_name() -> String {
    let mut name = [0u8; 256];
    // SAFETY: the length leaves the buffer's last byte zero.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
}

/// Whether `path` exists and this user may write to it, according to `access(2)`.
pub fn is_writable(path: &Path) -> bool {
    let Ok(path) = CString::new(path.as_os_str().as_bytes()) else { return false };
    // SAFETY: `path` is a C string that outlives the call.
    unsafe { libc::access(path.as_ptr(), libc::W_OK) == 0 }
}

/// Starts a thread with every signal blocked, so that signals still go to the job's own threads.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    without_signals(|| std::thread::Builder::new().name(name.into()).spawn(work))
}

/// Blocks every signal while `start` runs. A thread that it starts inherits that mask for good.
pub fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    let (mut all, mut usual) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the first call fills `all`, and the second `usual`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), usual.as_mut_ptr());
    }
    let started = start();
    // SAFETY: `usual` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, usual.as_ptr(), std::ptr::null_mut()) };
    started
}

/// The identity of a file: its device and its inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId(u64, u64);

impl FileId {
    /// The file that `descriptor` stands for, or `None` if it is not open.
    pub fn of(descriptor: RawFd) -> Option<Self> {
        let mut status = MaybeUninit::<libc::stat>::uninit();
        // SAFETY: `status` is read only if the call has filled it.
        let status = unsafe {
            (libc::fstat(descriptor, status.as_mut_ptr()) == 0).then(|| status.assume_init())
        }?;
        Some(Self(status.st_dev, status.st_ino))
    }
}

/// A file that is open while the job runs. A job may close every descriptor, as a daemon does,
/// and get the number again for a file of its own. So each use first checks whose it is.
pub struct KeptFile {
    file: ManuallyDrop<File>,
    id: Option<FileId>,
}

impl KeptFile {
    /// Keeps `file`, under a number above those of the standard streams.
    pub fn new(file: File) -> io::Result<Self> {
        let file = if file.as_raw_fd() > libc::STDERR_FILENO { file } else { file.try_clone()? };
        Ok(Self { id: FileId::of(file.as_raw_fd()), file: ManuallyDrop::new(file) })
    }

    /// The file, unless the job has closed it.
    pub fn get(&self) -> io::Result<&File> {
        let is_ours = FileId::of(self.file.as_raw_fd()) == self.id;
        is_ours
            .then_some(&*self.file)
            .ok_or_else(|| io::Error::other("the job has closed the file"))
    }
}

impl io::Write for KeptFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.get()?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for KeptFile {
    fn drop(&mut self) {
        if self.get().is_ok() {
            // SAFETY: the file is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

/// Standard error without the standard library's lock, which a fork could copy while it is held.
struct StandardError;

impl io::Write for StandardError {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // SAFETY: the pointer and the length are those of a slice.
        let count = unsafe { libc::write(libc::STDERR_FILENO, bytes.as_ptr().cast(), bytes.len()) };
        count.try_into().map_err(|_| io::Error::last_os_error())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Prints to the command line's stderr. Unlike `eprint!`, it does not panic if that is closed.
/// Inside a job, use [`super::stderr`].
pub fn say(text: &str) {
    use std::io::Write;
    let _ = StandardError.write_all(text.as_bytes());
}
