//! A nested-loop join whose condition bounds a value of one side by values of the other, as BETWEEN does.
//!
//! The build rows are sorted by their lower key, beside the highest upper key so far. Two binary searches then
//! give each probe row its run of candidates, and only those meet the whole condition. A build side that does
//! not fit is left to DataFusion's join, which spills.

mod index;
mod probing;

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, JoinSide, JoinType, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column};
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::NestedLoopJoinExec;
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use flightx_exchange::internal::conform;
use flightx_exchange::kernel::retained_bytes;
use flightx_planner::optimizer::{may_refuse_a_value, substituted};
use flightx_planner::plan::{Expr, Plan, nullable};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use self::index::Index;
use self::probing::Probing;
use super::feed::{Feed, Rows};
use super::interruptible::nested_loops;
use super::stand_in::{OwnWay, stand_in};
use crate::pool::JOIN_BUDGET;

const INDEX_BYTES_PER_ROW: usize = 64;

/// A key of the build side and one of the probe side, each over its own columns.
type Bound = (Expr, Expr);

/// `operator` is any nested-loop join. One without such a condition is only made interruptible.
pub(crate) fn sorted(operator: Plan) -> Result<Plan> {
    use JoinType::*;
    let join = operator.downcast_ref::<NestedLoopJoinExec>();
    let join =
        join.filter(|join| matches!(join.join_type(), Inner | Right | RightSemi | RightAnti));
    let Some((join, condition)) = join.and_then(|join| Some((join, join.filter()?))) else {
        return nested_loops(operator);
    };
    let [at_most, at_least] = bounds(condition);
    if at_most.is_none() && at_least.is_none() {
        return nested_loops(operator);
    }
    let feeds = [join.left(), join.right()].map(Feed::like);
    let checked = nested_loops(Arc::clone(&operator))?;
    let way = RangeJoin {
        kind: *join.join_type(),
        inputs: [join.left(), join.right()].map(Arc::clone),
        condition: condition.clone(),
        shown: join.projection().as_ref().map(|shown| shown.to_vec()),
        schema: nullable(&operator.schema()),
        at_most,
        at_least,
        unsorted: replace_children_if_necessary(
            checked,
            feeds.iter().map(|feed| Arc::clone(feed) as Plan).collect(),
        )?,
        feeds,
        index: Mutex::default(),
        metrics: ExecutionPlanMetricsSet::new(),
    };
    Ok(stand_in(operator, way))
}

/// A term by which a build key is at most a probe key, and one by which it is at least one.
fn bounds(condition: &JoinFilter) -> [Option<Bound>; 2] {
    let places = condition.column_indices();
    let of_side = |expr: &Expr, side: JoinSide| {
        let columns = collect_columns(expr);
        let is_ordered =
            expr.data_type(condition.schema()).is_ok_and(|it| it.is_primitive() || it.is_string());
        let is_key = is_ordered
            && !columns.is_empty()
            && !is_volatile(expr)
            && columns.iter().all(|it| places[it.index()].side == side);
        let key =
            substituted(expr, |it| Arc::new(Column::new(it.name(), places[it.index()].index))).ok();
        key.filter(|_| is_key)
    };
    let mut found = [None, None];
    // A term that can fail may be guarded by an earlier one.
    for (place, term) in split_conjunction(condition.expression()).into_iter().enumerate() {
        let Some(term) = term.downcast_ref::<BinaryExpr>() else { continue };
        let (small, large) = match term.op() {
            Operator::Lt | Operator::LtEq => (term.left(), term.right()),
            Operator::Gt | Operator::GtEq => (term.right(), term.left()),
            _ => continue,
        };
        let is_guarded = place > 0
            && [small, large].iter().any(|key| may_refuse_a_value(key, condition.schema()));
        if is_guarded
            || small.data_type(condition.schema()).ok() != large.data_type(condition.schema()).ok()
        {
            continue;
        }
        for (bound, (build, probe)) in found.iter_mut().zip([(small, large), (large, small)]) {
            *bound = bound
                .take()
                .or_else(|| of_side(build, JoinSide::Left).zip(of_side(probe, JoinSide::Right)));
        }
    }
    found
}

