//! The OPTIONS and PARTITIONED BY clauses of COPY and CREATE EXTERNAL TABLE, as plain text.
//!
//! DataFusion's parser leaves both half-read. What they mean is the business of `flightx-tables`.

use datafusion::sql::sqlparser::ast::Value;

/// An option's key without its `format.`, and its value.
pub(crate) fn option((key, value): &(String, Value)) -> (String, String) {
    let key = key.to_ascii_lowercase();
    let key = key.strip_prefix("format.").unwrap_or(&key).to_owned();
    let text = value.clone().into_string();
    (key, text.unwrap_or_else(|| value.to_string()))
}

/// The parser hands over the names in PARTITIONED BY with their quotes.
pub(crate) fn unquote(name: &str) -> String {
    let inside = |quote: &str| {
        let inside = name.strip_prefix(quote)?.strip_suffix(quote)?;
        Some(inside.replace(&quote.repeat(2), quote))
    };
    let unquoted = inside("\"").or_else(|| inside("`"));
    unquoted.unwrap_or_else(|| name.to_owned())
}
