//! Sizes, times and the like as people write them, in flags, settings and options.
//!
//! The errors for sizes and times are plain text, which each caller puts after the name of what was being set.

use std::time::Duration;

use datafusion::common::{DataFusionError, plan_err};
use fundu::TimeUnit::{Day, Hour, MilliSecond, Minute, Second};
use fundu::{CustomDurationParser, CustomTimeUnit};

const LONGEST_DURATION: Duration = Duration::from_secs(365 * 86_400);

const BINARY_UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

pub fn parse_flag(option: &str, value: &str) -> Result<bool, DataFusionError> {
    let parsed = value.to_ascii_lowercase().parse();
    parsed.or_else(|_| plan_err!("the option {option} takes true or false, not '{value}'"))
}

/// A separator or a quote of CSV.
pub(crate) fn parse_character(option: &str, value: &str) -> Result<u8, DataFusionError> {
    match value.as_bytes() {
        b"\\t" => Ok(b'\t'),
        [byte] if !b"\r\n".contains(byte) => Ok(*byte),
        _ => plan_err!("the option {option} takes one ASCII character or \\t, not '{value}'"),
    }
}

/// Reads `512`, `64KiB` or `1.5 GB`. `K`, `M`, `G` and `T` alone are binary, and with `B` decimal.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let wrong = || format!("'{text}' is not a size such as 512KiB, 32MiB or 2GB");
    let trimmed = text.trim();
    let digits = trimmed.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(trimmed.len());
    let (number, unit) = trimmed.split_at(digits);
    let unit = unit.trim_start().to_ascii_lowercase();
    let (prefix, suffix) = unit.split_at(usize::from(unit.starts_with(['k', 'm', 'g', 't'])));
    let power =
        ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix).ok_or_else(wrong)?;
    let base: f64 = match suffix {
        "" => 1024.0,
        "ib" if power > 0 => 1024.0,
        "b" => 1000.0,
        _ => return Err(wrong()),
    };
    let bytes = number.parse::<f64>().map_err(|_| wrong())? * base.powi(power as i32);
    // Exact in a double, and far from overflowing in sums.
    if bytes > (1_u64 << 52) as f64 {
        return Err(format!("'{text}' is too large a size"));
    }
    Ok(bytes as usize)
}

/// A size to three figures, such as `1.50 MiB`.
pub fn format_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() as usize / 10).min(BINARY_UNITS.len() - 1);
    let value = bytes as f64 / (1_u64 << (10 * power)) as f64;
    let decimals = match value {
        _ if power == 0 => 0,
        ..10.0 => 2,
        ..100.0 => 1,
        _ => 0,
    };
    format!("{value:.decimals$} {}", BINARY_UNITS[power])
}

/// A size that [`parse_size`] reads back to the byte.
pub fn exact_size(bytes: usize) -> String {
    let power = (bytes.max(1).trailing_zeros() as usize / 10).min(BINARY_UNITS.len() - 1);
    format!("{}{}", bytes >> (10 * power), BINARY_UNITS[power])
}

/// Reads `500ms`, `30`, `5m` or `1.5h`, of up to a year. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let units = [
        CustomTimeUnit::with_default(MilliSecond, &["ms"]),
        CustomTimeUnit::with_default(Second, &["s"]),
        CustomTimeUnit::with_default(Minute, &["m", "min"]),
        CustomTimeUnit::with_default(Hour, &["h"]),
        CustomTimeUnit::with_default(Day, &["d"]),
    ];
    let parser = CustomDurationParser::builder().time_units(&units).allow_time_unit_delimiter();
    // The parser knows only ASCII's white space.
    let text = text.trim().replace(char::is_whitespace, " ").to_ascii_lowercase();
    let parsed = parser.build().parse(&text).ok();
    let duration = parsed.and_then(|parsed| Duration::try_from(parsed).ok());
    duration
        .filter(|duration| *duration <= LONGEST_DURATION)
        .ok_or_else(|| "expected a time such as 500ms, 30s, 5m or 1h, up to a year".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in
            [("0", 0), ("64KiB", 65_536), (" 1.5 gb ", 1_500_000_000), ("2M", 2 << 20), ("7B", 7)]
        {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in
            ["", "MiB", "-1", "1e9", "1.2.3", "5 apples", "1iB", "NaN", "9999999TiB", "1 ké"]
        {
            assert!(parse_size(text).unwrap_err().contains(text), "{text}");
        }
    }

    /// Every string of up to five of these pieces is refused, or read to a size that round-trips.
    #[test]
    fn no_size_panics() {
        let pieces = ["", "0", "9999999999", ".", " ", "k", "T", "i", "B", "é", "-"];
        let mut accepted = 0;
        for mut code in 0..pieces.len().pow(5) {
            let piece = |_| pieces[(code % pieces.len(), code /= pieces.len()).0];
            if let Ok(bytes) = parse_size(&(0..5).map(piece).collect::<String>()) {
                assert_eq!(parse_size(&exact_size(bytes)), Ok(bytes));
                accepted += 1;
            }
        }
        assert!(accepted > 1000);
    }

    #[test]
    fn times_are_read_as_people_write_them() {
        for (text, micros) in [
            ("30", 30_000_000),
            ("500ms", 500_000),
            (" 5 MIN ", 300_000_000),
            ("1.5H", 5_400_000_000),
            (".5s", 500_000),
            ("5.", 5_000_000),
            ("+1e3ms", 1_000_000),
            ("0.0001h", 360_000),
            ("2\u{a0}s", 2_000_000),
            ("-0", 0),
            ("365d", 31_536_000_000_000),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_micros(micros)), "{text}");
        }
        for text in ["", "s", "-1s", "366d", "1e308d", "inf", "NaNs", "1é", "5 apples", "1h30m"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
