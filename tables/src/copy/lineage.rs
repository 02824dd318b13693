//! Finds the columns of a query that are UUIDs or JSON, by following each back to where it comes from.
//!
//! Only a column that passes unchanged keeps its mark.

use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan};

use crate::annotations::{Annotation, Annotations, Leaves};
use crate::table::FileTable;

/// What a cast to UUID becomes.
const MAKERS_OF_UUIDS: [&str; 2] = ["text_to_uuid", "try_text_to_uuid"];

pub(super) fn annotations(query: &LogicalPlan) -> Annotations {
    let fields = query.schema().fields().iter().enumerate();
    fields
        .filter_map(|(place, field)| Some((field.name().clone(), of_column(query, place)?)))
        .collect()
}

fn of_column(plan: &LogicalPlan, place: usize) -> Option<Leaves> {
    let (qualifier, field) = plan.schema().qualified_field(place);
    match field.extension_type_name() {
        Some("arrow.uuid") => return Some(vec![Some(Annotation::Uuid)]),
        Some("arrow.json") => return Some(vec![Some(Annotation::Json)]),
        _ => {}
    }
    match plan {
        LogicalPlan::TableScan(scan) => match scan.source.get_logical_plan() {
            Some(view) => {
                of_column(&view, view.schema().index_of_column_by_name(None, field.name())?)
            }
            None => source_as_provider(&scan.source)
                .ok()?
                .downcast_ref::<FileTable>()?
                .annotations(field.name()),
        },
        LogicalPlan::Projection(projection) => of_expr(&projection.expr[place], &projection.input),
        LogicalPlan::Distinct(Distinct::On(on)) => of_expr(&on.select_expr[place], &on.input),
        LogicalPlan::SubqueryAlias(alias) => of_column(&alias.input, place),
        LogicalPlan::Union(union) => {
            let first = of_column(union.inputs.first()?, place)?;
            union.inputs[1..]
                .iter()
                .all(|input| of_column(input, place).as_ref() == Some(&first))
                .then_some(first)
        }
        LogicalPlan::Unnest(_) | LogicalPlan::RecursiveQuery(_) => None,
        // Any other node passes on a column under its name, if at all.
        _ => plan.inputs().into_iter().find_map(|input| {
            of_column(input, input.schema().index_of_column_by_name(qualifier, field.name())?)
        }),
    }
}

fn of_expr(expr: &Expr, input: &LogicalPlan) -> Option<Leaves> {
    match expr {
        Expr::Alias(alias) => of_expr(&alias.expr, input),
        Expr::Column(column) => of_column(input, input.schema().maybe_index_of_column(column)?),
        Expr::ScalarFunction(call) if MAKERS_OF_UUIDS.contains(&call.name()) => {
            Some(vec![Some(Annotation::Uuid)])
        }
        _ => None,
    }
}
