//! Corrections to the logical plan that DataFusion's SQL planner makes, before it is optimised.
//!
//! Each file mends one construct for which that plan would give wrong rows.

mod multisets;

use datafusion::common::Result;
use datafusion::logical_expr::LogicalPlan;

pub(crate) fn correct(plan: LogicalPlan) -> Result<LogicalPlan> {
    multisets::count_copies(plan)
}
