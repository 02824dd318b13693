//! What datafusion-proto drops from a window function without a word: `IGNORE NULLS`, `FILTER`, and
//! that the optimizer has reversed it to save a sort.
//!
//! DataFusion shows these only in `Debug` text. Any text that is not as expected keeps the window
//! on the coordinator.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, not_impl_err};
use datafusion::logical_expr::ReversedUDWF;
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_expr::window::{
    PlainAggregateWindowExpr, SlidingAggregateWindowExpr, StandardWindowExpr, WindowExpr,
};
use datafusion::physical_plan::windows::{
    BoundedWindowAggExec, WindowAggExec, WindowUDFExpr, create_udwf_window_expr,
};

use super::garbled;
use crate::compat;
use crate::plan::Plan;

#[derive(Clone, Copy, prost::Message)]
pub(super) struct Flags {
    #[prost(bool, tag = "1")]
    reversed: bool,
    #[prost(bool, tag = "2")]
    ignore_nulls: bool,
}

fn functions(node: &Plan) -> &[Arc<dyn WindowExpr>] {
    let whole = node.downcast_ref().map(WindowAggExec::window_expr);
    whole.or_else(|| node.downcast_ref().map(BoundedWindowAggExec::window_expr)).unwrap_or_default()
}

fn aggregate(window: &dyn WindowExpr) -> Option<&AggregateFunctionExpr> {
    let any = window.as_any();
    let plain = any.downcast_ref().map(PlainAggregateWindowExpr::get_aggregate_expr);
    plain.or_else(|| any.downcast_ref().map(SlidingAggregateWindowExpr::get_aggregate_expr))
}

fn builtin(window: &dyn WindowExpr) -> Option<&WindowUDFExpr> {
    window
        .as_any()
        .downcast_ref::<StandardWindowExpr>()?
        .get_standard_func_expr()
        .as_any()
        .downcast_ref()
}

/// One entry for each window function of `node`.
pub(super) fn flags(node: &Plan) -> Result<Vec<Flags>> {
    let of = |window: &dyn WindowExpr| {
        if let Some(aggregate) = aggregate(window) {
            let reversed = aggregate.is_reversed();
            let flags = Flags { reversed, ignore_nulls: aggregate.ignore_nulls() };
            return compat::has_no_filter(window).then_some(flags);
        }
        let function = builtin(window)?;
        let reversed = compat::window_flag(function, compat::IS_REVERSED)?;
        Some(Flags { reversed, ignore_nulls: compat::window_flag(function, compat::IGNORE_NULLS)? })
    };
    let known = |window: &Arc<dyn WindowExpr>| match of(&**window) {
        Some(flags) => Ok(flags),
        None => not_impl_err!("{} cannot be sent to a worker", window.name()),
    };
    functions(node).iter().map(known).collect()
}

/// Gives a decoded node its flags back.
pub(super) fn restore(node: Plan, flags: &[Flags]) -> Result<Plan> {
    let (true, [input]) =
        (flags.iter().any(|f| f.reversed || f.ignore_nulls), &node.children()[..])
    else {
        return Ok(node);
    };
    let restored = functions(&node).iter().zip(flags);
    let restored = restored.map(|(window, flags)| with_flags(&**window, *flags, input.schema()));
    let windows = restored.collect::<Result<_>>()?;
    let input = Arc::clone(input);
    // The last argument matters only to the optimizer, which has had its turn.
    Ok(match node.downcast_ref::<BoundedWindowAggExec>() {
        Some(exec) => Arc::new(BoundedWindowAggExec::try_new(
            windows,
            input,
            exec.input_order_mode.clone(),
            true,
        )?),
        None => Arc::new(WindowAggExec::try_new(windows, input, true)?),
    })
}

fn with_flags(
    window: &dyn WindowExpr,
    flags: Flags,
    schema: SchemaRef,
) -> Result<Arc<dyn WindowExpr>> {
    let partition = window.partition_by();
    let order = window.order_by();
    let name = window.name().to_owned();
    let frame = Arc::clone(window.get_window_frame());
    if let Some(aggregate) = aggregate(window) {
        let function =
            AggregateExprBuilder::new(aggregate.fun().clone().into(), aggregate.expressions())
                .schema(schema)
                .alias(name)
                .with_distinct(aggregate.is_distinct())
                .with_ignore_nulls(flags.ignore_nulls)
                .with_reversed(flags.reversed);
        let function = Arc::new(function.build()?);
        return Ok(match window.as_any().is::<PlainAggregateWindowExpr>() {
            true => {
                Arc::new(PlainAggregateWindowExpr::new(function, partition, order, frame, None))
            }
            false => {
                Arc::new(SlidingAggregateWindowExpr::new(function, partition, order, frame, None))
            }
        });
    }
    let decoded = builtin(window).ok_or_else(|| garbled("a window function is unknown"))?;
    let make =
        |fun| create_udwf_window_expr(fun, decoded.args(), &schema, name, flags.ignore_nulls);
    // The only way to a reversed function is to reverse its opposite.
    let function = match &decoded.fun().reverse_expr() {
        ReversedUDWF::Reversed(opposite) if flags.reversed => make(opposite)?.reverse_expr(),
        _ => Some(make(decoded.fun())?),
    };
    let function = function.ok_or_else(|| garbled("a window function cannot be reversed"))?;
    Ok(Arc::new(StandardWindowExpr::new(function, partition, order, frame)))
}
