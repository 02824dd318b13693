//! Puts joins in the order that costs least, whatever order they were written in.
//!
//! `graph` takes a tree of joins apart, `model` says what any set of its inputs would yield, `search` finds the
//! best tree, and `build` makes it. Estimates are rough, so the written order stays unless the new one is
//! clearly better.

mod build;
mod graph;
mod model;
mod search;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::projection::ProjectionExec;

pub use self::graph::substituted;
use self::graph::{Graph, is_joins, is_top};
use self::model::Model;
use self::search::{Cost, Search};
use super::estimate::Estimator;
use crate::plan::{Plan, Settings};

/// The share of the written order's cost that a new one must stay under.
const CLEARLY_BETTER: f64 = 0.8;

pub(super) fn reorder(node: &Plan, settings: &Settings, estimator: &mut Estimator) -> Result<Plan> {
    let node = with_new_inputs(node, is_top(node), settings, estimator)?;
    let mut graph = Graph::default();
    let written = if is_top(&node) { graph.add_top(&node)? } else { None };
    let Some(written) = written.filter(|_| graph.inputs.len() > 2) else { return Ok(node) };
    flightx_functions::Scope::check()?;
    let model = Model::new(graph, &written.outputs, estimator);
    let workers = settings.workers.0 as f64;
    let search =
        Search { model: &model, workers, broadcast_bytes: settings.broadcast_limit.0 as f64 };
    let as_written = search.of_tree(&written.tree).cost;
    let to_beat = Cost { work: as_written.work * CLEARLY_BETTER, ..as_written };
    // A cross product that only equal columns link is not one to the search, but was written as one.
    let has_cross_product = graph::has_cross_product(&node);
    let Some(best) =
        search.best().filter(|best| has_cross_product || search.of_tree(best).cost < to_beat)
    else {
        return Ok(node);
    };

    let built = build::build(&best, &model)?;
    let schema = node.schema();
    let items = written
        .outputs
        .iter()
        .zip(schema.fields())
        .map(|(expr, field)| Ok((built.placed(expr)?, field.name().clone())));
    Ok(Arc::new(ProjectionExec::try_new_with_schema_metadata(
        items.collect::<Result<Vec<_>>>()?,
        built.plan,
        &schema,
    )?))
}

/// Reorders all that lies below the tree of joins that `node` is in.
fn with_new_inputs(
    node: &Plan,
    is_in_tree: bool,
    settings: &Settings,
    estimator: &mut Estimator,
) -> Result<Plan> {
    let mut children = Vec::new();
    for (place, child) in node.children().into_iter().enumerate() {
        children.push(match is_in_tree && !graph::is_attached(node, place) && is_joins(child) {
            true => with_new_inputs(child, true, settings, estimator)?,
            false => reorder(child, settings, estimator)?,
        });
    }
    replace_children_if_necessary(Arc::clone(node), children)
}
