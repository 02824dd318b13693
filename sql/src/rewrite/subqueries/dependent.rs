//! Computes a correlated plan for all values of its outer columns at once.
//!
//! Those values are the *domain*. A part of the plan that uses none of them is joined to the whole
//! domain. Every operator above then carries the domain's columns along as *keys*, reads them in the
//! place of the outer references, and does its work for each value of them apart: an aggregate groups by
//! them, a window or a LIMIT partitions by them, and a join matches them.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Column, JoinType, NullEquality, Result, not_impl_err};
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::builder::unnest_with_options;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    Aggregate, Distinct, DistinctOn, Expr, ExprFunctionExt, FetchType, Filter, Join, Limit,
    LogicalPlan, LogicalPlanBuilder, MaterializedCtePlan, Projection, SkipType, SortExpr,
    SubqueryAlias, Union, Window, lit,
};

use super::outer::{Namer, as_exprs, columns_of, join, null_safe_equalities, references};

pub(super) struct Domain<'a> {
    rows: LogicalPlan,
    /// The columns of `rows` that the correlated plan refers to.
    columns: Vec<Column>,
    namer: &'a Namer,
}

/// A plan with the columns of the one that it was made from, and `keys`, one for each of the domain's.
#[derive(Clone)]
pub(super) struct Keyed {
    pub plan: LogicalPlan,
    pub keys: Vec<Column>,
}

impl Keyed {
    /// Keeps only `columns` and the keys.
    fn project(self, columns: impl IntoIterator<Item = Expr>) -> Result<Self> {
        let all = columns.into_iter().chain(as_exprs(&self.keys)).collect();
        let plan = LogicalPlan::Projection(Projection::try_new(all, Arc::new(self.plan))?);
        Ok(Self { plan, keys: self.keys })
    }

    fn map(self, change: impl FnOnce(Arc<LogicalPlan>) -> Result<LogicalPlan>) -> Result<Self> {
        Ok(Self { plan: change(Arc::new(self.plan))?, keys: self.keys })
    }
}

/// Whether `plan` would be right also for a domain in which values repeat.
pub(super) fn goes_row_by_row(plan: &LogicalPlan) -> bool {
    use LogicalPlan::{Filter, Projection, Subquery, SubqueryAlias, Unnest};
    match plan {
        Projection(_) | Filter(_) | Unnest(_) | SubqueryAlias(_) | Subquery(_) => {
            plan.inputs().into_iter().all(goes_row_by_row)
        }
        _ => references(plan).is_empty(),
    }
}

impl<'a> Domain<'a> {
    pub fn of_values(outer: &LogicalPlan, columns: Vec<Column>, namer: &'a Namer) -> Result<Self> {
        let rows = LogicalPlanBuilder::from(outer.clone()).project(as_exprs(&columns))?;
        Ok(Self { rows: rows.distinct()?.build()?, columns, namer })
    }

    /// Only for a plan that [`goes_row_by_row`].
    pub fn of_every_row(outer: LogicalPlan, namer: &'a Namer) -> Self {
        Self { columns: outer.schema().columns(), rows: outer, namer }
    }

    /// The domain under names that no other copy of it has.
    fn copy(&self) -> Result<Keyed> {
        let (named, keys): (Vec<_>, Vec<_>) =
            as_exprs(&self.columns).map(|it| self.namer.name("key", it)).unzip();
        Ok(Keyed {
            plan: LogicalPlanBuilder::from(self.rows.clone()).project(named)?.build()?,
            keys,
        })
    }

    fn is_used_by(&self, plan: &LogicalPlan) -> bool {
        references(plan).iter().any(|column| self.columns.contains(column))
    }

    /// `expr`, reading `keys` in the place of the outer columns.
    fn read(&self, expr: Expr, keys: &[Column]) -> Result<Expr> {
        let replace = |part: Expr| {
            let Expr::OuterReferenceColumn(_, column) = &part else {
                return Ok(Transformed::no(part));
            };
            Ok(match self.columns.iter().position(|own| own == column) {
                Some(place) => Transformed::yes(Expr::Column(keys[place].clone())),
                None => Transformed::no(part),
            })
        };
        expr.transform_up(replace).data()
    }

