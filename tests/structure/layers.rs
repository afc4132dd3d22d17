//! A crate's root lists its modules lowest first, and none may import one that comes later.

use super::*;

/// The modules that `lib.rs` declares, in order.
fn layers_of(folder: &Path) -> Vec<String> {
    let root = tokens(&read(folder.join("lib.rs")));
    let declared = (0..root.len()).filter(|&at| word(&root, at) == "mod");
    declared.filter(|at| word(&root, at + 2) == ";").map(|at| word(&root, at + 1)).collect()
}

/// Adds every path in `tokens` that goes through the crate's root, as its first few words from
/// there on. `depth` is how many modules deep the tokens are.
fn root_paths(tokens: &[TokenTree], depth: usize, found: &mut Vec<String>) {
    for at in 0..tokens.len() {
        let before = |back| at.checked_sub(back).map(|at| word(tokens, at)).unwrap_or_default();
        if let Some(inner) = inside(tokens, at) {
            if before(1) != "pub" {
                root_paths(&inner, depth + usize::from(before(2) == "mod"), found);
            }
        } else if word(tokens, at) == "crate" {
            follow(&tokens[at + 1..], 0, found);
        } else if word(tokens, at) == "super" && (before(3) != "super" || before(1) != ":") {
            follow(&tokens[at + 1..], depth - 1, found);
        }
    }
}

/// Follows the rest of a path that has reached a module `depth` below the root.
fn follow(rest: &[TokenTree], depth: usize, found: &mut Vec<String>) {
    if word(rest, 0) != ":" {
        return found.extend((depth == 0).then(|| "the root itself".into()));
    }
    let list = inside(rest, 2);
    let branches = match &list {
        Some(list) => list.split(|token| token.to_string() == ",").collect(),
        None => vec![&rest[2..]],
    };
    for branch in branches.into_iter().filter(|branch| !branch.is_empty()) {
        if word(branch, 0) == "super" {
            follow(&branch[1..], depth - 1, found);
        } else if depth == 0 {
            let is_joined = |at: usize| at == 0 || word(branch, at - 1) == ":";
            let words = [0, 3, 6].into_iter().take_while(|&at| is_joined(at));
            found.push(Vec::from_iter(words.map(|at| word(branch, at))).join("::"));
        }
    }
}

/// The paths that a file of `layer` must not use.
fn breaches(source: &str, depth: usize, layer: &str, layers: &[String]) -> Vec<String> {
    let allowed = &layers[..=layers.iter().position(|it| it == layer).unwrap()];
    let mut paths = Vec::new();
    root_paths(&tokens(source), depth, &mut paths);
    paths.retain(|path| !allowed.iter().any(|it| path.split("::").next() == Some(it)));
    // A module re-exports its own old names, and nothing in the crate can use those.
    paths.retain(|path| *path != format!("compat::{layer}::*"));
    paths
}

#[test]
fn no_crate_imports_against_the_order_of_its_layers() {
    let mut found = Vec::new();
    for folder in source_folders() {
        let layers = layers_of(&folder);
        for file in rust_files(&folder).into_iter().filter(|it| *it != folder.join("lib.rs")) {
            let module = file.strip_prefix(&folder).unwrap().with_extension("");
            let names = Vec::from_iter(module.iter().filter(|&it| it != "mod"));
            let paths = breaches(&read(&file), names.len(), names[0].to_str().unwrap(), &layers);
            found.extend(paths.iter().map(|path| format!("{} uses {path}", file.display())));
        }
    }
    assert!(found.is_empty(), "these go against the order in lib.rs:\n{}", found.join("\n"));
}

#[test]
fn every_way_to_spell_an_import_is_seen() {
    let layers = ["low", "own", "high"].map(String::from);
    let count = |source, depth| breaches(source, depth, "own", &layers).len();
    for (source, depth) in [
        ("use crate::high::Thing;", 1),
        ("use crate::{low::A, high::{B, C}};", 1),
        ("fn f() { crate::high::g() }", 1),
        ("fn f(_: crate::high::T) {}", 1),
        ("fn f(_: super::high::T) {}", 1),
        ("macro_rules! m { () => { $crate::high::g() } }", 1),
        ("use super::high;", 1),
        ("use self::super::high;", 1),
        ("use super::super::high::Thing;", 2),
        ("use super::{sibling, super::high};", 2),
        ("mod tests { use super::super::high; }", 1),
        ("use super::*;", 1),
        ("use crate as root;", 1),
        ("use crate::reexported_by_the_root;", 1),
        ("use crate::compat::own::Old;", 1),
        ("pub use crate::compat::high::*;", 1),
    ] {
        assert_eq!(count(source, depth), 1, "{source}");
    }
    for (source, depth) in [
        ("use crate::{low::high, own::B};", 1),
        ("use super::high;", 2),
        ("mod tests { use super::*; }", 1),
        ("pub(crate) struct A(pub(super) u8); // crate::high", 1),
        ("/// [`crate::high`]\nconst A: &str = \"crate::high\";", 1),
        ("pub use crate::compat::own::*;", 1),
    ] {
        assert_eq!(count(source, depth), 0, "{source}");
    }
}

#[test]
fn the_architecture_page_lists_the_layers_in_their_order() {
    let page = read("docs/internals/architecture.md");
    for folder in ["src", "cdylib/src"] {
        let rows = page.lines().filter_map(|row| row.strip_prefix(&format!("| `{folder}/")));
        let listed = Vec::from_iter(rows.map(|row| row.split(['/', '.']).next().unwrap()));
        assert_eq!(listed, layers_of(Path::new(folder)));
    }
}
