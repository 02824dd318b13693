//! Finds the ORDER BY that holds for a query's result, and turns its keys into columns.
//!
//! Rows that carry their keys can be moved about in any order, and be sorted where they end up.

use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::common::Result;
use datafusion::logical_expr::{
    Distinct, DistinctOn, Expr, Filter, Limit, LogicalPlan, LogicalPlanBuilder, MaterializedCte,
    MaterializedCtePlan, Projection, SortExpr, SubqueryAlias, ident,
};

/// Whether the rows of `plan` may have an order that its reader relies on.
pub fn is_ordered(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Sort(_) => true,
        LogicalPlan::Distinct(Distinct::On(on)) => on.sort_expr.is_some(),
        LogicalPlan::Distinct(_) | LogicalPlan::Aggregate(_) => false,
        LogicalPlan::MaterializedCte(MaterializedCtePlan::Cte(cte)) => {
            is_ordered(&cte.continuation)
        }
        other => matches!(other.inputs()[..], [input] if is_ordered(input)),
    }
}

/// A query without its ORDER BY.
pub struct OrderKeys {
    /// The query's columns, and then one for each key.
    pub rows: LogicalPlan,
    pub options: Vec<SortOptions>,
    /// Whether a LIMIT or the like still has the rows sorted on their way.
    pub is_still_sorted: bool,
}

impl OrderKeys {
    /// `None` if `plan` has no order, or one that cannot be told. Each key is named `prefix` and a number.
    pub fn of(plan: &LogicalPlan, prefix: &str) -> Result<Option<Self>> {
        let input = match plan {
            LogicalPlan::Sort(sort) => {
                let rows = with_keys(&sort.input, &sort.expr, prefix)?;
                let keys = Self::new(rows, &sort.expr);
                let Some(fetch) = sort.fetch else { return Ok(Some(keys)) };
                return keys.sorted_and(prefix, |rows| rows.limit(0, Some(fetch))).map(Some);
            }
            LogicalPlan::Distinct(Distinct::On(on)) => return Self::of_distinct_on(on, prefix),
            LogicalPlan::MaterializedCte(MaterializedCtePlan::Cte(cte)) => &cte.continuation,
            LogicalPlan::Projection(Projection { input, .. })
            | LogicalPlan::SubqueryAlias(SubqueryAlias { input, .. })
            | LogicalPlan::Filter(Filter { input, .. })
            | LogicalPlan::Limit(Limit { input, .. }) => input,
            _ => return Ok(None),
        };
        Self::of(input, prefix)?.map(|keys| keys.below(plan, prefix)).transpose()
    }

    fn new(rows: LogicalPlan, keys: &[SortExpr]) -> Self {
        let options = keys.iter().map(|key| SortOptions::new(!key.asc, key.nulls_first)).collect();
        Self { rows, options, is_still_sorted: false }
    }

    fn of_distinct_on(on: &DistinctOn, prefix: &str) -> Result<Option<Self>> {
        let Some(keys) = &on.sort_expr else { return Ok(None) };
        let shown = on.select_expr.iter().cloned().chain(named(keys, prefix)).collect();
        let on =
            DistinctOn::try_new(on.on_expr.clone(), shown, Some(keys.clone()), on.input.clone());
        let rows = LogicalPlan::Distinct(Distinct::On(on?));
        Ok(Some(Self { is_still_sorted: true, ..Self::new(rows, keys) }))
    }

    /// Puts a node like `parent` over these rows.
    fn below(self, parent: &LogicalPlan, prefix: &str) -> Result<Self> {
        let input = Arc::new(self.rows.clone());
        let rows = match parent {
            LogicalPlan::Limit(Limit { skip, fetch, .. }) => {
                let (skip, fetch) = (skip.as_deref().cloned(), fetch.as_deref().cloned());
                return self.sorted_and(prefix, |rows| rows.limit_by_expr(skip, fetch));
            }
            LogicalPlan::Projection(projection) => {
                let keys =
                    columns(&input).split_off(input.schema().fields().len() - self.options.len());
                let shown = projection.expr.iter().cloned().chain(keys).collect();
                LogicalPlan::Projection(Projection::try_new(shown, input)?)
            }
            LogicalPlan::MaterializedCte(MaterializedCtePlan::Cte(cte)) => {
                let cte = MaterializedCte::try_new(cte.id, &cte.name, cte.cte.clone(), input)?;
                LogicalPlan::MaterializedCte(MaterializedCtePlan::Cte(cte))
            }
            other => other.with_new_exprs(other.expressions(), vec![self.rows.clone()])?,
        };
        Ok(Self { rows, ..self })
    }

    fn sorted_and(
        self,
        prefix: &str,
        limit: impl FnOnce(LogicalPlanBuilder) -> Result<LogicalPlanBuilder>,
    ) -> Result<Self> {
        let keys = self.options.iter().enumerate().map(|(place, options)| {
            ident(format!("{prefix}{place}")).sort(!options.descending, options.nulls_first)
        });
        let rows = limit(LogicalPlanBuilder::from(self.rows.clone()).sort(keys)?)?.build()?;
        Ok(Self { rows, is_still_sorted: true, ..self })
    }

    /// Moves the query's last column behind the keys.
    pub fn keep_last_column_last(mut self) -> Result<Self> {
        let mut all = columns(&self.rows);
        let last = all.remove(all.len() - self.options.len() - 1);
        all.push(last);
        self.rows = LogicalPlan::Projection(Projection::try_new(all, Arc::new(self.rows))?);
        Ok(self)
    }
}

pub(crate) fn columns(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().iter().map(Expr::from).collect()
}

fn named(keys: &[SortExpr], prefix: &str) -> impl Iterator<Item = Expr> {
    keys.iter()
        .enumerate()
        .map(move |(place, key)| key.expr.clone().unalias().alias(format!("{prefix}{place}")))
}

fn with_keys(input: &Arc<LogicalPlan>, keys: &[SortExpr], prefix: &str) -> Result<LogicalPlan> {
    let shown = columns(input).into_iter().chain(named(keys, prefix)).collect();
    Projection::try_new(shown, Arc::clone(input)).map(LogicalPlan::Projection)
}
