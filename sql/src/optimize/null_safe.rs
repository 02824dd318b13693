//! Keeps `IS NOT DISTINCT FROM` apart from `=` while the optimizer runs.
//!
//! One flag of a join says for all of its keys whether NULL equals NULL. DataFusion's rules move keys
//! into and between joins without looking at it. So while they run, a null-safe comparison stays in the
//! join's filter, and it becomes a key only when they are done.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::logical_expr::utils::{
    can_hash, conjunction, find_valid_equijoin_key_pair, split_conjunction,
};
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, Filter, Join, LogicalPlan, Operator,
};
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

/// The conditions that `choose` takes out of the join's filter.
fn take_conditions<T>(join: &mut Join, choose: impl Fn(&Expr, &Join) -> Option<T>) -> Vec<T> {
    let mut taken = Vec::new();
    let mut others = Vec::new();
    for condition in join.filter.iter().flat_map(split_conjunction) {
        match choose(condition, join) {
            Some(chosen) => taken.push(chosen),
            None => others.push(condition),
        }
    }
    if !taken.is_empty() {
        join.filter = conjunction(others.into_iter().cloned());
    }
    taken
}

fn null_safe(condition: &Expr) -> Option<&BinaryExpr> {
    match condition {
        Expr::BinaryExpr(compared) if compared.op == Operator::IsNotDistinctFrom => Some(compared),
        _ => None,
    }
}

#[derive(Debug)]
pub(super) struct ExtractStrictKeys;

impl OptimizerRule for ExtractStrictKeys {
    fn name(&self) -> &str {
        "extract_strict_keys"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        ExtractEquijoinPredicate.apply_order()
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Join(mut join) = plan else { return Ok(Transformed::no(plan)) };
        let held_back = take_conditions(&mut join, |it, _| null_safe(it).map(|_| it.clone()));
        let mut extracted = ExtractEquijoinPredicate.rewrite(LogicalPlan::Join(join), config)?;
        if let LogicalPlan::Join(join) = &mut extracted.data {
            join.filter = conjunction(join.filter.take().into_iter().chain(held_back));
        }
        Ok(extracted)
    }
}

fn null_safe_keys(condition: &Expr, join: &Join) -> Option<(Expr, Expr)> {
    let BinaryExpr { left, right, .. } = null_safe(condition)?;
    let keys = find_valid_equijoin_key_pair(left, right, join.left.schema(), join.right.schema());
    let can_be_hashed = |key: &Expr| key.get_type(join.left.schema()).is_ok_and(|it| can_hash(&it));
    keys.ok()?
        .filter(|(left, _)| can_be_hashed(left) && !condition.is_volatile() && !join.null_aware)
}

/// The keys that the join had already go on matching no NULL, since one side loses its NULLs.
pub(super) fn add_null_safe_keys(mut join: Join) -> Result<Transformed<LogicalPlan>> {
    let keys = take_conditions(&mut join, null_safe_keys);
    if keys.is_empty() {
        return Ok(Transformed::no(LogicalPlan::Join(join)));
    }
    if join.null_equality == NullEquality::NullEqualsNothing {
        let (lefts, rights): (Vec<_>, Vec<_>) = join.on.iter().cloned().unzip();
        let present = |keys: Vec<Expr>| conjunction(keys.into_iter().map(Expr::is_not_null));
        let filtered = |rows: Arc<LogicalPlan>, keys| match present(keys) {
            Some(condition) => {
                Filter::try_new(condition, rows).map(LogicalPlan::Filter).map(Arc::new)
            }
            None => Ok(rows),
        };
        use JoinType::*;
        match join.join_type {
            Inner | Left | LeftSemi | LeftAnti | LeftMark => {
                join.right = filtered(join.right, rights)?
            }
            Right | RightSemi | RightAnti | RightMark => join.left = filtered(join.left, lefts)?,
            Full => join.filter = conjunction(join.filter.into_iter().chain(present(lefts))),
        }
    }
    join.on.extend(keys);
    join.null_equality = NullEquality::NullEqualsNull;
    Ok(Transformed::yes(LogicalPlan::Join(join)))
}
