//! The first half of ROLLUP, CUBE and GROUPING SETS, with each row aggregated only once.
//!
//! DataFusion aggregates every row into every set. Here the rows are aggregated by all keys together, and it is
//! those states that are copied into each set and merged.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, new_null_array};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, ScalarValue};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::PhysicalGroupBy;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricValue, MetricsSet};
use flightx_exchange::internal::conform;
use flightx_planner::plan::{Plan, nullable};
use futures::{StreamExt, TryStreamExt, stream};

use super::feed::{Feed, Rows};
use super::stand_in::{OwnWay, stand_in};

/// `operator` itself, unless it is such an aggregation.
pub(crate) fn from_finest(operator: Plan) -> Result<Plan> {
    let Some(planned) = operator.downcast_ref::<AggregateExec>() else { return Ok(operator) };
    let groups = planned.group_expr();
    let sets = groups.groups();
    // A set that is listed twice has an id of its own each time.
    let are_distinct = sets.iter().collect::<HashSet<_>>().len() == sets.len();
    let is_ordered = planned.aggr_expr().iter().any(|call| !call.order_bys().is_empty());
    if *planned.mode() != AggregateMode::Partial
        || sets.len() < 2
        || !are_distinct
        || is_ordered
        || planned.limit_options().is_some()
    {
        return Ok(operator);
    }
    let finest = AggregateExec::try_new(
        AggregateMode::Partial,
        PhysicalGroupBy::new_single(groups.expr().to_vec()),
        planned.aggr_expr().to_vec(),
        planned.filter_expr().to_vec(),
        Arc::clone(planned.input()),
        planned.input_schema(),
    )?;
    let way = Sets { planned: planned.clone(), finest, metrics: ExecutionPlanMetricsSet::new() };
    Ok(stand_in(operator, way))
}

#[derive(Debug)]
struct Sets {
    planned: AggregateExec,
    finest: AggregateExec,
    metrics: ExecutionPlanMetricsSet,
}

impl OwnWay for Sets {
    fn open(self: Arc<Self>, driver: usize, context: Arc<TaskContext>) -> Result<Rows> {
        let mut states = self.finest.execute(driver, Arc::clone(&context))?;
        let rows = async move {
            let first = states
                .by_ref()
                .try_filter(|it| std::future::ready(it.num_rows() > 0))
                .try_next()
                .await?;
            let last_step = match first {
                Some(first) => self.merging(stream::iter([Ok(first)]).chain(states).boxed())?,
                // A total has its row even so.
                None => {
                    let nothing = Feed::of(&self.planned.input().schema(), stream::empty().boxed());
                    replace_children_if_necessary(Arc::new(self.planned.clone()), vec![nothing])?
                }
            };
            let rows = last_step.execute(0, context)?;
            last_step
                .metrics()
                .unwrap_or_default()
                .iter()
                .for_each(|it| self.metrics.register(Arc::clone(it)));
            Result::<_>::Ok(rows)
        };
        Ok(stream::once(rows).try_flatten().boxed())
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let mut all = self.metrics.clone_inner();
        let finest = self.finest.metrics()?;
        finest
            .iter()
            .filter(|it| matches!(it.value(), MetricValue::ElapsedCompute(_)))
            .for_each(|it| all.push(Arc::clone(it)));
        Some(all)
    }
}

impl Sets {
    fn merging(&self, states: Rows) -> Result<Plan> {
        let schema = nullable(&self.planned.schema());
        let sets: Arc<[Vec<bool>]> = self.planned.group_expr().groups().into();
        let typed = Arc::clone(&schema);
        let copies = states.map_ok(move |states| {
            let (sets, schema) = (Arc::clone(&sets), Arc::clone(&typed));
            stream::iter((0..sets.len()).map(move |set| in_set(&states, &sets[set], &schema)))
        });
        let calls = self.planned.aggr_expr().to_vec();
        let no_filters = vec![None; calls.len()];
        let input = Feed::of(&schema, copies.try_flatten().boxed());
        let keys = self.planned.group_expr().as_final();
        Ok(Arc::new(AggregateExec::try_new(
            AggregateMode::PartialReduce,
            keys,
            calls,
            no_filters,
            input,
            self.planned.input_schema(),
        )?))
    }
}

/// The keys that the set has, its id, and the states. The id has a bit for each key that is left out.
fn in_set(states: &RecordBatch, is_left_out: &[bool], schema: &SchemaRef) -> Result<RecordBatch> {
    let rows = states.num_rows();
    let mut columns = states.columns().to_vec();
    for (key, _) in columns.iter_mut().zip(is_left_out).filter(|(_, is_left_out)| **is_left_out) {
        *key = new_null_array(key.data_type(), rows);
    }
    let id = is_left_out.iter().fold(0, |id, bit| id << 1 | u64::from(*bit));
    let id = ScalarValue::UInt64(Some(id)).cast_to(schema.field(is_left_out.len()).data_type())?;
    columns.insert(is_left_out.len(), id.to_array_of_size(rows)?);
    Ok(conform(&columns, rows, schema)?)
}
