//! The rules of `vramscope.inspect()`, on observations as Python gives them.

use serde_json::{Value, json};
use vramscope::diagnose::{Inspection, RemedyKind, TensorRole};
use vramscope::render::text::{Style, inspection as as_text};
use vramscope::units::{GIB, MIB};

/// A process with one block for each entry: its MiB, the indices of its owners, and whether it is
/// pinned. Each owner is a kind and a name.
fn observed(owners: &[(&str, &str)], blocks: &[(u64, &[usize], bool)]) -> Value {
    let owners = owners.iter().map(|(kind, name)| json!({"kind": kind, "name": name}));
    let segments = blocks.iter().map(|it| json!({"live": [[0, it.0 * MIB, it.0 * MIB, 0]]}));
    let claims = blocks.iter().map(|(_, owners, is_pinned)| {
        json!({"owners": Vec::from_iter(owners.iter().map(|at| (at, true))), "is_pinned": is_pinned})
    });
    let groups = (0..).zip(blocks).map(|(at, it)| json!({"claim": at, "bytes": it.0 * MIB}));
    json!({
        "pools": [{"name": "cuda:0", "segments": Vec::from_iter(segments)}],
        "heap": {
            "owners": Vec::from_iter(owners),
            "claims": Vec::from_iter(claims),
            "groups": Vec::from_iter(groups),
        },
    })
}

fn concluded(observations: Value) -> Inspection {
    Inspection::new(&serde_json::from_value(observations).unwrap())
}

/// The MiB and the first line of the code of each remedy.
fn gains(inspection: &Inspection) -> Vec<(Option<u64>, &str)> {
    let cures = inspection.devices[0].remedies.iter();
    Vec::from_iter(cures.map(|it| {
        let code = it.cells.last().and_then(|cell| cell.lines().next()).unwrap_or_default();
        (it.remedy.bytes.map(|bytes| bytes / MIB), code)
    }))
}

#[test]
fn what_costs_nothing_comes_first_unless_it_is_small() {
    let owners = [("model", "model"), ("variable", "logits"), ("garbage", "")];
    let with_garbage = |mib| {
        concluded(observed(&owners, &[(600, &[0], false), (300, &[1], false), (mib, &[2], false)]))
    };
    let (model, logits) = ((Some(600), "del model"), (Some(300), "del logits"));
    let collect = |mib| (Some(mib), "import gc; gc.collect()");
    assert_eq!(gains(&with_garbage(200)), [collect(200), logits, model]);
    assert_eq!(gains(&with_garbage(20)), [logits, model, collect(20)]);
    assert_eq!(gains(&with_garbage(2)), [logits, model]);
}

#[test]
fn a_remedy_drops_all_that_shares_the_bytes_and_nothing_that_adds_little() {
    let owners = [("variable", "trainer"), ("model", "model"), ("variable", "bias")];
    let blocks: [(_, &[_], _); 3] =
        [(500, &[0, 1], false), (4, &[0, 1, 2], false), (100, &[0], false)];
    let inspection = concluded(observed(&owners, &blocks));
    assert_eq!(gains(&inspection), [(Some(100), "del trainer"), (Some(600), "del model, trainer")]);
    let model = &inspection.devices[0].holders[0];
    assert_eq!((model.name.as_deref(), model.bytes), (Some("model"), 504 * MIB));
    assert_eq!(model.shared_with, ["trainer"]);
}

#[test]
fn a_small_holder_gets_no_credit_for_its_companions() {
    let owners = [("variable", "total"), ("variable", "batch")];
    let mut observations = observed(&owners, &[(600, &[0], false), (16, &[0, 1], false)]);
    observations["heap"]["claims"][1]["owners"][0][1] = json!(false);
    let expected = [(Some(600), "del total"), (Some(616), "del batch, total")];
    assert_eq!(gains(&concluded(observations)), expected);
}

#[test]
fn pinned_bytes_are_never_counted_as_freed() {
    let blocks: [(_, &[_], _); 2] = [(300, &[0], true), (200, &[0], false)];
    let inspection = concluded(observed(&[("variable", "data")], &blocks));
    assert_eq!(gains(&inspection), [(Some(200), "del data"), (None, "")]);
    assert!(inspection.devices[0].remedies[1].remedy.text.contains("may leave 300.0 MiB"));
}

#[test]
fn other_processes_are_blamed_only_beyond_a_context_and_within_any_limit() {
    let blames = |outside: u64, limit: Option<u64>| {
        let mut observations = observed(&[], &[(1024, &[], true)]);
        observations["pools"][0]["card"] = json!([15 * GIB - outside, 16 * GIB]);
        observations["pools"][0]["limit"] = json!(limit);
        let [device] = &concluded(observations).devices[..] else { panic!() };
        assert_eq!(device.memory.outside, Some(outside));
        device.remedies.iter().any(|it| it.remedy.kind == RemedyKind::Outside)
    };
    assert_eq!(
        [blames(400 * MIB, None), blames(12 * GIB, None), blames(12 * GIB, Some(2 * GIB))],
        [false, true, false]
    );
}

#[test]
fn with_no_search_the_card_is_still_shown_and_the_reason_is_given() {
    let mut observations = observed(&[], &[(64, &[], true)]);
    observations["heap"] = json!({});
    observations["fault"] = json!("the search crashed");
    let inspection = concluded(observations);
    let census = &inspection.devices[0].census;
    assert_eq!((census.searched, census.roles[&TensorRole::Other]), (false, 64 * MIB));
    let text = as_text(&inspection, Style::default());
    assert!(text.contains("No roles or holders are known, since the search crashed."), "{text}");
}
