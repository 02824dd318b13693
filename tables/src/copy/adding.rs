//! The checks of a COPY that keeps some of the old files: `append`, and `overwrite 'partitions'`.
//!
//! The folder must be one table afterwards too. So the new files must be partitioned like the old ones, and
//! have types that unite with theirs. Partitions are matched by their values, since writers spell those differently.

use std::collections::HashSet;

use arrow::datatypes::{FieldRef, Schema};
use datafusion::common::{Result, ScalarValue, plan_datafusion_err, plan_err};

use crate::file::Store;
use crate::listing::Entry;
use crate::names::same;
use crate::unite::unite;
use crate::{footer, hive, statistics};

pub(super) struct Adding<'a> {
    pub store: &'a Store,
    pub target: &'a str,
    pub schema: &'a Schema,
    /// The places of the PARTITIONED BY columns.
    pub keys: &'a [usize],
    pub is_parquet: bool,
}

impl Adding<'_> {
    /// Whether `old` is only the file that a COPY without rows leaves, which gives way to any others.
    pub async fn is_placeholder(&self, old: &[Entry]) -> Result<bool> {
        let [only] = old else { return Ok(false) };
        Ok(self.is_parquet
            && only.relative.starts_with("part-")
            && !only.relative.contains('/')
            && statistics::rows(&footer::read(self.store, &only.meta, false).await?.statistics)
                == 0)
    }

    /// `kept` are the old files that stay.
    pub async fn check_types(&self, kept: &[Entry]) -> Result<()> {
        let newest = kept.iter().max_by_key(|file| file.meta.last_modified);
        for file in kept.first().into_iter().chain(newest).filter(|_| self.is_parquet) {
            let footer = footer::read(self.store, &file.meta, false).await?;
            for (_, old) in
                footer.fields.iter().enumerate().filter(|(place, _)| !footer.has_no_values(*place))
            {
                let new = self.schema.fields().iter().find(|new| same(new.name(), old.name()));
                if let Some(new) =
                    new.filter(|new| unite(new.data_type(), old.data_type()).is_none())
                {
                    return plan_err!(
                        "column '{}' is {} in the query but {} in '{}', so the folder could no longer be read; cast it",
                        new.name(),
                        new.data_type(),
                        old.data_type(),
                        self.store.show(&file.meta.location)
                    );
                }
            }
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
            let values = key.parse(&data_type).map_err(|file| {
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
