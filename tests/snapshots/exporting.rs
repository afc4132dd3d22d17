//! What is exported reads back, both by the report that it carries and as a plain snapshot.

use crate::making::{Job, pickle};
use crate::{REAL, has_note, read};
use vramscope::diagnose::Verdict;
use vramscope::report::Report;
use vramscope::snapshot::{export_report, export_trace};
use vramscope::units::MIB;

fn exported(report: &Report) -> Vec<u8> {
    let mut bytes = Vec::new();
    export_report(report, &mut bytes).unwrap();
    bytes
}

/// As PyTorch's viewer sees it, with no use for the report inside.
fn plain(mut export: Vec<u8>) -> Report {
    let key = export.windows(16).position(|bytes| bytes == b"vramscope_report").unwrap();
    export[key] = b'_';
    read(export).unwrap()
}

#[test]
fn an_export_carries_its_report() {
    let original = read(REAL).unwrap();
    let once = read(exported(&original)).unwrap();
    assert_eq!(
        (&once.summary, &once.devices[0].table),
        (&original.summary, &original.devices[0].table)
    );
    assert!(has_note(&once, "exported by vramscope"));
    assert_eq!(read(exported(&once)).unwrap(), once);
}

#[test]
fn a_report_gives_its_segments_and_their_stacks() {
    let original = read(REAL).unwrap();
    let (card, back) = (&original.devices[0].errors[0].failure.card, plain(exported(&original)));
    let device = &back.devices[0];
    assert_eq!((device.peak_allocated, device.peak_reserved), (card.live, card.reserved()));
    assert_eq!(device.table.stack(&device.table.sites[0]), original.findings[0].finding.stack);
}

#[test]
fn a_trace_gives_its_history() {
    let step = |id| format!("a 0 {} 0\na {id} {} 7\nf 0\ns\n", 30 * MIB, 3 * MIB);
    let (file, mut bytes) = (tempfile::NamedTempFile::new().unwrap(), Vec::new());
    std::fs::write(&file, String::from_iter((1..=1500).map(step))).unwrap();
    export_trace(file.path(), &mut bytes, &mut |_, _| ()).unwrap();
    let (original, back) = (vramscope::replay::report(file.path(), &mut |_, _| ()), plain(bytes));
    let figures = |report: &Report| {
        (report.verdict, report.devices[0].peak_allocated, report.devices[0].peak_reserved)
    };
    assert_eq!(figures(&back), figures(&original.unwrap()));
    assert_eq!(back.verdict, Verdict::Leak);
}

#[test]
fn what_cannot_be_exported_says_why() {
    let mut report = read(pickle(&Job::trained(0).snapshot())).unwrap();
    let full_disk = export_report(&report, &mut &mut [0; 100][..]);
    assert!(full_disk.unwrap_err().0.contains("cannot be written"));
    report.devices[0].table.map = None;
    assert!(export_report(&report, &mut Vec::new()).unwrap_err().0.contains("no map"));
}
