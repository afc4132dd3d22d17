//! Parsing the value of one setting. Each function's error says what was expected.

use crate::pool::ROUNDING_INTERVALS;
use crate::units::MIB;
use std::path::PathBuf;

/// Parses `True` or `False`, in any letter case.
pub(super) fn flag(value: &str) -> Result<bool, String> {
    match value.to_lowercase().as_str() {
        "true" => Ok(true),
        "false" => Ok(false),
        _ => Err("True or False".into()),
    }
}

/// Parses a flag, and spells it as PyTorch demands: `True` or `False`.
pub(super) fn pytorch_flag(value: &str) -> Result<String, String> {
    Ok(if flag(value)? { "True" } else { "False" }.into())
}

/// Parses an integer that is not negative.
pub(super) fn whole(value: &str) -> Result<u64, String> {
    value.parse().map_err(|_| "a whole number".into())
}

/// Parses a number of MiB, and returns bytes. As in PyTorch, a number whose bytes would overflow is
/// clamped, and so means "no limit".
pub(super) fn mebibytes(value: &str, at_least: u64) -> Result<u64, String> {
    let number = whole(value).ok().filter(|&number| number >= at_least);
    let least = if at_least > 0 { format!(", at least {at_least},") } else { String::new() };
    let number = number.ok_or_else(|| format!("a whole number of MiB{least} with no unit"))?;
    Ok(number.min(u64::MAX / MIB) * MIB)
}

/// Parses a number between 0 and 1. `ends_allowed` admits 0 and 1 themselves.
pub(super) fn fraction(value: &str, ends_allowed: bool) -> Result<f64, String> {
    let in_range = |number: &f64| {
        (0.0..=1.0).contains(number) && (ends_allowed || (*number != 0.0 && *number != 1.0))
    };
    let expected = if ends_allowed {
        "a number from 0 to 1, such as 0.8"
    } else {
        "a number above 0 and below 1, such as 0.8"
    };
    value.parse().ok().filter(in_range).ok_or_else(|| expected.into())
}

/// Parses `roundup_power2_divisions`: one count such as `4`, or counts by size in MiB such as
/// `[256:1,512:2,>:4]`. The first entry also covers all smaller sizes.
pub(super) fn divisions(value: &str) -> Result<[u64; ROUNDING_INTERVALS], String> {
    let expected = || "a power of two, or a list such as [256:1,512:2,>:4]".to_string();
    let power = |text: &str| {
        whole(text.trim())
            .ok()
            .filter(|number| *number == 0 || number.is_power_of_two())
            .ok_or_else(expected)
    };
    let Some(list) = value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) else {
        return Ok([power(value)?; ROUNDING_INTERVALS]);
    };
    let (mut divisions, mut previous) = ([0; ROUNDING_INTERVALS], None);
    for entry in list.split(',') {
        let (size, count) = entry.split_once(':').ok_or_else(expected)?;
        let count = power(count)?;
        if size.trim() == ">" {
            divisions[previous.map_or(0, |at| at + 1)..].fill(count);
        } else {
            let at = (power(size)?.checked_ilog2().ok_or_else(expected)? as usize)
                .min(ROUNDING_INTERVALS - 1);
            divisions[if previous.is_some() { at } else { 0 }..=at].fill(count);
            previous = Some(at);
        }
    }
    Ok(divisions)
}

/// The path of a folder.
pub(super) fn folder(value: &str) -> Result<PathBuf, String> {
    path(value, "the path of a folder")
}

/// The path of a file, or `False` for none. `None` is what `install` makes of Python's.
pub(super) fn optional_file(value: &str) -> Result<Option<PathBuf>, String> {
    const EXPECTED: &str = "the path of a file, such as job.prom";
    match value.to_lowercase().as_str() {
        "false" | "none" => Ok(None),
        "true" => Err(EXPECTED.into()),
        _ => path(value, EXPECTED).map(Some),
    }
}

/// A path in the file system. A URL would make a local folder called `s3:`, which nobody collects.
fn path(value: &str, expected: &str) -> Result<PathBuf, String> {
    let is_scheme = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
    };
    // Python's `Path` turns `s3://` into `s3:/`.
    match value.split_once(":/") {
        Some((scheme, _)) if is_scheme(scheme) => Err(format!(
            "{expected}, and not a URL. Write to a local or mounted folder, and copy that afterwards"
        )),
        _ if value.is_empty() => Err(expected.into()),
        _ => Ok(value.into()),
    }
}
