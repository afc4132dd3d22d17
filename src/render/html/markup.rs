//! HTML in which a string is always text. Only literals and [`Html`] are taken as markup.

use crate::util::escape::{escaped, is_hidden};
use serde::Serialize;

/// A longer string loses its middle. In bytes, as written to the page.
const MAX_TEXT: usize = 2000;
/// What a script's numbers hold exactly.
const MAX_NUMBER: u64 = 1 << 52;

#[derive(Clone, Debug, Default, Hash)]
pub struct Html(String);

impl Html {
    pub fn trusted(markup: &'static str) -> Self {
        Self(markup.into())
    }

    /// For [`html!`] only.
    pub fn formatted(markup: String) -> Self {
        Self(markup)
    }

    /// An element that holds `value` for the scripts. Its strings must have been through [`plain`].
    pub fn data(value: &impl Serialize) -> Self {
        let json = serde_json::to_string(value).unwrap_or_default().replace('<', "\\u003c");
        Self(format!("<script type=application/json>{json}</script>"))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn into_string(self) -> String {
        self.0
    }
}

impl FromIterator<Html> for Html {
    fn from_iter<I: IntoIterator<Item = Html>>(parts: I) -> Self {
        Self(parts.into_iter().map(|part| part.0).collect())
    }
}

/// What can stand between tags, or in a quoted attribute.
pub trait Markup {
    fn markup(&self) -> String;
}

impl Markup for Html {
    fn markup(&self) -> String {
        self.0.clone()
    }
}

impl Markup for str {
    fn markup(&self) -> String {
        shortened(self).map(|c| entity(c).map_or_else(|| visible(c), String::from)).collect()
    }
}

impl Markup for String {
    fn markup(&self) -> String {
        self.as_str().markup()
    }
}

impl<T: Markup + ?Sized> Markup for &T {
    fn markup(&self) -> String {
        (**self).markup()
    }
}

impl<T: Markup> Markup for Option<T> {
    fn markup(&self) -> String {
        self.as_ref().map(T::markup).unwrap_or_default()
    }
}

macro_rules! numbers_are_markup {
    ($($number:ty),*) => {$(
        impl Markup for $number {
            fn markup(&self) -> String {
                self.to_string()
            }
        }
    )*};
}
numbers_are_markup!(u32, u64, usize);

/// As `format!`, with every argument escaped. `concat!` keeps a template from capturing a variable.
macro_rules! html {
    ($template:expr $(, $part:expr)* $(,)?) => {
        $crate::render::html::markup::Html::formatted(format!(
            concat!($template) $(, $crate::render::html::markup::Markup::markup(&$part))*
        ))
    };
}
pub(super) use html;

/// Text for a script to show.
pub fn plain(text: &str) -> String {
    shortened(text).map(visible).collect()
}

/// A number for a script to compute with.
pub fn exact(number: u64) -> u64 {
    number.min(MAX_NUMBER)
}

fn entity(c: char) -> Option<&'static str> {
    Some(match c {
        '&' => "&amp;",
        '<' => "&lt;",
        '>' => "&gt;",
        '"' => "&quot;",
        '\'' => "&#39;",
        _ => return None,
    })
}

/// A tab is harmless in HTML, and keeps the indentation of source text.
fn visible(c: char) -> String {
    if is_hidden(c) && c != '\t' { escaped(c) } else { c.into() }
}

/// The characters of `text`, or of its two ends: a path's end matters as much as its start.
fn shortened(text: &str) -> impl Iterator<Item = char> {
    fn fitting(characters: impl Iterator<Item = char>, mut room: usize) -> usize {
        let fits = |&c: &char| {
            // In JSON, an escape's backslash is doubled.
            let is_long = is_hidden(c) && c != '\t' || entity(c).is_some();
            let cost = if is_long { escaped(c).len().max(6) + 1 } else { c.len_utf8() };
            room.checked_sub(cost).inspect(|&left| room = left).is_some()
        };
        characters.take_while(fits).map(char::len_utf8).sum()
    }
    let (head, cut, tail) = if fitting(text.chars(), MAX_TEXT) == text.len() {
        (text, "", "")
    } else {
        let tail = text.len() - fitting(text.chars().rev(), MAX_TEXT / 2);
        (&text[..fitting(text.chars(), MAX_TEXT / 2)], "…", &text[tail..])
    };
    head.chars().chain(cut.chars()).chain(tail.chars())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_stay_text() {
        let inner = html!("<b>{}</b>", "</b><!--&\"'\u{1b}\u{202e}é\t");
        assert_eq!(
            html!("<p>{}{}</p>", inner, None::<u64>).into_string(),
            "<p><b>&lt;/b&gt;&lt;!--&amp;&quot;&#39;\\x1b\\u202eé\t</b></p>"
        );
        assert_eq!(
            Html::data(&plain("</script>\n")).into_string(),
            r#"<script type=application/json>"\u003c/script>\\x0a"</script>"#
        );
    }

    #[test]
    fn long_strings_keep_their_ends() {
        assert_eq!("é".repeat(MAX_TEXT / 2).markup(), "é".repeat(MAX_TEXT / 2));
        for filler in ["é", "\"", "\u{202e}", "😀"] {
            let text = format!("/start{}end.py", filler.repeat(MAX_TEXT)).markup();
            assert!(text.starts_with("/start") && text.ends_with("end.py") && text.contains('…'));
            assert!(text.len() <= MAX_TEXT + "…".len());
        }
    }
}
