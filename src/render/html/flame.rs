//! The page's flame graphs: the sites' stacks merged into a trie, outermost call at the top.

use super::markup::{Html, exact, for_script, html};
use super::parts::{Page, in_step, whole_place};
use crate::render::facts::{
    NO_STACK,
    sites::{Site, Sites},
};
use crate::report::DeviceReport;
use crate::track::Amount;
use crate::units::total;
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::cmp::Reverse;

/// The most frames that are drawn for one stack. A deeper stack loses its middle.
const MAX_DEPTH: usize = 96;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum FlameFrame {
    /// An index into the lines of the table of sites.
    Line(u32),
    /// A node that is not one line of code, such as the root or a run of omitted frames.
    Label(&'static str),
}

/// The node that replaces the children that a tree has no room for.
const SMALLER: FlameFrame = FlameFrame::Label("smaller calls");

/// A node of the trie. Its figures include those of all its descendants.
#[derive(Clone)]
struct Node {
    frame: FlameFrame,
    depth: usize,
    bytes: u64,
    blocks: u64,
    /// The part of `bytes` whose sites a finding blames.
    blamed: u64,
    children: Vec<usize>,
}

impl Node {
    fn new(frame: FlameFrame, depth: usize) -> Self {
        Self { frame, depth, bytes: 0, blocks: 0, blamed: 0, children: Vec::new() }
    }

    fn add(&mut self, bytes: u64, blocks: u64, blamed: u64) {
        self.bytes = total([self.bytes, bytes]);
        self.blocks = total([self.blocks, blocks]);
        self.blamed = total([self.blamed, blamed]);
    }
}

/// A site's frames, outermost first. With `folded`, a stack that has frames of the user's keeps
/// only those, its own line and the library function that allocated.
fn path(sites: &Sites, site: &Site, folded: bool) -> Vec<FlameFrame> {
    let mut stack = site.stack.clone();
    let is_library = |at: &u32| sites.line(*at).library;
    if let Some(own) = stack.iter().position(|at| !is_library(at)).filter(|_| folded) {
        let is_public = |at: &&u32| sites.line(**at).view().is_public();
        let inner = stack[..own].iter().find(is_public).or(stack[..own].last()).copied();
        stack.retain(|&at| !is_library(&at) || Some(at) == site.own);
        stack.splice(0..0, inner.filter(|&at| Some(at) != site.own));
    }
    let mut frames: Vec<_> = stack.into_iter().rev().map(FlameFrame::Line).collect();
    if frames.len() > MAX_DEPTH {
        frames.splice(
            MAX_DEPTH / 2..=frames.len() - MAX_DEPTH / 2,
            [FlameFrame::Label("more frames")],
        );
    }
    if frames.is_empty() { vec![FlameFrame::Label(NO_STACK)] } else { frames }
}

/// Merges paths, each with its amount and whether it is blamed, into a trie. The nodes are returned
/// in pre-order, with siblings largest first.
///
/// Only `most` nodes are kept: the blamed ones first, then the largest. Each parent's other
/// children are joined into one [`SMALLER`] node.
fn tree(paths: impl Iterator<Item = (Vec<FlameFrame>, Amount, bool)>, most: usize) -> Vec<Node> {
    let mut nodes = vec![Node::new(FlameFrame::Label("everything"), 0)];
    let mut edges = FxHashMap::default();
    for (path, Amount { bytes, blocks }, is_blamed) in paths.filter(|(_, it, _)| it.bytes > 0) {
        let (mut at, blamed) = (0, if is_blamed { bytes } else { 0 });
        nodes[at].add(bytes, blocks, blamed);
        for (frame, depth) in path.into_iter().zip(1..) {
            at = *edges.entry((at, frame)).or_insert_with(|| {
                let child = nodes.len();
                nodes[at].children.push(child);
                nodes.push(Node::new(frame, depth));
                child
            });
            nodes[at].add(bytes, blocks, blamed);
        }
    }
    // A parent has all that its child has and was made first, so it ranks before it. A node that is
    // kept therefore keeps its ancestors.
    let rank = |at: usize| (nodes[at].blamed == 0, Reverse(nodes[at].bytes), at);
    let mut ranks: Vec<_> = (0..nodes.len()).map(rank).collect();
    ranks.sort_unstable();
    let last = ranks[most.min(ranks.len()) - 1];

    let (mut ordered, mut due) = (Vec::new(), vec![nodes[0].clone()]);
    while let Some(node) = due.pop() {
        let (mut kept, cut): (Vec<usize>, Vec<usize>) =
            node.children.iter().partition(|&&at| rank(at) <= last);
        if !cut.is_empty() {
            let mut rest = Node::new(SMALLER, node.depth + 1);
            for &at in &cut {
                rest.add(nodes[at].bytes, nodes[at].blocks, nodes[at].blamed);
            }
            due.push(rest);
        }
        kept.sort_by_key(|&at| (nodes[at].bytes, Reverse(at)));
        due.extend(kept.iter().map(|&at| nodes[at].clone()));
        ordered.push(node);
    }
    ordered
}

/// What a frame is called: its function, its place, an index into `folders`, whether it is a
/// library's, and the index of its excerpt.
#[derive(Serialize)]
struct Name(String, String, Option<usize>, bool, Option<usize>);

/// The data that `assets/flame.js` reads.
#[derive(Default, Serialize)]
struct Graphs {
    /// What goes before a place to make it a whole path.
    folders: Vec<String>,
    names: Vec<Name>,
    /// Each tree's nodes in pre-order. A node is its depth, an index into `names`, its bytes, its
    /// blocks and its blamed bytes.
    trees: std::collections::BTreeMap<String, Vec<[u64; 5]>>,
}

/// The flame graphs of a device's peak, of its survivors and of any gaps that a finding blames, each
/// with and without library frames.
pub fn section(page: Page, device: &DeviceReport, sites: &Sites) -> Html {
    let mut graphs = Graphs::default();
    let (mut names, mut folders) = (FxHashMap::default(), FxHashMap::default());
    let mut name = |frame: FlameFrame| {
        *names.entry(frame).or_insert_with(|| {
            graphs.names.push(match frame {
                FlameFrame::Label(label) => Name(label.into(), String::new(), None, true, None),
                FlameFrame::Line(at) => {
                    let line = sites.line(at);
                    let (place, whole) = (line.place(), whole_place(line));
                    let folder = for_script(whole.strip_suffix(&place).unwrap_or_default());
                    let folder = *folders.entry(folder).or_insert_with_key(|folder| {
                        graphs.folders.push(folder.clone());
                        graphs.folders.len() - 1
                    });
                    let excerpt = page.excerpt(line).map(|(at, _)| at);
                    let (function, place) = (
                        for_script(line.label().function().unwrap_or_default()),
                        for_script(&place),
                    );
                    Name(function, place, Some(folder), line.library, excerpt)
                }
            });
            graphs.names.len() as u64 - 1
        })
    };
    let others = device.table.other_sites;
    let other_pins = sites.fragmentation().map(|finding| {
        let listed = |of: fn(&Site) -> u64| total(sites.all.iter().map(of));
        Amount {
            bytes: finding.bytes.saturating_sub(listed(|site| site.pins.bytes)),
            blocks: finding.blocks.saturating_sub(listed(|site| site.pins.blocks)),
        }
    });
    type Measure = fn(&Site) -> Amount;
    let measures: [(_, Measure, _); 3] = [
        ("peak", |site| site.entry.held.at_peak, Some(others.at_peak)),
        ("survivors", |site| site.entry.held.survivors, Some(others.survivors)),
        ("gaps", |site| site.pins, other_pins),
    ];
    for (title, measure, rest) in measures {
        let Some(rest) = rest else { continue };
        for (suffix, folded) in [("", true), ("-library", false)] {
            let listed = (sites.all.iter())
                .map(|site| (path(sites, site, folded), measure(site), site.blame.is_some()));
            let rest = (vec![FlameFrame::Label("smaller sites")], rest, false);
            let nodes =
                tree(listed.chain([rest]), page.detail.most(4096)).into_iter().map(|node| {
                    [node.depth as u64, name(node.frame), node.bytes, node.blocks, node.blamed]
                        .map(exact)
                });
            graphs.trees.insert(format!("{title}{suffix}"), nodes.collect());
        }
    }
    html!(
        include_str!("assets/flame.html"),
        in_step(device.table.peak_step, device.steps),
        match device.steps {
            0 | 1 => "The survivors are what was live at the end.",
            _ => "The survivors outlived at least one whole step.",
        },
        other_pins.map(|_| " The gaps are the free bytes that each call’s blocks pin."),
        Html::data(&graphs)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(paths: &[(&[u32], u64)], most: usize) -> Vec<(usize, FlameFrame, u64, u64)> {
        let paths = paths.iter().map(|&(path, bytes)| {
            let frames = path.iter().copied().map(FlameFrame::Line).collect();
            (frames, Amount { bytes, blocks: 1 }, bytes == 1)
        });
        let nodes = tree(paths, most).into_iter().skip(1);
        nodes.map(|node| (node.depth, node.frame, node.bytes, node.blamed)).collect()
    }

    #[test]
    fn stacks_merge_and_the_smallest_blameless_nodes_are_joined() {
        use FlameFrame::Line;
        let paths: [(&[u32], _); 4] = [(&[7, 1], 1), (&[8], 4), (&[7, 2, 7], 5), (&[9], 0)];
        let whole = [
            (1, Line(7), 6, 1),
            (2, Line(2), 5, 0),
            (3, Line(7), 5, 0),
            (2, Line(1), 1, 1),
            (1, Line(8), 4, 0),
        ];
        assert_eq!(shape(&paths, 100), whole);
        assert_eq!(shape(&paths, 5), [whole[0], whole[1], whole[2], whole[3], (1, SMALLER, 4, 0)]);
        assert_eq!(shape(&paths, 3), [whole[0], whole[3], (2, SMALLER, 5, 0), (1, SMALLER, 4, 0)]);
    }
}
