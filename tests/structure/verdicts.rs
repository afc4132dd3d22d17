//! A new verdict must not compile until every match on verdicts has said what to do with it.

use super::*;
use vramscope::diagnose::Verdict;

/// Whether the token at `at` names a verdict. Only `Pending` is another enum's name too.
fn is_verdict(tokens: &[TokenTree], at: usize) -> bool {
    let name = word(tokens, at);
    let is_qualified = at >= 3 && word(tokens, at - 1) == ":";
    let owner = if is_qualified { word(tokens, at - 3) } else { "Self".into() };
    let mut verdicts = Verdict::PROBLEMS.iter().chain([&Verdict::Healthy]);
    verdicts.any(|verdict| format!("{verdict:?}") == name)
        && (owner == "Verdict" || owner == "Self" && name != "Pending")
}

fn names_a_verdict(tokens: &[TokenTree]) -> bool {
    let is_within = |at| inside(tokens, at).is_some_and(|inner| names_a_verdict(&inner));
    (0..tokens.len()).any(|at| is_verdict(tokens, at) || is_within(at))
}

/// The pattern of each arm of a match, without its guard.
fn patterns(arms: &[TokenTree]) -> Vec<&[TokenTree]> {
    let arrows = (0..arms.len()).filter(|&at| word(arms, at) + &word(arms, at + 1) == "=>");
    let ends_arm = |at: &usize| word(arms, *at) == "," || arms[*at].to_string().starts_with('{');
    let pattern = |arrow: usize| {
        let start = (0..arrow).rev().find(ends_arm).map_or(0, |end| end + 1);
        &arms[start..(start..arrow).find(|&at| word(arms, at) == "if").unwrap_or(arrow)]
    };
    arrows.map(pattern).collect()
}

/// How many matches on a verdict have an arm that takes anything, as `matches!` always has.
fn wildcards(tokens: &[TokenTree]) -> usize {
    let count = |at: usize| {
        let Some(inner) = inside(tokens, at) else { return 0 };
        let is_macro = at >= 2 && word(tokens, at - 2) + &word(tokens, at - 1) == "matches!";
        let patterns = patterns(&inner);
        let takes_anything = |pattern: &&[TokenTree]| {
            pattern.len() == 1
                && word(pattern, 0).starts_with(|it: char| it == '_' || it.is_lowercase())
        };
        let is_open = is_macro && names_a_verdict(&inner)
            || patterns.iter().any(|it| names_a_verdict(it)) && patterns.iter().any(takes_anything);
        usize::from(is_open) + wildcards(&inner)
    };
    (0..tokens.len()).map(count).sum()
}

#[test]
fn no_match_on_a_verdict_has_a_wildcard_arm() {
    let files = source_folders().into_iter().flat_map(|folder| rust_files(&folder));
    let open = Vec::from_iter(files.filter(|file| wildcards(&tokens(&read(file))) > 0));
    assert!(open.is_empty(), "{open:#?}");
}

#[test]
fn a_wildcard_is_seen() {
    for (source, expected) in [
        ("match v { Verdict::Leak => 1, _ => 2 }", 1),
        ("match v { Leak | Spike => { 1 } other => 2 }", 1),
        ("match v { Some(Verdict::Pending) => 1, _ if x => 2, None => 3 }", 1),
        ("matches!(v, Verdict::Leak | Verdict::Garbage)", 1),
        ("match v { Leak => 1, Spike | Outside => 2 }", 0),
        ("match s { State::Pending => Verdict::Leak, _ => Verdict::Spike }", 0),
    ] {
        assert_eq!(wildcards(&tokens(source)), expected, "{source}");
    }
}

#[test]
fn the_list_of_problems_is_the_enums() {
    // Serde's complaint lists every variant.
    let complaint = serde_json::from_str::<Verdict>("\"?\"").unwrap_err().to_string();
    let all = [&Verdict::Healthy].into_iter().chain(Verdict::PROBLEMS);
    let names = Vec::from_iter(all.map(|it| serde_json::json!(it).as_str().unwrap().to_owned()));
    assert_eq!(Vec::from_iter(complaint.split('`').skip(3).step_by(2)), names);
}
