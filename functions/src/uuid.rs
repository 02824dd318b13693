//! Lets UUIDs meet text: in comparisons, IN, joins and casts.
//!
//! A UUID is sixteen bytes, in a Parquet file and in a result, and DataFusion knows no conversion
//! between those and text. So wherever the two meet, a function is put around one side. A comparison
//! parses the text, so that letter case does not matter and a literal still prunes row groups.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeBinaryArray, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, Result, exec_err};
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator,
    ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Subquery, Volatility,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::sql::sqlparser::ast::BinaryOperator;

use crate::plans::rewrite_plan;

const BYTES: usize = 16;
const UUID: DataType = DataType::FixedSizeBinary(BYTES as i32);

pub(crate) fn install(mut builder: SessionStateBuilder) -> SessionStateBuilder {
    let conversions = [Conversion::Parse, Conversion::TryParse, Conversion::Format];
    let functions = conversions.map(|conversion| Arc::new(conversion.function()));
    builder.scalar_functions().get_or_insert_default().extend(functions);
    builder.expr_planners().get_or_insert_default().insert(0, Arc::new(UuidsAndText));
    // Before the coercion of types, which would refuse the pair.
    builder.analyzer().get_or_insert_default().rules.insert(0, Arc::new(UuidsAndText));
    builder
}

#[derive(Debug)]
struct UuidsAndText;

/// The SQL planner asks for the type of a comparison in a select list, before any rule has run.
impl ExprPlanner for UuidsAndText {
    fn plan_binary_op(
        &self,
        mut expr: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        use BinaryOperator::*;
        if matches!(expr.op, Eq | NotEq | Lt | LtEq | Gt | GtEq | Spaceship) {
            compare([&mut expr.left, &mut expr.right], schema);
        }
        Ok(PlannerResult::Original(expr))
    }
}

impl AnalyzerRule for UuidsAndText {
    fn name(&self) -> &str {
        "uuids_and_text"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        rewrite_plan(plan, &mut convert_in_node).data()
    }
}

fn convert_in_node(mut node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let schema = merge_schema(&node.inputs());
    let mut has_new_keys = false;
    if let LogicalPlan::Join(join) = &mut node {
        for (left, right) in &mut join.on {
            has_new_keys |= compare([left, right], &schema);
        }
    }
    let names = NamePreserver::new(&node);
    let mut converted = node.map_expressions(|expr| {
        let name = names.save(&expr);
        let converted = expr.transform_up(|mut expr| {
            let is_changed = convert_operands(&mut expr, &schema)?;
            Ok(Transformed::new_transformed(expr, is_changed))
        })?;
        Ok(converted.update_data(|expr| name.restore(expr)))
    })?;
    converted.transformed |= has_new_keys;
    Ok(converted)
}

/// Returns whether it changed anything, as the next three do.
fn convert_operands(expr: &mut Expr, schema: &DFSchema) -> Result<bool> {
    use Operator::*;
    Ok(match expr {
        Expr::BinaryExpr(binary) => {
            let is_comparison = matches!(
                binary.op,
                Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom
            );
            is_comparison && compare([&mut *binary.left, &mut *binary.right], schema)
        }
        Expr::Between(it) => compare([&mut *it.expr, &mut *it.low, &mut *it.high], schema),
        Expr::InList(it) => compare([&mut *it.expr].into_iter().chain(&mut it.list), schema),
        Expr::Case(case) if case.expr.is_some() => {
            let whens = case.when_then_expr.iter_mut().map(|(when, _)| &mut **when);
            compare(case.expr.as_deref_mut().into_iter().chain(whens), schema)
        }
        Expr::InSubquery(it) => compare_with_rows(&mut it.expr, &mut it.subquery, schema)?,
        Expr::SetComparison(it) => compare_with_rows(&mut it.expr, &mut it.subquery, schema)?,
        Expr::Like(like) => cast_input(&mut like.expr, &DataType::Utf8, Conversion::Parse, schema),
        Expr::Cast(it) => cast_input(&mut it.expr, it.field.data_type(), Conversion::Parse, schema),
        Expr::TryCast(it) => {
            cast_input(&mut it.expr, it.field.data_type(), Conversion::TryParse, schema)
        }
        _ => false,
    })
}

/// If one of the operands is a UUID, parses those that are text.
fn compare<'a>(operands: impl IntoIterator<Item = &'a mut Expr>, schema: &DFSchema) -> bool {
    let mut has_uuid = false;
    let mut texts = Vec::new();
    for operand in operands {
        match operand.get_type(schema) {
            Ok(UUID) => has_uuid = true,
            Ok(other) if is_text(&other) => texts.push(operand),
            _ => {}
        }
    }
    let is_mixed = has_uuid && !texts.is_empty();
    if is_mixed {
        texts.into_iter().for_each(|text| Conversion::Parse.wrap(text));
    }
    is_mixed
}

