//! Rewords DataFusion's errors so that they point at the place, suggest a near name, and show no Rust.
//!
//! DataFusion knows no positions. The binder keeps the names that it had doubts about, as they were
//! written, and the name in an error is looked up among those.

use datafusion::common::{DataFusionError, SchemaError, plan_datafusion_err};
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast;
use flightx_tables::names::{nearest, not_found, same};

use super::idents::position;

pub(crate) fn at_name(message: &str, name: &str, doubts: &[ast::Ident]) -> DataFusionError {
    let written = doubts.iter().find(|ident| same(&ident.value, name));
    plan_datafusion_err!("{message}{}", written.map(position).unwrap_or_default())
}

/// Replaces DataFusion's list of every valid field with the nearest one and the position.
pub(crate) fn reword(
    error: DataFusionError,
    doubts: &[ast::Ident],
    state: &SessionState,
) -> DataFusionError {
    let DataFusionError::SchemaError(cause, _) = error.find_root() else {
        return unknown_function(&error, doubts, state).unwrap_or_else(|| for_user(error));
    };
    match cause.as_ref() {
        SchemaError::FieldNotFound { field, valid_fields } => {
            let written = doubts.iter().find(|ident| same(&ident.value, &field.name));
            let name = written.map_or(&field.name, |ident| &ident.value);
            let shown = match &field.relation {
                Some(relation) => format!("{relation}.{name}"),
                None => name.clone(),
            };
            // Where the name is right, it is the table in front of it that is wrong.
            let elsewhere = valid_fields.iter().find(|valid| same(&valid.name, name));
            let near = elsewhere.map(|valid| valid.flat_name()).or_else(|| {
                nearest(name, valid_fields.iter().map(|valid| valid.name.as_str())).map(Into::into)
            });
            let near = near.filter(|near| *near != shown);
            at_name(&not_found("column", &shown, near.as_deref()), name, doubts)
        }
        SchemaError::AmbiguousReference { field } => {
            let cause = match field.relation {
                Some(_) => "an alias has the same name",
                None => "more than one table has it",
            };
            let message = format!("column '{field}' is ambiguous: {cause}");
            at_name(&message, &field.name, doubts)
        }
        _ => for_user(error),
    }
}

fn unknown_function(
    error: &DataFusionError,
    doubts: &[ast::Ident],
    state: &SessionState,
) -> Option<DataFusionError> {
    let message = error.find_root().message();
    let (name, _) = message.strip_prefix("Invalid function '")?.split_once('\'')?;
    if state.window_functions().contains_key(name) {
        return Some(at_name(
            &format!("the window function '{name}' needs an OVER clause"),
            name,
            doubts,
        ));
    }
    let known = state.scalar_functions().keys().chain(state.aggregate_functions().keys());
    let known =
        known.chain(state.window_functions().keys()).chain(state.higher_order_functions().keys());
    let mut known: Vec<_> = known.map(String::as_str).collect();
    known.sort_unstable();
    Some(at_name(&not_found("function", name, nearest(name, known)), name, doubts))
}

/// Whether two columns of one name were the cause.
pub(crate) fn is_clash(error: &DataFusionError) -> bool {
    match error.find_root() {
        DataFusionError::SchemaError(cause, _) => {
            !matches!(**cause, SchemaError::FieldNotFound { .. })
        }
        other => other.message().contains("require unique expression names"),
    }
}

/// Cuts off any dump of DataFusion's own structures, and adds the position if DataFusion knows one.
pub(crate) fn for_user(error: DataFusionError) -> DataFusionError {
    const SIGNS_OF_A_DUMP: [&str; 5] = [" { ", "(Box", "Some(", "Span(", "Identifier("];
    let root = error.find_root();
    let is_about_sql = matches!(
        root,
        DataFusionError::Plan(_)
            | DataFusionError::NotImplemented(_)
            | DataFusionError::Internal(_)
    );
    let message = root.message();
    let dump = SIGNS_OF_A_DUMP.iter().filter_map(|sign| message.find(sign)).min();
    let span = error.diagnostic().and_then(|diagnostic| diagnostic.span);
    let span = span.filter(|span| span.start.line > 0 && !message.contains(" at Line: "));
    if !is_about_sql || (dump.is_none() && span.is_none()) {
        return error;
    }
    let mut text = match dump {
        Some(start) => message[..start]
            .trim_end_matches(|c: char| c != ' ' && c != ':')
            .trim_end_matches([' ', ':'])
            .to_owned(),
        None => message.to_string(),
    };
    if let Some(span) = span {
        text += &format!(" at Line: {}, Column: {}", span.start.line, span.start.column);
    }
    match root {
        DataFusionError::NotImplemented(_) => DataFusionError::NotImplemented(text),
        _ => DataFusionError::Plan(text),
    }
}
