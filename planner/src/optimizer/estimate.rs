//! How many rows and bytes a plan yields.
//!
//! Parquet has no distinct counts, without which DataFusion's join estimates are far off. So each
//! column carries its domain: the values it has in its own table. A join is taken to follow a
//! foreign key, whose domain is the smaller of the two sides'.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{ColumnStatistics, JoinSide, JoinType, ScalarValue, Statistics};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{
    BinaryExpr, Column, InListExpr, LikeExpr, Literal, NotExpr,
};
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::materialized_cte::{MaterializedCteExec, MaterializedCteScanExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};

use crate::compat;
use crate::plan::{DistributedPlan, Expr, Op, Plan, Step};

/// What a leaf without statistics is taken to hold. Those are small tables in memory.
const UNKNOWN_ROWS: f64 = 1000.0;

#[derive(Clone, Debug)]
pub(crate) struct Estimate {
    pub rows: f64,
    pub columns: Vec<Domain>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Domain {
    /// Distinct values before any filter.
    pub values: f64,
    pub table_rows: f64,
    /// For integers and dates: the lowest and the highest.
    pub range: Option<(f64, f64)>,
    pub row_bytes: f64,
}

impl Domain {
    /// How many of this column's `rows` can have a value of `other`. A calendar has many days that no sale has.
    pub fn rows_within(&self, other: &Self, rows: f64) -> f64 {
        match self.range.zip(other.range) {
            Some(((low, high), (from, to))) if high - low > 2.0 * (to - from) => {
                rows.min(other.values * self.table_rows / self.values)
            }
            _ => rows,
        }
    }
}

impl Estimate {
    pub fn bytes(&self) -> f64 {
        self.rows * self.columns.iter().map(|column| column.row_bytes).sum::<f64>()
    }

    /// The domain of an expression is that of its first column.
    pub fn domain(&self, expr: &Expr) -> Domain {
        let first = collect_columns(expr).iter().map(Column::index).min();
        let known = first.and_then(|index| self.columns.get(index)).copied();
        match known {
            Some(domain) if expr.is::<Column>() => domain,
            Some(domain) => Domain { range: None, ..domain },
            None => Domain { values: 1.0, table_rows: 1.0, range: None, row_bytes: 8.0 },
        }
    }

    /// Whether no filter has taken rows from the tables that these keys come from.
    pub fn is_whole(&self, keys: &[Expr]) -> bool {
        keys.iter().all(|key| self.rows >= self.domain(key).table_rows)
    }

    /// The distinct values of several keys together.
    fn combinations<'a>(&self, keys: impl Iterator<Item = &'a Expr>) -> f64 {
        let (product, most) =
            keys.map(|key| self.domain(key)).fold((1.0, 1.0), |(product, most), key| {
                (product * key.values, key.table_rows.max(most))
            });
        f64::min(product, most).max(1.0)
    }
}

/// Estimates plans, remembering each node that it has seen.
#[derive(Default)]
pub(crate) struct Estimator {
    /// By the node's address. Holding the node keeps the address from being used again.
    known: HashMap<usize, (Plan, Arc<Estimate>)>,
    elsewhere: HashMap<Rows, Arc<Estimate>>,
}

/// Rows that a leaf reads from another part of the plan.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Rows {
    OfCte(u64),
    Kept(usize),
    OfFragment(usize),
}

impl Rows {
    fn read_by(leaf: &Plan) -> Option<Self> {
        match leaf.downcast_ref::<Step>() {
            Some(Step { op: Op::KeptRows { id }, .. }) => Some(Self::Kept(*id)),
            Some(step) => step.source().map(Self::OfFragment),
            None => {
                leaf.downcast_ref::<MaterializedCteScanExec>().map(|scan| Self::OfCte(scan.id()))
            }
        }
    }
}

impl Estimator {
    /// Learns what the shared subplans in `plan` yield, for those that read them.
    pub fn with_ctes_of(plan: &Plan) -> Self {
        let mut estimator = Self::default();
        let mut pending = vec![plan];
        let mut ctes = Vec::new();
        while let Some(node) = pending.pop() {
            ctes.extend(node.downcast_ref::<MaterializedCteExec>());
            pending.extend(node.children().into_iter().rev());
        }
        for cte in ctes {
            let rows = estimator.of(cte.body());
            estimator.elsewhere.insert(Rows::OfCte(cte.buffer().id()), rows);
        }
        estimator
    }

