//! A report as one offline HTML file.
//!
//! Words, tables and source text are written here as HTML, and can be read without scripts. The
//! charts are worked out here too, and the scripts in `assets` draw them from the page's JSON.
//! Nothing in a report is trusted: not its text, its indices, its sums or its size.

mod detail;
mod device;
mod errors;
mod flame;
mod growth;
mod inspection;
mod markup;
mod parts;
mod segments;
mod timeline;
mod verdict;

pub use inspection::inspection;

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
    include_str!("assets/page.js"),
);

/// Renders the page, with less detail each time until it fits in [`MAX_SIZE`]. `preface` is text
/// about the run's other ranks, which is escaped and shown under the verdict.
pub fn render(report: &Report, preface: &[String]) -> String {
    let mut html = String::new();
    for detail in Detail::ever_less() {
        html = render_with(Page::new(report, detail), preface);
        if html.len() <= MAX_SIZE {
            break;
        }
    }
    html
}

fn render_with(page: Page, preface: &[String]) -> String {
    let body = html!(
        "{}{}{}{}{}",
        verdict::verdict(page.favoured()),
        verdict::other_ranks(page, preface),
        device::devices(page),
        verdict::other_findings(page.favoured()),
        parts::sources(page),
    );
    // The Content Security Policy's nonce is a second defence, behind escaping. It is a hash of the
    // body, so text from the job cannot contain it.
    let nonce = BuildHasherDefault::<DefaultHasher>::default().hash_one(&body);
    html!(
        include_str!("assets/page.html"),
        nonce,
        verdict::title(page.report),
        Html::trusted(STYLE),
        Html::trusted(include_str!("assets/dark.css")),
        verdict::process(page.report),
        body,
        page.report.vramscope,
        nonce,
        Html::trusted(SCRIPT),
    )
    .into_string()
}
