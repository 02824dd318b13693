//! The rules of numbers and times, where DataFusion's own would give a wrong value or none.
//!
//! They apply at four moments:
//!
//! | when | who | what |
//! |---|---|---|
//! | before planning | `literals`, in `flightx-sql` | numbers too long for a double, and timestamps too far for nanoseconds |
//! | while planning | `operators`, `zones` | whatever decides the type of a result |
//! | before DataFusion coerces types | `rules`, `comparisons`, `mixed`, `checkpoints` | the type in which values are compared or chosen, and cuts in deep calls |
//! | after it | `rules`, `groups`, `copies` | checks for overflow, exact casts of literals, keys of groups, and a bound on nesting |
//!
//! `integers`, `decimals`, `floats`, `timestamps` and `intervals` each know one kind of value. What they
//! put into a plan is a cast or a named function, so it reaches the workers like any other
//! expression. A cast does not show in a column's name, and `rules` keeps the names of all that it rewrites.

mod checked_total;
mod checkpoints;
mod comparisons;
mod copies;
mod decimals;
mod exact;
mod extremes;
mod floats;
mod groups;
mod integers;
mod interval_total;
mod intervals;
mod mended;
mod mixed;
mod operators;
mod rules;
mod sum;
mod timestamps;
mod totals;
mod truncation;
mod zones;

use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;
use datafusion::functions::{datetime, math};

use self::mended::{mended, unless_empty};
use crate::sliding;

pub use self::exact::{DOUBLE_DIGITS, Exact};
pub use self::integers::{check_all, only_overflows};
pub use self::rules::prepare_view;
pub use self::timestamps::is_far;
pub use self::zones::ZonedTypes;

pub(crate) fn install(mut builder: SessionStateBuilder) -> SessionStateBuilder {
    // Of two functions with one name, the later counts.
    let scalars = builder.scalar_functions().get_or_insert_default();
    scalars.extend(integers::KERNELS.iter().map(|kernel| kernel.function()));
    scalars.extend(intervals::KERNELS.iter().map(|kernel| kernel.function()));
    scalars.extend(floats::KERNELS.iter().map(|kernel| kernel.function()));
    scalars.extend([
        timestamps::CLAMP.function(),
        copies::FIRST_PRESENT.function(),
        checkpoints::function(),
    ]);
    scalars.extend([zones::now(), mended(datetime::date_trunc(), truncation::truncate)]);
    scalars.extend([math::floor(), math::ceil()].map(|it| mended(it, unless_empty)));

    let aggregates = builder.aggregate_functions().get_or_insert_default();
    aggregates.extend([sum::sum(), sum::duration_avg()]);
    aggregates.extend([extremes::interval_min(), extremes::interval_max()]);
    let twins = sliding::twins(aggregates);
    aggregates.extend(twins);

    builder.expr_planners().get_or_insert_default().insert(0, Arc::new(operators::Operators));

    let analyzer = builder.analyzer().get_or_insert_default();
    analyzer.rules.insert(0, Arc::new(rules::BeforeCoercion));
    analyzer.rules.push(Arc::new(rules::AfterCoercion));
    builder
}
