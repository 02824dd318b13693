//! Makes DataFusion's joins of an order. Each applies every condition that it can, and passes on only the
//! columns that are still needed. Their sides and their distribution are chosen later.

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::{JoinSide, JoinType, Result, internal_datafusion_err};
use datafusion::physical_expr::conjunction_opt;
use datafusion::physical_expr::expressions::{Column, case};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter};
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExecBuilder, NestedLoopJoinExec, PartitionMode,
};
use datafusion::physical_plan::projection::ProjectionExec;

use super::graph::{Condition, Set, Tree, is_within, substituted};
use super::model::Model;
use crate::plan::{Expr, Plan};

pub(super) struct Built {
    pub plan: Plan,
    set: Set,
    /// The number that each of its columns has in the graph.
    columns: Vec<usize>,
}

/// `expr` for rows that have these columns.
fn placed(expr: &Expr, columns: &[usize]) -> Result<Expr> {
    let place = |column: &Column| columns.iter().position(|it| *it == column.index());
    if let Some(missing) = collect_columns(expr).iter().find(|column| place(column).is_none()) {
        return Err(internal_datafusion_err!("a new order of joins has lost the column {missing}"));
    }
    substituted(expr, |column| {
        Arc::new(Column::new(column.name(), place(column).unwrap_or_default()))
    })
}

/// AND computes both of its sides. So a condition that may fail, and was written above another, gets only the
/// rows that the other passes.
fn all_of(conditions: Vec<&Condition>) -> Result<Option<Expr>> {
    let first_step = conditions.first().map(|first| first.step);
    let (guarded, open): (Vec<_>, Vec<_>) =
        conditions.into_iter().partition(|it| it.may_fail && Some(it.step) != first_step);
    let Some(open) = conjunction_opt(open.into_iter().map(|it| Arc::clone(&it.expr))) else {
        return Ok(None);
    };
    let only_if =
        |guard: Expr, next: &Condition| case(None, vec![(guard, Arc::clone(&next.expr))], None);
    match guarded.is_empty() {
        true => Ok(Some(open)),
        // The others also stand alone, where a range join can find them.
        false => {
            Ok(conjunction_opt([Arc::clone(&open), guarded.into_iter().try_fold(open, only_if)?]))
        }
    }
}

impl Built {
    pub fn placed(&self, expr: &Expr) -> Result<Expr> {
        placed(expr, &self.columns)
    }

    fn filtered(mut self, conditions: Vec<&Condition>) -> Result<Self> {
        if let Some(condition) = all_of(conditions)? {
            self.plan = Arc::new(FilterExec::try_new(self.placed(&condition)?, self.plan)?);
        }
        Ok(self)
    }

    /// Without any column, it keeps its first, since not every operator counts rows that have none.
    fn narrowed(self, model: &Model) -> Result<Self> {
        let kept = model.kept_columns(self.set);
        let mut columns: Vec<_> =
            self.columns.iter().copied().filter(|column| kept.contains(column)).collect();
        if columns.is_empty() {
            columns.extend(self.columns.first());
        }
        if columns == self.columns {
            return Ok(self);
        }
        let item = |column: &usize| {
            Ok((
                self.placed(&model.graph.column(*column))?,
                model.graph.columns[*column].0.name().clone(),
            ))
        };
        let plan = Arc::new(ProjectionExec::try_new(
            columns.iter().map(item).collect::<Result<Vec<_>>>()?,
            self.plan,
        )?);
        Ok(Self { plan, set: self.set, columns })
    }
}

pub(super) fn build(tree: &Tree, model: &Model) -> Result<Built> {
    match tree {
        Tree::Input(place) => {
            let input = &model.graph.inputs[*place];
            let columns = (input.first_column..).take(input.plan.schema().fields().len()).collect();
            let built = Built { plan: Arc::clone(&input.plan), set: 1 << place, columns };
            let own = model
                .graph
                .conditions
                .iter()
                .filter(|it| it.needs == built.set && input.attachment.is_none());
            let own = own.collect();
            built.filtered(own)
        }
        Tree::Join(left, right) => {
            join(build(left, model)?, build(right, model)?, model)?.narrowed(model)
        }
    }
}

