//! Finds the values that an expression compares, sorts or chooses among, whatever its syntax.
//!
//! `decimals`, `floats`, `timestamps` and `intervals` then bring them to a form in which DataFusion's
//! coercion and Arrow's comparison are right. Every method says whether it has changed anything. Values
//! whose types cannot be told are left for DataFusion to complain about.

use std::mem::take;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr::{ScalarFunction, Sort, WindowFunction};
use datafusion::logical_expr::{
    AggregateUDF, BinaryExpr, Case, Expr, ExprSchemable, LogicalPlan, Operator, Projection,
    Subquery, WindowFrameUnits, WindowFunctionDefinition, cast,
};

use super::timestamps::{self, Meeting};
use super::{decimals, extremes, floats, intervals};
use crate::partitions;

/// The functions and aggregates whose result depends on the order or equality of their arguments.
const COMPARING_FUNCTIONS: &[&str] = &[
    "least",
    "greatest",
    "nullif",
    "min",
    "max",
    "median",
    "mode",
    "percentile_cont",
    "percentile_disc",
    "quantile",
    "quantile_disc",
    "arg_min",
    "arg_max",
    "argmin",
    "argmax",
    "min_by",
    "max_by",
];

pub(super) struct Comparisons<'a> {
    pub schema: &'a DFSchema,
    pub session_zone: Option<&'a str>,
}

