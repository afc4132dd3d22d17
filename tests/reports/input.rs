//! Files as people bring them, and the folders that they lie in.

use super::*;
use std::io::{Read, Write};
use std::os::unix::fs::symlink;
use vramscope::load::{MAX_BYTES, MAX_DEPTH, read_report};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(bytes).unwrap();
    packer.finish().unwrap()
}

fn xz(bytes: &[u8]) -> Vec<u8> {
    let mut packer = lzma_rust2::XzWriter::new(Vec::new(), Default::default()).unwrap();
    packer.write_all(bytes).unwrap();
    packer.finish().unwrap()
}

fn refusal(path: &Path) -> String {
    load::read(path, &mut |_, _| ()).unwrap_err().0
}

#[test]
fn a_report_reads_the_same_however_it_was_saved() {
    let mut report = sample();
    report["notes"] = json!(["caf\u{e9} \u{1f980}"]);
    report["from_a_later_release"] = json!({"kept": [1.5, null]});
    let pretty = format!("{report:#}\n");
    let marked = format!("\u{feff}{}", pretty.replace('\n', "\r\n"));
    let utf16 = |order: fn(u16) -> [u8; 2]| Vec::from_iter(marked.encode_utf16().flat_map(order));
    let folder = tempfile::tempdir().unwrap();
    let outputs = |bytes: &[u8]| {
        let view = view(&save(folder.path(), "any name", bytes));
        (text(&view), view.json())
    };
    let expected = outputs(pretty.as_bytes());
    assert_eq!(serde_json::from_str::<Value>(&expected.1).unwrap(), report);
    let padded = format!("{}{pretty}\n\n", " \n".repeat(5000));
    let (little, big) = (utf16(u16::to_le_bytes), utf16(u16::to_be_bytes));
    for bytes in [marked.as_bytes(), &little, &big, &gzip(&little), &xz(&big), padded.as_bytes()] {
        assert_eq!(outputs(bytes), expected);
    }
}

#[test]
fn a_bad_file_gets_its_cause() {
    let edited = |from: &str, to: &str| SAMPLE.replacen(from, to, 1).into_bytes();
    let nested = |depth: usize| {
        edited("{", &format!("{{\"x\":{}\"]\\\"[\"{},", "[".repeat(depth), "]".repeat(depth)))
    };
    assert!(read_report(&nested(MAX_DEPTH - 1)[..]).is_ok());
    let folder = tempfile::tempdir().unwrap();
    for (bytes, cause) in [
        (vec![], "empty"),
        ("\u{feff} \r\n".into(), "empty"),
        ([&SAMPLE.as_bytes()[..900], &[0; 99]].concat(), "cut off"),
        (vec![0; 5000], "filled with zeros"),
        (gzip(SAMPLE.as_bytes())[..500].into(), "gzip data is cut off"),
        (xz(SAMPLE.as_bytes())[..500].into(), "xz data is cut off"),
        (SAMPLE.repeat(2).into(), "not valid JSON: trailing characters at line 2"),
        (edited("\"format\":1", "\"format\":2"), "newer report format 2"),
        ("{\"format\":7,\"findings\":0}".into(), "newer report format 7"),
        (edited("\"format\":1", "\"format\":0"), "there is no format 0"),
        (edited("\"steps\":20", "\"steps\":-1"), "damaged: invalid value: integer `-1`"),
        (edited("\"summary\"", "\"summery\""), "damaged: missing field `summary`"),
        ("{\"format\":1,\"name\":\"x\"}".into(), "JSON, but not a vramscope report"),
        ("[1, 2]".into(), "not a report, a trace or a PyTorch memory snapshot"),
        ("a log line\n".into(), "not a report, a trace or"),
        ("PK\x03\x04 weights".into(), "zip archive"),
        ("<!doctype html>".into(), "HTML"),
        (nested(MAX_DEPTH), "nests over 64 levels"),
        (nested(1_000_000), "nests over 64 levels"),
    ] {
        assert_says(&refusal(&save(folder.path(), "report.json", bytes)), &[cause]);
    }
    for end in (1..SAMPLE.trim_end().len()).step_by(211) {
        assert_says(&read_report(&SAMPLE.as_bytes()[..end]).unwrap_err().0, &["cut off"]);
    }
}

