//! The checks of a COPY that keeps some of the old files: `append`, and `overwrite 'partitions'`.
//!
//! The folder must be one table afterwards too. So the new files must be partitioned like the old ones, and
//! have types that unite with theirs. Partitions are matched by their values, since writers spell those differently.

use std::collections::HashSet;

use arrow::array::ArrayRef;
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Schema, TimeUnit};
use datafusion::common::{Result, ScalarValue, plan_datafusion_err, plan_err};

use super::options::FileFormat;
use super::portable::stored_type;
use crate::file::Store;
use crate::footer::{self, Footer};
use crate::listing::Entry;
use crate::names::same;
use crate::nested::map_leaves;
use crate::text::{self, Sample, TextOptions};
use crate::unite::unite;
use crate::{hive, statistics};

pub(super) struct Adding<'a> {
    pub store: &'a Store,
    pub target: &'a str,
    pub schema: &'a Schema,
    /// The places of the PARTITIONED BY columns.
    pub keys: &'a [usize],
    pub format: &'a FileFormat,
}

impl Adding<'_> {
    /// Whether `old` is only the file that a COPY without rows leaves, which gives way to any others.
    pub async fn is_placeholder(&self, old: &[Entry]) -> Result<bool> {
        let [only] = old else { return Ok(false) };
        if !only.relative.starts_with("part-") || only.relative.contains('/') {
            return Ok(false);
        }
        Ok(match self.format {
            FileFormat::Parquet(_) => {
                statistics::rows(&footer::read(self.store, &only.meta, false).await?.statistics)
                    == 0
            }
            FileFormat::Csv { has_header: false, .. } => only.meta.size == 0,
            _ => self.sample(only).await.is_some_and(|sample| {
                !sample.has_rows() && (only.meta.size == 0 || self.has_our_header(&sample))
            }),
        })
    }

    /// With the first row taken for a header. Of a file that cannot be read so, nothing is known.
    async fn sample(&self, file: &Entry) -> Option<Sample> {
        let mut options = TextOptions::new(self.format.text()?);
        options.set("header", "true").ok();
        text::sample(self.store, &file.meta, &options).await.ok()
    }

    fn has_our_header(&self, sample: &Sample) -> bool {
        sample.names().any(|name| self.schema.fields().iter().any(|field| same(field.name(), name)))
    }

    /// `kept` are the old files that stay.
    pub async fn check_columns(&self, kept: &[Entry]) -> Result<()> {
        let newest = kept.iter().max_by_key(|file| file.meta.last_modified);
        for file in kept.first().into_iter().chain(newest).filter(|file| file.meta.size > 0) {
            let name = self.store.show(&file.meta.location);
            match self.format {
                FileFormat::Parquet(options) => {
                    self.check_types(
                        &footer::read(self.store, &file.meta, false).await?,
                        &name,
                        options.timestamp_unit()?,
                    )?;
                }
                FileFormat::Csv { has_header, .. } => {
                    if self
                        .sample(file)
                        .await
                        .is_some_and(|sample| self.has_our_header(&sample) != *has_header)
                    {
                        let has = if *has_header { "no" } else { "a" };
                        return plan_err!(
                            "'{name}' has {has} header with the query's columns, and this COPY has header {has_header}"
                        );
                    }
                }
                FileFormat::Json { .. } => {}
            }
        }
        Ok(())
    }

    fn check_types(&self, footer: &Footer, file: &str, unit: Option<TimeUnit>) -> Result<()> {
        let with_values =
            footer.fields.iter().enumerate().filter(|(place, _)| !footer.has_no_values(*place));
        for (_, old) in with_values {
            let Some(new) = self.schema.fields().iter().find(|new| same(new.name(), old.name()))
            else {
                continue;
            };
            let (new, old_type) =
                (map_leaves(new, &|leaf| stored_type(leaf, unit)), old.data_type());
            let (harm, remedy) = match unite(new.data_type(), old_type) {
                None => ("the folder could no longer be read", ""),
                Some(DataType::Float64) if !old_type.is_floating() => {
                    ("its old values could be rounded", "")
                }
                Some(DataType::Timestamp(TimeUnit::Nanosecond, _))
                    if !matches!(old_type, DataType::Timestamp(TimeUnit::Nanosecond, _)) =>
                {
                    (
                        "its old values after the year 2262 could no longer be read",
                        ", or say timestamp_unit 'us'",
                    )
                }
                Some(_) => continue,
            };
            return plan_err!(
                "column '{}' is {} in the query but {old_type} in '{file}', so {harm}; cast it{remedy}",
                new.name(),
                new.data_type()
            );
        }
        Ok(())
    }

    pub fn check_partitioning(&self, old: &[Entry]) -> Result<()> {
        let new: Vec<_> = self.key_fields().map(|field| field.name().clone()).collect();
        for file in old {
            let own: Vec<_> = hive::keys([file.relative.as_str()].into_iter())
                .into_iter()
                .map(|key| key.name)
                .collect();
            if own.len() != new.len() || own.iter().zip(&new).any(|(own, new)| !same(own, new)) {
                let by = |names: &[String]| {
                    if names.is_empty() {
                        "nothing".to_owned()
                    } else {
                        format!("({})", names.join(", "))
                    }
                };
                return plan_err!(
                    "'{}' is partitioned by {}, and this COPY by {}",
                    self.target,
                    by(&own),
                    by(&new)
                );
            }
        }
        Ok(())
    }

    fn key_fields(&self) -> impl Iterator<Item = &FieldRef> {
        self.keys.iter().map(|place| &self.schema.fields()[*place])
    }

    /// For each of `old`, whether one of the `new` files lies in its partition.
    pub fn in_same_partition(&self, old: &[Entry], new: &[&str]) -> Result<Vec<bool>> {
        let new: HashSet<_> = self.partitions(new)?.into_iter().collect();
        let old: Vec<_> = old.iter().map(|file| file.relative.as_str()).collect();
        Ok(self.partitions(&old)?.iter().map(|partition| new.contains(partition)).collect())
    }

    fn partitions(&self, files: &[&str]) -> Result<Vec<Vec<ScalarValue>>> {
        let mut partitions = vec![Vec::new(); files.len()];
        for (key, field) in hive::keys(files.iter().copied()).iter().zip(self.key_fields()) {
            let data_type = footer::table_type(field.data_type(), false);
            let values = exactly(key, &data_type).map_err(|file| {
                plan_datafusion_err!(
                    "column '{}' is {data_type} in the query, which the folder of '{}' is not",
                    key.name,
                    files[file]
                )
            })?;
            for (file, partition) in partitions.iter_mut().enumerate() {
                partition.push(ScalarValue::try_from_array(&values, file)?);
            }
        }
        Ok(partitions)
    }
}

/// As [`hive::Key::parse`], but a value that `data_type` would cut or round is not of that type.
fn exactly(key: &hive::Key, data_type: &DataType) -> Result<ArrayRef, usize> {
    let values = key.parse(data_type)?;
    let finer = match data_type {
        DataType::Date32 | DataType::Date64 => DataType::Timestamp(TimeUnit::Microsecond, None),
        DataType::Timestamp(TimeUnit::Second | TimeUnit::Millisecond, zone) => {
            DataType::Timestamp(TimeUnit::Microsecond, zone.clone())
        }
        _ if data_type.is_decimal() => DataType::Decimal256(76, 38),
        _ => return Ok(values),
    };
    let (whole, kept) = (key.parse(&finer)?, cast(&values, &finer).map_err(|_| 0_usize)?);
    (0..values.len())
        .find(|file| *whole.slice(*file, 1) != *kept.slice(*file, 1))
        .map_or(Ok(values), Err)
}