    /// Knows every operator of a plan that has been cut.
    pub fn of_fragments(plan: &DistributedPlan) -> Self {
        let mut estimator = Self::default();
        for fragment in plan
            .phases
            .iter()
            .flat_map(|phase| plan.fragments[phase.fragments.clone()].iter().rev())
        {
            let Some(body) = &fragment.output.input else { continue };
            let rows = estimator.of(body);
            estimator.elsewhere.insert(Rows::OfFragment(fragment.id), rows);
        }
        estimator
    }

    pub fn of(&mut self, plan: &Plan) -> Arc<Estimate> {
        let address = Arc::as_ptr(plan).cast::<()>() as usize;
        if let Some((_, estimate)) = self.known.get(&address) {
            return Arc::clone(estimate);
        }
        let inputs: Vec<_> = plan.children().into_iter().map(|child| self.of(child)).collect();
        let rows_from = |key| self.elsewhere.get(&key).map(|known| Estimate::clone(known));
        let mut estimate =
            Rows::read_by(plan).and_then(rows_from).unwrap_or_else(|| derive(plan, &inputs));
        if plan.is::<MaterializedCteExec>() {
            estimate = Estimate::clone(&inputs[1]);
        } else if let Some(Step { op: Op::KeepRows { id }, .. }) = plan.downcast_ref() {
            self.elsewhere.insert(Rows::Kept(*id), Arc::clone(&inputs[0]));
        }
        estimate.rows =
            estimate.rows.min(plan.fetch().map_or(f64::MAX, |rows| rows as f64)).max(1.0);
        let estimate = Arc::new(estimate);
        self.known.insert(address, (Arc::clone(plan), Arc::clone(&estimate)));
        estimate
    }
}

fn derive(plan: &Plan, inputs: &[Arc<Estimate>]) -> Estimate {
    let schema = plan.schema();
    // Columns that are not carried over from an input are taken to be unique.
    let padded = |rows: f64, mut columns: Vec<Domain>| {
        columns.truncate(schema.fields().len());
        columns.extend(schema.fields().iter().skip(columns.len()).map(|field| Domain {
            values: rows,
            table_rows: rows,
            range: None,
            row_bytes: row_bytes(field.data_type()),
        }));
        Estimate { rows, columns }
    };
    let projected = |columns: Vec<Domain>, projection: Option<&[usize]>| match projection {
        Some(kept) => kept.iter().map_while(|index| columns.get(*index).copied()).collect(),
        None => columns,
    };
    let Some(input) = inputs.first() else {
        let statistics = StatisticsContext::new().compute_arc(plan, &StatisticsArgs::new());
        return leaf(
            plan,
            &statistics.unwrap_or_else(|_| Arc::new(Statistics::new_unknown(&schema))),
        );
    };
    if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        let columns = projected(input.columns.clone(), filter.projection().as_deref());
        padded(input.rows * selectivity(filter.predicate(), input), columns)
    } else if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        let columns = projection.expr().iter().zip(schema.fields()).map(|(item, field)| {
            let domain = input.domain(&item.expr);
            let fixed = field.data_type().primitive_width().map(|bytes| bytes as f64);
            Domain { row_bytes: fixed.unwrap_or(domain.row_bytes), ..domain }
        });
        padded(input.rows, columns.collect())
    } else if let Some(aggregate) = plan.downcast_ref::<AggregateExec>() {
        let keys = || aggregate.group_expr().expr().iter().map(|(key, _)| key);
        let groups = input.combinations(keys()).min(input.rows);
        padded(groups, keys().map(|key| input.domain(key)).collect())
    } else if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        let (rows, columns) = joined(join, input, &inputs[1]);
        padded(rows, projected(columns, join.projection.as_deref()))
    } else if plan.is::<CrossJoinExec>() {
        padded(input.rows * inputs[1].rows, [&input.columns[..], &inputs[1].columns].concat())
    } else if let Some(join) = plan.downcast_ref::<NestedLoopJoinExec>()
        && *join.join_type() == JoinType::Inner
    {
        let share = join.filter().map_or(1.0, |filter| pair_share(filter, input, &inputs[1]));
        let columns = [&input.columns[..], &inputs[1].columns].concat();
        padded(
            input.rows * inputs[1].rows * share,
            projected(columns, join.projection().as_deref()),
        )
    } else if plan.is::<UnionExec>() || plan.is::<InterleaveExec>() {
        let columns = input.columns.iter().map(|column| Domain { range: None, ..*column });
        padded(inputs.iter().map(|input| input.rows).sum(), columns.collect())
    } else if let [left, right] = inputs
        && compat::is_join(plan.name())
    {
        padded((left.rows * right.rows / 3.0).max(left.rows).max(right.rows), Vec::new())
    } else {
        padded(input.rows, input.columns.clone())
    }
}

