//! `strftime` and `strptime`, with DuckDB's format codes.
//!
//! A format is cut into pieces. chrono writes and reads most of them, and the codes that mean
//! something else there, such as `%f` and `%z`, are handled here.

use std::fmt::{self, Write};

use arrow::array::ArrayRef;
use arrow::datatypes::DataType::Utf8View;
use chrono::format::{Item, Parsed, StrftimeItems, parse_and_remainder};
use chrono::{NaiveDate, NaiveDateTime, TimeDelta, Timelike};
use datafusion::common::{Result, exec_datafusion_err, exec_err};

use super::TIMESTAMP;
use crate::everyday::scalar::Kind::{Text, Timestamp};
use crate::everyday::scalar::{Call, Function, Memo, Moment};

pub(super) fn functions() -> Vec<Function> {
    vec![
        Function::new(&["strftime"])
            .form(&[Timestamp, Text], Utf8View, |call| strftime(call, 0, 1))
            .form(&[Text, Timestamp], Utf8View, |call| strftime(call, 1, 0)),
        Function::new(&["strptime"]).form(&[Text, Text], TIMESTAMP, |call| {
            strptime(call, |text, format| exec_err!("'{text}' is no time of the form '{format}'"))
        }),
        Function::new(&["try_strptime"])
            .form(&[Text, Text], TIMESTAMP, |call| strptime(call, |_, _| Ok(None))),
    ]
}

