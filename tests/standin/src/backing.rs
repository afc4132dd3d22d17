//! The real memory behind the model's addresses.

use std::ffi::c_int;
use std::io;
use std::ptr::with_exposed_provenance_mut as pointer;

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE};

use crate::files::{Files, check};
use crate::model::{ARENA, Effect, OWN_FILE, Place, Share, Span};

const ANONYMOUS: c_int = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

/// Owns `ARENA`, and the files that hold the bytes of device memory so that two mappings, or two
/// processes, share them. Pages cost nothing until they are touched.
pub struct Backing {
    pub files: Files,
}

impl Backing {
    pub fn new() -> io::Result<Self> {
        // Valgrind cannot keep track of so many addresses. It puts nothing there itself.
        if !std::env::var("LD_PRELOAD").is_ok_and(|list| list.contains("vgpreload")) {
            let flags = ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
            // SAFETY: MAP_FIXED_NOREPLACE fails instead of replacing an existing mapping.
            let base =
                unsafe { libc::mmap(pointer(ARENA.start), ARENA.len(), PROT_NONE, flags, -1, 0) };
            check(base.addr() == ARENA.start)?;
        }
        Ok(Self { files: Files::new()? })
    }

    pub fn apply(&self, effect: Effect) -> io::Result<()> {
        match effect {
            Effect::Commit(span) => replace(span, READ_WRITE, ANONYMOUS, -1, 0),
            Effect::Decommit(span) => replace(span, PROT_NONE, ANONYMOUS, -1, 0),
            Effect::Map { span, place } => {
                let file = self.files.descriptor(place.file);
                replace(span, PROT_NONE, libc::MAP_SHARED, file, place.offset)
            }
            Effect::Publish(Share { place, size, device }) => {
                self.files.write_ticket(place.offset, size, device)
            }
            Effect::Expose(span) => {
                // SAFETY: the span is mapped memory inside the arena, which no Rust value uses.
                check(unsafe { libc::mprotect(pointer(span.start), span.len(), READ_WRITE) } == 0)
            }
            Effect::Discard(span) => {
                if self.files.read_ticket(Place { file: OWN_FILE, offset: span.start }).is_some() {
                    self.files.write_ticket(span.start, 0, 0)?;
                }
                let file = self.files.descriptor(OWN_FILE);
                let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
                // SAFETY: the call takes no pointer, and the file is ours.
                check(
                    unsafe { libc::fallocate(file, mode, span.start as i64, span.len() as i64) }
                        == 0,
                )
            }
            Effect::Copy { to, from, len } => {
                // SAFETY: the model has checked each side that lies in the arena. The C caller
                // vouches for a side in its own memory.
                unsafe { std::ptr::copy(pointer::<u8>(from), pointer(to), len) };
                Ok(())
            }
            Effect::Fill { to, byte, len } => {
                // SAFETY: the model has checked that the range is allocated and writable.
                unsafe { std::ptr::write_bytes(pointer::<u8>(to), byte, len) };
                Ok(())
            }
        }
    }
}

fn replace(
    span: Span,
    protection: c_int,
    flags: c_int,
    file: c_int,
    offset: usize,
) -> io::Result<()> {
    assert!(ARENA.contains(span), "{span} is outside the arena");
    let (start, flags) = (pointer(span.start), flags | MAP_FIXED);
    // SAFETY: the span lies inside the arena, which no Rust value uses.
    let mapped = unsafe { libc::mmap(start, span.len(), protection, flags, file, offset as i64) };
    check(mapped != libc::MAP_FAILED)
}
