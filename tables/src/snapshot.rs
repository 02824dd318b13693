//! A table's files at one moment, united into one schema.
//!
//! The scan's own schema holds each spelling of a column that some file uses, and then the Hive
//! keys. A column of the table is one of those, or the first of several that is not NULL.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{Field, FieldRef, Fields, Schema, SchemaRef};
use datafusion::common::{
    DataFusionError, Result, ScalarValue, Statistics, plan_datafusion_err, plan_err,
};

use crate::facts::FileFacts;
use crate::footer::Footer;
use crate::listing::Entry;
use crate::location::Location;
use crate::names::fold;
use crate::unite::{nullable, unite_fields};
use crate::{hive, statistics};

#[derive(Debug)]
pub(crate) struct Snapshot {
    /// What SQL sees.
    pub schema: SchemaRef,
    /// For each column of `schema`, its places among `stored` followed by `keys`.
    pub sources: Vec<Vec<usize>>,
    /// The columns that are read from files.
    pub stored: SchemaRef,
    /// The columns that are read from folder names, with a value for each file.
    pub keys: Vec<(FieldRef, ArrayRef)>,
    pub files: Vec<DataFile>,
    /// Of all files, for `stored` followed by `keys`.
    pub statistics: Statistics,
}

#[derive(Clone, Debug)]
pub(crate) struct DataFile {
    pub entry: Entry,
    pub facts: Arc<FileFacts>,
    pub key_values: Vec<ScalarValue>,
    pub statistics: Arc<Statistics>,
}

/// A column of the table while it is being put together.
struct Column {
    field: FieldRef,
    /// Its names in the files. Empty if it comes from folders alone.
    spellings: Vec<String>,
    /// How many of the distinct layouts have it.
    layouts: usize,
    key_values: Option<ArrayRef>,
}

impl Snapshot {
    pub fn new(location: &Location, files: Vec<(Entry, Arc<Footer>)>) -> Result<Self> {
        let mut columns = unite_columns(location, &files)?;
        add_keys(location, &files, &mut columns)?;

        let stored_count = columns.iter().map(|c| c.spellings.len()).sum::<usize>();
        let mut stored = Vec::new();
        let mut keys = Vec::new();
        let mut sources = Vec::new();
        for column in &columns {
            let is_shared = column.spellings.len() + usize::from(column.key_values.is_some()) > 1;
            let part = |name: &str| {
                let field = column.field.as_ref().clone().with_name(name);
                Arc::new(field.with_nullable(is_shared || column.field.is_nullable()))
            };
            let mut places = Vec::new();
            for spelling in &column.spellings {
                places.push(stored.len());
                stored.push(part(spelling));
            }
            if let Some(values) = &column.key_values {
                let suffix = if is_shared { "=" } else { "" };
                let field = part(&format!("{}{suffix}", column.field.name()));
                places.push(stored_count + keys.len());
                keys.push((field, Arc::clone(values)));
            }
            sources.push(places);
        }

        let files = files.into_iter().enumerate();
        let files = files
            .map(|(index, (entry, footer))| {
                let values = keys.iter();
                let values = values.map(|(_, values)| ScalarValue::try_from_array(values, index));
                let key_values = values.collect::<Result<Vec<_>>>()?;
                Ok(DataFile {
                    statistics: Arc::new(file_statistics(&footer, &stored, &key_values)),
                    entry,
                    facts: Arc::clone(&footer.facts),
                    key_values,
                })
            })
            .collect::<Result<Vec<_>>>()?;
        let each: Vec<_> = files.iter().map(|file| file.statistics.as_ref()).collect();
        let fields: Fields = columns.into_iter().map(|column| column.field).collect();
        Ok(Self {
            statistics: statistics::merge(&each, stored.len() + keys.len()),
            schema: Arc::new(Schema::new(fields)),
            stored: Arc::new(Schema::new(stored)),
            sources,
            keys,
            files,
        })
    }
}

fn file_statistics(footer: &Footer, stored: &[FieldRef], keys: &[ScalarValue]) -> Statistics {
    let rows = statistics::rows(&footer.statistics);
    // A column without values may be of any type. Given as missing, it is never read.
    let names = footer.fields.iter().map(|field| field.name());
    let own = names.zip(&footer.statistics.column_statistics).enumerate();
    let own = own.filter(|(place, _)| !footer.has_no_values(*place));
    let own: HashMap<_, _> = own.map(|(_, column)| column).collect();
    let stored = stored.iter().map(|field| match own.get(field.name()) {
        Some(column) => statistics::converted(column, field.data_type(), rows),
        None => statistics::missing(field.data_type(), rows),
    });
    let keys = keys.iter().map(|value| statistics::constant(value, rows));
    let all = statistics::of_columns(rows, stored.chain(keys).collect());
    if statistics::is_exact(&footer.statistics) { all } else { all.to_inexact() }
}

