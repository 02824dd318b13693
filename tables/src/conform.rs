//! Turns a column as one file has it into the column as the table has it.
//!
//! DataFusion casts the one to the other, but it matches the fields of structs by their exact names,
//! and cannot decode an interval. So a file's column first gets the table's spellings and its
//! intervals here. Then `lists` gives it the table's kinds of list, and DataFusion does the rest.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, make_array};
use arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::functions::core::getfield::GetFieldFunc;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::expressions::{CastExpr, Column, Literal, lit};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion::physical_expr_adapter::{PhysicalExprAdapter, PhysicalExprAdapterFactory};

use crate::intervals;
use crate::lists::MatchLists;
use crate::nested::{children, map_children, with_type};
use crate::unite::counterpart;

type Expr = Arc<dyn PhysicalExpr>;

#[derive(Debug)]
pub(crate) struct ConformToTable;

impl PhysicalExprAdapterFactory for ConformToTable {
    fn create(&self, table: SchemaRef, file: SchemaRef) -> Result<Arc<dyn PhysicalExprAdapter>> {
        let may_differ = |field: &FieldRef| {
            field.data_type().is_nested() || *field.data_type() == intervals::STORED
        };
        let conform = |field: &FieldRef| {
            let wanted = may_differ(field).then(|| table.fields().find(field.name())).flatten();
            wanted.map_or_else(|| Arc::clone(field), |(_, wanted)| conformed(field, wanted))
        };
        let fields: Fields = file.fields().iter().map(conform).collect();
        if fields == *file.fields() {
            return MatchLists.create(table, file);
        }
        let conformed = Arc::new(Schema::new(fields));
        let rest = MatchLists.create(table, Arc::clone(&conformed))?;
        Ok(Arc::new(Adapter { file, conformed, rest }))
    }
}

/// `stored`, with the spellings and the intervals that `wanted` has inside it.
pub(crate) fn conformed(stored: &FieldRef, wanted: &FieldRef) -> FieldRef {
    match (stored.data_type(), wanted.data_type()) {
        (&intervals::STORED, &intervals::DECODED) => with_type(stored, intervals::DECODED),
        (DataType::Struct(own), DataType::Struct(others)) => map_children(stored, |field| {
            let Some(other) = counterpart(field, own, others) else { return Arc::clone(field) };
            Arc::new(conformed(field, other).as_ref().clone().with_name(other.name()))
        }),
        // Writers disagree on what a map's key and value are called.
        (DataType::Map(..), DataType::Map(other_entries, _)) => {
            map_children(stored, |entries| by_position(entries, other_entries))
        }
        _ => by_position(stored, wanted),
    }
}

fn by_position(stored: &FieldRef, wanted: &FieldRef) -> FieldRef {
    let mut others = children(wanted.data_type()).iter();
    map_children(stored, |field| match others.next() {
        Some(other) => conformed(field, other),
        None => Arc::clone(field),
    })
}

#[derive(Debug)]
struct Adapter {
    file: SchemaRef,
    conformed: SchemaRef,
    /// Adapts to `conformed`, as if the file had that schema.
    rest: Arc<dyn PhysicalExprAdapter>,
}

impl PhysicalExprAdapter for Adapter {
    fn rewrite(&self, expr: Expr) -> Result<Expr> {
        let wrap = |input: Expr| {
            let column = input.downcast_ref::<Column>();
            let found = column.and_then(|column| self.conformed.fields().find(column.name()));
            Ok(match found.filter(|(index, field)| self.file.fields()[*index] != **field) {
                Some((_, field)) => {
                    let field = Arc::clone(field);
                    Transformed::yes(Arc::new(Conform { input, field }) as Expr)
                }
                None => Transformed::no(input),
            })
        };
        let wrapped = self.rest.rewrite(expr)?.transform_up(wrap).data()?;
        let narrow = |expr: Expr| {
            Ok(self.field_first(&expr)?.map_or_else(|| Transformed::no(expr), Transformed::yes))
        };
        wrapped.transform_up(narrow).data()
    }
}

