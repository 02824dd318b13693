//! Guards DataFusion's rule that answers `count`, `min` and `max` from statistics.
//!
//! Where an aggregate has a FILTER, that rule passes it over, and gives it the answers of the next
//! aggregate below. So a plan that has a FILTER computes its totals.

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::aggregate_statistics::AggregateStatistics;
use datafusion::physical_plan::aggregates::AggregateExec;

use crate::plan::Plan;

#[derive(Debug, Default)]
pub(super) struct TotalsFromStatistics(AggregateStatistics);

impl PhysicalOptimizerRule for TotalsFromStatistics {
    fn optimize(&self, plan: Plan, options: &ConfigOptions) -> Result<Plan> {
        let is_filtered = |it: &AggregateExec| it.filter_expr().iter().any(Option::is_some);
        match plan.exists(|node| Ok(node.downcast_ref().is_some_and(is_filtered)))? {
            true => Ok(plan),
            false => self.0.optimize(plan, options),
        }
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn schema_check(&self) -> bool {
        self.0.schema_check()
    }
}
