//! Gives a join that has spilled the order of its probe side again.
//!
//! DataFusion drops a sort where a hash join keeps that order. So the probe rows are numbered, the join
//! carries the number along, and a sort by it comes last.

use std::sync::Arc;

use datafusion::arrow::array::UInt64Array;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{JoinType, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::sorts::sort::SortExec;
use flightx_exchange::internal::conform;
use flightx_exchange::kernel::compact;
use flightx_planner::plan::nullable;
use futures::{StreamExt, stream};

use crate::operators::feed::{Feed, Rows};

const NUMBER: &str = "$probe_row";

/// The join with one more column at the end, and the probe rows for it.
pub(super) fn numbered(join: &HashJoinExec, probe: Rows) -> Result<(Arc<HashJoinExec>, Rows)> {
    let mut fields = nullable(&join.right().schema()).fields().to_vec();
    fields.push(Arc::new(Field::new(NUMBER, DataType::UInt64, true)));
    let schema = Arc::new(Schema::new(fields));

    // The number comes after the probe's columns, and so before a mark.
    let columns = join.join_schema().fields().len();
    let number = columns - usize::from(*join.join_type() == JoinType::RightMark);
    let shown =
        join.projection.as_ref().map_or_else(|| (0..columns).collect(), |shown| shown.to_vec());
    let shown = shown.into_iter().map(|column| column + usize::from(column >= number));
    let inputs = [&join.left().schema(), &schema].map(|it| Feed::of(it, stream::empty().boxed()));
    let wider = join.builder().with_projection(Some(shown.chain([number]).collect()));
    let wider =
        wider.with_partition_mode(PartitionMode::CollectLeft).with_new_children(inputs.into())?;

    let mut next = 0;
    let rows = probe.map(move |batch| {
        let batch = batch?;
        let first = next;
        next += batch.num_rows() as u64;
        let mut columns = batch.columns().to_vec();
        columns.push(Arc::new(UInt64Array::from_iter_values(first..next)));
        Ok(conform(&columns, batch.num_rows(), &schema)?)
    });
    Ok((Arc::new(wider.recompute_properties().build()?), rows.boxed()))
}

/// Sorts `rows` by their last column, and the matches of one probe row by the rest of the order that the
/// join has `promised`, which is that of its build side.
pub(super) fn restored(
    schema: &SchemaRef,
    rows: Rows,
    promised: Option<&LexOrdering>,
    context: Arc<TaskContext>,
) -> Result<Rows> {
    let schema = nullable(schema);
    let number = Arc::new(Column::new(NUMBER, schema.fields().len() - 1));
    let typed = Arc::clone(&schema);
    let rows = rows.map(move |batch| {
        let batch = batch?;
        Ok(compact(&conform(batch.columns(), batch.num_rows(), &typed)?)?)
    });
    let mut order = LexOrdering::from([PhysicalSortExpr::new_default(number)]);
    order.extend(promised.into_iter().flatten().cloned());
    let sort = SortExec::new(order, Feed::of(&schema, rows.boxed()));
    Ok(sort.execute(0, context)?)
}
