//! The target of a COPY and its options, checked as far as that takes no look at what is there.
//!
//! `commit` has the rest of the coordinator's half.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::LogicalPlan;

use super::lineage;
use super::options::{CopyOptions, Mode};
use super::spec::WriteSpec;
use crate::access::Access;
use crate::annotations::Annotations;
use crate::kinds::parquet_stem;
use crate::location::{Location, store_path};
use crate::names::{resolve_name, same};

/// A COPY whose target and options are in order, before its query is planned.
pub struct CopyRequest {
    location: Location,
    access: Access,
    /// The names of the PARTITIONED BY columns.
    keys: Vec<String>,
    options: CopyOptions,
}

/// A COPY that also knows its columns.
#[derive(Clone, Debug)]
pub struct CopyTarget {
    pub(super) location: Location,
    pub(super) access: Access,
    pub(super) is_single_file: bool,
    pub(super) schema: SchemaRef,
    pub(super) keys: Vec<usize>,
    annotations: Annotations,
    pub(super) options: CopyOptions,
}

impl CopyRequest {
    /// Checks all that can be checked without the query. `options` are pairs of a key and a value.
    pub fn new(
        access: &Access,
        target: &str,
        keys: Vec<String>,
        stored_as: Option<&str>,
        options: &[(String, String)],
    ) -> Result<Self> {
        let location = Location::literal(target)?;
        access.check_write(&location)?;
        if target.contains('*') {
            return plan_err!("COPY writes to a file or a folder, and '{target}' is a glob");
        }
        let options = CopyOptions::parse(target, stored_as, options)?;
        if options.mode == Mode::ReplacePartitions && keys.is_empty() {
            return plan_err!("overwrite 'partitions' needs PARTITIONED BY");
        }
        Ok(Self { location, access: access.clone(), keys, options })
    }

    pub fn for_query(self, query: &LogicalPlan) -> Result<CopyTarget> {
        let schema = query.schema().inner();
        let names: Vec<_> = schema.fields().iter().map(|f| f.name().as_str()).collect();
        let mut seen = HashSet::new();
        if let Some(name) = names.iter().find(|name| !seen.insert(**name)) {
            return plan_err!("COPY cannot write two columns named '{name}'; give one an alias");
        }
        let is_interval = |field: &&FieldRef| {
            *field.data_type() == crate::intervals::DECODED
                && !self.keys.iter().any(|key| same(key, field.name()))
        };
        if let Some(field) = schema
            .fields()
            .iter()
            .find(is_interval)
            .filter(|_| self.options.format.text().is_none())
        {
            return plan_err!(
                "COPY cannot write the INTERVAL '{}' to Parquet; cast it to VARCHAR",
                field.name()
            );
        }
        let mut keys = Vec::new();
        for key in &self.keys {
            let index = schema.index_of(resolve_name("partition column", key, &names)?)?;
            let data_type = schema.field(index).data_type();
            if data_type.is_nested() || data_type.is_binary() {
                return plan_err!("cannot partition by '{key}': {data_type} makes no folder name");
            }
            if keys.contains(&index) {
                return plan_err!("PARTITIONED BY names '{key}' twice");
            }
            keys.push(index);
        }
        if names.len() == if self.options.keeps_keys { 0 } else { keys.len() } {
            return plan_err!("COPY needs at least one column that is not in PARTITIONED BY");
        }
        let location = self.location;
        let is_folder = location.written.ends_with('/')
            || (location.bucket.is_none() && location.root.is_dir());
        let is_named_as_file = match self.options.format.text() {
            Some(_) => location.root.extension().is_some(),
            None => parquet_stem(&location.written).is_some(),
        };
        let is_single_file = !is_folder && keys.is_empty() && is_named_as_file;
        if is_single_file && self.options.mode == Mode::Keep {
            return plan_err!(
                "append adds files to a folder, and '{}' is one file",
                location.written
            );
        }
        Ok(CopyTarget {
            is_single_file,
            annotations: lineage::annotations(query),
            location,
            access: self.access,
            schema: Arc::clone(schema),
            keys,
            options: self.options,
        })
    }
}

impl CopyTarget {
    /// What writers would be told. It does not look at what the target holds.
    pub fn spec(&self) -> Result<WriteSpec> {
        let real = self.access.check_write(&self.location)?;
        let target = store_path(&real)?;
        let folder = match (self.is_single_file, real.parent()) {
            (true, Some(parent)) => parent,
            _ => &real,
        };
        Ok(WriteSpec {
            id: format!("{:016x}", rand::random::<u64>()),
            store_url: self.location.store_url()?.to_string(),
            folder: store_path(folder)?.into(),
            file_name: target.filename().filter(|_| self.is_single_file).map(Into::into),
            columns: self.schema.fields().iter().map(|f| f.name().clone()).collect(),
            keys: self.keys.clone(),
            keeps_keys: self.options.keeps_keys,
            is_empty_key_null: self.options.is_empty_key_null,
            format: self.options.format.clone(),
            annotations: self.annotations.clone(),
            is_new_folder: self.location.bucket.is_none() && !folder.exists(),
        })
    }
}
