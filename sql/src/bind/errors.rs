//! Rewords DataFusion's errors about names, so that they point at the place and suggest a near name.
//!
//! DataFusion knows no positions. The binder keeps the names that it had doubts about, as they were
//! written, and the name in an error is looked up among those.

use datafusion::common::{DataFusionError, SchemaError, plan_datafusion_err};
use datafusion::sql::sqlparser::ast;
use flightx_tables::names::{nearest, not_found, same};

use super::idents::position;

pub(crate) fn at_name(message: &str, name: &str, doubts: &[ast::Ident]) -> DataFusionError {
    let written = doubts.iter().find(|ident| same(&ident.value, name));
    plan_datafusion_err!("{message}{}", written.map(position).unwrap_or_default())
}

/// Replaces DataFusion's list of every valid field with the nearest one and the position.
pub(crate) fn reword(error: DataFusionError, doubts: &[ast::Ident]) -> DataFusionError {
    let DataFusionError::SchemaError(cause, _) = error.find_root() else {
        return error;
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
        _ => error,
    }
}
