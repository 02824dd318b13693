//! A tree of joins, taken apart into its inputs and the conditions between them.
//!
//! The columns of all inputs are numbered in one row, and every expression here is over those numbers. An
//! inner join leaves only conditions. The other side of an outer, semi or anti join becomes one input that
//! is *attached*: it can only be added, as a whole, to a join that has all that its condition reads.

use std::sync::Arc;

use datafusion::arrow::datatypes::{FieldRef, Schema};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{JoinSide, JoinType, NullEquality, Result, internal_err};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{HigherOrderFunctionExpr, split_conjunction};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::projection::ProjectionExec;

use crate::optimizer::failures::may_refuse_a_value;
use crate::plan::{Expr, Plan};

/// Each projection can double the expressions that stand for its columns.
const MOST_PARTS: usize = 64;

/// Some of the inputs, one bit for each.
pub(super) type Set = u128;

pub(super) fn members(set: Set) -> impl Iterator<Item = usize> {
    let lowest_dropped = std::iter::successors(Some(set), |rest| Some(rest & rest.wrapping_sub(1)));
    lowest_dropped.take_while(|rest| *rest != 0).map(|rest| rest.trailing_zeros() as usize)
}

pub(super) fn is_within(part: Set, whole: Set) -> bool {
    part & !whole == 0
}

/// An order of the joins.
#[derive(Clone, Debug)]
pub(super) enum Tree {
    Input(usize),
    /// An attached input is always on the right.
    Join(Box<Tree>, Box<Tree>),
}

pub(super) struct Input {
    pub plan: Plan,
    pub first_column: usize,
    pub attachment: Option<Attachment>,
}

pub(super) struct Attachment {
    /// With this input on the right.
    pub kind: JoinType,
    pub needs: Set,
    pub keys: Vec<(Expr, Expr)>,
    pub filter: Option<Expr>,
    /// The join as it was written, and its side that is kept.
    pub written: (Plan, Plan),
}

pub(super) struct Condition {
    pub expr: Expr,
    /// It may be applied once these have been joined.
    pub needs: Set,
    /// For an equality that a hash join can do: each side, with what must have been joined to compute it.
    pub sides: Option<[(Expr, Set); 2]>,
    /// Rises with each join or filter of the written plan.
    pub step: usize,
    pub may_fail: bool,
}

#[derive(Default)]
pub(super) struct Graph {
    pub inputs: Vec<Input>,
    /// By column, its field and its input.
    pub columns: Vec<(FieldRef, usize)>,
    pub conditions: Vec<Condition>,
}

/// What a part of the written plan yields.
pub(super) struct Part {
    pub outputs: Vec<Expr>,
    pub set: Set,
    pub tree: Tree,
}

/// One join, whichever operator does it.
struct Join<'a> {
    kind: JoinType,
    keys: &'a [(Expr, Expr)],
    filter: Option<&'a JoinFilter>,
    projection: Option<&'a [usize]>,
}

impl Join<'_> {
    fn kept_side(&self) -> usize {
        usize::from(matches!(
            self.kind,
            JoinType::Right | JoinType::RightSemi | JoinType::RightAnti
        ))
    }
}

fn must_stay(expr: &Expr) -> bool {
    is_volatile(expr) || has_lambda(expr)
}

/// Its variables are numbered after the columns of its input, and so fit no other input.
fn has_lambda(expr: &Expr) -> bool {
    expr.exists(|part| Ok(part.is::<HigherOrderFunctionExpr>())).unwrap_or(true)
}

fn is_huge(expr: &Expr) -> bool {
    let mut parts = 0;
    let counted = expr.exists(|_| {
        parts += 1;
        Ok(parts > MOST_PARTS)
    });
    counted.unwrap_or(true)
}

fn as_join(node: &Plan) -> Option<Join<'_>> {
    let join = if let Some(join) = node.downcast_ref::<HashJoinExec>() {
        let is_plain = !join.null_aware && join.null_equality() == NullEquality::NullEqualsNothing;
        is_plain.then(|| Join {
            kind: *join.join_type(),
            keys: join.on(),
            filter: join.filter(),
            projection: join.projection.as_deref(),
        })?
    } else if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
        let inner = Some(*join.join_type()).filter(|kind| *kind == JoinType::Inner)?;
        Join {
            kind: inner,
            keys: &[],
            filter: join.filter(),
            projection: join.projection().as_deref(),
        }
    } else {
        node.is::<CrossJoinExec>().then_some(Join {
            kind: JoinType::Inner,
            keys: &[],
            filter: None,
            projection: None,
        })?
    };
    let mut exprs = join
        .keys
        .iter()
        .flat_map(|(left, right)| [left, right])
        .chain(join.filter.map(JoinFilter::expression));
    let can_move = !matches!(join.kind, JoinType::Full | JoinType::LeftMark | JoinType::RightMark);
    (can_move && node.fetch().is_none() && !exprs.any(must_stay)).then_some(join)
}