fn leaf(plan: &Plan, statistics: &Statistics) -> Estimate {
    let rows = statistics.num_rows.get_value().map_or(UNKNOWN_ROWS, |rows| *rows as f64).max(1.0);
    let column =
        |(field, known): (&Arc<datafusion::arrow::datatypes::Field>, &ColumnStatistics)| {
            let bound = |value: Option<&ScalarValue>| value.and_then(whole_number);
            let range = bound(known.min_value.get_value()).zip(bound(known.max_value.get_value()));
            let stored = known.byte_size.get_value().map_or(0.0, |bytes| *bytes as f64 / rows);
            let counted = known.distinct_count.get_value().map_or(rows, |values| *values as f64);
            Domain {
                values: range.map_or(counted, |(low, high)| high - low + 1.0).clamp(1.0, rows),
                table_rows: rows,
                range,
                row_bytes: row_bytes(field.data_type()).max(stored),
            }
        };
    let columns =
        plan.schema().fields().iter().zip(&statistics.column_statistics).map(column).collect();
    Estimate { rows, columns }
}

fn whole_number(value: &ScalarValue) -> Option<f64> {
    match value {
        ScalarValue::Date32(days) => days.map(f64::from),
        _ if value.data_type().is_integer() => match value.cast_to(&DataType::Float64).ok()? {
            ScalarValue::Float64(number) => number,
            _ => None,
        },
        _ => None,
    }
}

fn row_bytes(data_type: &DataType) -> f64 {
    match data_type {
        DataType::Boolean | DataType::Null => 1.0,
        _ if data_type.is_nested() => 64.0,
        _ => data_type.primitive_width().map_or(32.0, |bytes| bytes as f64),
    }
}

fn joined(join: &HashJoinExec, left: &Estimate, right: &Estimate) -> (f64, Vec<Domain>) {
    let left_keys = left.combinations(join.on().iter().map(|(key, _)| key));
    let right_keys = right.combinations(join.on().iter().map(|(_, key)| key));
    let keys = left_keys.min(right_keys);
    let residual = if join.filter().is_some() { 0.5 } else { 1.0 };
    let pairs = match join.on() {
        [(a, b)] => {
            let (a, b) = (left.domain(a), right.domain(b));
            a.rows_within(&b, left.rows) * b.rows_within(&a, right.rows) / keys * residual
        }
        _ => left.rows * right.rows / keys * residual,
    };
    let (left_key, right_key) = (left.domain(&join.on()[0].0), right.domain(&join.on()[0].1));
    let left_matched = left.rows * share_with_match(right, &right_key, keys) * residual;
    let right_matched = right.rows * share_with_match(left, &left_key, keys) * residual;
    let unmatched = |kept: &Estimate, matched: f64| (kept.rows - matched).max(kept.rows / 4.0);
    let both = || [left.columns.clone(), right.columns.clone()].concat();
    match join.join_type() {
        JoinType::Inner => (pairs, both()),
        JoinType::Left => (pairs.max(left.rows), both()),
        JoinType::Right => (pairs.max(right.rows), both()),
        JoinType::Full => (pairs.max(left.rows + right.rows), both()),
        JoinType::LeftSemi => (left_matched, left.columns.clone()),
        JoinType::RightSemi => (right_matched, right.columns.clone()),
        JoinType::LeftAnti => (unmatched(left, left_matched), left.columns.clone()),
        JoinType::RightAnti => (unmatched(right, right_matched), right.columns.clone()),
        JoinType::LeftMark => (left.rows, left.columns.clone()),
        JoinType::RightMark => (right.rows, right.columns.clone()),
    }
}

