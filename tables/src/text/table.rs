//! From the samples of a table's text files to its columns, and to what stands for each file's footer.
//!
//! All files get the same types, whatever each holds alone. `snapshot` then treats them like Parquet.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::compute::can_cast_types;
use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use datafusion::common::{
    ColumnStatistics, Result, internal_datafusion_err, plan_datafusion_err, plan_err,
};

use super::cuts::LEAST_SPLIT_BYTES;
use super::fault::shown;
use super::guess::{Example, Guess, Habits};
use super::layout::{Layout, Rules};
use super::options::TextOptions;
use super::sample::Sample;
use super::shape::{Members, Shape};
use super::values::Spelling;
use crate::facts::{Cuts, FileFacts, Reading};
use crate::footer::Footer;
use crate::kinds::TextFormat;
use crate::names::{fold, resolve_name, same};
use crate::nested::{children, map_leaves};
use crate::statistics;

/// A footer for each sample, and what the user should know about the columns.
pub(crate) fn footers(
    table: &str,
    samples: &[Arc<Sample>],
    options: &TextOptions,
) -> Result<(Vec<Arc<Footer>>, Vec<String>)> {
    let columns = united(samples, options)?;
    if columns.all.is_empty() {
        return plan_err!("'{table}' is empty: it has no rows that name any columns");
    }
    let mut typing = Typing {
        options,
        habits: habits(&columns, samples, options),
        rules: Rules::default(),
        has_semicolons: has_semicolons(samples),
        warnings: samples.iter().find_map(|sample| sample.warning.clone()).into_iter().collect(),
    };
    let fields = columns.all.iter().map(|(name, shape)| typing.column(name, shape));
    let fields = fields.collect::<Result<Fields>>()?;
    let by_name: HashMap<_, _> = fields.iter().map(|field| (fold(field.name()), field)).collect();

    let mut footers = Vec::new();
    for sample in samples {
        let mut dialect = sample.dialect.clone();
        let mut own = Vec::new();
        for name in dialect.iter_mut().flat_map(|dialect| dialect.names.iter_mut().flatten()) {
            let field = by_name[&fold(name)];
            name.clone_from(field.name());
            own.push(Arc::clone(field));
        }
        let fields = if dialect.is_some() { own.into() } else { fields.clone() };
        let layout = Layout {
            encoding: sample.encoding.name().to_owned(),
            dialect,
            ignores_new_keys: options.ignores_new_keys,
            rules: typing.rules.clone(),
        };
        let reading = match sample.columns.all.is_empty() && sample.rows == 0 {
            true => Reading::Nothing,
            false => Reading::Text(
                serde_json::to_string(&layout).map_err(|it| internal_datafusion_err!("{it}"))?,
            ),
        };
        let cuts = if sample.may_cut {
            Cuts::Anywhere { least_bytes: LEAST_SPLIT_BYTES }
        } else {
            Cuts::At(Vec::new())
        };
        let unknown = vec![ColumnStatistics::new_unknown(); fields.len()];
        footers.push(Arc::new(Footer {
            statistics: statistics::of_columns(sample.rows.max(1), unknown).to_inexact(),
            fields,
            facts: Arc::new(FileFacts { checksum: Some(sample.checksum), cuts, reading }),
            annotations: Default::default(),
        }));
    }
    Ok((footers, typing.warnings))
}

/// The columns of CSV files are matched in any letter case. JSON's keys are exact.
fn united(samples: &[Arc<Sample>], options: &TextOptions) -> Result<Members> {
    let is_csv = options.format == TextFormat::Csv;
    let mut columns = Members::default();
    let mut spellings = HashMap::new();
    for (name, shape) in samples.iter().flat_map(|sample| &sample.columns.all) {
        let name = if is_csv { spellings.entry(fold(name)).or_insert(name) } else { name };
        columns.entry(name).unite(shape);
    }
    for (name, _) in options.types.values() {
        if is_csv && options.picked.is_none() {
            let known: Vec<_> = columns.all.iter().map(|(name, _)| name.as_str()).collect();
            resolve_name("column", name, &known)?;
        } else if !is_csv && !columns.all.iter().any(|(known, _)| same(known, name)) {
            columns.entry(name);
        }
    }
    if !is_csv {
        columns.all.retain(|(name, _)| options.wants(name));
    }
    Ok(columns)
}

