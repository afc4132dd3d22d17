//! Reports from a later release are read as far as they can be, or refused as newer.

use super::*;
use vramscope::diagnose::{HolderKind, Purpose};

fn read_with(changes: &[(&str, Value)]) -> Result<Report, String> {
    let mut report = sample();
    for (pointer, value) in changes {
        *report.pointer_mut(pointer).expect(pointer) = value.clone();
    }
    load::read_report(report.to_string().as_bytes()).map(|it| it.report).map_err(|error| error.0)
}

#[test]
fn an_unknown_verdict_is_refused_as_newer_wherever_it_stands() {
    for pointer in [
        "/verdict",
        "/findings/0/kind",
        "/findings/2/kind",
        "/devices/0/errors/0/verdict",
        "/devices/0/errors/0/causes/1/kind",
    ] {
        let why = read_with(&[(pointer, json!("stall"))]).unwrap_err();
        assert_eq!(why, "it has the verdict `stall`, from a newer vramscope; update this one");
    }
    let why = read_with(&[("/origin", json!("profile"))]).unwrap_err();
    assert_says(&why, &["origin `profile`, from a newer vramscope"]);
}

#[test]
fn unknown_purposes_holders_and_fields_are_read() {
    let mut finding = sample()["findings"][0].clone();
    finding["purpose"] = json!("kv_cache");
    finding["holder"]["kind"] = json!("greenlet");
    finding["remedies"] = json!([{"kind": "release", "bytes": null}]);
    let finding = read_with(&[("/findings/0", finding)]).unwrap().findings.remove(0).finding;
    assert_eq!(finding.purpose, Purpose::Other);
    let holder = finding.holder.unwrap();
    assert_eq!(holder.kind, HolderKind::Unknown);
    assert_says(&holder.path, &["table, local to capacity"]);
}

#[test]
fn a_field_that_cannot_be_read_is_damage_only_if_no_later_release_wrote_it() {
    let why = |version| {
        read_with(&[("/vramscope", json!(version)), ("/devices/0/steps", json!([]))]).unwrap_err()
    };
    for later in ["99.0.0", "0.100.0-rc1"] {
        assert_says(&why(later), &[&format!("needs the newer vramscope {later}")]);
        assert!(!why(later).contains("damaged"));
    }
    for other in [env!("CARGO_PKG_VERSION"), "0.0.9", "nonsense"] {
        assert_says(&why(other), &["the report is damaged: invalid type"]);
    }
    assert_says(&read_with(&[("/verdict", json!(3))]).unwrap_err(), &["damaged"]);
}

#[test]
fn a_summary_in_other_words_is_shown_as_it_stands() {
    let summary = "NO ROOM. Said anew. Out of memory in step 20.";
    let report = read_with(&[("/summary", json!(summary))]).unwrap();
    assert_says(&vramscope::render::text::render(&report, ""), &[summary]);
    assert_says(&vramscope::render::html::render(&report, &[]), &[summary]);
}
