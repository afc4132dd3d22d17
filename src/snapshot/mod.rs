//! PyTorch's memory snapshots: diagnosing them without executing the pickle, and exporting them.
//!
//! `pickle` and `values` read the file, and `contents` checks it. `start` works back to where the
//! history begins, `callers` and `requests` make its stacks fit for finding steps, and `replay`
//! runs it through a device. `docs/snapshots.md` has the limits.
#![forbid(unsafe_code)]

mod callers;
mod contents;
mod diagnosis;
mod export;
mod frames;
mod pickle;
mod replay;
mod requests;
mod start;
mod steps;
mod values;
mod writing;

#[cfg(not(test))]
#[doc(hidden)]
pub use crate::compat::snapshot::*;
pub use export::{export_report, export_trace};

use crate::report::Report;
use crate::trace::TraceError;
use crate::units::{GIB, MIB, size};
use crate::util::unpack::{self, CountingReader};
use std::cell::Cell;
use std::io;
use std::path::Path;

/// The most bytes that a pickle may have, after any unpacking.
const MAX_PICKLE: u64 = 8 * GIB;
/// A guard against decompression bombs: a file may unpack to [`FIRST_BYTES`] plus this many times
/// its size.
const MAX_RATIO: u64 = 500;
const FIRST_BYTES: u64 = 64 * MIB;

/// Why a snapshot cannot be read or exported: one line, worded to follow the file's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SnapshotError(pub String);

impl From<TraceError> for SnapshotError {
    fn from(TraceError(why): TraceError) -> Self {
        Self(why)
    }
}

/// Whether a file's first bytes, after any unpacking, are those of a pickle.
pub fn is_snapshot(head: &[u8]) -> bool {
    matches!(head, [pickle::PROTO] | [pickle::PROTO, 2..=9, ..])
}

/// Diagnoses the snapshot at `path`, which may be compressed. `progress` is called with the file's
/// bytes read so far, and its size.
pub fn report(path: &Path, progress: &mut dyn FnMut(u64, u64)) -> Result<Report, SnapshotError> {
    let too_large =
        format!("it is larger than {}; record with a smaller max_entries", size(MAX_PICKLE));
    if path.metadata().is_ok_and(|file| file.len() > MAX_PICKLE) {
        return Err(SnapshotError(too_large));
    }
    let (packed, excess) = (Cell::new(0), Cell::new(None));
    let file = unpack::open(path, progress).map_err(TraceError::from)?;
    let file = CountingReader::new(file, |done| {
        packed.set(done);
        Ok(())
    });
    let source = CountingReader::new(unpack::unpacked(file).map_err(TraceError::from)?, |done| {
        excess.set(Some(match done {
            _ if done > MAX_PICKLE => too_large.clone(),
            _ if done > FIRST_BYTES + MAX_RATIO * packed.get() => {
                format!("it unpacks to over {MAX_RATIO} times its size, which no snapshot does")
            }
            _ => return Ok(()),
        }));
        Err(io::ErrorKind::FileTooLarge.into())
    });
    let (top, values) =
        pickle::read(source).map_err(|why| excess.take().map_or(why, SnapshotError))?;
    let mut report = diagnosis::diagnose(path, top, &values)?;
    crate::replay::add_excerpts(&mut report);
    Ok(report)
}
