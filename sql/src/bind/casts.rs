//! Tells apart two calls that differ only by a cast, such as `sum(k)` and `sum(k::DOUBLE)`.
//!
//! DataFusion names a call after its arguments, leaves casts out of that name, and refuses two calls of
//! one name. So in a plan whose names clashed, each cast in such a call gets a name of its own.

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::planner::{
    ExprPlanner, PlannerResult, RawAggregateExpr, RawWindowExpr,
};

#[derive(Debug)]
pub(super) struct NamedCasts;

impl ExprPlanner for NamedCasts {
    fn plan_aggregate(
        &self,
        mut call: RawAggregateExpr,
    ) -> Result<PlannerResult<RawAggregateExpr>> {
        let keys = call.order_by.iter_mut().map(|key| &mut key.expr);
        let mut parts = call.args.iter_mut().chain(call.filter.as_deref_mut()).chain(keys);
        parts.try_for_each(name_casts)?;
        Ok(PlannerResult::Original(call))
    }

    fn plan_window(&self, mut call: RawWindowExpr) -> Result<PlannerResult<RawWindowExpr>> {
        let keys = call.order_by.iter_mut().map(|key| &mut key.expr).chain(&mut call.partition_by);
        let mut parts = call.args.iter_mut().chain(call.filter.as_deref_mut()).chain(keys);
        parts.try_for_each(name_casts)?;
        Ok(PlannerResult::Original(call))
    }
}

fn name_casts(expr: &mut Expr) -> Result<()> {
    let name = |part: Expr| {
        // Some functions need their constants bare.
        if !matches!(part, Expr::Cast(_) | Expr::TryCast(_)) || !part.any_column_refs() {
            return Ok(Transformed::no(part));
        }
        let name = part.to_string();
        Ok(Transformed::yes(part.alias(name)))
    };
    *expr = std::mem::take(expr).transform_up(name)?.data;
    Ok(())
}
