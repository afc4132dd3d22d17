//! The processes of a run: the list that leads to each, and the others' content, packed.
//!
//! `assets/processes.js` unpacks a process when it is chosen. For one that the page has no room for,
//! it shows what the list knows, and the command that opens it.

use super::detail::{Detail, first};
use super::markup::{Html, html};
use super::parts::{Page, capitalised, fact};
use super::{Content, MAX_SIZE};
use crate::diagnose::Verdict;
use crate::load::{Progress, Run, RunReader};
use crate::render::text::{Group, Ranks};
use crate::units::{count, grouped};
use std::path::Path;

/// This many processes share the page's room. Any more are included while some is left.
const SHARES: usize = 64;
/// The bytes that the first process leaves for each other one. The largest take this much, packed.
const AMPLE: usize = 256_000;
/// The links of a larger group are folded away.
const MAX_UNFOLDED: usize = 16;
/// Any groups after this many are folded away.
const GROUPS_AT_FIRST: usize = 8;

/// The bytes of the page that the process which it opens at must leave to the others.
pub fn room_for_others(run: &Run) -> usize {
    (run.members.len().saturating_sub(1).saturating_mul(AMPLE)).min(MAX_SIZE / 2)
}

/// Gives each member of a run the number by which the page's address refers to it.
fn keys(run: &Run) -> impl Fn(usize) -> usize {
    let has_ranks = run.has_ranks();
    move |at| run.members[at].rank.filter(|_| has_ranks).map_or(at, |rank| rank as usize)
}

fn absolute(path: &Path) -> String {
    std::path::absolute(path).as_deref().unwrap_or(path).to_string_lossy().into()
}

/// The section that compares the processes and links to each. Empty for a run of one file.
pub fn list(run: &Run, ranks: &Ranks, shown: usize) -> Html {
    if run.members.len() + run.faults.len() == 1 {
        return Html::default();
    }
    let make = |detail| list_with(run, ranks, shown, detail);
    Detail::most_that_fits(Detail::FULL, make, |list| list.len() <= MAX_SIZE / 4).1
}

fn list_with(run: &Run, ranks: &Ranks, shown: usize, detail: Detail) -> Html {
    let (key, has_ranks) = (keys(run), run.has_ranks());
    let link = |&at: &usize| {
        let member = &run.members[at];
        let name = run.name_of(&member.path);
        html!(
            "<a href='#process={}' title='{}' data-file='{}' {}>{}</a>",
            key(at),
            Group { members: vec![at], is_far_above: false }.outcome(run),
            member
                .path
                .strip_prefix(&run.folder)
                .unwrap_or(&member.path)
                .to_string_lossy()
                .as_ref(),
            (at == shown).then_some("aria-current=true"),
            if has_ranks { format!("rank {}", key(at)) } else { name },
        )
    };
    let row = |group: &Group| {
        let (members, note) = first(&group.members, detail.most(8192), "processes");
        let links = html!("<div class=links>{}</div>", members.iter().map(link).collect::<Html>());
        let links = match members.len() {
            ..=MAX_UNFOLDED => links,
            all => html!(
                "<details><summary>Choose one of {}</summary>{}</details>",
                grouped(all as u64),
                links
            ),
        };
        let is_healthy = run.members[group.members[0]].digest.verdict == Verdict::Healthy;
        html!(
            "<dt>{}<dd class={}><span>{}</span>{}{}",
            capitalised(&ranks.label(group, run)),
            if is_healthy { "good" } else { "bad" },
            group.outcome(run),
            links,
            note
        )
    };
    let (groups, more_groups) = first(&ranks.groups, detail.most(2048), "groups");
    let (groups, later) = groups.split_at(groups.len().min(GROUPS_AT_FIRST));
    let later = (!later.is_empty()).then(|| {
        let (label, rows) = (count(later.len() as u64, "more group"), later.iter().map(row));
        html!("<details><summary>{}</summary><dl>{}</dl></details>", label, rows.collect::<Html>())
    });
    let remarks = ranks.remarks(run).into_iter();
    let remarks = remarks.map(|(label, text)| fact(&capitalised(&label), html!("{}", text)));
    let (faults, more_faults) = first(&run.faults, detail.most(64), "unreadable files");
    let faults = faults.iter().map(|fault| fact("Unreadable", html!("{}", fault.to_string())));
    html!(
        "<section id=ranks data-folder='{}'><h2>The whole run</h2><p class=about>{}The rest of the \
         page is about one process. Choose another here, or with <code>vramscope report {}</code>.\
         </p><div class=panel><dl>{}{}{}</dl>{}{}{}</div></section>",
        absolute(&Path::new(".").join(&run.folder)),
        (shown == ranks.shown).then(|| format!("Shown first: {}. ", ranks.tags(run).join("; "))),
        if has_ranks { "--rank N" } else { "--process NAME" },
        groups.iter().map(row).collect::<Html>(),
        remarks.collect::<Html>(),
        faults.collect::<Html>(),
        later,
        more_groups,
        more_faults,
    )
}

/// The packed content of the processes other than `shown`, in at most `room` bytes. The groups take
/// turns, so that each outcome has an example before any has a second.
pub fn others(
    run: &Run,
    ranks: &Ranks,
    shown: usize,
    room: usize,
    reader: &mut RunReader,
    progress: Progress,
) -> Html {
    let turns = ranks.groups.iter().flat_map(|group| group.members.iter().copied().enumerate());
    let mut turns = Vec::from_iter(turns.filter(|&(_, at)| at != shown));
    turns.sort_by_key(|&(turn, _)| turn);
    let (key, mut packs, mut left, mut detail) = (keys(run), Vec::new(), room, Detail::FULL);
    for (done, &(_, at)) in turns.iter().enumerate() {
        progress(done as u64, turns.len() as u64);
        let member = &run.members[at];
        // The list still has a process whose file has gone since the run was read.
        let Ok(loaded) = reader.whole(&member.path, &mut |_, _| ()) else { continue };
        let state = run.state_of(member);
        let pack = |detail| {
            let page = Page { state: state.as_deref(), ..Page::new(&loaded.report, detail) };
            let Content { title, header, main } = Content::of(page, &Html::default());
            // What packs well could still be too much for a browser to show.
            (main.len(), Html::packed(key(at), &[&title, &header, &main]))
        };
        let share = (left / (turns.len() - done)).max(room / SHARES);
        let fits = |(unpacked, pack): &(usize, Html)| *unpacked <= MAX_SIZE && pack.len() <= share;
        // The processes of a run are much alike, so the search starts near the previous one's level.
        let (level, (_, pack)) = Detail::most_that_fits(detail.more(), pack, fits);
        let Some(rest) = left.checked_sub(pack.len()) else { break };
        (left, detail) = (rest, level);
        packs.push(pack);
    }
    packs.into_iter().collect()
}
