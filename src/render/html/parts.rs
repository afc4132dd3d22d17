//! Pieces that several sections use: places, stacks, source text and the card.

use super::detail::{Detail, first};
use super::markup::{Html, html};
use crate::diagnose::{CardLedger, Failure, Line, Share, Stack, Verdict};
use crate::render::facts::{self, NO_STACK};
use crate::report::{Excerpt, Report};
use crate::units::{count, grouped, size, total};

/// The content of one of a device's sections, or else a sentence on why the report cannot fill it.
pub type Section = Result<Html, &'static str>;

/// How many lines of source are shown for an own line, and for one of its callers.
const OWN_LINES: usize = 15;
const CALLER_LINES: usize = 3;

/// What every section is rendered from: the report, and how much of it to show.
#[derive(Clone, Copy)]
pub struct Page<'a> {
    /// The report that the page shows.
    pub report: &'a Report,
    /// The source excerpts that fit on the page. They are the same for every section, whatever its
    /// `detail`, because the charts refer to them by index.
    pub excerpts: &'a [Excerpt],
    /// How long the current section's lists may be.
    pub detail: Detail,
    /// What is known of a process that had not exited, beyond its report.
    pub state: Option<&'a str>,
}

impl<'a> Page<'a> {
    /// Starts a page at one level of detail, which settles the excerpts that it includes.
    pub fn new(report: &'a Report, detail: Detail) -> Self {
        Self {
            report,
            excerpts: first(&report.excerpts, detail.most_of_vital(128), "excerpts").0,
            detail,
            state: None,
        }
    }

    /// The same page with more detail, for the findings and the verdict's device.
    pub fn favoured(self) -> Self {
        Self { detail: self.detail.favoured(), ..self }
    }

    /// The index of `line`'s excerpt in [`sources`], and the excerpt, if the page includes it.
    pub fn excerpt(self, line: &Line) -> Option<(usize, &'a Excerpt)> {
        let mut excerpts = self.excerpts.iter().enumerate();
        excerpts.find(|(_, excerpt)| excerpt.line == line.line && excerpt.file == line.file)
    }

    /// Names a line of code as [`place`] does, and quotes its source below if the page has it.
    pub fn quoted_place(self, line: Option<&Line>) -> Html {
        let text = line.and_then(|line| self.excerpt(line)?.1.own_text());
        html!("{}{}", place(line), text.map(|text| html!(" <code class=quote>{}</code>", text)))
    }

    /// Names and quotes the line that called a row's own, if there is one, after the words `how`.
    pub fn caller(self, how: &'static str, caller: Option<&Line>) -> Option<Html> {
        Some(html!("<span class=caller>{} {}</span>", how, self.quoted_place(Some(caller?))))
    }

    /// The source around a stack's own line and around two of its callers, and the whole stack. The
    /// callers are those `to_edit`, and then the nearest.
    pub fn source_of(self, stack: &Stack, to_edit: &[&Line]) -> Html {
        let listing = |line, how, most| Some(self.listing(self.excerpt(line)?.1, how, most));
        let named = to_edit.iter().map(|&line| (line, "a fix names "));
        let mut seen = Vec::from_iter(stack.own_line().map(|own| (&own.file, own.line)));
        let callers = named.chain(stack.callers().map(|line| (line, "called from ")));
        let callers = callers.filter(|(line, _)| {
            let is_new = !seen.contains(&(&line.file, line.line));
            seen.push((&line.file, line.line));
            is_new
        });
        let callers = callers.filter_map(|(line, how)| listing(line, how, CALLER_LINES)).take(2);
        html!(
            "{}{}{}",
            stack.own_line().and_then(|line| listing(line, "", OWN_LINES)),
            callers.collect::<Html>(),
            self.calls(stack.0.iter())
        )
    }