/// Whether `node` is a join that can be moved, perhaps below filters and projections.
pub(super) fn is_joins(node: &Plan) -> bool {
    let passes = if let Some(filter) = node.downcast_ref::<FilterExec>() {
        node.fetch().is_none() && !must_stay(filter.predicate())
    } else if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
        // Anything larger is computed where it was written, and not once for each use.
        let is_simple =
            |expr: &Expr| expr.children().iter().all(|child| child.children().is_empty());
        projection.expr().iter().all(|item| is_simple(&item.expr) && !must_stay(&item.expr))
    } else {
        return as_join(node).is_some();
    };
    passes && is_joins(node.children()[0])
}

/// Whether a tree of joins ends in `node`. Any projection may be its end, since that is computed once and last.
/// It tells which columns the joins need not carry.
pub(super) fn is_top(node: &Plan) -> bool {
    match node.downcast_ref::<ProjectionExec>() {
        Some(it) => !it.expr().iter().any(|item| has_lambda(&item.expr)) && is_joins(it.input()),
        None => is_joins(node),
    }
}

/// Whether that child of a node in a tree of joins is an attached input.
pub(super) fn is_attached(node: &Plan, child: usize) -> bool {
    as_join(node).is_some_and(|join| join.kind != JoinType::Inner && child != join.kept_side())
}

pub(super) fn has_cross_product(node: &Plan) -> bool {
    let mut inner = node
        .children()
        .into_iter()
        .enumerate()
        .filter(|(place, child)| !is_attached(node, *place) && is_joins(child));
    as_join(node).is_some_and(|join| join.keys.is_empty())
        || inner.any(|(_, child)| has_cross_product(child))
}

/// `expr` with each column in it replaced.
pub fn substituted(expr: &Expr, replace: impl Fn(&Column) -> Expr) -> Result<Expr> {
    if has_lambda(expr) {
        return internal_err!("a lambda cannot be moved");
    }
    let swap = |part: Expr| {
        Ok(part.downcast_ref().map(&replace).map_or(Transformed::no(part), Transformed::yes))
    };
    Arc::clone(expr).transform_up(swap).data()
}

fn over(expr: &Expr, outputs: &[Expr]) -> Result<Expr> {
    substituted(expr, |column| Arc::clone(&outputs[column.index()]))
}

fn computed(projection: &ProjectionExec, inputs: &[Expr]) -> Result<Vec<Expr>> {
    projection.expr().iter().map(|item| over(&item.expr, inputs)).collect()
}

fn projected(outputs: Vec<Expr>, projection: Option<&[usize]>) -> Vec<Expr> {
    projection.map_or_else(
        || outputs.clone(),
        |kept| kept.iter().map(|place| Arc::clone(&outputs[*place])).collect(),
    )
}

impl Graph {
    pub fn all(&self) -> Set {
        Set::MAX >> (Set::BITS as usize - self.inputs.len())
    }

    pub fn column(&self, number: usize) -> Expr {
        Arc::new(Column::new(self.columns[number].0.name(), number))
    }

    pub fn inputs_of(&self, expr: &Expr) -> Set {
        collect_columns(expr)
            .iter()
            .fold(0, |set, column| set | 1 << self.columns[column.index()].1)
    }

    /// `None` if there are more inputs than a set can hold, or a column is computed in too many steps.
    pub fn add_top(&mut self, node: &Plan) -> Result<Option<Part>> {
        let Some(projection) = node.downcast_ref::<ProjectionExec>() else { return self.add(node) };
        let Some(part) = self.add(projection.input())? else { return Ok(None) };
        Ok(Some(Part { outputs: computed(projection, &part.outputs)?, ..part }))
    }

