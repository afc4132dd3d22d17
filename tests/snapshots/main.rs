//! Reading and writing memory snapshots. `test_snapshots.py` covers those that PyTorch makes.

mod exporting;
mod fuzzing;
mod histories;
mod input;
mod making;
#[path = "../common/mutation.rs"]
mod mutation;
mod naming;

use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use std::io::Read;
use vramscope::load;
use vramscope::report::Report;

/// PyTorch 2.16 wrote it on the stand-in GPU, with C++ frames, and its folders were renamed. The
/// job keeps 24 MiB a step on a card of 1 GiB. It is never regenerated.
const REAL: &[u8] = include_bytes!("leak-2.16.pickle.gz");

fn all_of(mut source: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    source.read_to_end(&mut bytes).unwrap();
    bytes
}

fn real() -> Vec<u8> {
    all_of(GzDecoder::new(REAL))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    all_of(GzEncoder::new(bytes, Compression::fast()))
}

/// What `vramscope report` makes of a file with these bytes.
fn read(bytes: impl AsRef<[u8]>) -> Result<Report, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("snapshot.pickle");
    std::fs::write(&path, bytes).unwrap();
    match load::read(&path, &mut |_, _| ()) {
        Ok(loaded) => Ok(loaded.report),
        Err(error) => {
            assert!((10..200).contains(&error.0.len()) && !error.0.contains('\n'), "{error}");
            Err(error.0)
        }
    }
}

fn has_note(report: &Report, words: &str) -> bool {
    report.notes.iter().any(|note| note.contains(words))
}

/// Both files are of one job, and are never regenerated.
#[test]
fn a_stored_trace_with_notes_and_its_export_open_whole() {
    let trace = &include_bytes!("../traces/format1-notes.trace")[..];
    for file in [trace, include_bytes!("export-format1.pickle.gz")] {
        let report = read(file).unwrap();
        let (leak, device) = (&report.findings[0].finding, &report.devices[0]);
        assert_eq!((leak.blocks, leak.bytes_per_step), (36, Some(4096.0)));
        assert_eq!(leak.stack.0[0].to_string(), "train.py:7 in <module>");
        assert!(leak.holder.as_ref().unwrap().path.starts_with("history, a list"));
        assert_eq!((device.steps, device.epochs), (36, 3));
        assert_eq!(device.timeline[0].phase.to_string(), "fit");
    }
}
