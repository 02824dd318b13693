//! Calls and operators that are planned as some other expression.
//!
//! DataFusion's SQL planner shows every call and operator to [`Macros`], with the types of the
//! arguments. `if` becomes a CASE there, so it is lazy, and `->` becomes `json_extract`. A few of
//! DataFusion's own functions are sent elsewhere for arguments that they refuse or misread.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{DFSchema, Result, internal_datafusion_err, internal_err, plan_err};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr, RawScalarExpr};
use datafusion::logical_expr::{
    Case, ColumnarValue, Expr, ExprSchemable, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, cast, lit,
};
use datafusion::sql::sqlparser::ast::BinaryOperator;

use super::scalar::{Kind, any_arguments};
use super::time;

/// The names that exist only to be expanded, besides the synonyms.
const NAMES: [&str; 5] = ["if", "iff", "iif", "date", "date_format"];

/// Another name for a function, and the function.
const SYNONYMS: [(&str, &str); 10] = [
    ("ceiling", "ceil"),
    ("endswith", "ends_with"),
    ("is_nan", "isnan"),
    ("lcase", "lower"),
    ("list_value", "make_array"),
    ("prefix", "starts_with"),
    ("startswith", "starts_with"),
    ("suffix", "ends_with"),
    ("ucase", "upper"),
    ("unix_timestamp", "to_unixtime"),
];

#[derive(Debug)]
pub(super) struct Macros {
    /// What an expansion may call.
    functions: HashMap<String, Arc<ScalarUDF>>,
}

impl Macros {
    pub fn new(functions: &[Arc<ScalarUDF>]) -> Self {
        let by_name = functions.iter().map(|f| (f.name().to_owned(), Arc::clone(f)));
        Self { functions: by_name.collect() }
    }

    /// The functions to register, since the SQL planner refuses a name that it does not know.
    pub fn names(&self) -> Vec<Arc<ScalarUDF>> {
        let names = NAMES.into_iter().chain(SYNONYMS.map(|(synonym, _)| synonym));
        names.map(|name| Arc::new(MacroName { name, signature: any_arguments() }.into())).collect()
    }

    fn call(&self, name: &str, args: Vec<Expr>) -> Result<Expr> {
        let function = self.functions.get(name);
        Ok(function.ok_or_else(|| internal_datafusion_err!("{name} is not registered"))?.call(args))
    }

    /// `None` leaves the call as it is.
    fn expand(&self, name: &str, args: &[Expr], schema: &DFSchema) -> Result<Option<Expr>> {
        crate::Scope::check()?;
        if let Some((_, function)) = SYNONYMS.iter().find(|(synonym, _)| *synonym == name) {
            return self.call(function, args.to_vec()).map(Some);
        }
        let type_of = |expr: &Expr| expr.get_type(schema).unwrap_or(DataType::Null);
        let expanded = match (name, args) {
            ("if" | "iff" | "iif", _) => case(name, args)?,
            ("date", [value]) => cast(value.clone(), DataType::Date32),
            ("date", _) => return plan_err!("date takes one argument"),
            ("date_format", [time, pattern]) => self.date_format(time, pattern, &type_of(time))?,
            ("date_format", _) => return plan_err!("date_format takes (date or timestamp, text)"),
            ("to_char", [time, pattern]) if is_point_in_time(&type_of(time)) => {
                let Some(pattern) = text_of(pattern).filter(|text| !text.contains('%')) else {
                    return Ok(None);
                };
                self.call(name, vec![time.clone(), lit(time::from_postgres(pattern)?)])?
            }
            // As `extract`, a comparison with a year becomes a range, which can prune files.
            ("year", [date]) if type_of(date) == DataType::Date32 => {
                let year = self.call("date_part", vec![lit("year"), date.clone()])?;
                cast(year, DataType::Int64).alias(format!("year({})", date.schema_name()))
            }
            // DataFusion would count the characters of the list as it is printed.
            ("character_length", [list]) if is_list(&type_of(list)) => {
                self.call("len", args.to_vec())?
            }
            ("from_unixtime", [seconds]) if has_fraction(&type_of(seconds)) => {
                self.call("timestamp_seconds", args.to_vec())?
            }
            ("strptime" | "try_strptime", [_, format])
                if text_of(format).is_some_and(reads_zone) =>
            {
                let zoned = DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()));
                cast(self.call(name, args.to_vec())?, zoned)
            }
            _ => return Ok(None),
        };
        Ok(Some(expanded))
    }

    /// A pattern without `%` is Spark's. One with `%i`, which `to_char` lacks, is Trino's or MySQL's.
    fn date_format(&self, time: &Expr, pattern: &Expr, time_type: &DataType) -> Result<Expr> {
        let translated = match text_of(pattern).filter(|_| is_point_in_time(time_type)) {
            Some(text) if !text.contains('%') => lit(time::from_java(text)?),
            Some(text) if has_code(text, "%i") => lit(time::from_mysql(text)?),
            _ => pattern.clone(),
        };
        let formatted = self.call("to_char", vec![time.clone(), translated])?;
        Ok(formatted.alias(format!("date_format({time},{pattern})")))
    }
}

/// Made without DataFusion's builder, which refuses branches of different types.
fn case(name: &str, args: &[Expr]) -> Result<Expr> {
    let ([condition, then] | [condition, then, _]) = args else {
        return plan_err!("{name} takes (condition, value[, value])");
    };
    let branch = (Box::new(condition.clone()), Box::new(then.clone()));
    let otherwise = args.get(2).cloned().map(Box::new);
    Ok(Expr::Case(Case::new(None, vec![branch], otherwise)))
}

fn text_of(expr: &Expr) -> Option<&str> {
    expr.as_literal()?.try_as_str()?
}

fn has_code(format: &str, code: &str) -> bool {
    format.split("%%").any(|piece| piece.contains(code))
}

fn reads_zone(format: &str) -> bool {
    has_code(format, "%z") || has_code(format, "%Z")
}

fn is_point_in_time(data_type: &DataType) -> bool {
    use DataType::*;
    matches!(data_type, Date32 | Date64 | Timestamp(..) | Time32(_) | Time64(_))
}

fn is_list(data_type: &DataType) -> bool {
    !data_type.is_null() && Kind::List.accepts(data_type)
}

fn has_fraction(data_type: &DataType) -> bool {
    data_type.is_numeric() && !data_type.is_integer()
}

impl ExprPlanner for Macros {
    fn plan_scalar(
        &self,
        call: RawScalarExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawScalarExpr>> {
        Ok(match self.expand(call.func.name(), &call.args, schema)? {
            Some(expanded) => PlannerResult::Planned(expanded),
            None => PlannerResult::Original(call),
        })
    }

    fn plan_binary_op(
        &self,
        expr: RawBinaryExpr,
        _: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        let function = match expr.op {
            BinaryOperator::Arrow => "json_extract",
            BinaryOperator::LongArrow => "json_extract_string",
            _ => return Ok(PlannerResult::Original(expr)),
        };
        self.call(function, vec![expr.left, expr.right]).map(PlannerResult::Planned)
    }
}

/// Makes a name known to the SQL planner. No plan holds it, since [`Macros`] expands every call.
#[derive(Debug, PartialEq, Eq, Hash)]
struct MacroName {
    name: &'static str,
    signature: Signature,
}

impl ScalarUDFImpl for MacroName {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        internal_err!("{} was not expanded", self.name)
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        internal_err!("{} was not expanded", self.name)
    }
}
