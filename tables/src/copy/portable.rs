//! Parquet that other programs read as it was meant.
//!
//! Left to itself, the writer stores some of Arrow's types as bare integers, drops the marks of UUID and JSON
//! columns, and gives floats an order of columns that older readers refuse.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef, TimeUnit};
use datafusion::common::config::ParquetOptions;
use datafusion::common::{Result, internal_err};
use datafusion::parquet::arrow::arrow_writer::ArrowWriterOptions;
use datafusion::parquet::arrow::{
    ArrowSchemaConverter, ArrowWriter, add_encoded_arrow_schema_to_metadata,
};
use datafusion::parquet::basic::{LogicalType, Type as PhysicalType};
use datafusion::parquet::file::FOOTER_SIZE;
use datafusion::parquet::schema::types::{SchemaDescriptor, Type, TypePtr};

use super::options::FileOptions;
use crate::annotations::{Annotation, Annotations, in_unit, note_of_types};
use crate::nested::{map_children, map_leaves, with_type};

/// The two column orders in Thrift's compact form: a union's member, which is an empty struct.
const ORDER_OF_THE_TYPE: [u8; 3] = [0x1c, 0, 0];
const ORDER_OF_IEEE_754: [u8; 3] = [0x2c, 0, 0];

pub(super) struct ParquetLayout {
    /// What the rows are cast to.
    pub schema: SchemaRef,
    options: ArrowWriterOptions,
}

impl ParquetLayout {
    pub fn new(
        columns: &Schema,
        annotations: &Annotations,
        options: &FileOptions,
        settings: &ParquetOptions,
    ) -> Result<Self> {
        let unit = options.timestamp_unit()?;
        let changed = |fields: &Fields, change: &dyn Fn(&DataType) -> DataType| -> Fields {
            fields.iter().map(|field| map_leaves(&without_list_views(field), change)).collect()
        };
        let schema = Schema::new(changed(columns.fields(), &|leaf| stored_type(leaf, unit)));

        let mut properties = options.properties(settings)?;
        let note = note_of_types(columns.fields(), schema.fields()).filter(|_| unit.is_none());
        properties =
            properties.into_builder().set_key_value_metadata(note.map(|note| vec![note])).build();
        add_encoded_arrow_schema_to_metadata(
            &Schema::new(changed(schema.fields(), &without_view)),
            &mut properties,
        );
        let plain = ArrowSchemaConverter::new()
            .with_coerce_types(properties.coerce_types())
            .convert(&schema)?;
        let options = ArrowWriterOptions::new()
            .with_parquet_schema(annotated(&plain, schema.fields(), annotations)?)
            .with_properties(properties)
            .with_skip_arrow_metadata(true);
        Ok(Self { schema: Arc::new(schema), options })
    }

    pub fn writer(&self) -> Result<ArrowWriter<Vec<u8>>> {
        Ok(ArrowWriter::try_new_with_options(
            Vec::new(),
            Arc::clone(&self.schema),
            self.options.clone(),
        )?)
    }
}

pub(super) fn stored_type(leaf: &DataType, chosen: Option<TimeUnit>) -> DataType {
    match (leaf, chosen) {
        (DataType::Dictionary(_, values), _) if values.is_temporal() => stored_type(values, chosen),
        (DataType::Timestamp(_, zone), Some(unit)) => DataType::Timestamp(unit, zone.clone()),
        (DataType::Date64, _) => DataType::Date32,
        _ => in_unit(leaf, TimeUnit::Second, TimeUnit::Millisecond),
    }
}

fn without_list_views(field: &FieldRef) -> FieldRef {
    let field = map_children(field, without_list_views);
    match field.data_type() {
        DataType::ListView(item) => with_type(&field, DataType::List(Arc::clone(item))),
        DataType::LargeListView(item) => with_type(&field, DataType::LargeList(Arc::clone(item))),
        _ => field,
    }
}

/// A reader that is told of a view gives its user a view, and much of pyarrow and pandas cannot work on those.
fn without_view(leaf: &DataType) -> DataType {
    match leaf {
        DataType::Utf8View => DataType::Utf8,
        DataType::BinaryView => DataType::Binary,
        other => other.clone(),
    }
}

fn annotated(
    plain: &SchemaDescriptor,
    fields: &Fields,
    annotations: &Annotations,
) -> Result<SchemaDescriptor> {
    let Type::GroupType { basic_info, fields: columns } = plain.root_schema() else {
        return Ok(plain.clone());
    };
    let annotate = |(place, (column, field)): (usize, (&TypePtr, &FieldRef))| {
        let leaves =
            (0..plain.num_columns()).filter(|leaf| plain.get_column_root_idx(*leaf) == place);
        match annotations.get(field.name()).filter(|known| known.len() == leaves.count()) {
            Some(known) => with_annotations(column, &mut known.iter().copied()),
            None => Ok(Arc::clone(column)),
        }
    };
    let fields = columns.iter().zip(fields).enumerate().map(annotate).collect::<Result<_>>()?;
    Ok(SchemaDescriptor::new(Arc::new(Type::GroupType { basic_info: basic_info.clone(), fields })))
}

fn with_annotations(
    node: &TypePtr,
    leaves: &mut dyn Iterator<Item = Option<Annotation>>,
) -> Result<TypePtr> {
    let (physical_type, length) = match node.as_ref() {
        Type::PrimitiveType { physical_type, type_length, .. } => (*physical_type, *type_length),
        Type::GroupType { basic_info, fields } => {
            let fields = fields
                .iter()
                .map(|field| with_annotations(field, leaves))
                .collect::<Result<_>>()?;
            return Ok(Arc::new(Type::GroupType { basic_info: basic_info.clone(), fields }));
        }
    };
    let info = node.get_basic_info();
    let logical_type = match (leaves.next().flatten(), physical_type, info.logical_type_ref()) {
        (Some(Annotation::Uuid), PhysicalType::FIXED_LEN_BYTE_ARRAY, None) if length == 16 => {
            LogicalType::Uuid
        }
        (Some(Annotation::Json), _, Some(LogicalType::String)) => LogicalType::Json,
        _ => return Ok(Arc::clone(node)),
    };
    let leaf =
        Type::primitive_type_builder(info.name(), physical_type).with_repetition(info.repetition());
    Ok(Arc::new(leaf.with_length(length).with_logical_type(Some(logical_type)).build()?))
}

/// Writes the footer, and has it name the older order for floats, for which the writer has no option.
///
/// The bounds suit both orders: under the older one, readers ignore a NaN there and allow for either zero.
pub(super) fn finish(writer: &mut ArrowWriter<Vec<u8>>) -> Result<()> {
    let leaves = writer.finish()?.file_metadata().schema_descr().num_columns();
    // The orders are the footer's last field, and one byte ends the footer.
    let bytes = writer.inner_mut();
    let end = bytes.len().saturating_sub(1 + FOOTER_SIZE);
    for order in bytes[end.saturating_sub(3 * leaves)..end].as_chunks_mut().0 {
        if ![ORDER_OF_THE_TYPE, ORDER_OF_IEEE_754].contains(order) {
            return internal_err!("a Parquet footer does not end with the orders of its columns");
        }
        *order = ORDER_OF_THE_TYPE;
    }
    Ok(())
}
