//! Splitting `key:value,key:value` as people type it.
//!
//! Spaces, letter case, empty items and quotes around the whole, a key or a value do not matter.
//! A value may hold commas inside quotes or brackets. Within quotes, a doubled quote is a quote.

use super::SettingsError;

/// Straight quotes, and the curled ones that word processors and chat programs put in.
const QUOTES: [(char, char); 4] =
    [('"', '"'), ('\'', '\''), ('\u{201c}', '\u{201d}'), ('\u{2018}', '\u{2019}')];

/// Trims white space, and the byte order marks and zero-width spaces that pasted text can have.
fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}'))
}

/// If `text` starts with a quote: what the quotes hold, and what follows them.
fn quoted(text: &str) -> Option<Result<(String, &str), SettingsError>> {
    let &(open, close) = QUOTES.iter().find(|(open, _)| text.starts_with(*open))?;
    let (mut inside, mut rest) = (String::new(), &text[open.len_utf8()..]);
    while let Some((part, after)) = rest.split_once(close) {
        inside += part;
        match after.strip_prefix(close) {
            Some(after) => (inside, rest) = (format!("{inside}{close}"), after),
            None => return Some(Ok((inside, trim(after)))),
        }
    }
    Some(Err(SettingsError(format!("the quote in `{text}` is never closed"))))
}

/// A bare or quoted word that ends at one of `ends`, and the text from there on.
fn word<'a>(text: &'a str, ends: &[char]) -> Result<(String, &'a str), SettingsError> {
    let text = trim(text);
    if let Some(quoted) = quoted(text) {
        return quoted;
    }
    let bracketed = if text.starts_with('[') {
        text.find(']')
            .ok_or_else(|| SettingsError(format!("the bracket in `{text}` is never closed")))?
    } else {
        0
    };
    let end = text[bracketed..].find(ends).map_or(text.len(), |at| bracketed + at);
    Ok((trim(&text[..end]).into(), &text[end..]))
}

/// Splits `text` into its keys, in lower case, and their values.
pub(super) fn items(text: &str) -> Result<Vec<(String, String)>, SettingsError> {
    items_within(text, 2)
}

/// As [`items`], looking inside at most `quote_levels` nested quotes around whole items.
fn items_within(mut text: &str, quote_levels: u32) -> Result<Vec<(String, String)>, SettingsError> {
    const SEPARATORS: [char; 2] = [',', '\n'];
    let mut items = Vec::new();
    while !trim(text).is_empty() {
        let (key, rest) = word(text, &[':', ',', '\n'])?;
        text = match rest.strip_prefix(':') {
            Some(rest) => {
                let (value, rest) = word(rest, &SEPARATORS)?;
                items.push((key.to_lowercase(), value));
                rest
            }
            None if key.contains(':') && quote_levels > 0 => {
                items.extend(items_within(&key, quote_levels - 1)?);
                rest
            }
            None if key.is_empty() => rest,
            None => {
                let cure =
                    key.contains('=').then(|| format!(", as in `{}`", key.replace('=', ":")));
                return Err(SettingsError(format!(
                    "`{key}` is not of the form key:value{}",
                    cure.unwrap_or_default()
                )));
            }
        };
        text = text.strip_prefix(SEPARATORS).unwrap_or(text);
    }
    Ok(items)
}

/// Quotes `value` if that is needed for it to be read back unchanged.
pub fn quote(value: &str) -> String {
    let is_bare = |c: char| c.is_ascii_alphanumeric() || "/._-+".contains(c);
    if !value.is_empty() && value.chars().all(is_bare) {
        value.into()
    } else {
        format!("'{}'", value.replace('\'', "''"))
    }
}
