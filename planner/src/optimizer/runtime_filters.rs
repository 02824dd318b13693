//! Decides which joins get a runtime filter, and follows each key down to the scans it comes from.
//!
//! Going down, a [`Demand`] says of one column: rows whose value is not in the filter will be
//! dropped by a join above, so it does not matter whether they, or anything made of them, exist.

use std::sync::Arc;

use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};

use super::estimate::Estimator;
use super::failures::can_fail;
use crate::plan::{Expr, FilterSpec, Op, Plan, Scan, Settings, Step, is_understood};

/// Scanning fewer rows than this takes less time than waiting for a filter.
const SMALL_SCAN_ROWS: usize = 4096;

#[derive(Clone, Copy)]
struct Demand {
    spec: FilterSpec,
    column: usize,
    /// The estimated rows of the build side.
    keys: f64,
    /// Whether an expression on the way up could fail on a value that the query never really has,
    /// such as the sum of part of a group, or the NULL of a match that was filtered away.
    fragile: bool,
}

pub(super) fn insert(plan: Plan, settings: &Settings) -> Result<Plan> {
    let every_scan = settings.spreads_always();
    Tracer { estimator: Estimator::with_ctes_of(&plan), every_scan, used: Vec::new() }
        .rewrite(&plan, Vec::new())
}

struct Tracer {
    estimator: Estimator,
    every_scan: bool,
    /// By filter id: whether it has reached a scan.
    used: Vec<bool>,
}

fn column(expr: &Expr) -> Option<usize> {
    expr.downcast_ref::<Column>().map(Column::index)
}

/// The demands whose column `source` can find in the input.
fn mapped(
    demands: &[Demand],
    fragile: bool,
    source: impl Fn(usize) -> Option<usize>,
) -> Vec<Demand> {
    let map = |demand: &Demand| {
        Some(Demand {
            column: source(demand.column)?,
            fragile: demand.fragile || fragile,
            ..*demand
        })
    };
    demands.iter().filter_map(map).collect()
}

fn before(projection: Option<&[usize]>, column: usize) -> Option<usize> {
    projection.map_or(Some(column), |kept| kept.get(column).copied())
}

impl Tracer {
    fn rewrite(&mut self, node: &Plan, mut demands: Vec<Demand>) -> Result<Plan> {
        if node.fetch().is_some() {
            demands.clear(); // Fewer rows below a limit would let other rows through it.
        }
        if let Some(scan) = Scan::of(&**node) {
            return Ok(self.filter_scan(node, &scan, demands));
        }
        if !is_understood(node) {
            return Ok(Arc::clone(node));
        }
        if let Some(join) = node.downcast_ref::<HashJoinExec>() {
            return replace_children_if_necessary(Arc::clone(node), self.join(join, &demands)?);
        }
        let below = if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
            let input = projection.input().schema();
            let fragile = projection.expr().iter().any(|item| can_fail(&item.expr, &input));
            mapped(&demands, fragile, |index| column(&projection.expr()[index].expr))
        } else if let Some(filter) = node.downcast_ref::<FilterExec>() {
            let kept = filter.projection().as_deref();
            let fragile = can_fail(filter.predicate(), &filter.input().schema());
            mapped(&demands, fragile, |index| before(kept, index))
        } else if let Some(aggregate) = node.downcast_ref::<AggregateExec>() {
            let groups = aggregate.group_expr();
            let plain = !groups.has_grouping_set() && aggregate.limit_options().is_none();
            demands.retain(|demand| plain && !demand.fragile);
            let input = aggregate.input_schema();
            let mut arguments = aggregate.aggr_expr().iter().flat_map(|call| call.expressions());
            let fragile = arguments.any(|argument| can_fail(&argument, &input));
            mapped(&demands, fragile, |index| column(&groups.expr().get(index)?.0))
        } else if moves_rows(node)
            || node.is::<UnionExec>()
            || node.is::<InterleaveExec>()
            || node.is::<SortExec>()
        {
            demands
        } else {
            Vec::new()
        };
        let children = node.children().into_iter().map(|child| self.rewrite(child, below.clone()));
        replace_children_if_necessary(Arc::clone(node), children.collect::<Result<_>>()?)
    }

    fn filter_scan(&mut self, node: &Plan, scan: &Scan, mut demands: Vec<Demand>) -> Plan {
        let rows = scan.rows().unwrap_or(usize::MAX);
        // A small table is still worth filtering if it passes the saving on to a large one.
        demands.retain(|demand| self.every_scan || rows > SMALL_SCAN_ROWS || demand.keys < 16.0);
        if demands.is_empty() {
            return Arc::clone(node);
        }
        let schema = node.schema();
        let (filters, keys) = (demands.iter())
            .map(|Demand { spec, column, .. }| {
                self.used[spec.id] = true;
                (*spec, Arc::new(Column::new(schema.field(*column).name(), *column)) as Expr)
            })
            .unzip();
        Step::over(Op::RuntimeFilter { filters }, keys, Arc::clone(node)).plan()
    }

    fn join(&mut self, join: &HashJoinExec, demands: &[Demand]) -> Result<Vec<Plan>> {
        let [build_demands, mut probe_demands] = pass_through(join, demands);
        let own = self.own_filters(join, !build_demands.is_empty())?;
        probe_demands.extend(own.iter().map(|(demand, _)| *demand));
        let probe = self.rewrite(join.right(), probe_demands)?;
        let mut build = self.rewrite(join.left(), build_demands)?;
        let used = own.into_iter().filter(|(demand, _)| self.used[demand.spec.id]);
        let (filters, keys): (Vec<_>, Vec<_>) =
            used.map(|(demand, key)| (demand.spec, key)).unzip();
        if !filters.is_empty() {
            build = collected(build, Op::CollectKeys { filters }, keys)?;
        }
        Ok(vec![build, probe])
    }

    /// One filter per key, with the build side's expression for it.
    fn own_filters(
        &mut self,
        join: &HashJoinExec,
        build_is_filtered: bool,
    ) -> Result<Vec<(Demand, Expr)>> {
        use JoinType::*;
        let drops_unmatched =
            matches!(join.join_type(), Inner | Left | LeftSemi | LeftAnti | LeftMark | RightSemi);
        if !drops_unmatched
            || join.null_aware
            || join.null_equality() != NullEquality::NullEqualsNothing
        {
            return Ok(Vec::new());
        }
        let build = self.estimator.of(join.left());
        let probe = self.estimator.of(join.right());
        let mut filters = Vec::new();
        for (build_key, probe_key) in join.on() {
            let Some(column) = column(probe_key) else { continue };
            let data_type = build_key.data_type(&join.left().schema())?;
            let built = build.domain(build_key);
            let probed = probe.domain(probe_key);
            // All of a table that the other refers to would remove nothing.
            let whole_table = build.rows >= 0.95 * built.table_rows
                && match built.range.zip(probed.range) {
                    Some((built, probed)) => built.0 <= probed.0 && probed.1 <= built.1,
                    None => build.rows > SMALL_SCAN_ROWS as f64,
                };
            let useless = whole_table || build.rows > 2.0 * FilterSpec::MAX_KEYS as f64;
            if (useless && !build_is_filtered)
                || is_volatile(build_key)
                || data_type != probe_key.data_type(&join.right().schema())?
            {
                continue;
            }
            let width = built
                .range
                .filter(|_| FilterSpec::is_whole_number(&data_type))
                .map(|(low, high)| high - low + 1.0);
            let exact_bits =
                width.filter(|width| *width <= (16.0 * built.table_rows).max(65_536.0));
            let spec = FilterSpec {
                id: self.used.len(),
                exact_bits: exact_bits.map(|bits| bits as u64),
                key_values: built.values.min(probed.values) as u64,
            };
            self.used.push(false);
            filters.push((
                Demand { spec, column, keys: build.rows, fragile: false },
                Arc::clone(build_key),
            ));
        }
        Ok(filters)
    }
}

