//! The clauses of expressions, and above all those of a function's call.
//!
//! `LIKE ... ESCAPE` gets a pattern that escapes with a backslash, and a `lag` whose default differs
//! from row to row becomes a CASE.

use datafusion::common::{Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    CaseWhen, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause,
    FunctionArguments, Ident, NullTreatment, Spanned, Value,
};

use crate::syntax::{
    call, function_name, is_safe_to_clone, names_a_column, number, take_expr, unsupported,
};
use flightx_functions::LIKE_PATTERN;

pub(super) fn expression(expr: &mut Expr, state: &SessionState) -> Result<()> {
    match expr {
        Expr::Like { pattern, escape_char, .. } | Expr::ILike { pattern, escape_char, .. } => {
            let is_backslash = |escape: &Expr| matches!(escape, Expr::Value(it) if it.value == Value::SingleQuotedString("\\".into()));
            if let Some(escape) = escape_char.take_if(|escape| !is_backslash(escape)) {
                **pattern = call(LIKE_PATTERN, vec![take_expr(pattern), *escape]);
            }
        }
        Expr::Function(function) => {
            reclaim_null_treatment(function);
            check_call(function, state)?;
            order_inside_brackets(function);
            if let Some(case) = default_by_row(function)? {
                *expr = case;
            }
        }
        Expr::SimilarTo { escape_char: Some(_), .. }
        | Expr::IsJson { .. }
        | Expr::IsNormalized { .. }
        | Expr::InUnnest { .. }
        | Expr::RLike { .. }
        | Expr::Convert { .. }
        | Expr::Collate { .. }
        | Expr::Prefixed { .. }
        | Expr::MatchAgainst { .. }
        | Expr::OuterJoin(_)
        | Expr::Prior(_)
        | Expr::MemberOf(_) => return Err(unsupported(format!("'{expr}'"), expr.span())),
        _ => {}
    }
    Ok(())
}

/// In `lag(abs(x) IGNORE NULLS)` the parser gives the words to `abs`, which ends just before them.
fn reclaim_null_treatment(function: &mut Function) {
    let can_skip_nulls = |function: &Function| {
        let names = ["first_value", "last_value", "nth_value", "lag", "lead", "array_agg"];
        names.contains(&&*function_name(function))
    };
    if function.null_treatment.is_some() || !can_skip_nulls(function) {
        return;
    }
    let FunctionArguments::List(list) = &mut function.args else { return };
    let Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(last))) = list.args.last_mut() else {
        return;
    };
    let mut last = last;
    while let Expr::BinaryOp { right: end, .. }
    | Expr::UnaryOp { expr: end, .. }
    | Expr::IsDistinctFrom(_, end)
    | Expr::IsNotDistinctFrom(_, end)
    | Expr::Between { high: end, .. }
    | Expr::Like { pattern: end, .. }
    | Expr::ILike { pattern: end, .. } = last
    {
        last = end;
    }
    if let Expr::Function(inner) = last
        && inner.over.is_none()
        && !can_skip_nulls(inner)
    {
        function.null_treatment = inner.null_treatment.take();
    }
}

fn check_call(function: &mut Function, state: &SessionState) -> Result<()> {
    let own = function_name(function);
    let Function {
        name,
        uses_odbc_syntax: _,
        parameters,
        args,
        within_group,
        filter,
        null_treatment,
        over,
    } = function;
    let refuse = |what| Err(unsupported(format!("{what} in a call of {own}"), name.span()));
    if *parameters != FunctionArguments::None {
        return refuse("a second list of arguments");
    }
    let mut is_distinct = false;
    let mut is_ordered = !within_group.is_empty();
    match args {
        FunctionArguments::None => {}
        FunctionArguments::Subquery(_) => return refuse("a subquery without brackets of its own"),
        FunctionArguments::List(list) => {
            is_distinct = list.duplicate_treatment.is_some();
            is_ordered |=
                list.clauses.iter().any(|it| matches!(it, FunctionArgumentClause::OrderBy(_)));
            list.clauses.retain(|clause| match clause {
                FunctionArgumentClause::IgnoreOrRespectNulls(inside)
                    if null_treatment.is_none() =>
                {
                    *null_treatment = Some(*inside);
                    false
                }
                _ => true,
            });
        }
    }
    let is_aggregate = state.aggregate_functions().contains_key(&own);
    let is_window = state.window_functions().contains_key(&own);
    let is_scalar = state.scalar_functions().contains_key(&own)
        || state.higher_order_functions().contains_key(&own);
    if is_scalar && !is_aggregate && !is_window && (over.is_some() || null_treatment.is_some()) {
        return refuse("OVER or IGNORE NULLS");
    }
    // A name like `first_value` is the window function wherever it has an OVER.
    let takes_no_group = (over.is_some() && is_window) || (is_scalar && !is_aggregate);
    if takes_no_group && (is_distinct || is_ordered || filter.is_some()) {
        return refuse("DISTINCT, ORDER BY or FILTER");
    }
    Ok(())
}

/// DataFusion takes only one key in a WITHIN GROUP, and any number inside `string_agg`.
fn order_inside_brackets(function: &mut Function) {
    if function.within_group.len() > 1
        && matches!(&*function_name(function), "listagg" | "string_agg")
        && let FunctionArguments::List(list) = &mut function.args
    {
        list.clauses
            .push(FunctionArgumentClause::OrderBy(std::mem::take(&mut function.within_group)));
        function.name = Ident::new("string_agg").into();
    }
}

/// `lag(x, n, default)` is `default` just where there is no row that far back.
fn default_by_row(function: &mut Function) -> Result<Option<Expr>> {
    let is_shift = function.over.is_some() && matches!(&*function_name(function), "lag" | "lead");
    let FunctionArguments::List(list) = &mut function.args else { return Ok(None) };
    let [_, _, FunctionArg::Unnamed(FunctionArgExpr::Expr(default))] = &mut list.args[..] else {
        return Ok(None);
    };
    if !is_shift || !names_a_column(default) {
        return Ok(None);
    }
    let default = take_expr(default);
    list.args.pop();
    if !is_safe_to_clone(function) {
        return plan_err!("the call of {} is nested too deeply for such a default", function.name);
    }
    let shifted = Expr::Function(function.clone());
    let mut marker = function.clone();
    if let FunctionArguments::List(list) = &mut marker.args
        && function.null_treatment != Some(NullTreatment::IgnoreNulls)
    {
        list.args[0] = FunctionArg::Unnamed(FunctionArgExpr::Expr(number(1)));
    }
    let condition = Expr::IsNull(Box::new(Expr::Function(marker)));
    Ok(Some(Expr::Case {
        case_token: AttachedToken::empty(),
        end_token: AttachedToken::empty(),
        operand: None,
        conditions: vec![CaseWhen { condition, result: default }],
        else_result: Some(Box::new(shifted)),
    }))
}