    /// A whole stack, innermost first, in a collapsed element. Empty if there are no frames.
    pub fn calls<'b>(self, lines: impl ExactSizeIterator<Item = &'b Line>) -> Html {
        match lines.len() {
            0 => Html::default(),
            depth => html!(
                "<details class=calls><summary>Stack of {}</summary>{}</details>",
                count(depth as u64, "frame"),
                self.frames(lines)
            ),
        }
    }

    /// Lists a stack's frames. If there are too many, the user's are kept before the libraries',
    /// and each run of omitted frames becomes a count.
    pub fn frames<'b>(self, lines: impl Iterator<Item = &'b Line>) -> Html {
        let lines: Vec<_> = lines.collect();
        let most = self.detail.most(32);
        let own = lines.iter().filter(|line| !line.library).count().min(most);
        let mut room = [own, most - own];
        let shown = lines.iter().map(|&line| {
            let room = &mut room[usize::from(line.library)];
            room.checked_sub(1).map(|left| *room = left).map(|()| line)
        });
        let shown: Vec<_> = shown.collect();
        let item = |run: &[Option<&Line>]| match run[0] {
            Some(line) if line.library => html!("<li class=library>{}", place(Some(line))),
            Some(line) => html!("<li>{}", self.quoted_place(Some(line))),
            None => html!("<li class=library>… {}", count(run.len() as u64, "more frame")),
        };
        let runs = shown.chunk_by(|a, b| a.is_none() && b.is_none());
        html!("<ol class=frames>{}</ol>", runs.map(item).collect::<Html>())
    }

    /// A table of sites with their bytes and blocks. `shares` must come largest first.
    pub fn shares(self, shares: &[Share]) -> Html {
        let (shown, note) = first(shares, self.detail.most(12), "sites");
        let largest = shown.iter().map(|share| share.bytes).max().unwrap_or(0);
        let row = |share: &Share| {
            html!(
                "<tr><td>{}{}{}<td class=number>{}{}<td class='number minor'>{}",
                place(share.stack.own_line()),
                facts::through(&share.stack)
                    .map(|line| html!(" <span class=faint>through {}</span>", line.to_string())),
                self.caller("called from", share.stack.callers().next()),
                size(share.bytes),
                meter(share.bytes, largest),
                count(share.blocks, "block"),
            )
        };
        html!("<table>{}</table>{}", shown.iter().map(row).collect::<Html>(), note)
    }

    /// Up to `most` numbered lines of an excerpt, with its own line marked and the common
    /// indentation removed. `how` begins the caption.
    fn listing(self, excerpt: &Excerpt, how: &'static str, most: usize) -> Html {
        let own = excerpt.line.saturating_sub(excerpt.first_line) as usize;
        let most = self.detail.most_of_vital(most);
        let lines = (u64::from(excerpt.first_line)..).zip(&excerpt.text);
        let lines: Vec<_> = lines.skip(own.saturating_sub(most / 2)).take(most).collect();
        let indent = |text: &str| text.len() - text.trim_start_matches([' ', '\t']).len();
        let written = lines.iter().filter(|(_, text)| indent(text) < text.len());
        let margin = written.map(|(_, text)| indent(text)).min().unwrap_or(0);
        let line = |&(number, text): &(u64, &String)| {
            let tag = if number == u64::from(excerpt.line) { "mark" } else { "span" };
            let text = text.get(margin..).unwrap_or_default();
            html!("<{0} data-line={1}>{2}</{0}>", tag, number, text)
        };
        let file = excerpt.file.clone();
        html!(
            "<figure class=source><figcaption>{}{}</figcaption><pre>{}</pre></figure>",
            how,
            whole_place(&Line {
                file,
                line: excerpt.line,
                function: String::new(),
                library: false
            }),
            lines.iter().map(line).collect::<Html>()
        )
    }
}

/// The section that lists the page's source excerpts. The charts copy theirs from here.
pub fn sources(page: Page) -> Html {
    let listings: Html = page.excerpts.iter().map(|it| page.listing(it, "", OWN_LINES)).collect();
    if listings.is_empty() {
        return html!("<p class=note>This report has no source text.</p>");
    }
    html!(
        "<section><h2>Source</h2><details><summary>{} of the job’s code</summary>\
         <div id=sources>{}</div></details></section>",
        count(page.excerpts.len() as u64, "excerpt"),
        listings
    )
}

/// Names a line of code, as in `train.py:12 in main`, with the file's whole path as a tooltip.
pub fn place(line: Option<&Line>) -> Html {
    let Some(line) = line else { return html!("<span class=faint>{}</span>", NO_STACK) };
    let (name, place) = (line.to_string(), line.place());
    let name = match name.strip_prefix(&place).and_then(|rest| rest.strip_prefix(" in ")) {
        Some(function) => html!("<b>{}</b> in <bdi>{}</bdi>", place, function),
        None => html!("<b>{}</b>", name),
    };
    html!("<span class=place title='{}'>{}</span>", line.file, name)
}