fn moves_rows(node: &Plan) -> bool {
    node.is::<RepartitionExec>()
        || node.is::<CoalescePartitionsExec>()
        || node.is::<CooperativeExec>()
}

/// Collects the keys on the producers' side of the build side's exchange. There every row passes
/// once, even if it is then broadcast, and the filter is ready before the join has been built.
fn collected(build: Plan, op: Op, keys: Vec<Expr>) -> Result<Plan> {
    if !moves_rows(&build) || build.is::<CooperativeExec>() || build.fetch().is_some() {
        return Ok(Step::over(op, keys, build).plan());
    }
    let input = Step::over(op, keys, Arc::clone(build.children()[0])).plan();
    replace_children_if_necessary(build, vec![input])
}

/// The demands on a join's two inputs. One goes to the side that its column comes from, unless the
/// join pads that side with NULLs, and through an equal key to the other side too.
fn pass_through(join: &HashJoinExec, demands: &[Demand]) -> [Vec<Demand>; 2] {
    use JoinType::*;
    let widths = [join.left(), join.right()].map(|side| side.schema().fields().len());
    let kind = *join.join_type();
    let key_can_fail = |(left, right): &(Expr, Expr)| {
        can_fail(left, &join.left().schema()) || can_fail(right, &join.right().schema())
    };
    let fragile = join.on().iter().any(key_can_fail)
        || join.filter().is_some_and(|filter| can_fail(filter.expression(), filter.schema()));
    let mut below = [Vec::new(), Vec::new()];
    for demand in mapped(demands, fragile, |index| before(join.projection.as_deref(), index)) {
        let (side, index) = match (kind, demand.column.checked_sub(widths[0])) {
            (Inner | Left | LeftSemi | LeftAnti | LeftMark, None) => (0, demand.column),
            (Inner | Right, Some(index)) => (1, index),
            (RightSemi | RightAnti | RightMark, _) if demand.column < widths[1] => {
                (1, demand.column)
            }
            _ => continue,
        };
        below[side].push(Demand { column: index, ..demand });
        // Beyond inner and semi joins, a missing match changes a row instead of removing it.
        let only_removes = matches!(kind, Inner | LeftSemi | RightSemi);
        if join.null_aware || (demand.fragile && !only_removes) {
            continue;
        }
        let types = |side: usize, index| {
            [join.left(), join.right()][side].schema().field(index).data_type().clone()
        };
        for (left, right) in join.on() {
            let pair = [column(left), column(right)];
            if let Some(other) = pair[1 - side].filter(|_| pair[side] == Some(index))
                && types(side, index) == types(1 - side, other)
            {
                below[1 - side].push(Demand { column: other, ..demand });
            }
        }
    }
    below
}
