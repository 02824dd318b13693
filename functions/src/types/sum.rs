//! A `sum` that fails where DataFusion's would wrap around, and that counts the true among booleans.
//!
//! It takes the place of DataFusion's under the same name, and leaves to it what cannot wrap, such as
//! doubles. `totals`, `interval_total` and `checked_total` add the rest. The average of durations is
//! here too, since its sum can wrap.

use std::sync::{Arc, LazyLock};

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::types::logical_boolean;
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::functions_aggregate::sum::Sum;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Coercion, Documentation, Expr, ExprSchemable,
    GroupsAccumulator, Operator, ReversedUDAF, SetMonotonicity, Signature, TypeSignature,
    TypeSignatureClass, Volatility, WindowFunctionDefinition,
};

use super::checked_total::CheckedTotal;
use super::integers;
use super::interval_total::IntervalTotal;
use super::intervals::INTERVAL;
use super::totals::{GroupTotals, Total, WIDE, list_item};

/// A sum's type has ten digits more than its values. Up to this many, it would take over 10^13 rows
/// to fill 128 bits.
const SAFE_SUM_DIGITS: u8 = 35;

pub(super) fn sum() -> Arc<AggregateUDF> {
    static SUM: LazyLock<Arc<AggregateUDF>> = LazyLock::new(|| {
        let original = Sum::new();
        let numbers = original.signature().type_signature.clone();
        let boolean = Coercion::new_exact(TypeSignatureClass::Native(logical_boolean()));
        let mut accepted = match numbers {
            TypeSignature::OneOf(choices) => choices,
            other => vec![other],
        };
        accepted.push(TypeSignature::Coercible(vec![boolean]));
        let signature = Signature::one_of(accepted, Volatility::Immutable);
        Arc::new(AggregateUDF::new_from_impl(CheckedSum { original, signature }))
    });
    Arc::clone(&SUM)
}

pub(super) fn duration_avg() -> Arc<AggregateUDF> {
    let signature = Signature::any(1, Volatility::Immutable);
    Arc::new(AggregateUDF::new_from_impl(DurationAvg { signature }))
}

/// Replaces an aggregate that could wrap around, and says whether it has.
pub(super) fn check(expr: &mut Expr, schema: &DFSchema) -> bool {
    let (function, args) = match expr {
        Expr::AggregateFunction(call) => (&mut call.func, &call.params.args),
        Expr::WindowFunction(call) => match &mut call.fun {
            WindowFunctionDefinition::AggregateUDF(function) => (function, &call.params.args),
            WindowFunctionDefinition::WindowUDF(_) => return false,
        },
        _ => return false,
    };
    let is_duration = |arg: &Expr| matches!(arg.get_type(schema), Ok(DataType::Duration(_)));
    *function = match function.name() {
        "avg" if args.first().is_some_and(is_duration) => duration_avg(),
        // A rewrite may have used DataFusion's own. A worker would take that name for this one.
        "sum" if *function != sum() => sum(),
        _ => return false,
    };
    true
}

fn can_wrap(result_type: &DataType) -> bool {
    match result_type {
        DataType::Int64 | DataType::UInt64 | DataType::Duration(_) => true,
        DataType::Decimal128(precision, _) => *precision > SAFE_SUM_DIGITS,
        _ => false,
    }
}

fn adds_intervals(args: &AccumulatorArgs) -> bool {
    *args.return_type() == INTERVAL && !args.is_distinct
}

fn adds_one_by_one(args: &AccumulatorArgs) -> bool {
    let is_wide = matches!(args.return_type(), DataType::Decimal256(..));
    is_wide || (*args.return_type() == INTERVAL && args.is_distinct)
}

/// The columns of [`Total::state`].
fn total_fields(args: &StateFieldsArgs, is_mean: bool) -> Vec<FieldRef> {
    let field = |part, kind| Arc::new(Field::new(format_state_name(args.name, part), kind, true));
    match (args.is_distinct, is_mean) {
        (true, _) => vec![field("distinct", DataType::List(list_item()))],
        (false, false) => vec![field("sum", WIDE)],
        (false, true) => vec![field("sum", WIDE), field("count", DataType::UInt64)],
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct CheckedSum {
    original: Sum,
    signature: Signature,
}

impl AggregateUDFImpl for CheckedSum {
    fn name(&self) -> &str {
        self.original.name()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.original.documentation()
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        match types {
            [DataType::Boolean] => Ok(DataType::Int64),
            [DataType::Decimal32(_, scale) | DataType::Decimal64(_, scale)] => {
                Ok(DataType::Decimal128(38, *scale))
            }
            _ => self.original.return_type(types),
        }
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        match can_wrap(args.return_type()) {
            true => Ok(total_fields(&args, false)),
            false => self.original.state_fields(args),
        }
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        match can_wrap(args.return_type()) {
            true => Ok(Box::new(Total::new(args.return_type(), false, args.is_distinct))),
            false if adds_intervals(&args) => Ok(Box::<IntervalTotal>::default()),
            false if adds_one_by_one(&args) => {
                Ok(Box::new(CheckedTotal::new(args.return_type(), args.is_distinct)?))
            }
            false => self.original.accumulator(args),
        }
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        match can_wrap(args.return_type()) || adds_intervals(&args) || adds_one_by_one(&args) {
            true => self.accumulator(args),
            false => self.original.create_sliding_accumulator(args),
        }
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        !args.is_distinct && !adds_intervals(&args) && !adds_one_by_one(&args)
    }

    fn create_groups_accumulator(
        &self,
        args: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        match can_wrap(args.return_type()) {
            true => Ok(Box::new(GroupTotals::new(args.return_type()))),
            false => self.original.create_groups_accumulator(args),
        }
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn set_monotonicity(&self, data_type: &DataType) -> SetMonotonicity {
        self.original.set_monotonicity(data_type)
    }

    /// DataFusion turns `sum(x + 2)` into `sum(x) + 2 * count(x)`, whose operators need checks too.
    fn simplify_expr_op_literal(
        &self,
        call: &AggregateFunction,
        arg: &Expr,
        op: Operator,
        literal: &Expr,
        arg_is_left: bool,
    ) -> Result<Option<Expr>> {
        let split = self.original.simplify_expr_op_literal(call, arg, op, literal, arg_is_left)?;
        // The type of each operator shows in its last operand, which needs no columns.
        split.map(|split| integers::check_all(split, &DFSchema::empty())).transpose()
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct DurationAvg {
    signature: Signature,
}

impl AggregateUDFImpl for DurationAvg {
    fn name(&self) -> &str {
        "duration_avg"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        match types {
            [duration @ DataType::Duration(_)] => Ok(duration.clone()),
            _ => plan_err!("duration_avg takes the difference of two timestamps"),
        }
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        Ok(total_fields(&args, true))
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Total::new(args.return_type(), true, args.is_distinct)))
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }
}
