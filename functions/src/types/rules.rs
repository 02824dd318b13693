//! The two walks over a logical plan: one before DataFusion coerces its types, and one after.
//!
//! The first still sees the types that values really have, and so can choose how they are compared.
//! The second sees every cast and the final type of every operator. Both keep the names of columns.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, DFSchemaRef, Result};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::type_coercion::other::coerce_union_type;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{DdlStatement, Expr, LogicalPlan, Union};
use datafusion::optimizer::AnalyzerRule;

use super::comparisons::Comparisons;
use super::{
    checkpoints, copies, decimals, floats, groups, integers, mixed, sum, timestamps, zones,
};
use crate::plans::rewrite_plan;
use crate::{Scope, sliding};

#[derive(Debug)]
pub(super) struct BeforeCoercion;

impl AnalyzerRule for BeforeCoercion {
    fn name(&self) -> &str {
        "align_comparisons"
    }

    fn analyze(&self, plan: LogicalPlan, options: &ConfigOptions) -> Result<LogicalPlan> {
        let session_zone = zones::session_zone(options);
        // After the first change, a schema further up may be out of date.
        let mut has_changed = false;
        let mut rewrite = |mut node: LogicalPlan| {
            let schema = input_schema(&node);
            let comparisons = Comparisons { schema: &schema, session_zone };
            has_changed |= align_node(&mut node, &comparisons)?;
            let node = rewrite_exprs(node, &|expr| {
                Ok(timestamps::avoid_nanoseconds(expr, &schema) || comparisons.rewrite(expr)?)
            })?;
            has_changed |= node.transformed;
            match has_changed {
                true => node.data.recompute_schema().map(Transformed::yes),
                false => Ok(node),
            }
        };
        rewrite_plan(plan, &mut rewrite).data()
    }
}

/// DataFusion coerces the types of a view when it is created, without running any other rule.
pub fn prepare_view(plan: LogicalPlan, options: &ConfigOptions) -> Result<LogicalPlan> {
    match plan {
        LogicalPlan::Ddl(DdlStatement::CreateView(_)) => BeforeCoercion.analyze(plan, options),
        _ => Ok(plan),
    }
}

#[derive(Debug)]
pub(super) struct AfterCoercion;

impl AnalyzerRule for AfterCoercion {
    fn name(&self) -> &str {
        "check_arithmetic"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let mut rewrite = |node: LogicalPlan| {
            let schema = input_schema(&node);
            let node = rewrite_exprs(node, &|expr| {
                let is_checked = integers::check(expr, &schema)
                    || decimals::cast_exactly(expr)
                    || sum::check(expr, &schema)
                    || timestamps::subtract_days(expr, &schema)
                    || floats::replace_nullif(expr, &schema);
                Ok(sliding::replace(expr, &schema) || copies::bound(expr, &schema)? || is_checked)
            })?;
            node.transform_data(groups::unite_equals)
        };
        rewrite_plan(plan, &mut rewrite).data()
    }
}

/// The columns that the expressions of `node` can use.
fn input_schema(node: &LogicalPlan) -> DFSchemaRef {
    match (node, &node.inputs()[..]) {
        (LogicalPlan::Union(_), _) | (_, []) => Arc::clone(node.schema()),
        (_, [input]) => Arc::clone(input.schema()),
        (_, inputs) => Arc::new(merge_schema(inputs)),
    }
}

/// Calls `rewrite` on every part of every expression of `node`, from the leaves up.
fn rewrite_exprs(
    node: LogicalPlan,
    rewrite: &dyn Fn(&mut Expr) -> Result<bool>,
) -> Result<Transformed<LogicalPlan>> {
    let names = NamePreserver::new(&node);
    let rewrite_part = |mut part: Expr| {
        Scope::check()?;
        let is_changed = rewrite(&mut part)?;
        Ok(Transformed::new_transformed(part, is_changed))
    };
    let rewrite_whole = |expr: Expr| {
        if matches!(expr, Expr::Column(_) | Expr::Literal(..)) {
            return Ok(Transformed::no(expr));
        }
        let name = names.save(&expr);
        let rewritten =
            checkpoints::insert(expr)?.0.transform_data(|expr| expr.transform_up(rewrite_part))?;
        match rewritten.transformed {
            true => Ok(rewritten.update_data(|expr| name.restore(expr))),
            false => Ok(rewritten),
        }
    };
    node.map_expressions(|expr| match expr {
        Expr::GroupingSet(_) => expr.map_children(rewrite_whole),
        _ => rewrite_whole(expr),
    })
}

/// Aligns what a node itself compares, and says whether that changed it.
fn align_node(node: &mut LogicalPlan, comparisons: &Comparisons<'_>) -> Result<bool> {
    let mut is_changed = false;
    match node {
        LogicalPlan::Sort(sort) => is_changed = comparisons.sort_keys(&mut sort.expr),
        LogicalPlan::Join(join) => {
            for (left, right) in &mut join.on {
                is_changed |= comparisons.align_keys(left, &join.left, right, &join.right);
            }
        }
        LogicalPlan::Union(union) => is_changed = settle_types(union)?,
        LogicalPlan::Values(values) => is_changed = mixed::values(values)?,
        _ => {}
    }
    Ok(is_changed)
}

/// Until it is coerced, a union claims the types of its first input. This gives it its real ones.
fn settle_types(union: &mut Union) -> Result<bool> {
    let mut fields = Vec::new();
    let mut is_changed = false;
    for (index, (table, field)) in union.schema.iter().enumerate() {
        let mut field = Arc::clone(field);
        for other in union.inputs.iter().filter_map(|input| input.schema().fields().get(index)) {
            let is_relevant = other.data_type().is_numeric() || other.data_type().is_temporal();
            if is_relevant
                && let Ok(common) = coerce_union_type([&*field, &**other])
                && common != *field.data_type()
            {
                field = Arc::new(field.as_ref().clone().with_data_type(common));
                is_changed = true;
            }
        }
        fields.push((table.cloned(), field));
    }
    if is_changed {
        let metadata = union.schema.metadata().clone();
        union.schema = Arc::new(DFSchema::new_with_metadata(fields, metadata)?);
    }
    Ok(is_changed)
}
