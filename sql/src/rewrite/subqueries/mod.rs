//! Turns subqueries into joins, by the one method of Neumann and Kemper, "Unnesting Arbitrary Queries".
//!
//! A correlated subquery is computed once for each distinct value of the outer columns that it uses, all
//! in one plan (`dependent`). That is joined back to the outer rows, and the subquery's expression is
//! replaced by columns of the join (`values`). LATERAL is the same without an expression.
//!
//! Inner subqueries go first, so by the time that one is reached, its references to outer queries all lie
//! in its own nodes. DataFusion has cheaper plans for a few shapes, which `usual` leaves to it.

mod dependent;
mod outer;
mod usual;
mod values;

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, JoinType, NullEquality, Result, not_impl_err};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Filter, Join, LogicalPlan, LogicalPlanBuilder, Projection};

use self::dependent::Domain;
use self::outer::{Namer, columns_of, join, null_safe_equalities, references_to, subquery_of};
use self::values::Lookups;
use super::sharing::SharedRows;

#[derive(Default)]
pub(super) struct Unnester {
    namer: Namer,
}

impl Unnester {
    /// Everything below `node`, in its inputs and in its subqueries, must have been through here.
    pub fn unnest(&self, node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
        let mut shared = SharedRows::default();
        let unnested = match node {
            LogicalPlan::Subquery(mut subquery) => {
                subquery.outer_ref_columns = subquery.subquery.all_out_ref_exprs();
                return Ok(Transformed::yes(LogicalPlan::Subquery(subquery)));
            }
            LogicalPlan::Join(join) if is_lateral(&join) => self.lateral(join, &mut shared)?,
            node if !needs_lookups(&node)? => return Ok(Transformed::no(node)),
            LogicalPlan::Join(join) => self.in_join(join, &mut shared)?,
            LogicalPlan::Filter(filter) => self.in_filter(filter, &mut shared)?,
            node => self.in_expressions(node, &mut shared)?,
        };
        shared.define_for(unnested).map(Transformed::yes)
    }

    /// The other conditions go first, since they may be what joins the tables below.
    fn in_filter(&self, filter: Filter, shared: &mut SharedRows) -> Result<LogicalPlan> {
        let mut early = Vec::new();
        let mut late = Vec::new();
        for condition in split_conjunction(&filter.predicate) {
            let is_early = !usual::needs_lookups_as_condition(condition, &filter.input)?;
            if is_early { &mut early } else { &mut late }.push(condition.clone());
        }
        let mut rows = Arc::unwrap_or_clone(filter.input);
        let columns = columns_of(&rows);
        if let Some(early) = conjunction(early) {
            rows = LogicalPlan::Filter(Filter::try_new(early, Arc::new(rows))?);
        }
        let mut lookups = Lookups::new(rows, &self.namer, shared)?;
        let late = late.into_iter().map(|it| lookups.replace_in(it)).collect::<Result<Vec<_>>>()?;
        let mut rows = LogicalPlanBuilder::from(lookups.into_plan());
        if let Some(late) = conjunction(late) {
            rows = rows.filter(late)?;
        }
        rows.project(columns)?.build()
    }

    fn in_expressions(&self, node: LogicalPlan, shared: &mut SharedRows) -> Result<LogicalPlan> {
        let [input] = node.inputs()[..] else {
            return not_impl_err!(
                "a subquery such as this is not supported in VALUES or an ASOF JOIN"
            );
        };
        let input = match (&node, input) {
            (LogicalPlan::Sort(_), LogicalPlan::Projection(below)) => {
                with_columns_for(&node, below)?
            }
            _ => input.clone(),
        };
        let mut lookups = Lookups::new(input, &self.namer, shared)?;
        let mut exprs = Vec::new();
        for expr in node.expressions() {
            let name = NamePreserver::new_for_projection().save(&expr);
            let replaced = lookups.replace_in(expr)?;
            exprs.push(if matches!(node, LogicalPlan::Sort(_)) {
                replaced
            } else {
                name.restore(replaced)
            });
        }
        let rows = node.with_new_exprs(exprs, vec![lookups.into_plan()])?;
        match node {
            LogicalPlan::Sort(_) | LogicalPlan::Window(_) => {
                LogicalPlanBuilder::from(rows).project(columns_of(&node))?.build()
            }
            _ => Ok(rows),
        }
    }

