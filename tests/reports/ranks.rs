//! The merged view of a run's processes.

use super::*;
use tempfile::TempDir;
use vramscope::render::text::Reason;
use vramscope::units::MIB;

fn name(rank: u32) -> String {
    format!("rank{rank}-node-{}/report.json", 1000 + rank)
}

fn run_of(ranks: impl IntoIterator<Item = u32>, report: impl Fn(u32) -> Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for rank in ranks {
        let mut report = report(rank);
        report["process"]["rank"] = rank.into();
        save(folder.path(), &name(rank), report.to_string());
    }
    folder
}

fn failed(time: Option<f64>, step: u64) -> Value {
    let mut report = sample();
    let error = &mut report["devices"][0]["errors"][0];
    (error["time"], error["step"]) = (json!(time), step.into());
    report
}

#[test]
fn the_odd_one_of_512_leads_and_the_rest_are_one_row() {
    let (healthy, leaky) = (trained(12, 0), trained(40, MIB));
    let run = run_of(0..512, |rank| if rank == 337 { &leaky } else { &healthy }.clone());
    let view = view(run.path());
    let text = text(&view);
    assert_says(&first_five(&text), &["(rank 337, the odd one out of 512): LEAK", "job.py:40"]);
    assert_says(&text, &["511 ranks ranks 0-336, 338-511: HEALTHY"]);
    assert!(text.lines().count() < 45);
    assert!(view.preface().iter().any(|line| line.contains("ranks 0-336, 338-511")));

    let json: Value = serde_json::from_str(&view.json()).unwrap();
    assert_eq!((&json["verdict"], &json["ranks"]["shown"]["rank"]), (&json!("leak"), &json!(337)));
    assert_eq!(json["ranks"]["groups"][1]["members"].as_array().unwrap().len(), 511);
}

#[test]
fn the_first_to_fail_goes_by_time_and_without_one_by_step() {
    let by_time =
        run_of(0..4, |rank| failed(Some(100.0 - f64::from(rank % 3)), 5 + u64::from(rank)));
    let text = text(&view(by_time.path()));
    assert_says(&text, &["(rank 2, which failed first of 4)", "rank 2, 1.000 s before rank 1"]);

    let by_step = view(run_of(0..4, |rank| failed(None, 9 - u64::from(rank))).path());
    assert_eq!((by_step.shown().rank, by_step.ranks.reason), (Some(3), Reason::FailedFirst));
    let at_once = view(run_of(0..4, |_| failed(None, 9)).path());
    assert_says(&super::text(&at_once), &["(all 4 ranks alike)"]);

    let leaky = trained(40, MIB);
    let alone = run_of(0..4, |rank| if rank == 3 { sample() } else { leaky.clone() });
    assert_says(&super::text(&view(alone.path())), &["(rank 3, the only one of 4 that failed)"]);
}

#[test]
fn a_rank_can_be_odd_by_its_rate_its_health_or_its_ending() {
    let (healthy, leaky) = (trained(40, 0), trained(40, MIB));
    let mut killed = healthy.clone();
    (killed["running"], killed["process"]["host"]) = (true.into(), HERE.into());
    let mut elsewhere = leaky.clone();
    each_value(&mut elsewhere, &mut |key, value| {
        if key == "file" {
            *value = "/mnt/copy/job.py".into();
        }
    });
    for (usual, odd, expected) in [
        (&leaky, &trained(40, 4 * MIB), "(rank 5, the odd one out of 8): LEAK on cuda:0. +4.0 MiB"),
        (&leaky, &healthy, "(7 of 8 ranks, such as rank 0; rank 5 differs): LEAK"),
        (&healthy, &killed, "(rank 5, the odd one out of 8; killed): HEALTHY"),
        (&killed, &healthy, "(rank 5, the odd one out of 8): HEALTHY"),
        (&leaky, &trained(50, MIB), "(all 8 ranks alike): LEAK"),
        (&leaky, &elsewhere, "(all 8 ranks alike): LEAK"),
    ] {
        let run = run_of(0..8, |rank| if rank == 5 { odd } else { usual }.clone());
        assert_says(&first_five(&text(&view(run.path()))), &[expected]);
    }
}

#[test]
fn missing_and_damaged_ranks_are_named_and_hide_nothing() {
    let leaky = trained(40, MIB);
    let run = run_of([1, 2, 3, 7, u32::MAX - 1000], |_| leaky.clone());
    save(run.path(), &name(2), &SAMPLE[..100]);
    assert_says(
        &text(&view(run.path())),
        &[
            "(all 4 ranks alike; 1 unreadable; 4,294,966,291 missing): LEAK",
            "missing ranks 0, 4-6, 8-4294966294 left no report",
            "unreadable rank2-node-1002: the file is cut off",
        ],
    );
    let of = |rank| view_of(run.path(), Choice { rank: Some(rank), device: None });
    assert!(text(&of(7).unwrap()).starts_with("vramscope (rank 7): LEAK"));
    assert_says(&of(2).err().unwrap().why.0, &["cut off"]);
    assert_says(&of(5).err().unwrap().why.0, &["no report of rank 5"]);
}

#[test]
fn a_process_with_no_rank_is_chosen_by_its_place_its_id_or_its_folder() {
    let run = tempfile::tempdir().unwrap();
    for pid in [11, 13] {
        let mut report = trained(12, 0);
        report["process"]["pid"] = pid.into();
        save(run.path(), &format!("node-{pid}/report.json"), report.to_string());
    }
    save(run.path(), "node-12/report.json", &SAMPLE[..100]);
    assert_says(&text(&view(run.path())), &["--process picks another"]);
    let found = load::locate(run.path()).unwrap().unwrap();
    let choose = |rank, process: Option<&str>| {
        let mut reader = RunReader::new(Choice { rank, device: None }, None);
        reader.process = process.map(String::from);
        let run = reader.run(&found, &mut |_, _| ()).map_err(|fault| fault.why.0)?;
        assert!(run.faults.is_empty());
        Ok::<_, String>(Vec::from_iter(run.members.iter().map(|member| member.digest.pid)))
    };
    assert_eq!(choose(Some(2), None), Ok(vec![13]));
    assert_says(&choose(Some(1), None).unwrap_err(), &["cut off"]);
    assert_says(&choose(Some(3), None).unwrap_err(), &["no report of rank 3", "from 0 to 2"]);
    for name in ["11", "node-11", "node-11/report.json"] {
        assert_eq!(choose(None, Some(name)), Ok(vec![11]));
    }
    assert_says(&choose(None, Some("node-12")).unwrap_err(), &["cut off"]);
    assert_says(&choose(None, Some("1")).unwrap_err(), &["no process 1, only 11, 13"]);
}

#[test]
fn a_reader_follows_a_rewritten_report() {
    let run = run_of(0..3, |_| trained(12, 0));
    let found = load::locate(run.path()).unwrap().unwrap();
    let mut reader = RunReader::default();
    let mut look = || {
        let mut read = 0;
        let run = reader.run(&found, &mut |done, _| read = done).unwrap();
        (read, Vec::from_iter(run.members.iter().map(|member| member.digest.steps)))
    };
    assert_eq!(look(), (3, vec![12; 3]));
    save(run.path(), &name(1), trained(30, 0).to_string());
    assert_eq!(look(), (1, vec![12, 30, 12]));
    assert_eq!(look().0, 0);
}
