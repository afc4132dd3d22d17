//! `report`, `watch`, `diff` and `export`.

use super::*;
use vramscope::diagnose::Verdict;

#[test]
fn report_finds_the_latest_run_and_prints_its_answer() {
    let folder = folder_with(&[("vramscope-reports/run/host-1/report.json", REPORT)]);
    for line in ["report", "watch"] {
        let done = run(&folder, line);
        assert!(done.code == 0 && done.out.starts_with("vramscope: CAPACITY on cuda:0."), "{line}");
    }
    let stored: serde_json::Value = serde_json::from_str(REPORT).unwrap();
    assert_eq!(run(&folder, "report --json").json(), stored);
    run(&folder, "report --device 3").fails(1, "it has no device cuda:3, only [cuda:0]");
    run(folder_with(&[]), "report").fails(1, "run a job with `vramscope run`");
}

#[test]
fn fail_on_takes_every_verdict_and_exits_with_3_for_those_found() {
    let folder = folder_with(&[("a.json", REPORT)]);
    for &verdict in Verdict::PROBLEMS {
        let name = serde_json::json!(verdict);
        let done = run(&folder, &format!("report a.json --fail-on {}", name.as_str().unwrap()));
        let is_found = [Verdict::Capacity, Verdict::Leak].contains(&verdict);
        assert_eq!(done.code, if is_found { 3 } else { 0 }, "{name}");
    }
    run(&folder, "report a.json --fail-on any").fails(3, "found capacity");
    run(&folder, "report a.json --fail-on healthy").fails(2, "it takes leak, garbage, spike");
}

#[test]
fn a_newer_rank_is_named_as_such_beside_the_others() {
    let newer = REPORT.replace("\"capacity\"", "\"stall\"");
    let folder = folder_with(&[("rank0/report.json", REPORT), ("rank1/report.json", &newer)]);
    let unreadable = &run(&folder, "report . --json").json()["ranks"]["unreadable"][0];
    assert_eq!(unreadable["rank"], 1);
    assert!(unreadable["why"].as_str().unwrap().contains("from a newer vramscope"));
}

#[test]
fn an_export_opens_again_and_replaces_no_report() {
    let folder = folder_with(&[("a.json", REPORT), ("b.json", REPORT)]);
    run(&folder, "export a.json -o b.json").fails(1, "holds a report or other JSON");
    run(&folder, "report a.json --html a.json").fails(1, "it is an input");
    assert_eq!(run(&folder, "export a.json -o a.pickle").code, 0);
    let diff = run(&folder, "diff b.json a.pickle --json").json();
    assert_eq!(diff["summary"], "CAPACITY in both: no site changed; 1 site leaks alike in both.");
}