enum Piece {
    Chrono(Vec<Item<'static>>),
    /// This many digits of the second's fraction.
    Fraction(u32),
    /// The distance from UTC, such as `+02` or `+05:30`.
    Offset,
    ZoneName,
}

fn pieces(format: &str) -> Result<Vec<Piece>> {
    let mut pieces = Vec::new();
    let mut rest = format;
    while !rest.is_empty() {
        let length = match rest.find('%') {
            Some(0) => {
                let characters = if rest.starts_with("%-") { 3 } else { 2 };
                rest.char_indices().nth(characters).map(|(at, _)| at)
            }
            next_code => next_code,
        };
        let (code, after) = rest.split_at(length.unwrap_or(rest.len()));
        pieces.push(piece(code)?);
        rest = after;
    }
    Ok(pieces)
}

/// `code` is one format code, or the plain text between two.
fn piece(code: &str) -> Result<Piece> {
    let chrono_code = match code {
        "%g" => return Ok(Piece::Fraction(3)),
        "%f" => return Ok(Piece::Fraction(6)),
        "%n" => return Ok(Piece::Fraction(9)),
        "%z" => return Ok(Piece::Offset),
        "%Z" => return Ok(Piece::ZoneName),
        "%c" => "%Y-%m-%d %H:%M:%S",
        "%x" => "%Y-%m-%d",
        other => other,
    };
    let items = StrftimeItems::new(chrono_code).parse_to_owned();
    items.map(Piece::Chrono).map_err(|_| exec_datafusion_err!("'{code}' is no format code"))
}

fn strftime(call: &Call, time_position: usize, format_position: usize) -> Result<ArrayRef> {
    let mut formats = Memo::new();
    call.texts(&mut |row| {
        let format = row.text(format_position);
        let moment = row.moment(time_position)?;
        let mut text = String::new();
        for piece in formats.get(format, pieces)? {
            write_piece(&mut text, piece, moment)
                .map_err(|_| exec_datafusion_err!("a time cannot be written as '{format}'"))?;
        }
        Ok(Some(text.into()))
    })
}

fn write_piece(text: &mut String, piece: &Piece, moment: Moment) -> fmt::Result {
    let local = moment.local();
    match piece {
        Piece::Chrono(items) => local.format_with_items(items.iter()).write_to(text),
        Piece::Fraction(digits) => {
            let fraction = local.nanosecond() / 10_u32.pow(9 - digits);
            write!(text, "{fraction:0width$}", width = *digits as usize)
        }
        Piece::Offset => {
            let minutes = (local - moment.without_zone().local()).num_minutes();
            let sign = if minutes < 0 { '-' } else { '+' };
            write!(text, "{sign}{:02}", minutes.abs() / 60)?;
            match minutes.abs() % 60 {
                0 => Ok(()),
                rest => write!(text, ":{rest:02}"),
            }
        }
        Piece::ZoneName => moment.zone().map_or(Ok(()), |zone| write!(text, "{zone}")),
    }
}

/// `on_mismatch` gets the text and the format of a row that cannot be read.
fn strptime(
    call: &Call,
    on_mismatch: fn(&str, &str) -> Result<Option<Moment>>,
) -> Result<ArrayRef> {
    let mut formats = Memo::new();
    call.moments(&mut |row| {
        let pieces = formats.get(row.text(1), pieces)?;
        match read(row.text(0), pieces).and_then(to_utc) {
            Some(time) => Moment::new(Some(time), None).map(Some),
            None => on_mismatch(row.text(0), row.text(1)),
        }
    })
}

fn read(text: &str, pieces: &[Piece]) -> Option<Parsed> {
    let mut parsed = Parsed::new();
    let mut rest = text.trim_start();
    for piece in pieces {
        rest = match piece {
            Piece::Chrono(items) => parse_and_remainder(&mut parsed, rest, items.iter()).ok()?,
            Piece::Offset => {
                parse_and_remainder(&mut parsed, rest, StrftimeItems::new("%#z")).ok()?
            }
            Piece::ZoneName => ["UTC", "GMT", "Z"].iter().find_map(|utc| rest.strip_prefix(utc))?,
            Piece::Fraction(most) => {
                let count =
                    rest.bytes().take(*most as usize).take_while(u8::is_ascii_digit).count();
                let (digits, after) = rest.split_at(count);
                let nanos = digits.parse::<i64>().ok()? * 10_i64.pow(9 - count as u32);
                parsed.set_nanosecond(nanos).ok()?;
                after
            }
        };
    }
    rest.trim().is_empty().then_some(parsed)
}

/// What the text leaves out is taken from 1900-01-01 00:00:00.
fn to_utc(parsed: Parsed) -> Option<NaiveDateTime> {
    if parsed.timestamp().is_some() {
        return parsed.to_naive_datetime_with_offset(0).ok();
    }
    let hour = parsed.hour_div_12().unwrap_or(0) * 12 + parsed.hour_mod_12().unwrap_or(0);
    let minute = parsed.minute().unwrap_or(0);
    let second = parsed.second().unwrap_or(0);
    let nanos = parsed.nanosecond().unwrap_or(0);
    let offset = TimeDelta::seconds(parsed.offset().unwrap_or(0).into());
    date(parsed)?.and_hms_nano_opt(hour, minute, second, nanos)?.checked_sub_signed(offset)
}

fn date(mut parsed: Parsed) -> Option<NaiveDate> {
    let short_year = parsed.year_mod_100().map(|year| year + if year < 69 { 2000 } else { 1900 });
    let year = parsed.year().or(short_year).unwrap_or(1900);
    if let Some(day) = parsed.ordinal() {
        return NaiveDate::from_yo_opt(year, day);
    }
    let week = parsed.isoweek().or(parsed.week_from_mon()).or(parsed.week_from_sun());
    if week.is_none() || parsed.day().is_some() {
        return NaiveDate::from_ymd_opt(
            year,
            parsed.month().unwrap_or(1),
            parsed.day().unwrap_or(1),
        );
    }
    if parsed.weekday().is_none() {
        let starts_on_sunday = parsed.week_from_sun().is_some();
        let first_day = if starts_on_sunday { chrono::Weekday::Sun } else { chrono::Weekday::Mon };
        parsed.set_weekday(first_day).ok()?;
    }
    parsed.to_naive_date().ok()
}
