//! Brings calls of aggregates into the shape that their functions take, while the SQL is planned.
//!
//! `listagg` becomes `string_agg`, whose separator is a comma unless one is given. A quantile with a
//! list of fractions becomes a list of quantiles. `any_value` with an ORDER BY becomes `first_value`.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::functions_nested::expr_fn::make_array;
use datafusion::logical_expr::expr::{
    AggregateFunction, NullTreatment, WindowFunction, WindowFunctionParams,
};
use datafusion::logical_expr::planner::{
    ExprPlanner, PlannerResult, RawAggregateExpr, RawWindowExpr,
};
use datafusion::logical_expr::{AggregateUDF, Expr, lit, when};

const QUANTILES: [&str; 5] =
    ["percentile_cont", "percentile_disc", "quantile_disc", "quantile", "approx_percentile_cont"];

#[derive(Debug)]
pub(crate) struct AggregateCalls {
    pub(super) string_agg: Arc<AggregateUDF>,
    pub(super) first_value: Arc<AggregateUDF>,
}

impl AggregateCalls {
    /// The column keeps the name that it has as `any_value`.
    fn first_not_null(&self, call: RawAggregateExpr) -> Expr {
        let RawAggregateExpr { func, args, distinct, filter, order_by, .. } = call;
        let mut call = AggregateFunction::new_udf(func, args, distinct, filter, order_by, None);
        let name = Expr::AggregateFunction(call.clone()).schema_name().to_string();
        call.func = Arc::clone(&self.first_value);
        call.params.null_treatment = Some(NullTreatment::IgnoreNulls);
        Expr::AggregateFunction(call).alias(name)
    }
}

impl ExprPlanner for AggregateCalls {
    fn plan_aggregate(
        &self,
        mut call: RawAggregateExpr,
    ) -> Result<PlannerResult<RawAggregateExpr>> {
        if call.func.name() == "listagg" {
            if !call.order_by.is_empty() && starts_with_sort_key(&call.args) {
                call.args.remove(0);
            }
            call.func = Arc::clone(&self.string_agg);
        }
        if call.func.name() == "any_value" && !call.order_by.is_empty() {
            return Ok(PlannerResult::Planned(self.first_not_null(call)));
        }
        add_default_separator(call.func.name(), &mut call.args);
        let quantiles = list_of_quantiles(call.func.name(), &call.args, &|args| {
            let RawAggregateExpr { func, distinct, filter, order_by, null_treatment, .. } =
                call.clone();
            let one =
                AggregateFunction::new_udf(func, args, distinct, filter, order_by, null_treatment);
            Expr::AggregateFunction(one)
        })?;
        Ok(quantiles.map_or(PlannerResult::Original(call), PlannerResult::Planned))
    }

    fn plan_window(&self, mut call: RawWindowExpr) -> Result<PlannerResult<RawWindowExpr>> {
        add_default_separator(call.func_def.name(), &mut call.args);
        let quantiles = list_of_quantiles(call.func_def.name(), &call.args, &|args| {
            let call = call.clone();
            let params = WindowFunctionParams {
                args,
                partition_by: call.partition_by,
                order_by: call.order_by,
                window_frame: call.window_frame,
                filter: call.filter,
                null_treatment: call.null_treatment,
                distinct: call.distinct,
            };
            Expr::from(WindowFunction { fun: call.func_def, params })
        })?;
        Ok(quantiles.map_or(PlannerResult::Original(call), PlannerResult::Planned))
    }
}

/// DataFusion puts the key of WITHIN GROUP before the arguments, except where `listagg(x ORDER BY x)`
/// has it there already. The separator is a literal, which tells the two apart.
fn starts_with_sort_key(args: &[Expr]) -> bool {
    match args {
        [_, second] => second.as_literal().is_none(),
        _ => args.len() > 2,
    }
}

fn add_default_separator(function: &str, args: &mut Vec<Expr>) {
    if matches!(function, "string_agg" | "listagg") && args.len() == 1 {
        args.push(lit(","));
    }
}

/// `None` unless this is a quantile with a list of fractions. `call_with` makes the call for one.
fn list_of_quantiles(
    function: &str,
    args: &[Expr],
    call_with: &dyn Fn(Vec<Expr>) -> Expr,
) -> Result<Option<Expr>> {
    let [value, Expr::ScalarFunction(list)] = args else { return Ok(None) };
    if !QUANTILES.contains(&function) || list.name() != "make_array" || list.args.is_empty() {
        return Ok(None);
    }
    let quantile = |fraction: &Expr| call_with(vec![value.clone(), fraction.clone()]);
    let quantiles: Vec<_> = list.args.iter().map(quantile).collect();
    let has_values = quantiles[0].clone().is_not_null();
    let name = format!("{function}({},{})", value.schema_name(), args[1].schema_name());
    Ok(Some(when(has_values, make_array(quantiles)).end()?.alias(name)))
}
