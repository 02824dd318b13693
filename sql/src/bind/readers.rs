//! Calls of `read_parquet`, `read_delta`, `read_csv` and `read_json`: a path, and how to read it.
//!
//! CREATE EXTERNAL TABLE takes the same options, and reads them here too.

use arrow::datatypes::DataType;
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, FunctionArg, FunctionArgExpr, UnaryOperator,
};
use flightx_tables::names::fold;
use flightx_tables::{ReadAs, TextFormat, TextOptions};

pub(crate) struct Call {
    pub path: String,
    read_as: ReadAs,
    /// Columns, each with a type in SQL.
    types: Vec<(String, String)>,
}

/// The format of this name, as in STORED AS, with no options yet.
pub(crate) fn format_named(name: &str) -> Option<ReadAs> {
    let text = |format| ReadAs::Text(Box::new(TextOptions::new(format)));
    Some(match fold(name).as_str() {
        "parquet" => ReadAs::Parquet,
        "delta" | "deltatable" => ReadAs::Delta { version: None },
        "csv" => text(TextFormat::Csv),
        "json" | "ndjson" => text(TextFormat::Json),
        _ => return None,
    })
}

pub(crate) fn set_option(read_as: &mut ReadAs, name: &str, value: &str) -> Result<()> {
    match read_as {
        ReadAs::Text(options) => options.set(name, value),
        ReadAs::Delta { version } if fold(name) == "version" => {
            let wrong = |_| {
                plan_datafusion_err!("the option version takes a number from 0 up, not '{value}'")
            };
            *version = Some(value.parse().map_err(wrong)?);
            Ok(())
        }
        ReadAs::Delta { .. } => {
            plan_err!("unknown option '{name}': a Delta Lake table takes only version")
        }
        ReadAs::Parquet | ReadAs::Found => plan_err!("read_parquet takes one path in quotes"),
    }
}

impl Call {
    /// `None` for any other function. `function` must be folded.
    pub fn of(function: &str, args: &[FunctionArg]) -> Result<Option<Self>> {
        let format = function.strip_prefix("read_").map(|format| format.trim_end_matches("_auto"));
        let Some(read_as) = format.and_then(format_named) else { return Ok(None) };
        let Some(path) = args.first().and_then(text_of) else {
            return plan_err!("{function} takes one path in quotes");
        };
        let mut call = Self { path, read_as, types: Vec::new() };
        for arg in &args[1..] {
            let wrong = || {
                plan_datafusion_err!(
                    "{function} takes one path in quotes, and then options as name => value, not {arg}"
                )
            };
            match named(arg).ok_or_else(wrong)? {
                (name, Expr::Dictionary(columns))
                    if fold(name) == "types" && matches!(call.read_as, ReadAs::Text(_)) =>
                {
                    for column in columns {
                        call.types.push((
                            column.key.value.clone(),
                            constant(&column.value).ok_or_else(wrong)?,
                        ));
                    }
                }
                (name, value) => {
                    set_option(&mut call.read_as, name, &constant(value).ok_or_else(wrong)?)?
                }
            }
        }
        Ok(Some(call))
    }

    pub fn read_as(&self, type_named: impl Fn(&str) -> Result<DataType>) -> Result<ReadAs> {
        let mut read_as = self.read_as.clone();
        if let ReadAs::Text(options) = &mut read_as {
            for (column, name) in &self.types {
                let wrong = |_| {
                    plan_datafusion_err!(
                        "'{name}', the type given for column '{column}', is not one of SQL's"
                    )
                };
                options.declare(column, type_named(name).map_err(wrong)?);
            }
        }
        Ok(read_as)
    }
}

pub(super) fn text_of(arg: &FunctionArg) -> Option<String> {
    let FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Value(text))) = arg else { return None };
    text.value.clone().into_string()
}

/// DuckDB's `name = value` counts too.
fn named(arg: &FunctionArg) -> Option<(&str, &Expr)> {
    match arg {
        FunctionArg::Named { name, arg: FunctionArgExpr::Expr(value), .. }
        | FunctionArg::ExprNamed {
            name: Expr::Identifier(name),
            arg: FunctionArgExpr::Expr(value),
            ..
        } => Some((&name.value, value)),
        FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::BinaryOp {
            left,
            op: BinaryOperator::Eq,
            right,
        })) => {
            let Expr::Identifier(name) = &**left else { return None };
            Some((&name.value, right))
        }
        _ => None,
    }
}

fn constant(value: &Expr) -> Option<String> {
    match value {
        Expr::Value(value) => {
            Some(value.value.clone().into_string().unwrap_or_else(|| value.to_string()))
        }
        Expr::UnaryOp { op: UnaryOperator::Minus, .. } => Some(value.to_string()),
        _ => None,
    }
}
