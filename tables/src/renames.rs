//! Gives the columns of a Delta table's file the names that they have in the table.
//!
//! With column mapping, a file names a column by a fixed id or a made-up name. The names are changed in the
//! decoded footer, at every depth, so that all of DataFusion's pruning works as for any other file.

use std::sync::Arc;

use datafusion::common::config::TableParquetOptions;
use datafusion::common::{Result, internal_datafusion_err, plan_err};
use datafusion::parquet::basic::{ConvertedType, Repetition};
use datafusion::parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, ParquetMetaData, ParquetMetaDataBuilder, RowGroupMetaData,
};
use datafusion::parquet::schema::types::{ColumnDescPtr, SchemaDescriptor, Type, TypePtr};
use serde::{Deserialize, Serialize};

use crate::names::same;

/// They travel in `created_by`, an option for writing that datafusion-proto carries and a scan never looks at.
const PREFIX: &str = "flightx renames ";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Renames {
    Nothing,
    Struct(Vec<Rename>),
    List(Box<Renames>),
    Map(Box<[Renames; 2]>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Rename {
    pub name: String,
    pub stored_name: String,
    /// If it has one, it decides.
    pub stored_id: Option<i64>,
    pub inside: Renames,
}

impl Renames {
    /// Any other scan's option is cleared, since a user can set it.
    pub fn put_into(renames: Option<&Self>, options: &mut TableParquetOptions) {
        options.global.created_by =
            renames.map_or(String::new(), |it| format!("{PREFIX}{}", serde_json::json!(it)));
    }

    pub fn taken_from(options: &TableParquetOptions) -> Result<Option<Self>> {
        let text = options.global.created_by.strip_prefix(PREFIX);
        text.map(|text| serde_json::from_str(text).map_err(|it| internal_datafusion_err!("{it}")))
            .transpose()
    }

    /// `footer` must not hold its page index yet.
    pub fn apply(&self, footer: ParquetMetaData) -> Result<ParquetMetaData> {
        let file = footer.file_metadata();
        let root = file.schema_descr().root_schema_ptr();
        let renamed = self.of_node(&root, root.name())?;
        if renamed == root {
            return Ok(footer);
        }
        let schema = Arc::new(SchemaDescriptor::new(renamed));
        let mut groups = Vec::new();
        for group in footer.row_groups() {
            let chunks = group
                .columns()
                .iter()
                .zip(schema.columns())
                .map(|(chunk, column)| moved(chunk, column));
            let builder = RowGroupMetaData::builder(Arc::clone(&schema))
                .set_column_metadata(chunks.collect::<Result<_>>()?);
            groups.push(
                builder
                    .set_num_rows(group.num_rows())
                    .set_total_byte_size(group.total_byte_size())
                    .build()?,
            );
        }
        // Without its keys and values, where an Arrow schema would have the old names.
        let created_by = file.created_by().map(str::to_owned);
        let file = FileMetaData::new(
            file.version(),
            file.num_rows(),
            created_by,
            None,
            schema,
            file.column_orders().cloned(),
        );
        Ok(ParquetMetaDataBuilder::new(file).set_row_groups(groups).build())
    }

    fn of_node(&self, node: &TypePtr, name: &str) -> Result<TypePtr> {
        let Type::GroupType { fields, basic_info } = node.as_ref() else {
            return rebuilt(node, name, Vec::new());
        };
        let fields = match (self, &fields[..]) {
            (Self::Struct(renames), _) => struct_fields(renames, fields)?,
            (Self::List(item), [repeated])
                if basic_info.converted_type() == ConvertedType::LIST =>
            {
                vec![match repeated.as_ref() {
                    Type::GroupType { fields, .. } if holds_the_item(repeated) => rebuilt(
                        repeated,
                        repeated.name(),
                        vec![item.of_node(&fields[0], fields[0].name())?],
                    )?,
                    _ => item.of_node(repeated, repeated.name())?,
                }]
            }
            (Self::Map(parts), [entries]) if entries.is_group() => {
                let renamed = entries
                    .get_fields()
                    .iter()
                    .zip(&**parts)
                    .map(|(part, renames)| renames.of_node(part, part.name()));
                vec![rebuilt(entries, entries.name(), renamed.collect::<Result<_>>()?)?]
            }
            _ => fields.clone(),
        };
        rebuilt(node, name, fields)
    }
}

/// In the oldest form of a list, the repeated group is itself the item.
fn holds_the_item(repeated: &Type) -> bool {
    repeated.get_fields().len() == 1
        && repeated.name() != "array"
        && !repeated.name().ends_with("_tuple")
}

fn struct_fields(renames: &[Rename], fields: &[TypePtr]) -> Result<Vec<TypePtr>> {
    let id_of = |field: &TypePtr| {
        field.get_basic_info().has_id().then(|| i64::from(field.get_basic_info().id()))
    };
    if renames.iter().any(|rename| rename.stored_id.is_some())
        && fields.iter().all(|field| id_of(field).is_none())
    {
        return plan_err!("its table maps columns by id, and it has no ids");
    }
    let rename = |field: &TypePtr| {
        let matches = |it: &&Rename| {
            it.stored_id
                .map_or_else(|| same(&it.stored_name, field.name()), |id| Some(id) == id_of(field))
        };
        match renames.iter().find(matches) {
            Some(rename) => rename.inside.of_node(field, &rename.name),
            // It has been dropped, and a later column has its name.
            None if renames.iter().any(|it| same(&it.name, field.name())) => {
                Renames::Nothing.of_node(field, &format!("{}\0dropped", field.name()))
            }
            None => Ok(Arc::clone(field)),
        }
    };
    fields.iter().map(rename).collect()
}

/// `node` under another name, and with other fields if it is a group.
fn rebuilt(node: &TypePtr, name: &str, fields: Vec<TypePtr>) -> Result<TypePtr> {
    let info = node.get_basic_info();
    let logical_type = info.logical_type_ref().cloned();
    let repetition = if info.has_repetition() { info.repetition() } else { Repetition::REQUIRED };
    Ok(Arc::new(match node.as_ref() {
        Type::GroupType { basic_info, .. } if name == node.name() => {
            Type::GroupType { basic_info: basic_info.clone(), fields }
        }
        Type::GroupType { .. } => Type::group_type_builder(name)
            .with_repetition(repetition)
            .with_converted_type(info.converted_type())
            .with_logical_type(logical_type)
            .with_fields(fields)
            .build()?,
        Type::PrimitiveType { .. } if name == node.name() => return Ok(Arc::clone(node)),
        Type::PrimitiveType { physical_type, type_length, scale, precision, .. } => {
            Type::primitive_type_builder(name, *physical_type)
                .with_repetition(repetition)
                .with_converted_type(info.converted_type())
                .with_logical_type(logical_type)
                .with_length(*type_length)
                .with_precision(*precision)
                .with_scale(*scale)
                .build()?
        }
    }))
}

/// `chunk`, as one of `column`.
fn moved(chunk: &ColumnChunkMetaData, column: &ColumnDescPtr) -> Result<ColumnChunkMetaData> {
    let builder = ColumnChunkMetaData::builder(Arc::clone(column))
        .set_encodings_mask(*chunk.encodings_mask())
        .set_num_values(chunk.num_values())
        .set_compression(chunk.compression())
        .set_total_compressed_size(chunk.compressed_size())
        .set_total_uncompressed_size(chunk.uncompressed_size())
        .set_data_page_offset(chunk.data_page_offset())
        .set_dictionary_page_offset(chunk.dictionary_page_offset())
        .set_bloom_filter_offset(chunk.bloom_filter_offset())
        .set_bloom_filter_length(chunk.bloom_filter_length())
        .set_offset_index_offset(chunk.offset_index_offset())
        .set_offset_index_length(chunk.offset_index_length())
        .set_column_index_offset(chunk.column_index_offset())
        .set_column_index_length(chunk.column_index_length());
    Ok(chunk
        .statistics()
        .cloned()
        .into_iter()
        .fold(builder, |builder, it| builder.set_statistics(it))
        .build()?)
}