    /// An outer join looks each subquery up beside the side that it depends on.
    fn in_join(&self, mut own: Join, shared: &mut SharedRows) -> Result<LogicalPlan> {
        let columns: Vec<_> = own.schema.columns().into_iter().map(Expr::Column).collect();
        let Some(condition) = own.filter.take() else { return Ok(LogicalPlan::Join(own)) };
        if own.join_type == JoinType::Inner {
            return self
                .in_filter(Filter::try_new(condition, Arc::new(LogicalPlan::Join(own)))?, shared);
        }
        let mut left = Lookups::new(LogicalPlan::clone(&own.left), &self.namer, shared)?;
        let mut condition = left.replace_those_without(condition, &own.right)?;
        let left = left.into_plan();
        let mut right = Lookups::new(LogicalPlan::clone(&own.right), &self.namer, shared)?;
        condition = right.replace_those_without(condition, &left)?;
        if usual::needs_lookups(&condition, None)? {
            return not_impl_err!(
                "a subquery in the ON of an outer join is not supported if it uses both sides"
            );
        }
        let joined = join(left, right.into_plan(), own.join_type, [condition])?;
        LogicalPlanBuilder::from(joined).project(columns)?.build()
    }

    fn lateral(&self, own: Join, shared: &mut SharedRows) -> Result<LogicalPlan> {
        let columns = own.schema.columns().into_iter().map(Expr::Column);
        let right = Arc::unwrap_or_clone(own.right);
        let mut left = Arc::unwrap_or_clone(own.left);
        let joined = if own.join_type == JoinType::Inner && dependent::goes_row_by_row(&right) {
            // Each left row can be its own value of the domain, and nothing has to be joined back.
            let outer = left.schema().columns();
            let keyed = Domain::of_every_row(left, &self.namer).evaluate(right.clone())?;
            let own_name = |(key, column): (Column, Column)| {
                Expr::Column(key).alias_qualified(column.relation, column.name)
            };
            let both = keyed.keys.into_iter().zip(outer).map(own_name).chain(columns_of(&right));
            let rows = LogicalPlanBuilder::from(keyed.plan).project(both)?.build()?;
            match own.filter {
                Some(condition) => LogicalPlan::Filter(Filter::try_new(condition, Arc::new(rows))?),
                None => rows,
            }
        } else {
            left = shared.steady(left)?;
            let outer = references_to(&left, &right);
            let keyed = Domain::of_values(&left, outer.clone(), &self.namer)?.evaluate(right)?;
            let conditions = null_safe_equalities(&outer, &keyed.keys).chain(own.filter);
            join(left, keyed.plan, own.join_type, conditions)?
        };
        LogicalPlanBuilder::from(self.unnest(joined)?.data).project(columns)?.build()
    }
}

/// The sides of a set operation are not in each other's scope, whatever their tables are called.
fn is_lateral(join: &Join) -> bool {
    join.null_equality == NullEquality::NullEqualsNothing
        && !references_to(&join.left, &join.right).is_empty()
}

fn needs_lookups(node: &LogicalPlan) -> Result<bool> {
    let mut needs = false;
    node.apply_expressions(|expr| {
        needs |= match node {
            LogicalPlan::Filter(filter) => {
                let mut conditions = split_conjunction(expr).into_iter();
                conditions.try_fold(false, |any, it| {
                    Ok(any || usual::needs_lookups_as_condition(it, &filter.input)?) as Result<_>
                })?
            }
            LogicalPlan::Projection(projection) => {
                usual::needs_lookups(expr, Some(&projection.input))?
            }
            _ => usual::needs_lookups(expr, None)?,
        };
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(needs)
}

/// A subquery in ORDER BY may use columns that the select list `below` leaves out.
fn with_columns_for(sort: &LogicalPlan, below: &Projection) -> Result<LogicalPlan> {
    let mut exprs = below.expr.clone();
    let mut present = below.schema.columns();
    sort.apply_expressions(|key| {
        key.apply(|part| {
            for column in
                subquery_of(part).iter().flat_map(|it| references_to(&below.input, &it.subquery))
            {
                if !present.contains(&column) {
                    exprs.push(Expr::Column(column.clone()));
                    present.push(column);
                }
            }
            Ok(TreeNodeRecursion::Continue)
        })
    })?;
    Projection::try_new(exprs, Arc::clone(&below.input)).map(LogicalPlan::Projection)
}
