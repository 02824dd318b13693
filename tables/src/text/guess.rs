//! Finds a column's type from some of its values.
//!
//! A column begins with every reading open, and each value closes those that it does not fit. So the
//! guesses of several files can be united. Text is what remains when all are closed.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use chrono::Timelike;

use super::fault::shown;
use super::values::{self, DAY_FIRST, MONTH_FIRST, Numbers, Spelling};

const NUMBERS: [Numbers; 3] = [Numbers::Plain, Numbers::Thousands, Numbers::DecimalComma];
const UNITS: [char; 6] = ['$', '€', '£', '¥', '%', ' '];

/// A value, and where it stands.
#[derive(Clone, Debug)]
pub(super) struct Example {
    pub file: Arc<str>,
    pub line: u64,
    pub value: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Number {
    #[default]
    Integer,
    Double,
    None,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Guess {
    values: usize,
    /// Those that are numbers or dates in some spelling.
    typed_values: usize,
    is_no_boolean: bool,
    /// For each of `NUMBERS`.
    numbers: [Number; 3],
    /// Whether some integer is too long for a double.
    has_long_integer: bool,
    has_digits: bool,
    with_point: Option<Example>,
    with_comma: Option<Example>,
    is_not_day_first: bool,
    is_not_month_first: bool,
    /// One whose day and month could be swapped.
    either_way: Option<Example>,
    has_time: bool,
    has_nanoseconds: bool,
    is_beyond_nanoseconds: bool,
    has_zone: bool,
    lacks_zone: bool,
    first_word: Option<Example>,
    /// Those that are a number with a currency or a percent sign.
    amounts: usize,
}

/// What the options, the separator or the other columns say about how values are spelled.
#[derive(Clone, Copy, Default)]
pub(super) struct Habits<'a> {
    pub date_format: Option<&'a str>,
    pub is_month_first: Option<bool>,
    pub has_decimal_comma: Option<bool>,
}

impl Guess {
    /// With `is_string`, the text stood in JSON's quotes, and so is no number.
    pub fn add(
        &mut self,
        text: &str,
        is_string: bool,
        format: Option<&str>,
        file: &Arc<str>,
        line: u64,
    ) {
        let example = || Example { file: Arc::clone(file), line, value: text.to_owned() };
        let text = text.trim();
        self.values += 1;
        self.is_no_boolean |= is_string || values::boolean(text).is_none();
        let has_digits = text.contains(|it: char| it.is_ascii_digit());
        self.has_digits |= has_digits;
        self.has_long_integer |= values::integer(text).is_some() && values::double(text).is_none();
        if text.contains('.') {
            self.with_point.get_or_insert_with(example);
        }
        // JSON has no other way than a string to write NaN.
        let numbers =
            NUMBERS.map(
                |numbers| {
                    if is_string && has_digits { Number::None } else { number(text, numbers) }
                },
            );
        self.numbers = [0, 1, 2].map(|it| self.numbers[it].max(numbers[it]));
        let is_number = numbers != [Number::None; 3];
        if is_number && text.contains(',') {
            self.with_comma.get_or_insert_with(example);
        }

        let read = |formats: &[&str]| match format {
            Some(format) => values::moment(text, &[format]),
            None if has_digits && !is_number => values::moment(text, formats),
            None => None,
        };
        let (day_first, month_first) = (read(&DAY_FIRST), read(&MONTH_FIRST));
        self.is_not_day_first |= day_first.is_none();
        self.is_not_month_first |= month_first.is_none();
        if day_first.zip(month_first).is_some_and(|(one, other)| one != other) {
            self.either_way.get_or_insert_with(example);
        }
        let moment = day_first.or(month_first);
        if let Some(moment) = moment {
            self.has_time |= moment.has_time;
            self.has_nanoseconds |= moment.at.nanosecond() % 1000 != 0;
            self.is_beyond_nanoseconds |= moment.at.and_utc().timestamp_nanos_opt().is_none();
            self.has_zone |= moment.has_zone;
            self.lacks_zone |= !moment.has_zone;
        }
        if is_number || moment.is_some() {
            self.typed_values += 1;
        } else if text.parse::<f64>().is_err() {
            self.first_word.get_or_insert_with(example);
            self.amounts += usize::from(
                has_digits && number(text.trim_matches(UNITS), Numbers::Thousands) != Number::None,
            );
        }
    }

    pub fn unite(&mut self, other: &Self) {
        let other = other.clone();
        self.values += other.values;
        self.typed_values += other.typed_values;
        self.amounts += other.amounts;
        self.is_no_boolean |= other.is_no_boolean;
        self.numbers = [0, 1, 2].map(|it| self.numbers[it].max(other.numbers[it]));
        self.has_digits |= other.has_digits;
        self.has_long_integer |= other.has_long_integer;
        self.with_point = self.with_point.take().or(other.with_point);
        self.with_comma = self.with_comma.take().or(other.with_comma);
        self.is_not_day_first |= other.is_not_day_first;
        self.is_not_month_first |= other.is_not_month_first;
        self.either_way = self.either_way.take().or(other.either_way);
        self.has_time |= other.has_time;
        self.has_nanoseconds |= other.has_nanoseconds;
        self.is_beyond_nanoseconds |= other.is_beyond_nanoseconds;
        self.has_zone |= other.has_zone;
        self.lacks_zone |= other.lacks_zone;
        self.first_word = self.first_word.take().or(other.first_word);
    }