/// The share of all `keys` that `side` still has. One is lost only if filters took all of its rows.
fn share_with_match(side: &Estimate, key: &Domain, keys: f64) -> f64 {
    let passed = (side.rows / key.table_rows).min(1.0);
    let rows_per_key = side.rows.max(key.table_rows) / keys;
    (1.0 - (1.0 - passed).powf(rows_per_key.max(1.0))) * rows_per_key.min(1.0)
}

fn pair_share(filter: &JoinFilter, left: &Estimate, right: &Estimate) -> f64 {
    let columns = filter.column_indices().iter().map_while(|place| {
        let side = if place.side == JoinSide::Left { left } else { right };
        side.columns.get(place.index).copied()
    });
    selectivity(filter.expression(), &Estimate { rows: 1.0, columns: columns.collect() })
}

/// The share of rows that pass. Comparisons of one column with constants narrow its range together,
/// and all else gets the textbook's guesses.
pub(super) fn selectivity(predicate: &Expr, input: &Estimate) -> f64 {
    let mut share = 1.0;
    let mut narrowed = HashMap::<usize, (f64, f64)>::new();
    for term in split_conjunction(predicate) {
        match comparison(term, input) {
            Some((column, (low, high))) => {
                let range = narrowed.entry(column).or_insert((low, high));
                *range = (range.0.max(low), range.1.min(high));
            }
            None => share *= guess(term, input),
        }
    }
    for (column, (low, high)) in narrowed {
        if let Some((lowest, highest)) = input.columns[column].range {
            share *= ((high - low + 1.0) / (highest - lowest + 1.0)).clamp(0.0, 1.0);
        }
    }
    share
}

/// The column and the range that `column OP constant` leaves of it.
fn comparison(term: &Expr, input: &Estimate) -> Option<(usize, (f64, f64))> {
    let binary = term.downcast_ref::<BinaryExpr>()?;
    let column = binary.left().downcast_ref::<Column>()?.index();
    let literal = binary.right().downcast_ref::<Literal>()?;
    let (value, (low, high)) = (whole_number(literal.value())?, input.columns.get(column)?.range?);
    let range = match binary.op() {
        Operator::Eq => (value, value),
        Operator::Lt => (low, high.min(value - 1.0)),
        Operator::LtEq => (low, high.min(value)),
        Operator::Gt => (low.max(value + 1.0), high),
        Operator::GtEq => (low.max(value), high),
        _ => return None,
    };
    Some((column, range))
}

fn guess(term: &Expr, input: &Estimate) -> f64 {
    const EQUAL: f64 = 0.1;
    /// A larger domain is only the table's count of rows.
    const FEW_VALUES: f64 = 1000.0;
    let unless = |negated: bool, share: f64| if negated { 1.0 - share } else { share };
    if let Some(binary) = term.downcast_ref::<BinaryExpr>() {
        let values = || {
            if binary.left().is::<Column>() {
                input.domain(binary.left()).values.max(2.0)
            } else {
                f64::MAX
            }
        };
        return match binary.op() {
            Operator::Or => {
                (selectivity(binary.left(), input) + selectivity(binary.right(), input)).min(1.0)
            }
            Operator::Eq if binary.right().is::<Literal>() && values() <= FEW_VALUES => {
                1.0 / values()
            }
            Operator::Eq => EQUAL,
            Operator::NotEq => 1.0 - EQUAL,
            _ => 0.4,
        };
    }
    if let Some(list) = term.downcast_ref::<InListExpr>() {
        let values = input.domain(list.expr()).values.min(50.0);
        unless(list.negated(), (list.list().len() as f64 / values).min(0.9))
    } else if let Some(like) = term.downcast_ref::<LikeExpr>() {
        unless(like.negated(), EQUAL)
    } else if let Some(not) = term.downcast_ref::<NotExpr>() {
        1.0 - selectivity(not.arg(), input)
    } else {
        0.5
    }
}
