//! Functions of dates, timestamps and intervals.
//!
//! They compute with chrono and give timestamps in microseconds, so they reach far beyond the year
//! 9999. A timestamp with a zone is read by the clocks of that zone.

mod arithmetic;
mod calendar;
mod epoch;
mod format;
mod parts;
mod patterns;
mod series;

use arrow::datatypes::{DataType, TimeUnit};

pub(super) use patterns::{from_java, from_mysql, from_postgres};
pub(super) use series::extend_series;

use super::scalar::Function;

const TIMESTAMP: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);

pub(super) fn functions() -> Vec<Function> {
    let families =
        [parts::functions(), arithmetic::functions(), epoch::functions(), format::functions()];
    families.into_iter().flatten().collect()
}
