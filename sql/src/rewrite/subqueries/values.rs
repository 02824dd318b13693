//! The value of each kind of subquery, from columns that are joined to the outer rows.
//!
//! Every join here is a left join to rows that are unique in its keys, so the outer rows stay as they are.
//! `ALL` and `NOT IN` are the opposites of `ANY`, which is true if a row matches, and else NULL if one
//! might have.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{
    Column, JoinType, Result, ScalarValue, internal_datafusion_err, not_impl_err, plan_err,
};
use datafusion::functions_aggregate::expr_fn::{count, first_value, max, min};
use datafusion::logical_expr::expr::SetQuantifier;
use datafusion::logical_expr::type_coercion::binary::comparison_coercion;
use datafusion::logical_expr::utils::{conjunction, disjunction};
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, binary_expr, lit, not, when,
};

use super::dependent::{Domain, Keyed};
use super::outer::{
    Namer, as_exprs, columns_of, join, null_safe_equalities, references, references_to, subquery_of,
};
use crate::rewrite::sharing::SharedRows;
use flightx_functions::single_row;

pub(super) struct Lookups<'a> {
    /// The outer rows as they were. Each domain is taken from these.
    outer: LogicalPlan,
    /// The same, with all that has been looked up so far.
    joined: LogicalPlan,
    namer: &'a Namer,
    shared: &'a mut SharedRows,
}

/// A subquery's rows for all values of the outer `columns`.
#[derive(Clone)]
struct Evaluated {
    rows: Keyed,
    columns: Vec<Column>,
    /// The subquery's own columns, under names of their own.
    values: Vec<Column>,
}

impl<'a> Lookups<'a> {
    pub fn new(outer: LogicalPlan, namer: &'a Namer, shared: &'a mut SharedRows) -> Result<Self> {
        let outer = shared.steady(outer)?;
        Ok(Self { joined: outer.clone(), outer, namer, shared })
    }

    pub fn into_plan(self) -> LogicalPlan {
        self.joined
    }

    pub fn replace_in(&mut self, expr: Expr) -> Result<Expr> {
        expr.transform_up(|part| self.value_of(part)).data()
    }

    /// Replaces only the subqueries that use no column of `other`.
    pub fn replace_those_without(&mut self, expr: Expr, other: &LogicalPlan) -> Result<Expr> {
        let replace = |part: Expr| {
            let Some(subquery) = subquery_of(&part) else { return Ok(Transformed::no(part)) };
            let uses_other = !references_to(other, &subquery.subquery).is_empty()
                || part.column_refs().iter().any(|column| other.schema().has_column(column));
            if uses_other { Ok(Transformed::no(part)) } else { self.value_of(part) }
        };
        expr.transform_up(replace).data()
    }

    fn value_of(&mut self, expr: Expr) -> Result<Transformed<Expr>> {
        let (value, is_negated) = match &expr {
            Expr::ScalarSubquery(it) if !references(&it.subquery).is_empty() => {
                (self.scalar(&it.subquery)?, false)
            }
            Expr::Exists(it) => (self.exists(&it.subquery.subquery)?, it.negated),
            Expr::InSubquery(it) => {
                (self.any(&it.expr, Operator::Eq, &it.subquery.subquery)?, it.negated)
            }
            Expr::SetComparison(it) => {
                let is_all = it.quantifier == SetQuantifier::All;
                let op = if is_all { it.op.negate().unwrap_or(it.op) } else { it.op };
                (self.any(&it.expr, op, &it.subquery.subquery)?, is_all)
            }
            _ => return Ok(Transformed::no(expr)),
        };
        Ok(Transformed::yes(if is_negated { not(value) } else { value }))
    }

    /// `values` are expressions over the subquery's `rows`.
    fn evaluate(&self, rows: &LogicalPlan, values: Vec<Expr>) -> Result<Evaluated> {
        let (named, values): (Vec<_>, Vec<_>) =
            values.into_iter().map(|it| self.namer.name("value", it)).unzip();
        let rows = LogicalPlanBuilder::from(rows.clone()).project(named)?.build()?;
        let columns = references_to(&self.outer, &rows);
        let rows = match columns.is_empty() {
            true => Keyed { plan: rows, keys: Vec::new() },
            false => Domain::of_values(&self.outer, columns.clone(), self.namer)?.evaluate(rows)?,
        };
        Ok(Evaluated { rows, columns, values })
    }

    fn attach(&mut self, found: &Evaluated, rows: LogicalPlan, more: Vec<Expr>) -> Result<()> {
        let conditions = null_safe_equalities(&found.columns, &found.rows.keys).chain(more);
        self.joined = join(self.joined.clone(), rows, JoinType::Left, conditions)?;
        Ok(())
    }

    /// Joins aggregates of the subquery's rows to the outer ones, and returns their columns.
    fn summarise<const N: usize>(
        &mut self,
        found: &Evaluated,
        aggregates: [Expr; N],
    ) -> Result<[Expr; N]> {
        let named = aggregates.map(|it| self.namer.name("summary", it));
        let rows = LogicalPlanBuilder::from(found.rows.plan.clone());
        let rows =
            rows.aggregate(as_exprs(&found.rows.keys), named.iter().map(|(expr, _)| expr.clone()))?;
        self.attach(found, rows.build()?, Vec::new())?;
        Ok(named.map(|(_, column)| Expr::Column(column)))
    }

