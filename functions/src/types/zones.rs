//! Makes TIMESTAMPTZ and `now()` instants, shown in the session's time zone or else in UTC.
//!
//! DataFusion gives them no zone unless the session has set one. A default for that setting would also
//! put a zone on the results of `to_timestamp` and its relatives, so only these two get it.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use datafusion::common::config::ConfigOptions;
use datafusion::common::{Result, ScalarValue, exec_err};
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    ColumnarValue, Documentation, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, lit,
};
use datafusion::sql::sqlparser::ast::{self, TimezoneInfo};

pub(super) const DEFAULT_ZONE: &str = "UTC";

pub(super) fn session_zone(options: &ConfigOptions) -> Option<&str> {
    options.execution.time_zone.as_ref().map(|zone| zone.as_str())
}

fn zone_of_instants(options: &ConfigOptions) -> Arc<str> {
    session_zone(options).unwrap_or(DEFAULT_ZONE).into()
}

/// Plans the type TIMESTAMPTZ for one session.
#[derive(Debug)]
pub struct ZonedTypes {
    zone: Arc<str>,
}

impl ZonedTypes {
    pub fn new(options: &ConfigOptions) -> Self {
        Self { zone: zone_of_instants(options) }
    }
}

impl TypePlanner for ZonedTypes {
    fn plan_type_field(&self, sql_type: &ast::DataType) -> Result<Option<FieldRef>> {
        let ast::DataType::Timestamp(precision, TimezoneInfo::Tz | TimezoneInfo::WithTimeZone) =
            sql_type
        else {
            return Ok(None);
        };
        let unit = match precision.unwrap_or(9) {
            0 => TimeUnit::Second,
            3 => TimeUnit::Millisecond,
            6 => TimeUnit::Microsecond,
            9 => TimeUnit::Nanosecond,
            _ => return Ok(None),
        };
        let data_type = DataType::Timestamp(unit, Some(Arc::clone(&self.zone)));
        Ok(Some(Arc::new(Field::new("", data_type, true))))
    }
}

pub(super) fn now() -> Arc<ScalarUDF> {
    let original = datafusion::functions::datetime::now(&ConfigOptions::default());
    Arc::new(ScalarUDF::new_from_impl(Now { original, zone: DEFAULT_ZONE.into() }))
}

/// The start of the query. It counts microseconds, so that it can meet the year 9999.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Now {
    /// DataFusion's function, for its names and its documentation.
    original: Arc<ScalarUDF>,
    zone: Arc<str>,
}

impl ScalarUDFImpl for Now {
    fn name(&self) -> &str {
        self.original.name()
    }

    fn aliases(&self) -> &[String] {
        self.original.aliases()
    }

    fn signature(&self) -> &Signature {
        self.original.signature()
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.original.documentation()
    }

    fn with_updated_config(&self, options: &ConfigOptions) -> Option<ScalarUDF> {
        let original = Arc::clone(&self.original);
        Some(ScalarUDF::new_from_impl(Self { original, zone: zone_of_instants(options) }))
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Timestamp(TimeUnit::Microsecond, Some(Arc::clone(&self.zone))))
    }

    fn return_field_from_args(&self, _: ReturnFieldArgs) -> Result<FieldRef> {
        Ok(Arc::new(Field::new(self.name(), self.return_type(&[])?, false)))
    }

    fn simplify(&self, args: Vec<Expr>, context: &SimplifyContext) -> Result<ExprSimplifyResult> {
        let Some(start) = context.query_execution_start_time() else {
            return Ok(ExprSimplifyResult::Original(args));
        };
        let zone = Some(Arc::clone(&self.zone));
        let instant = ScalarValue::TimestampMicrosecond(Some(start.timestamp_micros()), zone);
        Ok(ExprSimplifyResult::Simplified(lit(instant)))
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        exec_err!("now() has a value only within a query")
    }
}
