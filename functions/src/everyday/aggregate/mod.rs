//! Aggregates: new ones, and further names and abilities for DataFusion's.
//!
//! Each has a state that travels between the partial and the final step, and works over any window
//! frame. `count_if` and `arg_max` turn into DataFusion's own aggregates under GROUP BY, which are
//! faster with many groups, and use their own accumulators in windows.

mod adapted;
mod arg_extreme;
mod calls;
mod count_if;
mod tally;

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::logical_expr::AggregateUDF;

use self::adapted::Adapted;
use self::arg_extreme::ArgExtreme;
use self::calls::AggregateCalls;
use self::count_if::CountIf;
use self::tally::{Pick, Tallied};

/// Adds to `functions`, and gives the planner that their calls need.
pub(super) fn install(functions: &mut Vec<Arc<AggregateUDF>>) -> AggregateCalls {
    let known = functions.clone();
    let find = |name: &str| {
        let function = known.iter().rfind(|function| function.name() == name);
        Arc::clone(function.expect("DataFusion's aggregates are registered first"))
    };
    let string_agg = Arc::new(Adapted::new(find("string_agg"), &["group_concat"]).into());
    let added: [AggregateUDF; _] = [
        Adapted::new(find("any_value"), &["arbitrary"]).into(),
        Adapted::new(find("approx_distinct"), &["approx_count_distinct"])
            .with_floats_as_text()
            .into(),
        Adapted::new(
            find("approx_percentile_cont"),
            &["approx_percentile", "approx_quantile", "percentile_approx"],
        )
        .into(),
        Adapted::ordered_set("listagg", find("string_agg")).into(),
        find("array_agg").as_ref().clone().with_aliases(["list"]),
        CountIf::new("count_if", find("sum")).into(),
        CountIf::new("countif", find("sum")).into(),
        Tallied::new("mode", Pick::Commonest).into(),
        Tallied::new("percentile_disc", Pick::Quantile).into(),
        Tallied::new("quantile_disc", Pick::Quantile).into(),
        Tallied::new("quantile", Pick::Quantile).into(),
    ];
    functions.extend(added.map(Arc::new));
    functions.push(Arc::clone(&string_agg));
    for name in ["arg_max", "argmax", "max_by"] {
        functions.push(Arc::new(ArgExtreme::greatest(name, find("first_value")).into()));
    }
    for name in ["arg_min", "argmin", "min_by"] {
        functions.push(Arc::new(ArgExtreme::least(name, find("first_value")).into()));
    }
    AggregateCalls { string_agg, first_value: find("first_value") }
}

fn without_dictionary(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Dictionary(_, values) => without_dictionary(values),
        other => other.clone(),
    }
}