#[test]
fn a_huge_file_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = save(folder.path(), "report.json", "{");
    std::fs::File::options().write(true).open(&path).unwrap().set_len(1 << 40).unwrap();
    assert_says(&refusal(&path), &["over 256.0 MiB"]);
    let mut endless = b"{".chain(std::io::repeat(b' ')).take(2 * MAX_BYTES);
    assert_says(&read_report(&mut endless).unwrap_err().0, &["over 256.0 MiB"]);
    assert!(endless.limit() > MAX_BYTES / 2);
}

#[test]
fn what_is_no_ordinary_file_neither_hangs_nor_loops() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    assert_says(&refusal(&at("nothing")), &["no such file"]);
    assert_says(&refusal(Path::new("/dev/zero")), &["a device"]);
    symlink("loop", at("loop")).unwrap();
    assert_says(&refusal(&at("loop")), &["links form a loop"]);
    symlink(".", at("again")).unwrap();
    assert_eq!(load::locate(folder.path()), Ok(None));

    assert!(std::process::Command::new("mkfifo").arg(at("pipe")).status().unwrap().success());
    assert_says(&refusal(&at("pipe")), &["a pipe, and nothing was written"]);
    let mut writer = std::fs::File::options().read(true).write(true).open(at("pipe")).unwrap();
    let padded = format!("{SAMPLE}{}", " ".repeat(1 << 20));
    std::thread::spawn(move || writer.write_all(padded.as_bytes()));
    assert_says(&text(&view(&at("pipe"))), &["CAPACITY"]);
}

#[test]
fn a_folder_means_its_latest_run() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    let write = |name: &str, written: u32| {
        save(
            root,
            &format!("{name}/report.json"),
            format!("{{\"written\": {written}.5, \"x\": 0}}"),
        )
    };
    let files = |path: &Path| load::locate(path).unwrap().map(|it| (it.files, it.runs)).unwrap();
    // The older run is copied last, and its name sorts last.
    let latest = vec![write("runs/b/rank0-x-1", 20), write("runs/b/rank1-x-2", 30)];
    let older = write("runs/c/rank0-x-3", 10);
    symlink("b", root.join("runs/a-link")).unwrap();
    assert_eq!(files(root), (latest.clone(), 2));
    assert_eq!(files(&root.join("runs")), (latest.clone(), 2));
    assert_eq!(files(&root.join("runs/b")), (latest, 1));
    assert_eq!(files(older.parent().unwrap()), (vec![older], 1));

    let gathered = vec![write("hosts/x/run/x-1", 1), write("hosts/y/run/y-1", 2)];
    assert_eq!(files(&root.join("hosts")), (gathered, 1));
    let apart = vec![write("apart/p/rank0-x-1", 5), write("apart/q/rank1-x-2", 6)];
    write("apart/o/rank0-x-9", 1);
    assert_eq!(files(&root.join("apart")), (apart, 2));
    let snapshots = ["rank0.pickle", "rank1.pickle.gz"].map(|it| save(&root.join("loose"), it, ""));
    save(root, "loose/config.json", "");
    assert_eq!(files(&root.join("loose")), (snapshots.into(), 1));
}

#[test]
fn every_format_is_recognised_under_either_compression() {
    let (folder, mut pickle) = (tempfile::tempdir().unwrap(), Vec::new());
    let packed = &include_bytes!("../snapshots/leak-2.16.pickle.gz")[..];
    flate2::read::GzDecoder::new(packed).read_to_end(&mut pickle).unwrap();
    for plain in [SAMPLE.as_bytes(), include_bytes!("../traces/format1-notes.trace"), &pickle] {
        let summaries = [plain.to_vec(), gzip(plain), xz(plain)].map(|bytes| {
            load::read(&save(folder.path(), "file", bytes), &mut |_, _| ()).unwrap().report.summary
        });
        assert_eq!([&summaries[1], &summaries[2]], [&summaries[0]; 2]);
    }
}
