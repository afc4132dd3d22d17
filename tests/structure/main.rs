//! Rules about the source itself, for every crate of the workspace.

mod layers;
mod verdicts;

use proc_macro2::{TokenStream, TokenTree};
use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

/// The `src` folder of the library and of each member of its workspace.
fn source_folders() -> Vec<PathBuf> {
    let manifest = read("Cargo.toml");
    let members = manifest.split_once("members = [").unwrap().1.split_once(']').unwrap().0;
    let members = members.split('"').skip(1).step_by(2);
    [""].into_iter().chain(members).map(|it| Path::new(ROOT).join(it).join("src")).collect()
}

fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.flat_map(|path| if path.is_dir() { rust_files(&path) } else { vec![path] });
    paths.filter(|path| path.extension().is_some_and(|it| it == "rs")).collect()
}

/// Tokens leave out comments, and keep the text of a string in one piece.
fn tokens(source: &str) -> Vec<TokenTree> {
    source.parse::<TokenStream>().unwrap().into_iter().collect()
}

/// The text of the token at `at`. It is empty for a group, and beyond the end.
fn word(tokens: &[TokenTree], at: usize) -> String {
    let token = tokens.get(at).filter(|token| !matches!(token, TokenTree::Group(_)));
    token.map(ToString::to_string).unwrap_or_default()
}

/// The tokens within the brackets at `at`, if there are any there.
fn inside(tokens: &[TokenTree], at: usize) -> Option<Vec<TokenTree>> {
    let TokenTree::Group(group) = tokens.get(at)? else { return None };
    Some(group.stream().into_iter().collect())
}
