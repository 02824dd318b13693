//! Spreads the hot keys of a partitioned join over all tasks.
//!
//! `sample` finds them before the query starts. The join then gets one more key: a hot probe row takes one of
//! many values in turn, a hot build row is copied for each of those, and all others have 0. That is right only
//! for a join that emits no unmatched build rows. Its output is no longer partitioned by the old key, so
//! DataFusion adds an exchange wherever that is needed.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::config::ConfigOptions;
use datafusion::common::{JoinType, NullEquality, Result, ScalarValue, UnnestOptions};
use datafusion::logical_expr::{Operator, ScalarUDF};
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, lit};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::unnest::{ListUnnest, UnnestExec};
use flightx_functions::{copy_hot_keys, spread_hot_keys};

use super::estimate::Estimator;
use super::sample;
use crate::plan::{Expr, Plan, Settings, follows_probe};

/// How the added key's name begins. The hot keys follow, for EXPLAIN to show.
const NAME: &str = "$spread";
const MOST_KEYS_NAMED: usize = 3;
const MOST_CHARS_NAMED: usize = 40;
/// Below this a sample would cost more than the skew.
const LEAST_PROBE_ROWS: f64 = 500_000.0;
/// The values are hashed to the tasks, so it takes many to give each a fair share.
const VALUES_PER_WORKER: usize = 128;
const MOST_VALUES: usize = 4096;
/// How far above the mean one key may take its worker.
const TOLERATED_EXCESS: f64 = 0.2;
/// A smaller share cannot be told from chance.
const LEAST_HOT_SHARE: f64 = 0.01;

/// `node` is a join whose sides have been chosen, perhaps under a projection.
pub(super) fn spread(node: Plan, settings: &Settings, estimator: &mut Estimator) -> Result<Plan> {
    if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
        let join = spread(Arc::clone(projection.input()), settings, estimator)?;
        return replace_children_if_necessary(node, vec![join]);
    }
    let workers = settings.workers.0;
    let is_suitable = |join: &&HashJoinExec| {
        *join.partition_mode() == PartitionMode::Partitioned && follows_probe(*join.join_type())
    };
    let Some(join) =
        node.downcast_ref::<HashJoinExec>().filter(is_suitable).filter(|_| workers > 1)
    else {
        return Ok(node);
    };
    let probe_rows = estimator.of(join.right()).rows;
    if probe_rows < LEAST_PROBE_ROWS && !settings.spreads_always() {
        return Ok(node);
    }
    let (build_keys, probe_keys): (Vec<_>, Vec<_>) = join.on().iter().cloned().unzip();
    let hot_share = (TOLERATED_EXCESS / (workers - 1) as f64).max(LEAST_HOT_SHARE);
    let mut hot = sample::frequent(join.right(), probe_keys.clone(), hot_share, settings);
    let values = (workers * VALUES_PER_WORKER).min(MOST_VALUES);
    let matches_null = join.null_aware || join.null_equality() == NullEquality::NullEqualsNull;
    let can_match = |key: &Vec<ScalarValue>| matches_null || !key.iter().any(ScalarValue::is_null);
    // Any other join yields a row for each pair, which costs more than the copies.
    if !hot.is_empty() && !matches!(join.join_type(), JoinType::Inner | JoinType::Right) {
        let costly_share = probe_rows / (estimator.of(join.left()).rows * values as f64);
        let costly = sample::frequent(join.left(), build_keys.clone(), costly_share, settings);
        hot.retain(|key| !can_match(key) || !costly.contains(key));
    }
    if hot.is_empty() {
        return Ok(node);
    }
    let name = name_for(&hot);
    let is_probe_hot = is_among(&probe_keys, &hot);
    hot.retain(can_match);
    let is_build_hot = is_among(&build_keys, &hot);
    let build = unnested(with_column(join.left(), &name, copy_hot_keys(), is_build_hot, values)?)?;
    let probe = with_column(join.right(), &name, spread_hot_keys(), is_probe_hot, values)?;

    let [build_width, probe_width] =
        [join.left(), join.right()].map(|side| side.schema().fields().len());
    let on =
        join.on().iter().cloned().chain([(column(&name, build_width), column(&name, probe_width))]);
    let added_before = |place: usize| match join.join_type() {
        JoinType::Inner | JoinType::Right => usize::from(place >= build_width),
        _ => usize::from(place >= probe_width),
    };
    let shown = join
        .projection
        .as_ref()
        .map_or_else(|| (0..node.schema().fields().len()).collect(), |shown| shown.to_vec());
    let shown = shown.into_iter().map(|place| place + added_before(place)).collect();
    let join = join
        .builder()
        .reset_state()
        .recompute_properties()
        .with_projection(Some(shown))
        .with_on(on.collect());
    join.with_new_children(vec![build, probe])?.build_exec()
}

/// If this is the key that was added to a join, the list of its hot keys.
pub(crate) fn hot_keys_of(key: &Expr) -> Option<&str> {
    key.downcast_ref::<Column>()?.name().strip_prefix(NAME)
}

fn name_for(hot: &[Vec<ScalarValue>]) -> String {
    let text = |value: &ScalarValue| value.to_string().chars().take(MOST_CHARS_NAMED).collect();
    let key = |values: &Vec<ScalarValue>| match &values.iter().map(text).collect::<Vec<String>>()[..]
    {
        [only] => only.clone(),
        several => format!("({})", several.join(", ")),
    };
    let mut keys: Vec<_> = hot.iter().take(MOST_KEYS_NAMED).map(key).collect();
    if hot.len() > keys.len() {
        keys.push(format!("{} more", hot.len() - keys.len()));
    }
    format!("{NAME}[{}]", keys.join(", "))
}

fn column(name: &str, place: usize) -> Expr {
    Arc::new(Column::new(name, place))
}

fn is_among(keys: &[Expr], rows: &[Vec<ScalarValue>]) -> Expr {
    let binary = |op| move |left, right| Arc::new(BinaryExpr::new(left, op, right)) as Expr;
    let matches = |row: &Vec<ScalarValue>| {
        let parts = keys.iter().zip(row).map(|(key, value)| {
            binary(Operator::IsNotDistinctFrom)(Arc::clone(key), lit(value.clone()))
        });
        parts.reduce(binary(Operator::And))
    };
    rows.iter().filter_map(matches).reduce(binary(Operator::Or)).unwrap_or_else(|| lit(false))
}

fn with_column(
    input: &Plan,
    name: &str,
    function: Arc<ScalarUDF>,
    is_hot: Expr,
    values: usize,
) -> Result<Plan> {
    let schema = input.schema();
    let call = ScalarFunctionExpr::try_new(
        function,
        vec![is_hot, lit(values as i32)],
        &schema,
        Arc::new(ConfigOptions::default()),
    )?;
    let own = schema
        .fields()
        .iter()
        .enumerate()
        .map(|(place, field)| (column(field.name(), place), field.name().clone()));
    Ok(Arc::new(ProjectionExec::try_new(
        own.chain([(Arc::new(call) as Expr, name.to_owned())]),
        Arc::clone(input),
    )?))
}

/// A row for each item of the last column.
fn unnested(input: Plan) -> Result<Plan> {
    let schema = input.schema();
    let last = schema.fields().len() - 1;
    let mut fields = schema.fields()[..last].to_vec();
    fields.push(Arc::new(Field::new(schema.field(last).name(), DataType::Int32, true)));
    let schema = Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()));
    let list = ListUnnest { index_in_input_schema: last, depth: 1 };
    Ok(Arc::new(UnnestExec::new(input, vec![list], Vec::new(), schema, UnnestOptions::default())?))
}