/// A line's place with its file's whole path, unless it goes by another name than its file's.
pub fn whole_place(line: &Line) -> String {
    let (whole, place) = (format!("{}:{}", line.file, line.line), line.place());
    if whole.ends_with(&place) { whole } else { place }
}

/// A verdict's name in sentence case, such as `Stream cache`.
pub fn name(verdict: Verdict) -> String {
    capitalised(verdict.title())
}

/// Puts `words` in sentence case, as in `Allocated at`. They must be ASCII, and not empty.
pub fn capitalised(words: &str) -> String {
    let (initial, rest) = words.split_at(1);
    format!("{}{}", initial.to_uppercase(), rest.to_lowercase())
}

/// A verdict's name as a coloured label.
pub fn badge(verdict: Verdict) -> Html {
    let class = if verdict == Verdict::Healthy { "good" } else { "bad" };
    html!("<span class='badge {}'>{}</span>", class, name(verdict))
}

/// One term of a description list.
pub fn fact(term: &str, value: Html) -> Html {
    html!("<dt>{}<dd>{}", term, value)
}

/// The button that reveals a table's rows of the class `extra`, if it has more than `at_first`.
pub fn show_more(rows: usize, at_first: usize) -> Option<Html> {
    let more = rows.checked_sub(at_first).filter(|&more| more > 0)?;
    Some(html!("<button class=more aria-expanded=false>Show {} more</button>", more))
}

/// `part` as a percentage of `whole`, with one decimal and at most 100.
pub fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}", 100.0 * part as f64 / whole.max(part).max(1) as f64)
}

/// A small bar that shows `part` as a fraction of `whole`.
pub fn meter(part: u64, whole: u64) -> Html {
    html!("<i class=meter style='--part:{}%'></i>", percent(part, whole))
}

/// A stacked bar of where the card's bytes were at `moment`. If the job's memory limit is less than
/// the card could give it, the bar shows that limit, so that bytes out of reach do not look free.
/// A `refused` request is drawn below it, to the same scale.
pub fn card(card: &CardLedger, moment: &str, refused: Option<u64>) -> Html {
    let reserved = card.reserved();
    let limit = card.limit.filter(|&limit| limit < card.total.saturating_sub(card.outside));
    let (whole, outside, free) = match limit {
        Some(limit) => {
            let whole =
                format!("The job’s limit of {}, on a card of {},", size(limit), size(card.total));
            (whole, 0, limit.saturating_sub(reserved))
        }
        None => (format!("The card’s {}", size(card.total)), card.outside, card.free),
    };
    let classes = ["live", "pending", "cached", "graphs", "outside", "free"];
    let parts =
        classes.into_iter().zip(facts::card_parts(&CardLedger { outside, free, ..card.clone() }));
    let parts = parts.filter(|&(class, (bytes, _))| bytes > 0 || class == "live");
    let sum = total([reserved, outside, free]);
    let bar = (parts.clone()).map(|(class, (bytes, _))| {
        html!("<i class={} style='flex:{}'></i>", class, percent(bytes, sum))
    });
    let keys = parts
        .map(|(class, (bytes, name))| html!("<li><i class={}></i>{} {}", class, size(bytes), name));
    html!(
        "<figure class=card><figcaption>{} {}</figcaption><div class=bar>{}</div>{}\
         <ul class=keys>{}{}</ul></figure>",
        whole,
        moment,
        bar.collect::<Html>(),
        refused
            .map(|it| html!("<i class='request refused' style='width:{}%'></i>", percent(it, sum))),
        keys.collect::<Html>(),
        refused.map(|it| html!("<li><i class=refused></i>{} refused", size(it))),
    )
}

/// The [`card`] at an error, with the request that was refused.
pub fn card_at(error: &Failure) -> Html {
    let moment = format!("{} at the error", facts::beyond(&error.card));
    card(&error.card, moment.trim_start(), Some(error.requested))
}

/// A suffix such as ` in step 12`. It is empty if the job's `steps` are fewer than two.
pub fn in_step(step: u64, steps: u64) -> String {
    if steps <= 1 { String::new() } else { format!(" in step {}", grouped(step)) }
}
