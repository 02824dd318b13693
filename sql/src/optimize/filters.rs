//! Keeps a condition above an aggregate or a window where it would mean something else below.
//!
//! DataFusion pushes down any condition that uses no other columns than the keys. But a total has its row
//! even when no input passes, and `random()` would be drawn for each row of a group.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Aggregate, Expr, Filter, LogicalPlan};
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

#[derive(Debug)]
pub(super) struct PushDownSafeFilters;

impl OptimizerRule for PushDownSafeFilters {
    fn name(&self) -> &str {
        "push_down_safe_filters"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        PushDownFilter::new().apply_order()
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let mut conditions = Vec::new();
        let mut rows = &plan;
        while let LogicalPlan::Filter(filter) = rows {
            conditions.extend(split_conjunction(&filter.predicate));
            rows = &filter.input;
        }
        let (staying, others): (Vec<_>, Vec<_>) =
            conditions.into_iter().partition(|condition| must_stay_above(condition, rows));
        if staying.is_empty() {
            return PushDownFilter::new().rewrite(plan, config);
        }
        // The rule comes to the lower filter next.
        let mut split = rows.clone();
        for conditions in [others, staying] {
            if let Some(condition) = conjunction(conditions.into_iter().cloned()) {
                split = LogicalPlan::Filter(Filter::try_new(condition, Arc::new(split))?);
            }
        }
        Ok(Transformed::yes(split))
    }
}

fn must_stay_above(condition: &Expr, rows: &LogicalPlan) -> bool {
    match rows {
        LogicalPlan::Aggregate(aggregate) => {
            condition.is_volatile() || (may_have_total(aggregate) && !condition.any_column_refs())
        }
        LogicalPlan::Window(_) | LogicalPlan::Distinct(_) | LogicalPlan::Unnest(_) => {
            condition.is_volatile()
        }
        _ => false,
    }
}

fn may_have_total(aggregate: &Aggregate) -> bool {
    matches!(aggregate.group_expr[..], [] | [Expr::GroupingSet(_)])
}