fn unite_columns(location: &Location, files: &[(Entry, Arc<Footer>)]) -> Result<Vec<Column>> {
    let mut seen = HashSet::new();
    let layouts = files.iter().map(|(_, footer)| &footer.fields);
    let layouts: Vec<_> = layouts.filter(|fields| seen.insert(*fields)).collect();

    // Where one file has both `id` and `ID`, the two are different columns in every file.
    let mut distinct = HashSet::new();
    for fields in &layouts {
        let mut seen = HashSet::new();
        let folded = fields.iter().map(|field| fold(field.name()));
        distinct.extend(folded.filter(|name| !seen.insert(name.clone())));
    }
    let identity = |field: &FieldRef| match fold(field.name()) {
        folded if distinct.contains(&folded) => field.name().clone(),
        folded => folded,
    };

    let mut columns: Vec<Column> = Vec::new();
    let mut places = HashMap::new();
    let mut in_conflict = BTreeSet::new();
    for fields in &layouts {
        for field in *fields {
            let place = *places.entry(identity(field)).or_insert(columns.len());
            if place == columns.len() {
                columns.push(Column {
                    field: Arc::clone(field),
                    spellings: Vec::new(),
                    layouts: 0,
                    key_values: None,
                });
            }
            let column = &mut columns[place];
            match unite_fields(&column.field, field) {
                Some(united) => column.field = united,
                None => _ = in_conflict.insert(place),
            }
            column.layouts += 1;
            if !column.spellings.contains(field.name()) {
                column.spellings.push(field.name().clone());
            }
        }
    }
    for place in in_conflict {
        columns[place].field = unite_files_with_values(location, files, &columns[place])?;
    }
    for column in &mut columns {
        if column.layouts < layouts.len() || column.spellings.len() > 1 {
            column.field = nullable(&column.field);
        }
    }
    Ok(columns)
}

/// Settles a conflict of types by leaving out the files that have no values in the column.
///
/// A writer that sees only NULLs, or no rows, has to guess the type.
fn unite_files_with_values(
    location: &Location,
    files: &[(Entry, Arc<Footer>)],
    column: &Column,
) -> Result<FieldRef> {
    let mut with_values = Vec::new();
    for (entry, footer) in files {
        let found = column.spellings.iter().find_map(|name| footer.fields.find(name));
        if let Some((_, field)) = found.filter(|(place, _)| !footer.has_no_values(*place)) {
            with_values.push((entry, field));
        }
    }
    let mut united = Arc::clone(with_values.first().map_or(&column.field, |(_, field)| field));
    for &(entry, field) in &with_values {
        united = unite_fields(&united, field)
            .ok_or_else(|| conflict(location, (entry, field), &with_values))?;
    }
    Ok(Arc::new(united.as_ref().clone().with_name(column.field.name()).with_nullable(true)))
}

/// Blames the first of `others` that `this` cannot be united with.
fn conflict(
    location: &Location,
    this: (&Entry, &FieldRef),
    others: &[(&Entry, &FieldRef)],
) -> DataFusionError {
    let clash = others.iter().find(|o| unite_fields(o.1, this.1).is_none());
    let other = clash.or(others.first()).unwrap_or(&this);
    plan_datafusion_err!(
        "column '{}' is {} in '{}' but {} in '{}'",
        other.1.name(),
        other.1.data_type(),
        location.show(&other.0.meta.location),
        this.1.data_type(),
        location.show(&this.0.meta.location)
    )
}

fn add_keys(
    location: &Location,
    files: &[(Entry, Arc<Footer>)],
    columns: &mut Vec<Column>,
) -> Result<()> {
    for key in hive::keys(files.iter().map(|(entry, _)| entry.relative.as_str())) {
        let names = columns.iter().map(|column| column.field.name().as_str());
        let name = crate::names::find("partition column", &key.name, names)
            .map_err(|message| plan_datafusion_err!("{message}"))?;
        let place = name.and_then(|name| columns.iter().position(|c| c.field.name() == name));
        let place = place.unwrap_or(columns.len());
        // Polars stores the key in the files as well. Their type is better than a guess.
        let stored = columns.get(place).map(|column| column.field.data_type());
        let stored = stored.filter(|data_type| !data_type.is_null());
        let data_type = stored.cloned().unwrap_or_else(|| key.infer_type());
        let values = match key.parse(&data_type) {
            Ok(values) => values,
            Err(file) => {
                return plan_err!(
                    "column '{}' is {data_type} in the files, which the folder of '{}' is not",
                    key.name,
                    location.show(&files[file].0.meta.location)
                );
            }
        };
        let name = name.unwrap_or(&key.name);
        let field = Arc::new(Field::new(name, data_type, true));
        // The folder wins, as in Spark and DuckDB, unless some files lie outside such folders.
        let spellings = match columns.get_mut(place) {
            Some(column) if key.files < files.len() => std::mem::take(&mut column.spellings),
            _ => Vec::new(),
        };
        let column = Column { field, spellings, layouts: 0, key_values: Some(values) };
        match columns.get_mut(place) {
            Some(existing) => *existing = column,
            None => columns.push(column),
        }
    }
    Ok(())
}