impl Comparisons<'_> {
    /// Looks only at the top of `expr`.
    pub fn rewrite(&self, expr: &mut Expr) -> Result<bool> {
        Ok(match expr {
            Expr::BinaryExpr(BinaryExpr { left, op, right }) if compares(*op) => {
                let is_aligned = self.align(&mut [left, right]);
                floats::order_against_fixed(expr, self.schema)? || is_aligned
            }
            Expr::Between(between) => {
                self.align(&mut [&mut between.expr, &mut between.low, &mut between.high])
            }
            Expr::InList(list) => {
                let mut values: Vec<_> =
                    [&mut *list.expr].into_iter().chain(&mut list.list).collect();
                self.align(&mut values)
            }
            Expr::InSubquery(test) => self.with_subquery(&mut test.expr, &mut test.subquery)?,
            Expr::SetComparison(test) => self.with_subquery(&mut test.expr, &mut test.subquery)?,
            Expr::Case(case) => self.case(case),
            Expr::ScalarFunction(call) => self.function(call),
            Expr::AggregateFunction(call) => {
                let is_replaced = self.extreme(&mut call.func, &call.params.args);
                // With DISTINCT, the keys must be the arguments themselves.
                let is_sorted = !call.params.distinct && self.sort_keys(&mut call.params.order_by);
                let params = &mut call.params;
                let is_united = self.arguments(call.func.name(), &mut params.args, params.distinct);
                if is_united && params.distinct {
                    for key in &mut params.order_by {
                        self.one_nan(&mut key.expr);
                    }
                }
                is_replaced || is_sorted || is_united
            }
            Expr::WindowFunction(call) => self.window(call),
            _ => false,
        })
    }

    /// For a pair of a join's keys. The two inputs may have columns of one name.
    pub fn align_keys(
        &self,
        left: &mut Expr,
        left_input: &LogicalPlan,
        right: &mut Expr,
        right_input: &LogicalPlan,
    ) -> bool {
        match (left.get_type(left_input.schema()), right.get_type(right_input.schema())) {
            (Ok(left_type), Ok(right_type)) => {
                self.align_varying(&mut [left, right], &[left_type, right_type])
            }
            _ => false,
        }
    }

    /// For values that are compared with each other.
    fn align(&self, values: &mut [&mut Expr]) -> bool {
        let Some(types) = self.types(values) else { return false };
        // No NaN equals a fixed number or lies between two, whatever its bits.
        let is_against_fixed = match &*values {
            [left, right] => floats::is_fixed(left) || floats::is_fixed(right),
            _ => values.iter().skip(1).all(|value| floats::is_fixed(value)),
        };
        match is_against_fixed {
            true => self.align_typed(values, &types),
            false => self.align_varying(values, &types),
        }
    }

    /// For compared values of which more than one may be NaN.
    fn align_varying(&self, values: &mut [&mut Expr], types: &[DataType]) -> bool {
        let has_floats = floats::align(values, types);
        self.align_typed(values, types) || has_floats
    }

    /// For a value that rows are sorted or partitioned by.
    fn key(&self, key: &mut Expr) -> bool {
        match key.get_type(self.schema) {
            Ok(data_type @ DataType::Interval(_)) => intervals::align(&mut [key], &[data_type]),
            _ => self.float_key(key),
        }
    }

    fn float_key(&self, key: &mut Expr) -> bool {
        key.get_type(self.schema).is_ok_and(|kind| floats::wrap(&floats::SORT_KEY, key, &kind))
    }

    fn one_nan(&self, value: &mut Expr) -> bool {
        value.get_type(self.schema).is_ok_and(|kind| floats::wrap(&floats::ONE_NAN, value, &kind))
    }

    /// For the arguments of a function, which may compare them.
    fn arguments(&self, function: &str, args: &mut [Expr], is_distinct: bool) -> bool {
        if !is_distinct && !COMPARING_FUNCTIONS.contains(&function) {
            return false;
        }
        let mut is_changed = false;
        for arg in args {
            is_changed |= if function == "count" { self.key(arg) } else { self.one_nan(arg) };
        }
        is_changed
    }

    pub fn sort_keys(&self, keys: &mut [Sort]) -> bool {
        let mut is_changed = false;
        for key in keys {
            is_changed |= self.key(&mut key.expr);
        }
        is_changed
    }

    fn types(&self, values: &[&mut Expr]) -> Option<Vec<DataType>> {
        values.iter().map(|value| value.get_type(self.schema).ok()).collect()
    }

    fn align_typed(&self, values: &mut [&mut Expr], types: &[DataType]) -> bool {
        let Self { schema, session_zone } = *self;
        decimals::align(values, types)
            || intervals::align(values, types)
            || Meeting { values, types, schema, session_zone }.align()
    }

    /// For values of which one is the result, as in `coalesce(till, DATE '9999-12-31')`.
    fn choice(&self, values: &mut [&mut Expr]) -> bool {
        let Some(types) = self.types(values) else { return false };
        if !values.iter().any(|value| timestamps::is_far_literal(value)) {
            return false;
        }
        let Self { schema, session_zone } = *self;
        Meeting { values, types: &types, schema, session_zone }.coarsen()
    }

    fn with_subquery(&self, value: &mut Expr, subquery: &mut Subquery) -> Result<bool> {
        let rows = Arc::clone(&subquery.subquery);
        let [field] = &rows.schema().fields()[..] else { return Ok(false) };
        let Ok(value_type) = value.get_type(self.schema) else { return Ok(false) };
        let column = Expr::from(rows.schema().qualified_field(0));
        let mut aligned = column.clone();
        let types = [value_type, field.data_type().clone()];
        let is_changed = self.align_varying(&mut [value, &mut aligned], &types);
        if aligned != column {
            let projection = Projection::try_new(vec![aligned], rows)?;
            subquery.subquery = Arc::new(LogicalPlan::Projection(projection));
        }
        Ok(is_changed)
    }

    fn case(&self, case: &mut Case) -> bool {
        let branches = case.when_then_expr.iter_mut();
        let (mut tests, mut results): (Vec<_>, Vec<_>) =
            branches.map(|(test, result)| (&mut **test, &mut **result)).unzip();
        results.extend(case.else_expr.as_deref_mut());
        let is_chosen = self.choice(&mut results);
        let Some(operand) = case.expr.as_deref_mut() else { return is_chosen };
        tests.insert(0, operand);
        self.align(&mut tests) || is_chosen
    }

    fn function(&self, call: &mut ScalarFunction) -> bool {
        let by_length = match call.name() {
            "least" => Some(&intervals::SHORTEST),
            "greatest" => Some(&intervals::LONGEST),
            "coalesce" | "nvl" | "nullif" => None,
            name if name == partitions::SORT_BYTES.name => {
                return call.args.iter_mut().filter_map(|key| self.key(key).then_some(())).count()
                    > 0;
            }
            _ => return false,
        };
        let is_united = self.arguments(call.func.name(), &mut call.args, false);
        let mut args: Vec<_> = call.args.iter_mut().collect();
        if let Some(kernel) = by_length
            && self.types(&args).is_some_and(|types| intervals::need_lengths(&types))
        {
            for arg in args {
                *arg = cast(take(arg), intervals::INTERVAL);
            }
            call.func = kernel.function();
            return true;
        }
        self.choice(&mut args) || is_united
    }

    fn window(&self, call: &mut WindowFunction) -> bool {
        let mut is_changed = match &mut call.fun {
            WindowFunctionDefinition::AggregateUDF(function) => {
                self.extreme(function, &call.params.args)
            }
            WindowFunctionDefinition::WindowUDF(_) => false,
        };
        // An offset of RANGE is added to the key, which must then keep its type.
        let frame = &call.params.window_frame;
        let has_offset = frame.units == WindowFrameUnits::Range && !frame.free_range();
        let params = &mut call.params;
        for Sort { expr: key, .. } in &mut params.order_by {
            is_changed |= if has_offset { self.float_key(key) } else { self.key(key) };
        }
        for key in &mut params.partition_by {
            is_changed |= self.key(key);
        }
        self.arguments(call.fun.name(), &mut params.args, params.distinct) || is_changed
    }

    /// Replaces `min` and `max` of an interval.
    fn extreme(&self, function: &mut Arc<AggregateUDF>, args: &[Expr]) -> bool {
        let by_length = match function.name() {
            "min" => extremes::interval_min,
            "max" => extremes::interval_max,
            _ => return false,
        };
        let is_interval = |arg: &Expr| matches!(arg.get_type(self.schema), Ok(intervals::INTERVAL));
        if !args.first().is_some_and(is_interval) {
            return false;
        }
        *function = by_length();
        true
    }
}

fn compares(op: Operator) -> bool {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    matches!(op, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
}
