//! A fragment's operators as EXPLAIN shows them: each with its name and its details, in Trino's words.
//!
//! This is the report before anything has run. `merge` adds the statistics later.

use std::fmt::Display;

use datafusion::common::JoinType;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr_common::physical_expr::fmt_sql;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::joins::{
    HashJoinExec, NestedLoopJoinExec, PartitionMode, SortMergeJoinExec,
};
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};

use super::{FragmentReport, Operator, counted};
use crate::compat::{is_join, name, shown, shown_inputs};
use crate::optimizer::{Estimator, hot_keys_of};
use crate::plan::{
    Expr, FilterSpec, Fragment, Op, Plan, Routing, Scan, Step, ordering, partitions,
};

const MAX_DETAIL_CHARS: usize = 400;

pub(super) fn fragment(fragment: &Fragment, estimator: &mut Estimator) -> FragmentReport {
    let output = &fragment.output;
    let body = output.input.as_ref().expect("a fragment's output has an input");
    FragmentReport {
        id: fragment.id,
        kind: fragment.kind,
        tasks: fragment.tasks(),
        drivers: widest(body),
        sources: fragment.sources.clone(),
        serves: None,
        subquery: fragment.consumer.is_none() && fragment.id > 0,
        output_partitioning: fragment.routing,
        output_keys: output.exprs.iter().map(sql).collect(),
        output_layout: output.schema().fields().iter().map(|field| field.name().clone()).collect(),
        plan: operator(body, estimator),
        stats: None,
    }
}

fn widest(node: &Plan) -> usize {
    node.children().into_iter().map(widest).fold(partitions(node), usize::max)
}

fn operator(node: &Plan, estimator: &mut Estimator) -> Operator {
    let node = shown(node);
    // A scan's files and its limit are those of the DataFusion scan within it.
    let described = match node.downcast_ref::<Step>() {
        Some(Step { op: Op::TableScan { .. }, input: Some(scan), .. }) => scan,
        _ => node,
    };
    let mut parts = details(described);
    if let Some(rows) = described.fetch() {
        parts.push(format!("limit = {rows}"));
    }
    let mut detail = parts.join(", ");
    if let Some((end, _)) = detail.char_indices().nth(MAX_DETAIL_CHARS) {
        detail.replace_range(end.., "...");
    }
    Operator {
        name: name(node),
        detail,
        children: shown_inputs(node).into_iter().map(|input| operator(input, estimator)).collect(),
        estimated_rows: estimator.of(node).rows.round() as u64,
        stats: None,
        table_rows: Scan::of(&**described).and_then(|scan| scan.rows()),
        source: node.downcast_ref().and_then(Step::source),
        spread_keys: node.downcast_ref().and_then(spread_keys).map(str::to_owned),
        has_limit: described.fetch().is_some() && !node.is::<SortExec>(),
        has_own_estimate: has_own_estimate(node),
    }
}

fn spread_keys(join: &HashJoinExec) -> Option<&str> {
    hot_keys_of(&join.on().last()?.0)
}

/// The others pass on their input's rows, or give as many as the tasks happen to.
fn has_own_estimate(node: &Plan) -> bool {
    match node.downcast_ref::<AggregateExec>() {
        Some(it) => !matches!(it.mode(), AggregateMode::Partial | AggregateMode::PartialReduce),
        // One on a column of flightx's own is not the user's to mend.
        None if let Some(filter) = node.downcast_ref::<FilterExec>() => {
            !collect_columns(filter.predicate()).iter().any(|it| it.name().starts_with('$'))
        }
        None => node.is::<UnnestExec>() || is_join(node.name()),
    }
}

fn sql(expr: &Expr) -> String {
    fmt_sql(&**expr).to_string()
}

fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    format!("[{}]", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", "))
}

fn order(keys: &[PhysicalSortExpr]) -> String {
    list(keys.iter().map(|key| {
        let nulls = match (key.options.descending, key.options.nulls_first) {
            (false, true) => " NULLS FIRST",
            (true, false) => " NULLS LAST",
            (false, false) | (true, true) => "",
        };
        format!("{} {}{nulls}", sql(&key.expr), if key.options.descending { "DESC" } else { "ASC" })
    }))
}

fn join_details(kind: JoinType, on: &[(Expr, Expr)], filter: Option<&JoinFilter>) -> Vec<String> {
    let words =
        kind.to_string().replace("Semi", " SEMI").replace("Anti", " ANTI").replace("Mark", " MARK");
    let keys = on.iter().map(|(left, right)| format!("{} = {}", sql(left), sql(right)));
    let filter = filter.map(|filter| format!("filter = {}", sql(filter.expression())));
    [words.to_uppercase()].into_iter().chain(keys).chain(filter).collect()
}

