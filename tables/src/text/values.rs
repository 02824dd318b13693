//! Numbers, dates and truth values as people spell them.
//!
//! Each function gives `None` for a text that its value would not keep whole, such as `00501`. Guessing a
//! column's type and converting its values use the same functions, so the two cannot disagree.

use std::borrow::Cow;

use arrow::compute::kernels::cast_utils::string_to_time_nanoseconds;
use chrono::{DateTime, Datelike, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta};
use serde::{Deserialize, Serialize};

/// A double keeps any number of this many digits.
const SAFE_DIGITS: usize = 15;
/// `%Y` would also take the 3 of 1.2.3.
const YEARS: std::ops::RangeInclusive<i32> = 1000..=9999;
const NO_BREAK_SPACES: [char; 2] = ['\u{a0}', '\u{202f}'];
const PLAIN_DATES: [&str; 7] =
    ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %B %Y", "%d-%B-%Y", "%B %d, %Y", "%B %d %Y"];
pub(super) const DAY_FIRST: [&str; 2] = ["%d/%m/%Y", "%d-%m-%Y"];
pub(super) const MONTH_FIRST: [&str; 2] = ["%m/%d/%Y", "%m-%d-%Y"];

/// How one column spells its values.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Spelling {
    pub numbers: Numbers,
    /// Beside those that can be read in only one way.
    pub date_formats: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum Numbers {
    /// 1234.5
    #[default]
    Plain,
    /// 1,234.5
    Thousands,
    /// 1.234,5
    DecimalComma,
}

impl Numbers {
    /// The number with a decimal point, and nothing between its thousands.
    pub fn plain(self, text: &str) -> Option<Cow<'_, str>> {
        let (mark, point) = match self {
            Self::Plain => return Some(text.into()),
            Self::Thousands => (',', '.'),
            Self::DecimalComma => ('.', ','),
        };
        let is_mark = |it: char| it == mark || NO_BREAK_SPACES.contains(&it);
        let (whole, fraction) = text.split_once(point).unwrap_or((text, ""));
        let mut groups = whole.trim_start_matches('-').split(is_mark).map(str::len).peekable();
        let is_first_right = (1..=3).contains(&groups.next()?) || groups.peek().is_none();
        let is_right =
            is_first_right && groups.all(|digits| digits == 3) && !fraction.contains(is_mark);
        is_right.then(|| text.replace(is_mark, "").replace(point, ".").into())
    }
}

pub(super) fn boolean(text: &str) -> Option<bool> {
    [true, false]
        .into_iter()
        .find(|value| text.eq_ignore_ascii_case(if *value { "true" } else { "false" }))
}

/// A plus sign or a leading zero marks a telephone number or a code.
fn is_code(text: &str) -> bool {
    matches!(text.trim_start_matches('-').as_bytes(), [b'+', ..] | [b'0', b'0'..=b'9', ..])
}

pub(super) fn integer(text: &str) -> Option<i64> {
    text.parse().ok().filter(|_| !is_code(text))
}

