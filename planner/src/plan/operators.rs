//! Which of DataFusion's operators flightx knows how to distribute.
//!
//! The optimizer, the fragmenter and the runtime must agree on this, since each of them leaves
//! whatever lies below an unknown operator alone.

use datafusion::common::JoinType;
use datafusion::physical_plan::Partitioning;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::buffer::BufferExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{
    AsOfJoinExec, CrossJoinExec, HashJoinExec, NestedLoopJoinExec, SortMergeJoinExec,
};
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::materialized_cte::MaterializedCteExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};

use super::Plan;
use super::step::Step;

/// Whether a join's output depends only on each probe row and the whole build side. Such a join is
/// correct in every task that gets the whole build side; others would repeat unmatched build rows.
pub fn follows_probe(kind: JoinType) -> bool {
    use JoinType::*;
    matches!(kind, Inner | Right | RightSemi | RightAnti | RightMark)
}

/// Whether exchanges may be put below `node`. Anything else, such as a recursive query, which runs
/// its input again and again, stays whole on the coordinator.
pub fn is_understood(node: &Plan) -> bool {
    macro_rules! any_of {
        ($($kind:ty),*) => { $(node.is::<$kind>())||* };
    }
    let repartition = node.downcast_ref::<RepartitionExec>().map(RepartitionExec::partitioning);
    matches!(repartition, Some(Partitioning::Hash(..) | Partitioning::RoundRobinBatch(_)))
        || any_of!(Step, ProjectionExec, FilterExec, CooperativeExec, BufferExec, UnnestExec)
        || any_of!(AggregateExec, WindowAggExec, BoundedWindowAggExec, UnionExec, InterleaveExec)
        || any_of!(SortExec, SortPreservingMergeExec, CoalescePartitionsExec, ScalarSubqueryExec)
        || any_of!(HashJoinExec, SortMergeJoinExec, NestedLoopJoinExec, CrossJoinExec, AsOfJoinExec)
        || any_of!(LocalLimitExec, GlobalLimitExec, MaterializedCteExec)
}
