//! Pages as every Flight client can read them: plain types, in messages under gRPC's usual 4 MiB.
//!
//! A page is cut into pieces first, and each is cast only when it is about to be sent.

use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch, make_array};
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};

use crate::Result;
use crate::conform::conform;

/// Leaves room for the header and padding under 4 MiB.
const MESSAGE_BYTES: usize = 3 << 20;

/// `schema` without views, dictionaries, run ends and short decimals, at any depth.
pub fn plain_schema(schema: &Schema) -> SchemaRef {
    let fields: Vec<_> = schema.fields().iter().map(plain_field).collect();
    Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()))
}

fn plain_field(field: &FieldRef) -> FieldRef {
    // Encoded values can be NULL under a key or a run that is not.
    let encoded = matches!(field.data_type(), DataType::RunEndEncoded(..));
    let plain = field.as_ref().clone().with_data_type(plain_type(field.data_type()));
    Arc::new(plain.with_nullable(field.is_nullable() || encoded))
}

fn plain_type(data_type: &DataType) -> DataType {
    use DataType::*;
    match data_type {
        Utf8View => Utf8,
        BinaryView => Binary,
        Decimal32(precision, scale) | Decimal64(precision, scale) => Decimal128(*precision, *scale),
        Dictionary(_, values) => plain_type(values),
        RunEndEncoded(_, values) => plain_type(values.data_type()),
        List(item) | ListView(item) => List(plain_field(item)),
        LargeList(item) | LargeListView(item) => LargeList(plain_field(item)),
        FixedSizeList(item, size) => FixedSizeList(plain_field(item), *size),
        Struct(fields) => Struct(fields.iter().map(plain_field).collect()),
        Map(entries, sorted) => Map(plain_field(entries), *sorted),
        other => other.clone(),
    }
}

/// Cuts `page` into pieces that fit a message, and casts each to `schema` as it is asked for.
/// Cutting comes first, because a dictionary or a view can expand a thousandfold.
pub fn to_plain(
    page: RecordBatch,
    schema: SchemaRef,
) -> impl Iterator<Item = Result<RecordBatch>> + Send {
    let mut pending = vec![page];
    std::iter::from_fn(move || {
        let mut piece = pending.pop()?;
        while piece.num_rows() > 1 && !fits(&piece) {
            let half = piece.num_rows() / 2;
            pending.push(piece.slice(half, piece.num_rows() - half));
            piece = piece.slice(0, half);
        }
        Some(convert(&piece, &schema))
    })
}

fn fits(piece: &RecordBatch) -> bool {
    let bytes = piece.columns().iter().map(|column| plain_bytes(column) + 256);
    bytes.fold(0, usize::saturating_add) <= MESSAGE_BYTES
}

fn convert(piece: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let unchanged = piece.schema_ref().fields() == schema.fields();
    // A slice of a list still points at all of its items, and a cast would convert them all.
    let piece = if unchanged { piece.clone() } else { crate::kernel::compact(piece)? };
    Ok(conform(piece.columns(), piece.num_rows(), schema)?)
}

/// The size of `array` once it is plain, or somewhat more.
fn plain_bytes(array: &dyn Array) -> usize {
    use DataType::*;
    let rows = array.len();
    let span =
        |items: &dyn Array, from: usize, to: usize| plain_bytes(&items.slice(from, to - from));
    let largest = |values: &dyn Array| (0..values.len()).map(|i| span(values, i, i + 1)).max();
    let values = match array.data_type() {
        _ if rows == 0 => 0,
        Utf8View => rows * 4 + array.as_string_view().total_bytes_len(),
        BinaryView => rows * 4 + array.as_binary_view().total_bytes_len(),
        Decimal32(..) | Decimal64(..) => rows * 16,
        Struct(_) => array.as_struct().columns().iter().map(|column| plain_bytes(column)).sum(),
        FixedSizeList(..) => plain_bytes(array.as_fixed_size_list().values()),
        List(_) => {
            let list = array.as_list::<i32>();
            let ends = array.as_list::<i32>().value_offsets();
            rows * 4 + span(list.values(), ends[0] as usize, ends[rows] as usize)
        }
        LargeList(_) => {
            let list = array.as_list::<i64>();
            let ends = array.as_list::<i64>().value_offsets();
            rows * 8 + span(list.values(), ends[0] as usize, ends[rows] as usize)
        }
        Map(..) => {
            let map = array.as_map();
            let ends = array.as_map().value_offsets();
            rows * 4 + span(map.entries(), ends[0] as usize, ends[rows] as usize)
        }
        ListView(_) => {
            (0..rows).map(|i| 4 + plain_bytes(&array.as_list_view::<i32>().value(i))).sum()
        }
        LargeListView(_) => {
            (0..rows).map(|i| 8 + plain_bytes(&array.as_list_view::<i64>().value(i))).sum()
        }
        Dictionary(..) if array.as_any_dictionary().values().is_empty() => rows * 16,
        Dictionary(..) => {
            let dictionary = array.as_any_dictionary();
            let mut sizes = vec![None; dictionary.values().len()];
            let size = |key: usize| {
                *sizes[key].get_or_insert_with(|| span(dictionary.values(), key, key + 1))
            };
            dictionary.normalized_keys().into_iter().map(size).sum()
        }
        RunEndEncoded(..) => {
            let values = make_array(array.to_data().child_data()[1].clone());
            rows.saturating_mul(largest(&values).unwrap_or(0))
        }
        _ => array.to_data().get_slice_memory_size().unwrap_or(0),
    };
    values.saturating_add(rows / 8)
}