type SharedIndex = Shared<BoxFuture<'static, Result<Option<Arc<Index>>, Arc<DataFusionError>>>>;

#[derive(Debug)]
struct RangeJoin {
    kind: JoinType,
    inputs: [Plan; 2],
    condition: JoinFilter,
    shown: Option<Vec<usize>>,
    schema: SchemaRef,
    at_most: Option<Bound>,
    at_least: Option<Bound>,
    /// DataFusion's join, over `feeds`.
    unsorted: Plan,
    feeds: [Arc<Feed>; 2],
    index: Mutex<Option<SharedIndex>>,
    metrics: ExecutionPlanMetricsSet,
}

impl OwnWay for RangeJoin {
    fn open(self: Arc<Self>, driver: usize, context: Arc<TaskContext>) -> Result<Rows> {
        let index = match &mut *self.index.lock() {
            Some(index) => index.clone(),
            none => none.insert(self.indexing(&context)?).clone(),
        };
        let probe: Rows = self.inputs[1].execute(driver, Arc::clone(&context))?;
        let joined = async move {
            let Some(index) = index.await.map_err(DataFusionError::Shared)? else {
                self.feeds[1].put(driver, probe);
                return Ok(self.unsorted.execute(driver, context)? as Rows);
            };
            let metrics = BaselineMetrics::new(&self.metrics, driver);
            let batch_rows = context.session_config().batch_size();
            let each = move |rows: RecordBatch| {
                let _timer = metrics.elapsed_compute().timer();
                let (join, index) = (Arc::clone(&self), Arc::clone(&index));
                let probing = Probing::new(join, index, rows, metrics.clone(), batch_rows)?;
                Result::<_>::Ok(stream::try_unfold(Some(probing), Probing::next))
            };
            Result::<_>::Ok(
                probe
                    .map(move |rows| each(rows?))
                    .try_flatten()
                    .try_filter(|rows| std::future::ready(rows.num_rows() > 0))
                    .boxed(),
            )
        };
        Ok(stream::once(joined).try_flatten().boxed())
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let mut all = self.unsorted.metrics()?;
        self.metrics.clone_inner().iter().for_each(|metric| all.push(Arc::clone(metric)));
        Some(all)
    }
}

impl RangeJoin {
    fn indexing(&self, context: &Arc<TaskContext>) -> Result<SharedIndex> {
        let mut rows: Rows = self.inputs[0].execute(0, Arc::clone(context))?;
        let schema = nullable(&self.inputs[0].schema());
        let feed = Arc::clone(&self.feeds[0]);
        let keys = [&self.at_most, &self.at_least]
            .map(|bound| bound.as_ref().map(|(key, _)| Arc::clone(key)));
        let memory = MemoryConsumer::new(JOIN_BUDGET).register(context.memory_pool());
        let indexing = async move {
            let mut batches = Vec::new();
            while let Some(batch) = rows.try_next().await? {
                let fits = memory
                    .try_grow(2 * retained_bytes(&batch) + batch.num_rows() * INDEX_BYTES_PER_ROW)
                    .is_ok();
                batches.push(batch);
                if !fits {
                    feed.put(0, stream::iter(batches).map(Ok).chain(rows).boxed());
                    return Ok(None);
                }
            }
            let batches = batches
                .iter()
                .map(|it| conform(it.columns(), it.num_rows(), &schema))
                .collect::<Result<Vec<_>, _>>()?;
            Ok(Some(Arc::new(Index::new(
                concat_batches(&schema, &batches)?,
                keys.each_ref().map(Option::as_ref),
                memory,
            )?)))
        };
        Ok(indexing.map(|index: Result<_>| index.map_err(Arc::new)).boxed().shared())
    }
}