pub(super) fn double(text: &str) -> Option<f64> {
    let value: f64 = text.parse().ok().filter(|_| !is_code(text))?;
    if !value.is_finite() {
        return (!text.contains(|it: char| it.is_ascii_digit())).then_some(value);
    } else if let Some((digits, _)) = text.split_once(['e', 'E']) {
        // Programs write one digit before the point, so 12E3 is a code. numpy writes 18 after it.
        let (whole, decimals) =
            digits.trim_start_matches('-').split_once('.').unwrap_or((digits, ""));
        let is_usual = (whole.trim_start_matches('-').len() == 1 || !decimals.is_empty())
            && digits.len() <= 21;
        let is_zero = text.bytes().all(|byte| !(b'1'..=b'9').contains(&byte));
        return (is_usual && (value != 0.0 || is_zero)).then_some(value);
    } else if text.len() <= SAFE_DIGITS {
        return Some(value);
    }
    let decimals = text.split_once('.').map_or("", |(_, decimals)| decimals);
    let short =
        if decimals.is_empty() { text } else { text.trim_end_matches('0').trim_end_matches('.') };
    let is_kept = match decimals.len() {
        0 => value.abs() < (1_u64 << f64::MANTISSA_DIGITS) as f64,
        places => value.to_string() == short || format!("{value:.places$}") == text,
    };
    is_kept.then_some(value)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Moment {
    /// In UTC, if it has a zone.
    pub at: NaiveDateTime,
    pub has_time: bool,
    pub has_zone: bool,
}

/// A date, and perhaps a time and a zone. `formats` are tried beside those that need no choice.
pub(super) fn moment(text: &str, formats: &[impl AsRef<str>]) -> Option<Moment> {
    let in_format = |format: &str| {
        let (date, rest) = NaiveDate::parse_and_remainder(text, format).ok()?;
        YEARS.contains(&date.year()).then(|| with_time(date, rest))?
    };
    let with_its_own_time = |format: &str| {
        let zoned = DateTime::parse_from_str(text, format).ok();
        let at = zoned.map_or_else(
            || NaiveDateTime::parse_from_str(text, format).ok(),
            |at| Some(at.naive_utc()),
        )?;
        YEARS.contains(&at.year()).then_some(Moment {
            at,
            has_time: true,
            has_zone: zoned.is_some(),
        })
    };
    let given =
        |format: &str| match ["%M", "%T", "%R"].iter().any(|minutes| format.contains(minutes)) {
            true => with_its_own_time(format),
            false => in_format(format),
        };
    let usual = || iso_date(text).and_then(|date| with_time(date, &text[10..]));
    let may_be_date = (6..=40).contains(&text.len());
    (formats.iter().find_map(|format| given(format.as_ref())).or_else(usual))
        .or_else(|| PLAIN_DATES.into_iter().filter(|_| may_be_date).find_map(in_format))
}

/// The usual spelling, which is worth a quicker way than a format.
fn iso_date(text: &str) -> Option<NaiveDate> {
    let &[y0, y1, y2, y3, b'-', m0, m1, b'-', d0, d1, ..] = text.as_bytes() else { return None };
    let number = |digits: &[u8]| {
        digits
            .iter()
            .try_fold(0, |number, digit| Some(10 * number + char::from(*digit).to_digit(10)?))
    };
    NaiveDate::from_ymd_opt(
        number(&[y0, y1, y2, y3])? as i32,
        number(&[m0, m1])?,
        number(&[d0, d1])?,
    )
}

fn with_time(date: NaiveDate, rest: &str) -> Option<Moment> {
    let midnight = date.and_time(NaiveTime::MIN);
    if rest.is_empty() {
        return Some(Moment { at: midnight, has_time: false, has_zone: false });
    }
    let rest = rest.strip_prefix(['T', ' '])?;
    let (time, zone) = rest.split_at(rest.find(['Z', 'U', '+', '-']).unwrap_or(rest.len()));
    let offset_seconds = match zone {
        "" | "Z" | "UTC" => 0,
        hours if hours.len() == 3 => hours.parse::<i32>().ok()? * 3600,
        _ if zone.len() > 6 => return None,
        _ => zone.parse::<FixedOffset>().ok()?.local_minus_utc(),
    };
    let time = TimeDelta::nanoseconds(string_to_time_nanoseconds(time.trim_end()).ok()?);
    let at = midnight.checked_add_signed(time - TimeDelta::seconds(offset_seconds.into()))?;
    Some(Moment { at, has_time: true, has_zone: !zone.is_empty() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_one_only_if_it_keeps_its_digits() {
        for kept in [
            "0",
            "-0.5",
            "1e300",
            "0.30000000000000004",
            "0.10000000000000000555",
            "1.500000000000000000",
        ] {
            assert!(double(kept).is_some(), "{kept}");
        }
        for lost in [
            "00501",
            "-01",
            "+49",
            "12E3",
            "0e8304",
            "1e-999",
            "1e999",
            "9007199254740993",
            "12345678901234567.25",
            "",
        ] {
            assert_eq!(double(lost), None, "{lost}");
        }
        assert_eq!(Numbers::Thousands.plain("-1,234.5").as_deref(), Some("-1234.5"));
        assert_eq!(Numbers::DecimalComma.plain("1\u{a0}234,5").as_deref(), Some("1234.5"));
        assert_eq!(Numbers::Thousands.plain("12,5"), None);
        assert_eq!(Numbers::DecimalComma.plain("1.5"), None);
    }

    #[test]
    fn dates_in_many_spellings() {
        let read = |text| moment(text, &DAY_FIRST).map(|moment| moment.at.to_string());
        for date in [
            "2024-01-31",
            "2024/1/31",
            "31.01.2024",
            "31 Jan 2024",
            "January 31, 2024",
            "31/1/2024",
        ] {
            assert_eq!(read(date).as_deref(), Some("2024-01-31 00:00:00"), "{date}");
        }
        for time in [
            "2024-01-31T15:04:00Z",
            "2024-01-31 17:04+02",
            "31/1/2024 3:04 PM",
            "2024-01-31 09:34:00 -0530",
        ] {
            assert_eq!(read(time).as_deref(), Some("2024-01-31 15:04:00"), "{time}");
        }
        for other in [
            "1.2.3",
            "2024-02-30",
            "2024-01-31 x",
            "2024-01-31é",
            "1/31/2024",
            "2024-01-31T10:00+é",
        ] {
            assert_eq!(read(other), None, "{other}");
        }
    }
}
