//! Reads a list of one kind as a list of another.
//!
//! Polars writes large lists where most tools write plain ones, and one table may hold both.
//! DataFusion matches the fields of structs by name only inside lists of the same kind. So a file's
//! column is first cast to the table's kinds of list, and DataFusion adapts that.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_expr_adapter::{
    DefaultPhysicalExprAdapterFactory, PhysicalExprAdapter, PhysicalExprAdapterFactory,
};

type Expr = Arc<dyn PhysicalExpr>;

#[derive(Debug)]
pub(crate) struct MatchLists;

impl PhysicalExprAdapterFactory for MatchLists {
    fn create(&self, table: SchemaRef, file: SchemaRef) -> Result<Arc<dyn PhysicalExprAdapter>> {
        let is_nested = file.fields().iter().any(|field| field.data_type().is_nested());
        let matched = is_nested.then(|| all_like(file.fields(), table.fields()));
        let Some(matched) = matched.filter(|matched| matched != file.fields()) else {
            return DefaultPhysicalExprAdapterFactory.create(table, file);
        };
        let matched = Arc::new(Schema::new(matched));
        let rest = DefaultPhysicalExprAdapterFactory.create(table, Arc::clone(&matched))?;
        Ok(Arc::new(Adapter { file, matched, rest }))
    }
}

#[derive(Debug)]
struct Adapter {
    file: SchemaRef,
    matched: SchemaRef,
    rest: Arc<dyn PhysicalExprAdapter>,
}

impl PhysicalExprAdapter for Adapter {
    fn rewrite(&self, expr: Expr) -> Result<Expr> {
        let cast = |expr: Expr| {
            let found =
                expr.downcast_ref().and_then(|c: &Column| self.matched.fields().find(c.name()));
            Ok(match found.filter(|(index, field)| self.file.fields()[*index] != **field) {
                Some((_, field)) => {
                    let cast = CastExpr::new_with_target_field(expr, Arc::clone(field), None);
                    Transformed::yes(Arc::new(cast) as Expr)
                }
                None => Transformed::no(expr),
            })
        };
        self.rest.rewrite(expr)?.transform_up(cast).data()
    }
}

fn all_like(stored: &Fields, wanted: &Fields) -> Fields {
    let field = |field: &FieldRef| match wanted.find(field.name()) {
        Some((_, wanted)) => like(field, wanted),
        None => Arc::clone(field),
    };
    stored.iter().map(field).collect()
}

/// `stored`, with the kinds of list that `wanted` has.
fn like(stored: &FieldRef, wanted: &FieldRef) -> FieldRef {
    use DataType::*;
    let data_type = match (stored.data_type(), wanted.data_type()) {
        (List(a) | LargeList(a) | FixedSizeList(a, _), List(b)) => List(like(a, b)),
        (List(a) | LargeList(a) | FixedSizeList(a, _), LargeList(b)) => LargeList(like(a, b)),
        (Struct(a), Struct(b)) => Struct(all_like(a, b)),
        (Map(a, sorted), Map(b, _)) => Map(like(a, b), *sorted),
        _ => return Arc::clone(stored),
    };
    Arc::new(stored.as_ref().clone().with_data_type(data_type))
}