fn compare_with_rows(value: &mut Expr, rows: &mut Subquery, schema: &DFSchema) -> Result<bool> {
    let row_schema = Arc::clone(rows.subquery.schema());
    let Some((qualifier, field)) = row_schema.iter().next() else { return Ok(false) };
    match value.get_type(schema) {
        Ok(UUID) if is_text(field.data_type()) => {
            let mut column = Expr::from((qualifier, field));
            Conversion::Parse.wrap(&mut column);
            let parsed = LogicalPlanBuilder::from(Arc::clone(&rows.subquery)).project([column])?;
            rows.subquery = Arc::new(parsed.build()?);
        }
        Ok(other) if is_text(&other) && *field.data_type() == UUID => Conversion::Parse.wrap(value),
        _ => return Ok(false),
    }
    Ok(true)
}

/// Converts the input of a cast to `target`, which then has nothing left to do.
fn cast_input(input: &mut Expr, target: &DataType, parse: Conversion, schema: &DFSchema) -> bool {
    if *target == UUID && input.get_type(schema).is_ok_and(|from| is_text(&from)) {
        parse.wrap(input);
    } else if is_text(target) && input.get_type(schema).is_ok_and(|from| from == UUID) {
        Conversion::Format.wrap(input);
    } else {
        return false;
    }
    true
}

fn is_text(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => values.is_string(),
        other => other.is_string(),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Conversion {
    Parse,
    /// Gives NULL where `Parse` fails.
    TryParse,
    Format,
}

impl Conversion {
    fn function(self) -> ScalarUDF {
        let input = match self {
            Self::Parse | Self::TryParse => Signature::any(1, Volatility::Immutable),
            Self::Format => Signature::exact(vec![UUID], Volatility::Immutable),
        };
        ScalarUDF::new_from_impl(ConversionFunction { conversion: self, signature: input })
    }

    fn wrap(self, expr: &mut Expr) {
        *expr = self.function().call(vec![std::mem::take(expr)]);
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct ConversionFunction {
    conversion: Conversion,
    signature: Signature,
}

impl ScalarUDFImpl for ConversionFunction {
    fn name(&self) -> &str {
        match self.conversion {
            Conversion::Parse => "text_to_uuid",
            Conversion::TryParse => "try_text_to_uuid",
            Conversion::Format => "uuid_to_text",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(match self.conversion {
            Conversion::Parse | Conversion::TryParse => UUID,
            Conversion::Format => DataType::Utf8,
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let [input] = &call.args[..] else { return exec_err!("{} takes one value", self.name()) };
        let input = input.to_array(call.number_rows)?;
        Ok(ColumnarValue::Array(match self.conversion {
            Conversion::Parse | Conversion::TryParse => parse_all(&input, self.conversion)?,
            Conversion::Format => format_all(&input)?,
        }))
    }
}

fn parse_all(texts: &dyn Array, conversion: Conversion) -> Result<ArrayRef> {
    let texts = cast(texts, &DataType::Utf8View)?;
    let mut uuids = Vec::with_capacity(texts.len());
    for text in texts.as_string_view() {
        let uuid = text.and_then(parse);
        if let (Some(text), None, Conversion::Parse) = (text, uuid, conversion) {
            return exec_err!("'{text}' is not a UUID");
        }
        uuids.push(uuid);
    }
    let uuids =
        FixedSizeBinaryArray::try_from_sparse_iter_with_size(uuids.into_iter(), BYTES as i32);
    Ok(Arc::new(uuids?))
}

/// Reads 32 hexadecimal digits, with any hyphens between them and perhaps braces around them.
fn parse(text: &str) -> Option<[u8; BYTES]> {
    let inside_braces = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
    let mut digits = inside_braces.unwrap_or(text).chars().filter(|&c| c != '-');
    let mut value = 0_u128;
    for _ in 0..2 * BYTES {
        value = value << 4 | u128::from(digits.next()?.to_digit(16)?);
    }
    digits.next().is_none().then(|| value.to_be_bytes())
}

fn format_all(uuids: &dyn Array) -> Result<ArrayRef> {
    let uuids = cast(uuids, &UUID)?;
    let texts =
        uuids.as_fixed_size_binary().iter().map(|uuid| Some(format(uuid?.try_into().ok()?)));
    Ok(Arc::new(texts.collect::<StringArray>()))
}

fn format(uuid: [u8; BYTES]) -> String {
    let mut text = format!("{:032x}", u128::from_be_bytes(uuid));
    for place in [8, 13, 18, 23] {
        text.insert(place, '-');
    }
    text
}
