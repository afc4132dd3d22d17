//! Both formats: old files stay readable, and bad ones are named.

use crate::read;
use flate2::Compression;
use flate2::read::{DeflateEncoder, GzEncoder};
use proptest::prelude::*;
use std::io::Read;
use vramscope::replay::{ROOMY, replay};
use vramscope::settings::Settings;
use vramscope::trace::Fatal;
use vramscope::trace::Op::*;
use vramscope::units::MIB;

/// Written by the first release that recorded. It is never regenerated.
const SAMPLE: &[u8] = include_bytes!("format1.trace");
pub const START: &[u8] = b"\x89vramscope\r\n\x1a\n\x01\x00";
const TEXT: &str = "a 7 1000 0\na 8 3000000 94\nf 7\ns\na 7 5 94\n";

pub fn all_of(mut source: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    source.read_to_end(&mut bytes).unwrap();
    bytes
}

/// A chunk as docs/internals/trace-format.md describes it.
fn chunk(kind: &[u8; 4], contents: &[u8]) -> Vec<u8> {
    let packed = all_of(DeflateEncoder::new(contents, Compression::fast()));
    let mut sum = flate2::Crc::new();
    sum.update(&[kind, &packed[..]].concat());
    [kind, &(packed.len() as u32).to_le_bytes(), &sum.sum().to_le_bytes(), &packed[..]].concat()
}

pub fn file(chunks: &[(&[u8; 4], &[u8])]) -> Vec<u8> {
    let chunks = chunks.iter().flat_map(|(kind, contents)| chunk(kind, contents));
    START.iter().copied().chain(chunks).collect()
}

#[test]
fn the_first_format_stays_readable() {
    let trace = read(SAMPLE).unwrap();
    assert_eq!(trace.ops, crate::recording::EVERY_KIND);
    assert_eq!(trace.fatal, Some(Fatal { requested: 200 * MIB, room: Some(100 * MIB) }));
    assert_eq!((&*trace.header.device, trace.steps, trace.survived), ("cuda:0", 2, 1));
    assert_eq!((trace.peak_live, trace.partial), (203 * MIB + 600, None));
}

#[test]
fn optional_chunks_and_fields_are_passed_over() {
    let head = br#"{"device": "host", "later": 1}"#;
    let events = b"a\x80\x04\0\0";
    let later = file(&[(b"HEAD", head), (b"EVTS", events), (b"stak", b"?"), (b"DONE", b"{}")]);
    let trace = read(later).unwrap();
    assert_eq!(trace.ops, [Allocate { slot: 0, stream: 0, size: 512 }]);
    assert_eq!((&*trace.header.device, trace.partial), ("host", None));
}

#[test]
fn a_cut_or_damaged_file_is_read_up_to_its_last_whole_chunk() {
    let chunks: [(_, &[u8]); 3] = [(b"EVTS", b"a\x01\0\0"), (b"EVTS", b"f\0"), (b"DONE", b"{}")];
    let whole = file(&chunks);
    let ends = [file(&chunks[..1]).len(), file(&chunks[..2]).len()];
    for at in START.len()..whole.len() {
        let mut damaged = whole.clone();
        damaged[at] ^= 0x20;
        let whole_chunks = ends.iter().filter(|&&end| end <= at).count();
        for outcome in [read(&whole[..at]), read(damaged)] {
            let (ops, why) = match outcome {
                Ok(trace) => (trace.ops.len(), trace.partial.unwrap()),
                Err(why) => (0, why),
            };
            assert_eq!(ops, whole_chunks, "at {at}");
            assert!(why.contains("cut off") || why.contains("damaged"), "{why}");
        }
    }
}

#[test]
fn in_a_cut_file_only_a_last_request_counts_as_fatal() {
    let fatal = |events: &[u8]| read(file(&[(b"EVTS", events)])).unwrap().fatal;
    assert_eq!(fatal(b"a\x01\0\0o\x09\0\0f\0"), Some(Fatal { requested: 9, room: None }));
    assert_eq!(fatal(b"o\x09\0\0a\x01\0\0"), None);
}

#[test]
fn text_reads_the_same_however_it_was_saved() {
    let expected = read(TEXT).unwrap();
    let ops = [
        Allocate { slot: 0, stream: 0, size: 1000 },
        Allocate { slot: 1, stream: 1, size: 3_000_000 },
        Free { slot: 0 },
        EndStep,
        Allocate { slot: 0, stream: 1, size: 5 },
    ];
    assert_eq!((&expected.ops[..], expected.steps, expected.peak_live), (&ops[..], 2, 3_001_000));
    let windows = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
    for bytes in [
        windows.clone().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("# a job\n\n{}", TEXT.replace(' ', " \t").trim_end()).into_bytes(),
        all_of(GzEncoder::new(windows.as_bytes(), Compression::fast())),
    ] {
        assert_eq!(read(bytes).as_ref(), Ok(&expected));
    }
}

#[test]
fn a_bad_file_gets_one_line_with_the_cause() {
    let gzipped = all_of(GzEncoder::new(TEXT.as_bytes(), Compression::fast()));
    let streams: String = (0..70_000).map(|at| format!("a {at} 1 {at}\n")).collect();
    let cases: [(&[u8], &str); 17] = [
        (b"", "the file is empty"),
        (&START[..6], "the file is cut off"),
        (START, "no allocation, because the file is cut off"),
        (b"\x89vramscope\r\n\x1a\n\x02\x00", "trace format 2"),
        (b"\x89vramscope\n\x1a\n\x01\x00", "line ends were converted"),
        (&file(&[(b"NEXT", b"")]), "the newer kind NEXT"),
        (&file(&[(b"EVTS", b"f\x05")]), "it is damaged"),
        (&gzipped[..gzipped.len() - 9], "gzip data is cut off"),
        (b"{\n  \"format\": 1\n}", "it is not a trace"),
        (&[0; 1 << 17], "it is not a trace"),
        (b"s\n", "it holds no allocation"),
        (b"a 1 8 0\na 2 8", "cut off in line 2"),
        (b"a 1 8 0\na 2 -8 0\n", "line 2, \"a 2 -8 0\", is not"),
        (b"a 1 8 0\na 1 8 0\n", "in line 2, block 1 is allocated while it is live"),
        (b"a 1 8 0\nf 2\n", "in line 2, block 2 is freed, but is not live"),
        (b"a 1 8 0\na 2 18446744073709551615 0\n", "which no card holds"),
        (streams.as_bytes(), "more than 65,535 streams"),
    ];
    for (bytes, words) in cases {
        let why = read(bytes).unwrap_err();
        assert!(why.contains(words) && !why.contains('\n'), "{words}: {why}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 2000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn whatever_is_read_can_be_replayed(
        events in proptest::string::bytes_regex(
            r"(?-u)([aao](\x00|\x07|\x80\x80\x80\x02)[\x00-\x02]{2}|f[\x00-\x02]|r[\x00-\x02]{2}|d[\x00-\x02]|e|s){0,14}[\x00-\xff]?"
        ).unwrap(),
        paged: bool,
    ) {
        if let Ok(trace) = read(file(&[(b"EVTS", &events)])) {
            let settings = Settings::default().with(&format!("expandable_segments:{paged}")).unwrap();
            let run = replay(&trace, &settings, ROOMY).unwrap().unwrap();
            prop_assert!(run.reserved >= trace.peak_live);
        }
    }
}
