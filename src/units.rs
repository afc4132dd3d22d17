//! Byte units, and the formatting of sizes and counts for people to read.

/// The bytes in a kibibyte.
pub const KIB: u64 = 1 << 10;
/// The bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;
/// The bytes in a gibibyte.
pub const GIB: u64 = 1 << 30;

/// Formats `bytes` in the largest unit that it fills. `below_a_kib` is the word for bytes.
fn scaled(bytes: f64, decimals: usize, below_a_kib: &str) -> String {
    [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")]
        .into_iter()
        .find(|&(unit, _)| bytes >= unit as f64)
        .map_or_else(
            || format!("{bytes:.0} {below_a_kib}"),
            |(unit, name)| format!("{:.decimals$} {name}", bytes / unit as f64),
        )
}

/// Formats a size for a report, such as `4.0 MiB`.
pub fn size(bytes: u64) -> String {
    rate(bytes as f64)
}

/// As [`size`], for a figure that need not be whole.
pub fn rate(bytes: f64) -> String {
    scaled(bytes, 1, "B")
}

/// Formats a size as PyTorch's out-of-memory error does, such as `4.00 MiB`. Tools parse these
/// figures.
pub fn pytorch_size(bytes: u64) -> String {
    scaled(bytes as f64, 2, "bytes")
}

/// Rounds down to two significant figures, for an estimate.
pub fn two_figures(number: u64) -> u64 {
    let unit = 10u64.pow(number.max(10).ilog10() - 1);
    number / unit * unit
}

/// Formats a number with commas between thousands, such as `12,345`.
pub fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// Formats a number with its noun, such as `1 step` or `1,200 steps`. The plural just adds an s.
pub fn count(number: u64, noun: &str) -> String {
    let plural = if number == 1 { "" } else { "s" };
    format!("{} {noun}{plural}", grouped(number))
}

/// A saturating sum, for figures from a file that may be damaged.
pub fn total(numbers: impl IntoIterator<Item = u64>) -> u64 {
    numbers.into_iter().fold(0, u64::saturating_add)
}

/// The present time in seconds since 1970, to the millisecond.
pub fn now() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as f64 / 1000.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_read_well() {
        assert_eq!(size(512), "512 B");
        assert_eq!(size(3 * MIB / 2), "1.5 MiB");
        assert_eq!(pytorch_size(20 * MIB), "20.00 MiB");
        assert_eq!(pytorch_size(0), "0 bytes");
        assert_eq!(count(1, "step"), "1 step");
        assert_eq!(count(1_002_030, "block"), "1,002,030 blocks");
    }
}
