//! Turns columns of text into their types, and finds the first value that does not fit.
//!
//! A type that was guessed takes only values that it keeps whole. A declared one takes what a cast takes.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Date32Array, Float64Array, Int64Array, ListArray,
    StringViewArray, StructArray, TimestampMicrosecondArray, TimestampNanosecondArray,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Date32Type, FieldRef, TimeUnit};
use chrono::Timelike;

use super::fault::{Outcome, at, shown};
use super::layout::Rules;
use super::values::{self, Spelling};
use crate::kinds::TextFormat;

pub(super) struct Converter<'a> {
    pub rules: &'a Rules,
    pub format: TextFormat,
    pub column: &'a FieldRef,
}

impl Converter<'_> {
    /// `text` has the column's lists and structs, with text in them. `lines` has a line for each row.
    pub fn convert(&self, text: &ArrayRef, lines: &[u64]) -> Outcome<ArrayRef> {
        self.part(text, self.column.data_type(), self.column.name(), &|row| lines[row])
    }

    fn part(
        &self,
        text: &ArrayRef,
        wanted: &DataType,
        path: &str,
        line_of: &dyn Fn(usize) -> u64,
    ) -> Outcome<ArrayRef> {
        Ok(match wanted {
            _ if text.data_type() == wanted => Arc::clone(text),
            DataType::Struct(fields) => {
                let parts = fields.iter().zip(text.as_struct().columns());
                let parts = parts.map(|(field, text)| {
                    self.part(text, field.data_type(), &format!("{path}.{}", field.name()), line_of)
                });
                Arc::new(StructArray::try_new(
                    fields.clone(),
                    parts.collect::<Outcome<_>>()?,
                    text.nulls().cloned(),
                )?)
            }
            DataType::List(item) => {
                let lists = text.as_list::<i32>();
                let row_of = |item: usize| {
                    lists.offsets().partition_point(|start| *start as usize <= item) - 1
                };
                let items = self
                    .part(lists.values(), item.data_type(), path, &|item| line_of(row_of(item)))?;
                Arc::new(ListArray::try_new(
                    Arc::clone(item),
                    lists.offsets().clone(),
                    items,
                    text.nulls().cloned(),
                )?)
            }
            _ => {
                let text = text.as_string_view();
                let spelling = self.rules.spellings.get(path).cloned().unwrap_or_default();
                let is_declared = self.rules.declared.contains(self.column.name());
                let typed = if is_declared {
                    declared(text, wanted, &spelling)?
                } else {
                    guessed(text, wanted, &spelling)
                };
                let is_lost = |row: &usize| {
                    typed.is_null(*row)
                        && text.is_valid(*row)
                        && !text.value(*row).trim().is_empty()
                };
                if typed.null_count() > text.null_count()
                    && let Some(row) = (0..text.len()).find(is_lost)
                {
                    return at(
                        line_of(row),
                        self.misfit(text.value(row), wanted, path, is_declared),
                    );
                }
                typed
            }
        })
    }

    fn misfit(&self, value: &str, wanted: &DataType, path: &str, is_declared: bool) -> String {
        let type_name = match wanted {
            DataType::Int64 => "BIGINT".to_owned(),
            DataType::Float64 => "DOUBLE".to_owned(),
            DataType::Date32 => "DATE".to_owned(),
            other => other.to_string(),
        };
        let what = format!("{} in column '{path}' does not fit {type_name}", shown(value));
        if is_declared {
            return format!("{what}, which was declared for it");
        }
        format!(
            "{what}, the type of the rows before; declare another, as in {}(..., types => {{'{}': 'VARCHAR'}}), \
             or have all rows looked at with sample_size => -1",
            self.format.function(),
            self.column.name().replace('\'', "''")
        )
    }
}

/// What does not fit becomes NULL.
fn guessed(text: &StringViewArray, wanted: &DataType, spelling: &Spelling) -> ArrayRef {
    let texts = || text.iter().map(|text| text.map(str::trim));
    let number = |text| spelling.numbers.plain(text);
    let moment = |text| values::moment(text, &spelling.date_formats);
    match wanted {
        DataType::Boolean => {
            Arc::new(BooleanArray::from_iter(texts().map(|text| values::boolean(text?))))
        }
        DataType::Int64 => {
            Arc::new(Int64Array::from_iter(texts().map(|text| values::integer(&number(text?)?))))
        }
        DataType::Float64 => {
            Arc::new(Float64Array::from_iter(texts().map(|text| values::double(&number(text?)?))))
        }
        DataType::Timestamp(unit, zone) => {
            let times = texts().map(|text| {
                moment(text?).filter(|it| it.has_zone == zone.is_some()).map(|it| it.at.and_utc())
            });
            if *unit == TimeUnit::Nanosecond {
                let times =
                    TimestampNanosecondArray::from_iter(times.map(|at| at?.timestamp_nanos_opt()));
                return Arc::new(times.with_timezone_opt(zone.clone()));
            }
            let times = times.map(|at| {
                at.filter(|at| at.nanosecond() % 1000 == 0).map(|at| at.timestamp_micros())
            });
            Arc::new(TimestampMicrosecondArray::from_iter(times).with_timezone_opt(zone.clone()))
        }
        _ => {
            let dates = texts().map(|text| moment(text?).filter(|it| !it.has_time));
            Arc::new(Date32Array::from_iter(
                dates.map(|it| Some(Date32Type::from_naive_date(it?.at.date()))),
            ))
        }
    }
}

/// What does not fit becomes NULL.
fn declared(text: &StringViewArray, wanted: &DataType, spelling: &Spelling) -> Outcome<ArrayRef> {
    let is_date = matches!(wanted, DataType::Date32 | DataType::Timestamp(..));
    let respelled = text.iter().map(|text| match text?.trim() {
        _ if wanted.is_binary() => text.map(Cow::from),
        "" => None,
        text if wanted.is_numeric() => spelling.numbers.plain(text),
        text if is_date && let Some(moment) = values::moment(text, &spelling.date_formats) => {
            Some(format!("{}{}", moment.at, if moment.has_zone { "Z" } else { "" }).into())
        }
        text => Some(text.into()),
    });
    Ok(cast(&StringViewArray::from_iter(respelled), wanted)?)
}
