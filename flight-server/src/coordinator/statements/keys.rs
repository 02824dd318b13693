//! PRIMARY KEY and UNIQUE on the tables in the coordinator's memory.
//!
//! DataFusion's optimizer trusts them, and nothing in it checks them.

use std::collections::HashSet;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use arrow::row::{RowConverter, SortField};
use arrow::util::display::array_value_to_string;
use datafusion::common::{Constraint, Constraints};

use crate::{Error, Result};

pub(super) fn check(keys: &Constraints, schema: &Schema, batches: &[RecordBatch]) -> Result<()> {
    for key in keys.iter() {
        let (kind, places) = match key {
            Constraint::PrimaryKey(places) => ("PRIMARY KEY", places),
            Constraint::Unique(places) => ("UNIQUE", places),
        };
        let fields = schema.project(places)?.fields;
        let names: Vec<_> = fields.iter().map(|field| field.name().as_str()).collect();
        let broken =
            |why: String| Error::invalid(format!("{kind} ({}) would have {why}", names.join(", ")));
        let encoder = RowConverter::new(
            fields.iter().map(|it| SortField::new(it.data_type().clone())).collect(),
        )?;
        let mut seen = HashSet::new();
        for batch in batches {
            let columns = batch.project(places)?.columns().to_vec();
            let nulls: Vec<_> =
                columns.iter().filter_map(|column| column.logical_nulls()).collect();
            for (row, encoded) in encoder.convert_columns(&columns)?.iter().enumerate() {
                let has_null = nulls.iter().any(|nulls| nulls.is_null(row));
                if has_null && matches!(key, Constraint::PrimaryKey(_)) {
                    return Err(broken("a NULL".to_owned()));
                }
                if !has_null && !seen.insert(encoded.data().to_vec()) {
                    let values = columns.iter().map(|column| array_value_to_string(column, row));
                    return Err(broken(format!(
                        "({}) twice",
                        values.collect::<Result<Vec<_>, _>>()?.join(", ")
                    )));
                }
            }
        }
    }
    Ok(())
}
