//! Whether an upload's columns fit its exchange, and how they are made to.
//!
//! Without a declared schema, all uploads must have the columns of the first, in any encoding. With one,
//! columns are found by name and cast, which may round to the declared precision but loses nothing else.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::kernels::cmp::distinct;
use arrow::compute::{CastOptions, can_cast_types, cast_with_options};
use arrow::datatypes::{DataType, Field, Fields, Float64Type, Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::util::display::array_value_to_string;
use flightx_exchange::internal::{conform, plain_schema};
use flightx_tables::names::resolve_name;

use crate::{Error, Result};

/// Turns one upload's batches into its exchange's.
pub(in crate::coordinator) struct Fitting {
    schema: SchemaRef,
    /// For a declared schema: where the upload has each column.
    places: Option<Vec<usize>>,
}

impl Fitting {
    pub fn undeclared(name: &str, schema: SchemaRef, offered: &Schema) -> Result<Self> {
        let expected = plain_schema(&schema);
        let offered = plain_schema(offered);
        if !are_alike(expected.fields(), offered.fields()) {
            let expected = columns(&expected);
            let offered = columns(&offered);
            return Err(Error::invalid(format!(
                "the upload has the schema ({offered}), but the exchange '{name}' has ({expected})"
            )));
        }
        Ok(Self { schema, places: None })
    }

    /// `target` is the exchange or the table, for messages.
    pub fn declared(target: &str, schema: SchemaRef, offered: &Schema) -> Result<Self> {
        let refused =
            |why: String| Error::invalid(format!("the upload does not fit {target}: {why}"));
        let declared: Vec<_> = schema.fields().iter().map(|field| field.name().as_str()).collect();
        let mut places = vec![None; declared.len()];
        for (place, column) in offered.fields().iter().enumerate() {
            let found = resolve_name("column", column.name(), &declared);
            let index =
                schema.index_of(found.map_err(|error| refused(error.message().into_owned()))?)?;
            let (from, to) = (column.data_type(), schema.field(index).data_type());
            if places[index].replace(place).is_some() {
                return Err(refused(format!("it has the column '{}' twice", declared[index])));
            } else if !can_cast_types(from, to) {
                return Err(refused(format!(
                    "the column '{}' is {from}, which cannot become {to}",
                    column.name()
                )));
            }
        }
        let present = |(place, name): (Option<usize>, &&str)| {
            place.ok_or_else(|| refused(format!("it lacks the column '{name}'")))
        };
        let places = places.into_iter().zip(&declared).map(present).collect::<Result<_>>()?;
        Ok(Self { schema, places: Some(places) })
    }

    pub fn fit(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let Some(places) = &self.places else {
            return Ok(conform(batch.columns(), batch.num_rows(), &self.schema)?);
        };
        let cast = |(place, field): (&usize, &Arc<Field>)| {
            cast_whole(batch.column(*place), field.data_type()).map_err(|cause| {
                Error::invalid(format!(
                    "the column '{}' cannot become {}: {cause}",
                    field.name(),
                    field.data_type()
                ))
            })
        };
        let columns =
            places.iter().zip(self.schema.fields()).map(cast).collect::<Result<Vec<_>>>()?;
        Ok(conform(&columns, batch.num_rows(), &self.schema)?)
    }
}

fn cast_whole(column: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    check_nothing_is_cut(column, to)?;
    cast_strictly(column, to)
}

/// Arrow would turn what does not fit into NULL.
fn cast_strictly(column: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    cast_with_options(column, to, &CastOptions { safe: false, ..CastOptions::default() })
}

/// Refuses, at any depth, what even a strict cast would lose: a fraction, a time of day, a field's name,
/// or a number that becomes infinite.
fn check_nothing_is_cut(column: &ArrayRef, to: &DataType) -> Result<(), ArrowError> {
    use DataType::*;
    let from = column.data_type();
    let refuse = |why: String| Err(ArrowError::CastError(why));
    let changed = match (from, to) {
        _ if from == to => return Ok(()),
        (Dictionary(_, values), _) => {
            return check_nothing_is_cut(&cast_strictly(column, values)?, to);
        }
        (RunEndEncoded(_, values), _) => {
            return check_nothing_is_cut(&cast_strictly(column, values.data_type())?, to);
        }
        (
            List(item)
            | LargeList(item)
            | ListView(item)
            | LargeListView(item)
            | FixedSizeList(item, _),
            List(wanted) | FixedSizeList(wanted, _),
        ) => {
            let lists = cast_strictly(column, &LargeList(Arc::clone(item)))?;
            return lists
                .as_list::<i64>()
                .iter()
                .flatten()
                .try_for_each(|items| check_nothing_is_cut(&items, wanted.data_type()));
        }
        (Struct(fields), Struct(wanted)) => {
            for (field, values) in fields.iter().zip(column.as_struct().columns()) {
                let Some((_, wanted)) = wanted.find(field.name()) else {
                    return refuse(format!("it has no field '{}'", field.name()));
                };
                check_nothing_is_cut(values, wanted.data_type())?;
            }
            return Ok(());
        }
        _ if from.is_numeric() && to.is_temporal() => {
            return refuse("a number has no unit of time".to_owned());
        }
        (Float64, Float32) => {
            let overflows = |value: f64| value.is_finite() && (value as f32).is_infinite();
            BooleanArray::from_unary(column.as_primitive::<Float64Type>(), overflows)
        }
        _ if from.is_floating() && to.is_integer() => {
            let doubles = cast_strictly(column, &Float64)?;
            BooleanArray::from_unary(doubles.as_primitive::<Float64Type>(), |it| it.fract() != 0.0)
        }
        _ if (from.is_decimal() && to.is_integer())
            || matches!((from, to), (Timestamp(..), Date32)) =>
        {
            distinct(column, &cast_strictly(&cast_strictly(column, to)?, from)?)?
        }
        _ => return Ok(()),
    };
    match changed.iter().position(|is_changed| is_changed == Some(true)) {
        Some(row) => {
            refuse(format!("{} would not stay the same", array_value_to_string(column, row)?))
        }
        None => Ok(()),
    }
}

/// The first upload's schema, with room for later ones: they may have NULLs, or dictionaries that
/// need wider keys, as pandas picks the narrowest for each frame.
pub(in crate::coordinator) fn for_all_uploads(first: &Schema) -> SchemaRef {
    let fields = first.fields().iter().map(|field| match field.data_type() {
        DataType::Dictionary(_, values) => {
            let wide = DataType::Dictionary(Box::new(DataType::Int32), values.clone());
            field.as_ref().clone().with_data_type(wide)
        }
        _ => field.as_ref().clone(),
    });
    let fields: Vec<_> = fields.map(|field| field.with_nullable(true)).collect();
    Arc::new(Schema::new_with_metadata(fields, first.metadata().clone()))
}

/// Whether plain columns have the same names and hold the same values. Libraries differ in the
/// width of their offsets, and in what they call a list's item.
fn are_alike(a: &Fields, b: &Fields) -> bool {
    fn is_alike(a: &DataType, b: &DataType) -> bool {
        use DataType::*;
        match (a, b) {
            (Utf8 | LargeUtf8, Utf8 | LargeUtf8) | (Binary | LargeBinary, Binary | LargeBinary) => {
                true
            }
            (List(a) | LargeList(a), List(b) | LargeList(b)) => {
                is_alike(a.data_type(), b.data_type())
            }
            (Struct(a), Struct(b)) => are_alike(a, b),
            _ => a == b,
        }
    }
    a.len() == b.len()
        && a.iter()
            .zip(b)
            .all(|(a, b)| a.name() == b.name() && is_alike(a.data_type(), b.data_type()))
}

fn columns(schema: &Schema) -> String {
    let columns =
        schema.fields().iter().map(|field| format!("{} {}", field.name(), field.data_type()));
    columns.collect::<Vec<_>>().join(", ")
}