    /// As `read`, for expressions whose names the nodes above rely on.
    fn read_named(&self, exprs: Vec<Expr>, keys: &[Column]) -> Result<Vec<Expr>> {
        let read = |expr| {
            Ok(NamePreserver::new_for_projection().save(&expr).restore(self.read(expr, keys)?))
        };
        exprs.into_iter().map(read).collect()
    }

    fn input(&self, input: Arc<LogicalPlan>) -> Result<Keyed> {
        self.evaluate(Arc::unwrap_or_clone(input))
    }

    pub fn evaluate(&self, plan: LogicalPlan) -> Result<Keyed> {
        if !self.is_used_by(&plan) {
            let Keyed { plan: domain, keys } = self.copy()?;
            return Ok(match &plan {
                LogicalPlan::EmptyRelation(none)
                    if none.produce_one_row && none.schema.fields().is_empty() =>
                {
                    Keyed { plan: domain, keys }
                }
                _ => Keyed { plan: join(plan, domain, JoinType::Inner, [])?, keys },
            });
        }
        match plan {
            LogicalPlan::Subquery(marked) => self.input(marked.subquery),
            // Only a LIMIT can tell the order of a subquery's rows.
            LogicalPlan::Sort(sort) => self.input(sort.input),
            LogicalPlan::Projection(projection) => {
                let rows = self.input(projection.input)?;
                let items = self.read_named(projection.expr, &rows.keys)?;
                rows.project(items)
            }
            LogicalPlan::Filter(filter) => {
                let rows = self.input(filter.input)?;
                let condition = self.read(filter.predicate, &rows.keys)?;
                rows.map(|rows| Filter::try_new(condition, rows).map(LogicalPlan::Filter))
            }
            LogicalPlan::SubqueryAlias(named) => {
                let mut rows = self.input(named.input)?;
                rows.keys.iter_mut().for_each(|key| key.relation = Some(named.alias.clone()));
                rows.map(|rows| {
                    SubqueryAlias::try_new(rows, named.alias).map(LogicalPlan::SubqueryAlias)
                })
            }
            LogicalPlan::Distinct(Distinct::All(input)) => {
                self.input(input)?.map(|rows| Ok(LogicalPlan::Distinct(Distinct::All(rows))))
            }
            LogicalPlan::Distinct(Distinct::On(distinct)) => self.distinct_on(distinct),
            LogicalPlan::Unnest(unnest) => {
                let rows = self.input(unnest.input)?;
                rows.map(|rows| {
                    unnest_with_options(
                        Arc::unwrap_or_clone(rows),
                        unnest.exec_columns,
                        unnest.options,
                    )
                })
            }
            LogicalPlan::MaterializedCte(MaterializedCtePlan::Cte(cte)) => {
                let rows = self.input(Arc::clone(&cte.continuation))?;
                rows.map(|rows| {
                    Ok(LogicalPlan::MaterializedCte(MaterializedCtePlan::Cte(
                        cte.with_new_inputs(Arc::clone(&cte.cte), rows),
                    )))
                })
            }
            LogicalPlan::Values(values) => {
                let names: Vec<_> =
                    values.schema.fields().iter().map(|field| field.name()).collect();
                let row = |row: Vec<Expr>| {
                    let items = row.into_iter().zip(&names).map(|(value, name)| value.alias(*name));
                    LogicalPlanBuilder::empty(true).project(items)?.build().map(Arc::new)
                };
                self.union(values.values.into_iter().map(row).collect::<Result<_>>()?)
            }
            LogicalPlan::Union(union) => self.union(union.inputs),
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate),
            LogicalPlan::Window(window) => self.window(window),
            LogicalPlan::Limit(limit) => self.limit(limit),
            LogicalPlan::Join(own) => self.join(own),
            _ => not_impl_err!(
                "a recursive CTE or an ASOF JOIN that uses an outer query's columns is not supported"
            ),
        }
    }

    fn union(&self, inputs: Vec<Arc<LogicalPlan>>) -> Result<Keyed> {
        let mut branches = Vec::new();
        for input in inputs {
            let columns = columns_of(&input);
            branches.push(Arc::new(self.input(input)?.project(columns)?.plan));
        }
        let plan = match &branches[..] {
            [only] => LogicalPlan::clone(only),
            _ => LogicalPlan::Union(Union::try_new_with_loose_types(branches)?),
        };
        let mut columns = plan.schema().columns();
        Ok(Keyed { keys: columns.split_off(columns.len() - self.columns.len()), plan })
    }

    /// Without GROUP BY there is a row even for a value of the domain that has no input.
    fn aggregate(&self, aggregate: Aggregate) -> Result<Keyed> {
        let is_of_outer_query = |call: &Expr| match call.clone().unalias() {
            Expr::AggregateFunction(it) => {
                it.params.args.iter().any(Expr::contains_outer)
                    && it.params.args.iter().all(|arg| arg.column_refs().is_empty())
            }
            _ => false,
        };
        if aggregate.aggr_expr.iter().any(is_of_outer_query) {
            return not_impl_err!(
                "an aggregate of only an outer query's columns is not supported in a subquery"
            );
        }
        if aggregate.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_))) {
            return not_impl_err!(
                "ROLLUP, CUBE and GROUPING SETS are not supported in a correlated subquery"
            );
        }
        let rows = self.input(aggregate.input)?;
        let has_groups = !aggregate.group_expr.is_empty();
        let mut groups = self.read_named(aggregate.group_expr, &rows.keys)?;
        groups.extend(as_exprs(&rows.keys));
        let calls = self.read_named(aggregate.aggr_expr.clone(), &rows.keys)?;
        let grouped =
            rows.map(|rows| Aggregate::try_new(rows, groups, calls).map(LogicalPlan::Aggregate))?;
        if has_groups {
            return Ok(grouped);
        }
        let mut values = Vec::new();
        for (call, (table, field)) in aggregate.aggr_expr.into_iter().zip(aggregate.schema.iter()) {
            let mut value = Expr::Column(Column::new(table.cloned(), field.name()));
            if let Expr::AggregateFunction(call) = call.unalias_nested().data
                && let Ok(if_empty) = call.func.default_value(field.data_type())
                && !if_empty.is_null()
            {
                value = coalesce(vec![value, lit(if_empty)])
                    .alias_qualified(table.cloned(), field.name());
            }
            values.push(value);
        }
        let Keyed { plan: domain, keys } = self.copy()?;
        let plan =
            join(domain, grouped.plan, JoinType::Left, null_safe_equalities(&keys, &grouped.keys))?;
        Keyed { plan, keys }.project(values)
    }

    fn window(&self, window: Window) -> Result<Keyed> {
        let rows = self.input(window.input)?;
        let partition = |mut part: Expr| {
            if let Expr::WindowFunction(function) = &mut part {
                function.params.partition_by.extend(as_exprs(&rows.keys));
            }
            Ok(Transformed::yes(part))
        };
        let mut functions = Vec::new();
        for function in window.window_expr {
            let name = NamePreserver::new_for_projection().save(&function);
            functions.push(
                name.restore(self.read(function, &rows.keys)?.transform_up(partition).data()?),
            );
        }
        rows.map(|rows| Window::try_new(functions, rows).map(LogicalPlan::Window))
    }

    fn limit(&self, limit: Limit) -> Result<Keyed> {
        let (SkipType::Literal(skip), FetchType::Literal(fetch)) =
            (limit.get_skip_type()?, limit.get_fetch_type()?)
        else {
            return not_impl_err!(
                "a LIMIT that is not a plain number is not supported in a correlated subquery"
            );
        };
        let (rows, order) = match Arc::unwrap_or_clone(limit.input) {
            // This drops the keys of a sort that the select list does not have.
            LogicalPlan::Projection(mut projection) => {
                projection.input =
                    Arc::new(LogicalPlan::Limit(Limit { input: projection.input, ..limit }));
                return self.evaluate(LogicalPlan::Projection(projection));
            }
            LogicalPlan::Sort(sort) => (Arc::unwrap_or_clone(sort.input), sort.expr),
            other => (other, Vec::new()),
        };
        let columns = columns_of(&rows);
        self.some_rows(self.evaluate(rows)?, Vec::new(), order, skip, fetch)?.project(columns)
    }

    fn distinct_on(&self, distinct: DistinctOn) -> Result<Keyed> {
        let order = distinct.sort_expr.unwrap_or_default();
        let rows =
            self.some_rows(self.input(distinct.input)?, distinct.on_expr, order, 0, Some(1))?;
        let items = self.read_named(distinct.select_expr, &rows.keys)?;
        rows.project(items)
    }

    /// Numbers the rows of each value of the domain and of `groups`, and keeps a range of them.
    fn some_rows(
        &self,
        rows: Keyed,
        groups: Vec<Expr>,
        order: Vec<SortExpr>,
        skip: usize,
        fetch: Option<usize>,
    ) -> Result<Keyed> {
        let groups = groups.into_iter().chain(as_exprs(&rows.keys)).collect();
        let mut number = row_number().partition_by(groups);
        if !order.is_empty() {
            number = number.order_by(order);
        }
        let (number, column) = self.namer.name("row", self.read(number.build()?, &rows.keys)?);
        let last = fetch.map_or(u64::MAX, |fetch| (skip as u64).saturating_add(fetch as u64));
        let is_kept = Expr::Column(column.clone())
            .gt(lit(skip as u64))
            .and(Expr::Column(column).lt_eq(lit(last)));
        rows.map(|rows| LogicalPlanBuilder::from(rows).window([number])?.filter(is_kept)?.build())
    }

    /// A side whose unmatched rows are kept needs the keys. So does one that is correlated itself.
    fn join(&self, mut own: Join) -> Result<Keyed> {
        use JoinType::*;
        let columns: Vec<_> = own.schema.columns().into_iter().map(Expr::Column).collect();
        let keeps_right = matches!(own.join_type, Right | RightSemi | RightAnti | RightMark);
        let needs_right = keeps_right || own.join_type == Full || self.is_used_by(&own.right);
        let needs_left =
            !(keeps_right || (own.join_type == Inner && needs_right)) || self.is_used_by(&own.left);
        let mut keys_of_sides = Vec::new();
        for (side, needs_keys) in [(&mut own.left, needs_left), (&mut own.right, needs_right)] {
            if needs_keys {
                let rows = self.input(Arc::clone(side))?;
                *side = Arc::new(rows.plan);
                keys_of_sides.push(rows.keys);
            }
        }
        let keys = keys_of_sides[if keeps_right { keys_of_sides.len() - 1 } else { 0 }].clone();
        let mut conditions = Vec::from_iter(own.filter.map(|it| self.read(it, &keys)).transpose()?);
        if let [left, right] = &keys_of_sides[..] {
            match own.null_equality {
                NullEquality::NullEqualsNull => own.on.extend(as_exprs(left).zip(as_exprs(right))),
                NullEquality::NullEqualsNothing => {
                    conditions.extend(null_safe_equalities(left, right))
                }
            }
        }
        let joined = Join::try_new(
            own.left,
            own.right,
            own.on,
            conjunction(conditions),
            own.join_type,
            own.join_constraint,
            own.null_equality,
            own.null_aware,
        )?;
        let plan = LogicalPlan::Join(joined);
        let (Full, [left, right]) = (own.join_type, &keys_of_sides[..]) else {
            return Keyed { plan, keys }.project(columns);
        };
        let either = as_exprs(left)
            .zip(as_exprs(right))
            .map(|(a, b)| self.namer.name("key", coalesce(vec![a, b])));
        let (named, keys): (Vec<_>, Vec<_>) = either.unzip();
        let plan =
            LogicalPlanBuilder::from(plan).project(columns.into_iter().chain(named))?.build()?;
        Ok(Keyed { plan, keys })
    }
}