/// One program wrote all columns, so one that shows its habits speaks for the others.
fn habits<'a>(columns: &Members, samples: &[Arc<Sample>], options: &'a TextOptions) -> Habits<'a> {
    let guesses: Vec<_> = columns.all.iter().flat_map(|(_, shape)| shape.guesses()).collect();
    let orders: Vec<_> = guesses.iter().filter_map(|guess| guess.is_month_first()).collect();
    let has_decimal_comma =
        guesses.iter().any(|guess| guess.needs_decimal_comma()) && has_semicolons(samples);
    Habits {
        date_format: options.date_format.as_deref(),
        is_month_first: orders.first().copied().filter(|first| orders.iter().all(|it| it == first)),
        has_decimal_comma: options.has_decimal_comma.or(has_decimal_comma.then_some(true)),
    }
}

/// Spreadsheets choose them where numbers have a decimal comma.
fn has_semicolons(samples: &[Arc<Sample>]) -> bool {
    let mut dialects = samples.iter().flat_map(|sample| &sample.dialect).peekable();
    dialects.peek().is_some() && dialects.all(|dialect| dialect.syntax.delimiter == b';')
}

struct Typing<'a> {
    has_semicolons: bool,
    options: &'a TextOptions,
    habits: Habits<'a>,
    rules: Rules,
    warnings: Vec<String>,
}

impl Typing<'_> {
    fn column(&mut self, name: &str, shape: &Shape) -> Result<FieldRef> {
        let Some(declared) = self.options.declared(name) else {
            let is_text = self.options.is_all_text || !self.options.wants(name);
            return self.field(name, name, if is_text { &Shape::Mixed } else { shape });
        };
        let as_view = |it: &DataType| if it.is_string() { DataType::Utf8View } else { it.clone() };
        let field = map_leaves(&Arc::new(Field::new(name, declared.clone(), true)), &as_view);
        if !self.can_become(field.data_type()) {
            return plan_err!(
                "column '{name}' of {} cannot be read as {declared}",
                self.options.format
            );
        }
        if let Shape::Plain(guess) = shape {
            let known = if declared.is_temporal() || declared.is_numeric() {
                guess
            } else {
                &Guess::default()
            };
            self.note_spelling(name, known)?;
        }
        self.rules.declared.push(name.to_owned());
        Ok(field)
    }

    fn can_become(&self, data_type: &DataType) -> bool {
        match data_type {
            DataType::List(_) | DataType::Struct(_) if self.options.format == TextFormat::Json => {
                children(data_type).iter().all(|child| self.can_become(child.data_type()))
            }
            _ => !data_type.is_nested() && can_cast_types(&DataType::Utf8View, data_type),
        }
    }

    fn field(&mut self, name: &str, path: &str, shape: &Shape) -> Result<FieldRef> {
        let data_type = match shape {
            Shape::Plain(guess) => self.plain(path, guess)?,
            Shape::List(item) => DataType::List(self.field("item", path, item)?),
            Shape::Object(members) if !members.all.is_empty() => {
                let fields = members
                    .all
                    .iter()
                    .map(|(name, shape)| self.field(name, &format!("{path}.{name}"), shape));
                DataType::Struct(fields.collect::<Result<_>>()?)
            }
            Shape::Object(_) | Shape::Mixed => DataType::Utf8View,
        };
        Ok(Arc::new(Field::new(name, data_type, true)))
    }

    fn plain(&mut self, path: &str, guess: &Guess) -> Result<DataType> {
        let data_type = guess.data_type(self.habits);
        let may_have_thousands = self.has_semicolons && self.habits.has_decimal_comma.is_none();
        if let Some(Example { file, line, value }) =
            guess.point_of_thousands().filter(|_| may_have_thousands && data_type.is_floating())
        {
            self.warnings.push(format!(
                "'{file}', line {line}: the point in {} is read as a decimal point; if it stands between thousands, say decimal_separator => ','",
                shown(value)
            ));
        }
        if data_type != DataType::Utf8View {
            self.note_spelling(path, guess)?;
        } else if let Some((Example { file, line, value }, remedy)) = guess.doubt() {
            let remedy = if self.options.format == TextFormat::Csv {
                format!("; {remedy}")
            } else {
                String::new()
            };
            self.warnings.push(format!(
                "'{file}', line {line}: column '{path}' is read as text, because of {}{remedy}",
                shown(value)
            ));
        }
        Ok(data_type)
    }

    fn note_spelling(&mut self, path: &str, guess: &Guess) -> Result<()> {
        let spelling = guess.spelling(self.habits).map_err(|Example { file, line, value }| {
            let mark = if value.contains('/') { '/' } else { '-' };
            plan_datafusion_err!(
                "'{file}', line {line}: {} in column '{path}' is ambiguous, since the day or the month may come \
                 first; say dateformat => '%d{mark}%m{mark}%Y' or '%m{mark}%d{mark}%Y' in {}",
                shown(value),
                self.options.format.function()
            )
        })?;
        if spelling != Spelling::default() {
            self.rules.spellings.insert(path.to_owned(), spelling);
        }
        Ok(())
    }
}