impl Adapter {
    /// Turns a field of a conformed struct into the stored struct's field, conformed.
    ///
    /// The reader then decodes that field alone. It also drops, without a word, any filter that it
    /// was given which needs a whole struct.
    fn field_first(&self, expr: &Expr) -> Result<Option<Expr>> {
        let access = ScalarFunctionExpr::try_downcast_func::<GetFieldFunc>(expr.as_ref());
        let Some(access) = access else { return Ok(None) };
        let Some((source, path)) = access.args().split_first() else { return Ok(None) };
        let cast = source.downcast_ref::<CastExpr>();
        let whole = cast.map_or(source, CastExpr::expr).downcast_ref::<Conform>();
        let Some(whole) = whole else { return Ok(None) };

        let mut stored = whole.input.return_field(&self.file)?;
        let mut field = Arc::clone(&whole.field);
        let mut arguments = vec![Arc::clone(&whole.input)];
        for name in path {
            let Some(place) = place_of(name, &field) else { return Ok(None) };
            stored = Arc::clone(&children(stored.data_type())[place]);
            field = Arc::clone(&children(field.data_type())[place]);
            arguments.push(lit(stored.name().as_str()));
        }
        let function = Arc::new(access.fun().clone());
        let options = Arc::new(access.config_options().clone());
        let input =
            Arc::new(ScalarFunctionExpr::try_new(function, arguments, &self.file, options)?);
        let wanted = expr.return_field(&self.file)?;
        let part =
            Arc::new(Conform { input, field: with_type(&wanted, field.data_type().clone()) });
        Ok(Some(match cast {
            Some(_) => Arc::new(CastExpr::new_with_target_field(part, wanted, None)),
            None => part,
        }))
    }
}

/// Where `parent` has the field that `name` spells, if it is a struct.
fn place_of(name: &Expr, parent: &FieldRef) -> Option<usize> {
    let DataType::Struct(fields) = parent.data_type() else { return None };
    let name = name.downcast_ref::<Literal>()?.value().try_as_str()??;
    Some(fields.find(name)?.0)
}

/// Yields `input` as `field`, which [`conformed`] made of its type.
#[derive(Debug, Eq)]
struct Conform {
    input: Expr,
    field: FieldRef,
}

impl PartialEq for Conform {
    fn eq(&self, other: &Self) -> bool {
        self.input.eq(&other.input) && self.field == other.field
    }
}

impl std::hash::Hash for Conform {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.input.hash(state);
        self.field.hash(state);
    }
}

impl fmt::Display for Conform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "conform({})", self.input)
    }
}

impl PhysicalExpr for Conform {
    fn return_field(&self, _: &Schema) -> Result<FieldRef> {
        Ok(Arc::clone(&self.field))
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let stored = self.input.evaluate(batch)?.into_array(batch.num_rows())?;
        Ok(ColumnarValue::Array(conform_array(stored, self.field.data_type())?))
    }

    fn children(&self) -> Vec<&Expr> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Expr>) -> Result<Expr> {
        let input = children.pop().ok_or_else(|| internal_datafusion_err!("nothing to conform"))?;
        Ok(Arc::new(Self { input, field: Arc::clone(&self.field) }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.input.fmt_sql(f)
    }
}

/// Copies no values but the intervals.
fn conform_array(stored: ArrayRef, wanted: &DataType) -> Result<ArrayRef> {
    if stored.data_type() == wanted {
        return Ok(stored);
    }
    if let Some(bytes) = stored.as_fixed_size_binary_opt() {
        return Ok(Arc::new(intervals::decode(bytes)));
    }
    let data = stored.to_data();
    let mut parts = Vec::new();
    for (part, field) in data.child_data().iter().zip(children(wanted)) {
        parts.push(conform_array(make_array(part.clone()), field.data_type())?.to_data());
    }
    Ok(make_array(data.into_builder().data_type(wanted.clone()).child_data(parts).build()?))
}