/// How a join's collected side reaches it.
fn collected(build: &Plan) -> String {
    let op = shown(build).downcast_ref::<Step>().map(|step| &step.op);
    let broadcast = matches!(op, Some(Op::RemoteSource { routing: Routing::Broadcast, .. }));
    format!("distribution = {}", if broadcast { "BROADCAST" } else { "SINGLE" })
}

fn details(node: &Plan) -> Vec<String> {
    if let Some(step) = node.downcast_ref::<Step>() {
        step_details(step)
    } else if let Some(scan) = Scan::of(&**node) {
        scan.table().into_iter().chain([counted(scan.files().count() as u64, "file")]).collect()
    } else if let Some(filter) = node.downcast_ref::<FilterExec>() {
        vec![sql(filter.predicate())]
    } else if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
        let items = projection.expr().iter().map(|item| match item.expr.downcast_ref::<Column>() {
            Some(column) if column.name() == item.alias => item.alias.clone(),
            _ => format!("{} := {}", item.alias, sql(&item.expr)),
        });
        items.collect()
    } else if let Some(aggregate) = node.downcast_ref::<AggregateExec>() {
        let mode = match aggregate.mode() {
            AggregateMode::Partial => "PARTIAL",
            AggregateMode::PartialReduce => "INTERMEDIATE",
            AggregateMode::Final | AggregateMode::FinalPartitioned => "FINAL",
            AggregateMode::Single | AggregateMode::SinglePartitioned => "SINGLE",
        };
        let keys = aggregate.group_expr().expr().iter().map(|(key, _)| sql(key));
        vec![mode.to_owned(), format!("keys = {}", list(keys))]
    } else if let Some(join) = node.downcast_ref::<HashJoinExec>() {
        let hot_keys = spread_keys(join);
        let written = &join.on()[..join.on().len() - usize::from(hot_keys.is_some())];
        let mut parts = join_details(*join.join_type(), written, join.filter());
        parts.extend(hot_keys.map(|keys| format!("hot keys spread = {keys}")));
        parts.extend(join.null_aware.then(|| "null-aware".to_owned()));
        parts.push(match join.partition_mode() {
            PartitionMode::Partitioned => "distribution = PARTITIONED".to_owned(),
            PartitionMode::CollectLeft | PartitionMode::Auto => collected(join.left()),
        });
        parts
    } else if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
        [join_details(*join.join_type(), &[], join.filter()), vec![collected(join.left())]].concat()
    } else if let Some(join) = node.downcast_ref::<SortMergeJoinExec>() {
        join_details(join.join_type(), join.on(), join.filter().as_ref())
    } else if let Some(sort) = node.downcast_ref::<SortExec>() {
        vec![format!("orderBy = {}", order(sort.expr()))]
    } else if let Some(merge) = node.downcast_ref::<SortPreservingMergeExec>() {
        vec![format!("orderBy = {}", order(merge.expr()))]
    } else if let Some(limit) = node.downcast_ref::<GlobalLimitExec>() {
        (limit.skip() > 0).then(|| format!("offset = {}", limit.skip())).into_iter().collect()
    } else {
        let whole = node.downcast_ref().map(WindowAggExec::partition_keys);
        let keys = whole.or_else(|| node.downcast_ref().map(BoundedWindowAggExec::partition_keys));
        keys.map(|keys| format!("partitionBy = {}", list(keys.iter().map(sql))))
            .into_iter()
            .collect()
    }
}

fn step_details(step: &Step) -> Vec<String> {
    let keyed = |filters: &[FilterSpec], arrow: &str| {
        filters
            .iter()
            .zip(&step.exprs)
            .map(|(f, key)| format!("{} {arrow} #{}", sql(key), f.id))
            .collect()
    };
    match &step.op {
        Op::RemoteSource { fragment, .. } => vec![format!("sourceFragmentIds = [{fragment}]")],
        Op::RemoteMerge { fragment, order: options, fetch } => {
            let keys =
                ordering(&step.exprs, options).map(|keys| format!("orderBy = {}", order(&keys)));
            let fetch = fetch.map(|rows| format!("limit = {rows}"));
            [format!("sourceFragmentIds = [{fragment}]")]
                .into_iter()
                .chain(keys)
                .chain(fetch)
                .collect()
        }
        Op::LocalExchange { routing } => {
            vec![format!("{routing} {}", list(step.exprs.iter().map(sql)))]
        }
        Op::KeepRows { id } | Op::KeptRows { id } => vec![format!("subplan = {id}")],
        Op::Deal { partitions } => vec![counted(*partitions as u64, "partition")],
        Op::Unpack { places } => vec![counted(places.len() as u64, "column")],
        Op::Serve { homes } | Op::ExchangeScan { homes, .. } => vec![homes.to_string()],
        Op::CollectKeys { filters } => keyed(filters, "->"),
        Op::RuntimeFilter { filters } => keyed(filters, "in"),
        Op::Output { .. } | Op::ForgetOrder | Op::TableScan { .. } | Op::TableWriter { .. } => {
            Vec::new()
        }
    }
}