    fn add(&mut self, node: &Plan) -> Result<Option<Part>> {
        if !is_joins(node) {
            return Ok(self.add_input(node));
        }
        if let Some(join) = as_join(node) {
            return self.add_join(node, &join);
        }
        let Some(mut part) = self.add(node.children()[0])? else { return Ok(None) };
        if let Some(filter) = node.downcast_ref::<FilterExec>() {
            self.add_conditions(&over(filter.predicate(), &part.outputs)?, part.set);
            part.outputs = projected(part.outputs, filter.projection().as_deref());
        } else if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
            part.outputs = computed(projection, &part.outputs)?;
        }
        Ok((!part.outputs.iter().any(is_huge)).then_some(part))
    }

    fn add_input(&mut self, plan: &Plan) -> Option<Part> {
        let place = self.inputs.len();
        let set = Set::checked_shl(1, place as u32)?;
        let first_column = self.columns.len();
        self.columns.extend(plan.schema().fields().iter().map(|field| (Arc::clone(field), place)));
        self.inputs.push(Input { plan: Arc::clone(plan), first_column, attachment: None });
        let outputs =
            (first_column..self.columns.len()).map(|number| self.column(number)).collect();
        Some(Part { outputs, set, tree: Tree::Input(place) })
    }

    fn add_join(&mut self, node: &Plan, join: &Join) -> Result<Option<Part>> {
        use JoinType::*;
        let kept_side = join.kept_side();
        let (kept_plan, other_plan) = (node.children()[kept_side], node.children()[1 - kept_side]);
        let Some(kept) = self.add(kept_plan)? else { return Ok(None) };
        let other =
            if join.kind == Inner { self.add(other_plan)? } else { self.add_input(other_plan) };
        let Some(other) = other else { return Ok(None) };
        let [left, right] = if kept_side == 0 { [&kept, &other] } else { [&other, &kept] };

        let mut keys = Vec::new();
        for (left_key, right_key) in join.keys {
            let pair = (over(left_key, &left.outputs)?, over(right_key, &right.outputs)?);
            keys.push(if kept_side == 0 { pair } else { (pair.1, pair.0) });
        }
        let filter = join.filter.map(|filter| {
            let columns = filter.column_indices().iter();
            let columns = columns.map(|it| {
                Arc::clone(&if it.side == JoinSide::Left { left } else { right }.outputs[it.index])
            });
            over(filter.expression(), &columns.collect::<Vec<_>>())
        });
        let filter = filter.transpose()?;
        let outputs = match join.kind {
            Inner | Left | Right => [&left.outputs[..], &right.outputs].concat(),
            _ => kept.outputs.clone(),
        };

        let set = kept.set | other.set;
        if join.kind == Inner {
            keys.into_iter().for_each(|(left, right)| {
                self.add_equality([(left, kept.set), (right, other.set)])
            });
            filter.inspect(|filter| self.add_conditions(filter, set));
        } else {
            let read = keys.iter().map(|(key, _)| key).chain(&filter);
            let needs = read.fold(0, |needs, expr| needs | self.needed_for(expr, set)) & kept.set;
            let kind = if kept_side == 0 { join.kind } else { join.kind.swap() };
            let written = (Arc::clone(node), Arc::clone(kept_plan));
            let attachment = Attachment { kind, needs, keys, filter, written };
            self.inputs[other.set.trailing_zeros() as usize].attachment = Some(attachment);
        }
        let tree = Tree::Join(Box::new(kept.tree), Box::new(other.tree));
        Ok(Some(Part { outputs: projected(outputs, join.projection), set, tree }))
    }

    fn add_equality(&mut self, sides: [(Expr, Set); 2]) {
        let sides = sides.map(|(key, written)| (Arc::clone(&key), self.needed_for(&key, written)));
        let expr = Arc::new(BinaryExpr::new(
            Arc::clone(&sides[0].0),
            Operator::Eq,
            Arc::clone(&sides[1].0),
        ));
        self.conditions.push(Condition {
            may_fail: may_refuse_a_value(&(Arc::clone(&expr) as Expr), &self.schema()),
            expr,
            needs: sides[0].1 | sides[1].1,
            sides: Some(sides),
            step: self.conditions.len(),
        });
    }

    fn add_conditions(&mut self, conjunction: &Expr, written: Set) {
        let step = self.conditions.len();
        for expr in split_conjunction(conjunction) {
            self.conditions.push(Condition {
                expr: Arc::clone(expr),
                needs: self.needed_for(expr, written),
                sides: None,
                step,
                may_fail: may_refuse_a_value(expr, &self.schema()),
            });
        }
    }

    /// What could fail on a row that an earlier join removes waits for all the joins that it was written after.
    fn needed_for(&self, expr: &Expr, written: Set) -> Set {
        let read = self.inputs_of(expr);
        if read == 0 || (!expr.is::<Column>() && may_refuse_a_value(expr, &self.schema())) {
            written
        } else {
            read
        }
    }

    fn schema(&self) -> Schema {
        Schema::new(self.columns.iter().map(|(field, _)| Arc::clone(field)).collect::<Vec<_>>())
    }
}
