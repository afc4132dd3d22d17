//! `whatif`, on a trace in the text format.

use super::*;

const MIB: u64 = 1 << 20;

/// In each step a small block pins a large segment, and the next large block is larger still.
fn fragmenting() -> TempDir {
    let step = |at: u64| {
        let (large, id) = ((200 + 50 * at) * MIB, 2 * at);
        format!("a {id} {large} 0\nf {id}\na {} {} 0\ns\n", id + 1, 120 * MIB)
    };
    folder_with(&[("job.trace", &String::from_iter((0..4).map(step)))])
}

#[test]
fn whatif_lays_out_its_table_and_its_advice() {
    insta::assert_snapshot!(run(fragmenting(), "whatif job.trace").out);
}

#[test]
fn whatif_advises_the_setting_that_needs_the_smallest_card() {
    let json = run(fragmenting(), "whatif . --json").json();
    assert_eq!(json["trace"]["peak_live"], (3 * 120 + 350) * MIB);
    let rows = json["settings"].as_array().unwrap();
    let best = rows.iter().min_by_key(|row| row["safe_card"].as_u64()).unwrap();
    assert_eq!(json["use"], best["settings"]);
    assert!(best["safe_card"].as_u64() < rows[0]["safe_card"].as_u64());
}

#[test]
fn whatif_names_what_is_wrong() {
    let folder = folder_with(&[("bad.trace", "a 1 512 0\nf 2\n"), ("empty/other.txt", "")]);
    run(&folder, "whatif bad.trace").fails(1, "in line 2, block 2 is freed, but is not live");
    run(&folder, "whatif empty").fails(1, "holds no trace; run the job with trace:True");
    run(&folder, "whatif bad.trace --try nonsense:1").fails(2, "`nonsense` is not a setting");
}
