//! A report, or all those of a run, as one offline HTML file.
//!
//! Words, tables and source text are written here as HTML, and can be read without scripts. The
//! charts are worked out here too, and the scripts in `assets` draw them from the page's JSON.
//! Nothing in a report is trusted: not its text, its indices, its sums or its size.

mod census;
mod detail;
mod device;
mod errors;
mod flame;
mod growth;
mod inspection;
mod markup;
mod parts;
mod processes;
mod segments;
mod timeline;
mod verdict;

pub use inspection::inspection;

use crate::load::{Progress, Run, RunReader};
use crate::render::text::Ranks;
use crate::report::Report;
use detail::Detail;
use markup::{Html, html};
use parts::Page;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// No page is larger than this, in bytes.
pub const MAX_SIZE: usize = 1_900_000;

const STYLE: &str = concat!(
    include_str!("vendor/uplot/uPlot.min.css"),
    include_str!("assets/page.css"),
    include_str!("assets/charts.css"),
);
/// The page's one script: the uPlot chart library with its licence, then our own code.
const SCRIPT: &str = concat!(
    "/* uPlot\n",
    include_str!("vendor/uplot/LICENSE"),
    "*/\n",
    include_str!("vendor/uplot/uPlot.iife.min.js"),
    include_str!("assets/common.js"),
    include_str!("assets/marks.js"),
    include_str!("assets/timeline.js"),
    include_str!("assets/flame.js"),
    include_str!("assets/segments.js"),
    include_str!("assets/processes.js"),
    include_str!("assets/page.js"),
);

/// The page of one report. `preface` is text about the run's other ranks, which is escaped and shown
/// under the verdict.
pub fn render(report: &Report, preface: &[String]) -> String {
    let content = fitting(MAX_SIZE, |detail| {
        let page = Page::new(report, detail);
        Content::of(page, &verdict::other_ranks(page, preface))
    });
    document(&content, report, &Html::default())
}

/// The page of a whole run. It opens at the member with the index `shown`, whose report is `report`,
/// and has as many of the others as fit. Those are read through `reader`.
///
/// # Panics
///
/// If the run has no such member.
pub fn render_run(
    run: &Run,
    shown: usize,
    report: &Report,
    reader: &mut RunReader,
    progress: Progress,
) -> String {
    let (ranks, state) = (Ranks::of(run), run.state_of(&run.members[shown]));
    let list = processes::list(run, &ranks, shown);
    let content = fitting(MAX_SIZE - processes::room_for_others(run), |detail| {
        Content::of(Page { state: state.as_deref(), ..Page::new(report, detail) }, &list)
    });
    let room = MAX_SIZE.saturating_sub(content.page_size());
    document(&content, report, &processes::others(run, &ranks, shown, room, reader, progress))
}

/// The parts of the page that are about one process.
struct Content {
    title: Html,
    header: Html,
    main: Html,
}

impl Content {
    /// The content for a report. `run` is the section on the whole run, which may be empty.
    fn of(page: Page, run: &Html) -> Self {
        let main = html!(
            "{}{}{}{}{}",
            verdict::verdict(page.favoured()),
            run,
            device::devices(page),
            verdict::other_findings(page.favoured()),
            parts::sources(page),
        );
        let title = html!("{}", verdict::title(page.report));
        Self { title, header: verdict::process(page.report), main }
    }

    /// The most bytes that a page with only this content takes.
    fn page_size(&self) -> usize {
        /// Room for the template, the dark colours, the nonces and the version.
        const FRAME: usize = 8192;
        FRAME + STYLE.len() + SCRIPT.len() + self.title.len() + self.header.len() + self.main.len()
    }
}

/// Makes the content with less detail each time, until its page fits in `room` bytes.
fn fitting(room: usize, make: impl Fn(Detail) -> Content) -> Content {
    Detail::most_that_fits(Detail::FULL, make, |content| content.page_size() <= room).1
}

/// The whole file. `others` has the packed content of the run's other processes.
fn document(content: &Content, report: &Report, others: &Html) -> String {
    // The Content Security Policy's nonce is a second defence, behind escaping. It is a hash of the
    // body, so text from the job cannot contain it.
    let nonce = BuildHasherDefault::<DefaultHasher>::default().hash_one((&content.main, others));
    html!(
        include_str!("assets/page.html"),
        nonce,
        content.title,
        Html::trusted(STYLE),
        Html::trusted(include_str!("assets/dark.css")),
        content.header,
        content.main,
        report.vramscope,
        others,
        nonce,
        Html::trusted(SCRIPT),
    )
    .into_string()
}