    pub fn is_empty(&self) -> bool {
        self.values == 0
    }

    /// Whether any value is a number or a date.
    pub fn has_typed_values(&self) -> bool {
        self.typed_values > 0 && self.has_digits
    }

    /// If its dates can be read in only one of the two orders.
    pub fn is_month_first(&self) -> Option<bool> {
        (self.is_not_day_first != self.is_not_month_first).then_some(self.is_not_day_first)
    }

    /// Whether its numbers can be read only with a decimal comma.
    pub fn needs_decimal_comma(&self) -> bool {
        self.with_comma.is_some()
            && self.numbers.map(|it| it != Number::None) == [false, false, true]
    }

    /// A number whose point may as well stand between thousands, if that is so for all.
    pub fn point_of_thousands(&self) -> Option<&Example> {
        self.with_point
            .as_ref()
            .filter(|_| self.numbers[Numbers::DecimalComma as usize] == Number::Integer)
    }

    fn numbers(&self, habits: Habits) -> Option<(Numbers, Number)> {
        let choices: &[Numbers] = match habits.has_decimal_comma {
            Some(true) => &[Numbers::DecimalComma, Numbers::Plain],
            Some(false) => &[Numbers::Plain, Numbers::Thousands],
            None if self.with_point.is_some() && self.numbers[1] == Number::Double => {
                &[Numbers::Plain, Numbers::Thousands]
            }
            None => &[Numbers::Plain],
        };
        let mut open = choices.iter().map(|numbers| (*numbers, self.numbers[*numbers as usize]));
        open.find(|(_, number)| *number != Number::None && self.has_digits)
    }

    /// The error is a date that can be read in two ways.
    pub fn spelling(&self, habits: Habits) -> Result<Spelling, &Example> {
        let is_date = !(self.is_not_day_first && self.is_not_month_first);
        let formats = match (habits.date_format, self.is_month_first().or(habits.is_month_first)) {
            (Some(format), _) => vec![format],
            _ if !is_date => Vec::new(),
            (None, Some(true)) => MONTH_FIRST.into(),
            (None, Some(false)) => DAY_FIRST.into(),
            (None, None) => self.either_way.as_ref().map_or(Ok(Vec::new()), Err)?,
        };
        let of_table = if habits.has_decimal_comma == Some(true) {
            Numbers::DecimalComma
        } else {
            Numbers::Plain
        };
        let numbers = self.numbers(habits).map_or(of_table, |(numbers, _)| numbers);
        Ok(Spelling { numbers, date_formats: formats.into_iter().map(Into::into).collect() })
    }

    pub fn data_type(&self, habits: Habits) -> DataType {
        let is_date = !(self.is_not_day_first && self.is_not_month_first);
        let unit = if self.has_nanoseconds { TimeUnit::Nanosecond } else { TimeUnit::Microsecond };
        match self.numbers(habits) {
            _ if self.is_empty() => DataType::Utf8View,
            _ if !self.is_no_boolean => DataType::Boolean,
            _ if self.has_nanoseconds && self.is_beyond_nanoseconds => DataType::Utf8View,
            _ if is_date && !self.has_time => DataType::Date32,
            _ if is_date && self.has_zone != self.lacks_zone => {
                DataType::Timestamp(unit, self.has_zone.then(|| "UTC".into()))
            }
            Some((_, Number::Integer)) => DataType::Int64,
            Some(_) if !self.has_long_integer => DataType::Float64,
            _ => DataType::Utf8View,
        }
    }

    /// For a column of text that a user may take for something else: the value to blame, and the remedy.
    pub fn doubt(&self) -> Option<(&Example, String)> {
        let is_all_numbers = self.numbers != [Number::None; 3];
        match (&self.with_comma, &self.first_word) {
            (Some(example), _) if is_all_numbers => {
                Some((example, "for numbers, say decimal_separator => ',' or '.'".to_owned()))
            }
            (_, Some(example)) if 2 * self.amounts > self.values => Some((
                example,
                "for numbers, take the unit off with replace(), and cast".to_owned(),
            )),
            (_, Some(example)) if self.has_digits && 2 * self.typed_values >= self.values => Some(
                (example, format!("if that means NULL, say nullstr => {}", shown(&example.value))),
            ),
            _ => None,
        }
    }
}

fn number(text: &str, numbers: Numbers) -> Number {
    // Anything else is not worth taking apart.
    let may_be_one = text.len() < 400 && !text.contains(' ');
    match may_be_one.then(|| numbers.plain(text)).flatten() {
        Some(plain) if values::integer(&plain).is_some() => Number::Integer,
        Some(plain) if values::double(&plain).is_some() => Number::Double,
        _ => Number::None,
    }
}
