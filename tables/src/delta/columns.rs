//! A Delta table's schema as the columns of a scan: those in its files, and those that partition it.
//!
//! Every column allows NULL, since files that are older than it do not have it.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::new_empty_array;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use datafusion::common::{Result, ScalarValue};
use delta_kernel::engine::arrow_conversion::TryIntoArrow;
use delta_kernel::schema::{DataType as DeltaType, PrimitiveType, StructField};
use delta_kernel::table_features::ColumnMappingMode;
use delta_kernel::{KernelError, KernelResult};

use crate::footer::table_type;
use crate::names::same;
use crate::nested::map_children;
use crate::renames::{Rename, Renames};
use crate::snapshot::{DataFile, Snapshot};
use crate::statistics;

pub(super) struct Columns {
    schema: SchemaRef,
    pub stored: SchemaRef,
    keys: Vec<Key>,
    pub renames: Renames,
}

struct Key {
    field: FieldRef,
    name_in_log: String,
    delta_type: PrimitiveType,
}

impl Columns {
    pub fn of(log: &delta_kernel::Snapshot) -> KernelResult<Self> {
        let table = log.table_configuration();
        let mode = table.column_mapping_mode();
        let (mut all, mut stored, mut keys, mut renames) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for column in log.schema().fields() {
            let field = loosened(&Arc::new(column.try_into_arrow()?));
            let field =
                Arc::new(Field::new(field.name(), table_type(field.data_type(), false), true));
            all.push(Arc::clone(&field));
            let is_key =
                table.logical_partition_columns().iter().any(|key| same(key, column.name()));
            match column.data_type() {
                DeltaType::Primitive(delta_type) if is_key => {
                    keys.push(Key {
                        field,
                        name_in_log: column.physical_name(mode).to_owned(),
                        delta_type: delta_type.clone(),
                    });
                }
                _ => {
                    renames.push(rename(column, mode)?);
                    stored.push(field);
                }
            }
        }
        Ok(Self {
            schema: Arc::new(Schema::new(all)),
            stored: Arc::new(Schema::new(stored)),
            keys,
            renames: Renames::Struct(renames),
        })
    }

    /// As the protocol says, an empty text is NULL.
    pub fn key_values(&self, in_log: &HashMap<String, String>) -> KernelResult<Vec<ScalarValue>> {
        let value = |key: &Key| {
            let text = in_log.get(&key.name_in_log).map_or("", String::as_str);
            let value =
                cast(&key.delta_type.parse_scalar(text)?.to_array(1)?, key.field.data_type())?;
            ScalarValue::try_from_array(&value, 0).map_err(KernelError::generic)
        };
        self.keys.iter().map(value).collect()
    }

    pub fn snapshot(self, files: Vec<DataFile>) -> Result<Snapshot> {
        let mut keys = Vec::new();
        for (place, key) in self.keys.iter().enumerate() {
            let values = match files.is_empty() {
                true => new_empty_array(key.field.data_type()),
                false => ScalarValue::iter_to_array(
                    files.iter().map(|file| file.key_values[place].clone()),
                )?,
            };
            keys.push((Arc::clone(&key.field), values));
        }
        let scanned: Fields = self
            .stored
            .fields()
            .iter()
            .chain(keys.iter().map(|(field, _)| field))
            .cloned()
            .collect();
        let places = |field: &FieldRef| {
            scanned.find(field.name()).map(|(place, _)| place).into_iter().collect()
        };
        let each: Vec<_> = files.iter().map(|file| file.statistics.as_ref()).collect();
        Ok(Snapshot {
            sources: self.schema.fields().iter().map(places).collect(),
            statistics: statistics::merge(&each, scanned.len()),
            schema: self.schema,
            stored: self.stored,
            keys,
            files,
        })
    }
}

/// Without the log's metadata, and with NULL allowed wherever Arrow does.
fn loosened(field: &FieldRef) -> FieldRef {
    let required = |field: FieldRef| Arc::new(field.as_ref().clone().with_nullable(false));
    let inner = match field.data_type() {
        DataType::Map(..) => map_children(field, |entries| {
            let mut is_key = true;
            required(map_children(&loosened(entries), |part| {
                if std::mem::take(&mut is_key) {
                    required(Arc::clone(part))
                } else {
                    Arc::clone(part)
                }
            }))
        }),
        _ => map_children(field, loosened),
    };
    Arc::new(Field::new(field.name(), inner.data_type().clone(), true))
}

fn rename(field: &StructField, mode: ColumnMappingMode) -> KernelResult<Rename> {
    Ok(Rename {
        name: field.name().clone(),
        stored_name: field.physical_name(mode).to_owned(),
        stored_id: field.column_mapping_id().filter(|_| mode == ColumnMappingMode::Id),
        inside: renames_in(field.data_type(), field.name(), mode)?,
    })
}

fn renames_in(
    data_type: &DeltaType,
    column: &str,
    mode: ColumnMappingMode,
) -> KernelResult<Renames> {
    let inside = |data_type| renames_in(data_type, column, mode);
    Ok(match data_type {
        DeltaType::Struct(fields) => Renames::Struct(
            fields.fields().map(|field| rename(field, mode)).collect::<KernelResult<_>>()?,
        ),
        DeltaType::Array(list) => Renames::List(Box::new(inside(list.element_type())?)),
        DeltaType::Map(map) => {
            Renames::Map(Box::new([inside(map.key_type())?, inside(map.value_type())?]))
        }
        DeltaType::Variant(_) => {
            return Err(KernelError::unsupported(format!(
                "the feature variantType, in the column '{column}'"
            )));
        }
        _ => Renames::Nothing,
    })
}