    fn scalar(&mut self, rows: &LogicalPlan) -> Result<Expr> {
        let found = self.evaluate(rows, columns_of(rows))?;
        let value = as_exprs(&found.values)
            .next()
            .ok_or_else(|| internal_datafusion_err!("a subquery has no column"))?;
        if rows.max_rows().is_some_and(|most| most <= 1) {
            self.attach(&found, found.rows.plan.clone(), Vec::new())?;
            return Ok(value);
        }
        let [first, rows] =
            self.summarise(&found, [first_value(value, Vec::new()), count(lit(1))])?;
        Ok(single_row(first, rows))
    }

    fn exists(&mut self, rows: &LogicalPlan) -> Result<Expr> {
        let mut rows = rows.clone();
        if references(&rows).is_empty() {
            rows = LogicalPlanBuilder::from(rows).limit(0, Some(1))?.build()?;
        }
        let found = self.evaluate(&rows, vec![lit(true)])?;
        let [rows] = self.summarise(&found, [count(lit(1))])?;
        Ok(rows.gt(lit(0)).is_true())
    }

    fn any(&mut self, left: &Expr, op: Operator, rows: &LogicalPlan) -> Result<Expr> {
        let rows = self.shared.steady(rows.clone())?;
        let lefts = match left {
            Expr::ScalarFunction(tuple) if rows.schema().fields().len() > 1 => tuple.args.clone(),
            one => vec![one.clone()],
        };
        if lefts.len() != rows.schema().fields().len() {
            return plan_err!(
                "IN compares {} values with a subquery of {} columns",
                lefts.len(),
                rows.schema().fields().len()
            );
        }
        // Values that differ may be equal in the type that they are compared in.
        let as_compared = |(left, right): (&Expr, Expr)| match comparison_coercion(
            &left.get_type(self.joined.schema())?,
            &right.get_type(rows.schema())?,
        ) {
            Some(common) => right.cast_to(&common, rows.schema()),
            None => Ok(right),
        };
        let rights =
            lefts.iter().zip(columns_of(&rows)).map(as_compared).collect::<Result<Vec<_>>>()?;
        let evaluate = |lookups: &Self| lookups.evaluate(&rows, rights.clone());
        let found = evaluate(self)?;
        let [left] = &lefts[..] else {
            let matched = self.equals_any(&lefts, &found)?;
            return three_valued(matched, self.might_equal_any(&lefts, &rows, &rights)?);
        };
        let right = Expr::Column(found.values[0].clone());
        let counts = [count(lit(1)), count(right.clone())];
        let (matched, [all, present]) = if op == Operator::Eq {
            (self.equals_any(&lefts, &evaluate(self)?)?, self.summarise(&found, counts)?)
        } else {
            let [all, present] = counts;
            let [all, present, least, greatest] =
                self.summarise(&found, [all, present, min(right.clone()), max(right)])?;
            let holds_for = |bound| binary_expr(left.clone(), op, bound);
            let matched = match op {
                Operator::Lt | Operator::LtEq => holds_for(greatest),
                Operator::Gt | Operator::GtEq => holds_for(least),
                Operator::NotEq => holds_for(least).or(holds_for(greatest)),
                _ => return not_impl_err!("{op} with ANY or ALL is not supported"),
            };
            (matched, [all, present])
        };
        three_valued(
            matched,
            all.clone().gt(present).or(left.clone().is_null().and(all.gt(lit(0)))),
        )
    }

    fn equals_any(&mut self, lefts: &[Expr], found: &Evaluated) -> Result<Expr> {
        let rows = LogicalPlanBuilder::from(found.rows.plan.clone()).distinct()?.build()?;
        let equalities = lefts.iter().cloned().zip(as_exprs(&found.values)).map(|(a, b)| a.eq(b));
        self.attach(found, rows, equalities.collect())?;
        Ok(Expr::Column(found.values[0].clone()).is_not_null())
    }

    /// Whether a row of several columns differs from `lefts` only where one of the two has a NULL. Rows
    /// without any NULL on either side are left out, since comparing all of those would take too long.
    fn might_equal_any(
        &mut self,
        lefts: &[Expr],
        rows: &LogicalPlan,
        rights: &[Expr],
    ) -> Result<Expr> {
        let schema = Arc::clone(self.outer.schema());
        let outward = |left: &Expr| {
            let refer = |part| match part {
                Expr::Column(column) => {
                    let field = Arc::clone(schema.qualified_field_from_column(&column)?.1);
                    Ok(Transformed::yes(Expr::OuterReferenceColumn(field, column)))
                }
                other => Ok(Transformed::no(other)),
            };
            left.clone().transform_up(refer).data()
        };
        let lefts = lefts.iter().map(outward).collect::<Result<Vec<_>>>()?;
        let might_equal =
            lefts.iter().zip(rights).map(|(a, b)| a.clone().eq(b.clone()).is_not_false());
        let mut found = Vec::new();
        for side in [&lefts[..], rights] {
            let has_null = disjunction(side.iter().cloned().map(Expr::is_null));
            let condition =
                conjunction(has_null.into_iter().chain(might_equal.clone())).unwrap_or(lit(false));
            found.push(
                self.exists(&LogicalPlanBuilder::from(rows.clone()).filter(condition)?.build()?)?,
            );
        }
        Ok(disjunction(found).unwrap_or(lit(false)))
    }
}

fn three_valued(is_true: Expr, is_unknown: Expr) -> Result<Expr> {
    when(is_true, lit(true)).when(is_unknown, lit(ScalarValue::Boolean(None))).otherwise(lit(false))
}
