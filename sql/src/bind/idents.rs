//! Changes to single names in a syntax tree, and errors that point at one.
//!
//! DataFusion puts an unquoted name in lower case and then matches it exactly. So giving a name the
//! spelling of what it means also takes quoting it.

use datafusion::common::{DataFusionError, Result, plan_datafusion_err};
use datafusion::sql::sqlparser::ast::{Ident, ObjectName, ObjectNamePart, TableAlias};
use flightx_tables::names::{find, fold};

/// The names of a relation's columns.
pub(super) type Names = Vec<String>;

/// Among [`Names`], a column that DataFusion names after its expression.
pub(super) const UNNAMED: &str = "\0";

/// Respells `ident` as the one of `columns` that it means, if any.
pub(super) fn choose<'a>(
    ident: &mut Ident,
    columns: impl IntoIterator<Item = &'a str>,
) -> Result<Option<&'a str>> {
    let found = find("column", &ident.value, columns).map_err(|m| error_at(&m, ident))?;
    Ok(found.inspect(|name| respell(ident, name)))
}

pub(super) fn respell(ident: &mut Ident, name: &str) {
    name.clone_into(&mut ident.value);
    keep_spelling(ident);
}

/// Quotes a name that DataFusion would otherwise put in lower case.
pub(crate) fn keep_spelling(ident: &mut Ident) {
    if ident.quote_style.is_none() && ident.value.bytes().any(|b| b.is_ascii_uppercase()) {
        ident.quote_style = Some('"');
    }
}

pub(super) fn idents(name: &mut ObjectName) -> impl DoubleEndedIterator<Item = &mut Ident> {
    name.0.iter_mut().filter_map(|part| match part {
        ObjectNamePart::Identifier(ident) => Some(ident),
        ObjectNamePart::Function(_) => None,
    })
}

/// ` at Line: 1, Column: 8`, as the parser ends its errors, or nothing if that is not known.
pub(super) fn position(ident: &Ident) -> String {
    ident.span.start.to_string()
}

pub(super) fn error_at(message: &str, ident: &Ident) -> DataFusionError {
    plan_datafusion_err!("{message}{}", position(ident))
}

/// For names that reach no result, such as those of functions and windows, any one spelling does.
pub(super) fn lower(ident: &mut Ident) {
    ident.value = fold(&ident.value);
}

/// The name and the columns of a relation under `alias`.
pub(super) fn aliased(alias: &mut TableAlias, columns: Names) -> (String, Names) {
    keep_spelling(&mut alias.name);
    let given = alias.columns.iter_mut().map(|column| {
        keep_spelling(&mut column.name);
        column.name.value.clone()
    });
    let given: Names = given.collect();
    let columns = if given.is_empty() { columns } else { given };
    (alias.name.value.clone(), columns)
}

/// The names of `right` that `left` spells differently, as (right's, left's).
pub(super) fn respellings(left: &Names, right: &Names) -> Vec<(String, String)> {
    let respelling = |own: &String| {
        let shared = find("column", own, left.iter().map(String::as_str)).ok()??;
        (!right.iter().any(|name| name == shared)).then(|| (own.clone(), shared.to_owned()))
    };
    right.iter().filter(|name| *name != UNNAMED).filter_map(respelling).collect()
}
