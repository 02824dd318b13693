//! Finds the values that an expression compares, sorts or chooses among, whatever its syntax.
//!
//! `decimals`, `timestamps` and `intervals` then bring them to a form in which DataFusion's coercion
//! and Arrow's comparison are right. Every method says whether it has changed anything. Values whose
//! types cannot be told are left for DataFusion to complain about.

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
use super::{decimals, extremes, intervals};

pub(super) struct Comparisons<'a> {
    pub schema: &'a DFSchema,
    pub session_zone: Option<&'a str>,
}

impl Comparisons<'_> {
    /// Looks only at the top of `expr`.
    pub fn rewrite(&self, expr: &mut Expr) -> Result<bool> {
        Ok(match expr {
            Expr::BinaryExpr(BinaryExpr { left, op, right }) if compares(*op) => {
                self.align(&mut [left, right])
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
                is_replaced || is_sorted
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
                self.align_typed(&mut [left, right], &[left_type, right_type])
            }
            _ => false,
        }
    }

    /// For values that are compared with each other.
    fn align(&self, values: &mut [&mut Expr]) -> bool {
        self.types(values).is_some_and(|types| self.align_typed(values, &types))
    }

    pub fn sort_keys(&self, keys: &mut [Sort]) -> bool {
        let mut is_changed = false;
        for key in keys {
            if let Ok(data_type @ DataType::Interval(_)) = key.expr.get_type(self.schema) {
                is_changed |= intervals::align(&mut [&mut key.expr], &[data_type]);
            }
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
        if !values.iter().any(|value| timestamps::is_far_literal(value)) {
            return false;
        }
        let Self { schema, session_zone } = *self;
        let Some(types) = self.types(values) else { return false };
        Meeting { values, types: &types, schema, session_zone }.coarsen()
    }

    fn with_subquery(&self, value: &mut Expr, subquery: &mut Subquery) -> Result<bool> {
        let rows = Arc::clone(&subquery.subquery);
        let [field] = &rows.schema().fields()[..] else { return Ok(false) };
        let Ok(value_type) = value.get_type(self.schema) else { return Ok(false) };
        let column = Expr::from(rows.schema().qualified_field(0));
        let mut aligned = column.clone();
        let types = [value_type, field.data_type().clone()];
        let is_changed = self.align_typed(&mut [value, &mut aligned], &types);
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
            _ => return false,
        };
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
        self.choice(&mut args)
    }

    fn window(&self, call: &mut WindowFunction) -> bool {
        let is_replaced = match &mut call.fun {
            WindowFunctionDefinition::AggregateUDF(function) => {
                self.extreme(function, &call.params.args)
            }
            WindowFunctionDefinition::WindowUDF(_) => false,
        };
        // An offset of RANGE is added to the key, which must then keep its type.
        let frame = &call.params.window_frame;
        let has_offset = frame.units == WindowFrameUnits::Range && !frame.free_range();
        let is_sorted = !has_offset && self.sort_keys(&mut call.params.order_by);
        is_replaced || is_sorted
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