fn join(left: Built, right: Built, model: &Model) -> Result<Built> {
    let graph = &model.graph;
    let set = left.set | right.set;
    let attachment = graph.inputs[right.set.trailing_zeros() as usize]
        .attachment
        .as_ref()
        .filter(|_| right.set.is_power_of_two());
    let is_new = |needs: Set| {
        is_within(needs, set)
            && !is_within(needs, left.set)
            && (attachment.is_some() || !is_within(needs, right.set))
    };
    let conditions = graph.conditions.iter().filter(|condition| is_new(condition.needs));
    if let Some(attachment) = attachment {
        let after = conditions.collect();
        return joined(left, right, attachment.kind, &attachment.keys, attachment.filter.clone())?
            .filtered(after);
    }
    let speakers = model
        .classes
        .iter()
        .filter_map(|class| model.speaker(class, left.set).zip(model.speaker(class, right.set)));
    let mut keys: Vec<_> =
        speakers.map(|(left, right)| (graph.column(left), graph.column(right))).collect();
    let mut others = Vec::new();
    for condition in conditions {
        let fits = |a: &(Expr, Set), b: &(Expr, Set)| {
            is_within(a.1, left.set) && is_within(b.1, right.set)
        };
        match &condition.sides {
            Some([a, b]) if fits(a, b) => keys.push((Arc::clone(&a.0), Arc::clone(&b.0))),
            Some([a, b]) if fits(b, a) => keys.push((Arc::clone(&b.0), Arc::clone(&a.0))),
            _ => others.push(condition),
        }
    }
    joined(left, right, JoinType::Inner, &keys, all_of(others)?)
}

fn joined(
    left: Built,
    right: Built,
    kind: JoinType,
    keys: &[(Expr, Expr)],
    filter: Option<Expr>,
) -> Result<Built> {
    let filter = filter.map(|filter| join_filter(&filter, &left, &right)).transpose()?;
    let keys = keys
        .iter()
        .map(|(a, b)| Ok((left.placed(a)?, right.placed(b)?)))
        .collect::<Result<Vec<_>>>()?;
    let plan: Plan = match (keys.is_empty(), filter) {
        (true, None) => Arc::new(CrossJoinExec::new(left.plan, right.plan)),
        (true, filter) => {
            Arc::new(NestedLoopJoinExec::try_new(left.plan, right.plan, filter, &kind, None)?)
        }
        (false, filter) => {
            let join = HashJoinExecBuilder::new(left.plan, right.plan, keys, kind);
            join.with_filter(filter).with_partition_mode(PartitionMode::Auto).build_exec()?
        }
    };
    let mut columns = left.columns;
    if matches!(kind, JoinType::Inner | JoinType::Left) {
        columns.extend(right.columns);
    }
    Ok(Built { plan, set: left.set | right.set, columns })
}

fn join_filter(filter: &Expr, left: &Built, right: &Built) -> Result<JoinFilter> {
    let read: Vec<_> = collect_columns(filter).iter().map(Column::index).collect();
    let (mut columns, mut places, mut fields) = (Vec::new(), Vec::new(), Vec::new());
    for (side, built) in [(JoinSide::Left, left), (JoinSide::Right, right)] {
        for (index, column) in
            built.columns.iter().enumerate().filter(|(_, column)| read.contains(column))
        {
            columns.push(*column);
            places.push(ColumnIndex { index, side });
            fields.push(built.plan.schema().field(index).clone());
        }
    }
    Ok(JoinFilter::new(placed(filter, &columns)?, places, Arc::new(Schema::new(fields))))
}
