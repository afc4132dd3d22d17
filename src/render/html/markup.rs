//! Building HTML with automatic escaping, so that text from a job cannot become markup.
//!
//! Only literals and [`Html`] values are taken as markup. Every other string is escaped.

use crate::util::escape::{escaped, is_hidden};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, write::GzEncoder};
use serde::Serialize;
use std::io::Write;

/// The most bytes that one string may take on the page, after escaping. A longer one loses its
/// middle.
const MAX_TEXT: usize = 2000;
/// The largest number that a script is given. JavaScript's doubles hold it exactly.
const MAX_NUMBER: u64 = 1 << 52;

/// A fragment of markup that is safe to put on the page as it is.
#[derive(Clone, Debug, Default, Hash)]
pub struct Html(String);

impl Html {
    /// Takes a string as markup, unescaped. It must be `'static`, which keeps a job's text out.
    pub fn trusted(markup: &'static str) -> Self {
        Self(markup.into())
    }

    /// Wraps the result of [`html!`], whose arguments are already escaped. Nothing else may call
    /// it.
    pub fn formatted(markup: String) -> Self {
        Self(markup)
    }

    /// A JSON element that holds `value` for the scripts. Its strings must have been through
    /// [`for_script`].
    pub fn data(value: &impl Serialize) -> Self {
        let json = serde_json::to_string(value).unwrap_or_default().replace('<', "\\u003c");
        Self(format!("<script type=application/json>{json}</script>"))
    }

    /// An element that holds `parts` for the scripts to put on the page later: a JSON array,
    /// compressed with gzip and written in Base64.
    pub fn packed(key: usize, parts: &[&Self]) -> Self {
        let json = serde_json::to_vec(&Vec::from_iter(parts.iter().map(|part| &part.0)));
        let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
        let bytes = gzip.write_all(&json.unwrap_or_default()).and_then(|()| gzip.finish());
        let text = BASE64_STANDARD.encode(bytes.unwrap_or_default());
        Self(format!("<script type=text/plain id=process-{key}>{text}</script>"))
    }

    /// Whether there is no markup, as for a section with nothing to show.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The length of the markup in bytes.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The markup, to be written out.
    pub fn into_string(self) -> String {
        self.0
    }
}

impl FromIterator<Html> for Html {
    fn from_iter<I: IntoIterator<Item = Html>>(parts: I) -> Self {
        Self(parts.into_iter().map(|part| part.0).collect())
    }
}

/// A value that can be written between tags, or in a quoted attribute.
pub trait Markup {
    /// The value as HTML. Strings are shortened and escaped, and `None` is empty.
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

/// Like `format!`, but escapes every argument and returns [`Html`]. `concat!` keeps a template from
/// capturing a variable, which would bypass the escaping.
macro_rules! html {
    ($template:expr $(, $part:expr)* $(,)?) => {
        $crate::render::html::markup::Html::formatted(format!(
            concat!($template) $(, $crate::render::html::markup::Markup::markup(&$part))*
        ))
    };
}
pub(super) use html;

/// Prepares text for a script to show. It is shortened and its hidden characters are escaped, but
/// it gets no HTML entities.
pub fn for_script(text: &str) -> String {
    shortened(text).map(visible).collect()
}

/// Caps a number so that a script can compute with it exactly.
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

/// Escapes a hidden character, except a tab, which is harmless in HTML and indents source text.
fn visible(c: char) -> String {
    if is_hidden(c) && c != '\t' { escaped(c) } else { c.into() }
}

/// The characters of `text`, or of its two ends if it is too long: a path's end matters as much as
/// its start.
fn shortened(text: &str) -> impl Iterator<Item = char> {
    /// The length in bytes of the leading `characters` that fit in `room` bytes once escaped.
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
            Html::data(&for_script("</script>\n")).into_string(),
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
