//! Flight SQL's bulk upload into a table, which ADBC's `adbc_ingest` sends.
//!
//! This reads the command and decodes the rows. The coordinator's `statements` do the rest.

use arrow_flight::FlightData;
use arrow_flight::sql::{CommandStatementIngest, TableExistsOption, TableNotExistOption};
use flightx_exchange::internal::{Decoded, Decoder};
use futures::{StreamExt, stream};

use super::Replies;
use super::messages::{first_schema, next};
use crate::coordinator::{Caller, Coordinator, IfExists, Ingest};
use crate::{Error, Result};

/// Returns the count of rows.
pub(super) async fn ingest(
    coordinator: &Coordinator,
    caller: &Caller,
    command: CommandStatementIngest,
    mut messages: Replies<FlightData>,
) -> Result<u64> {
    if command.transaction_id.is_some_and(|id| !id.is_empty()) {
        return Err(Error::invalid(
            "flightx has no transactions: each statement takes effect at once",
        ));
    } else if let Some(name) = command.options.keys().next() {
        return Err(Error::invalid(format!("an upload takes no options, and this has '{name}'")));
    }
    let choices = command.table_definition_options.unwrap_or_default();
    let ingest = Ingest {
        catalog: command.catalog.filter(|name| !name.is_empty()),
        schema: command.schema.filter(|name| !name.is_empty()),
        table: command.table,
        is_temporary: command.temporary,
        may_create: choices.if_not_exist() != TableNotExistOption::Fail,
        if_exists: match choices.if_exists() {
            TableExistsOption::Unspecified | TableExistsOption::Fail => IfExists::Fail,
            TableExistsOption::Append => IfExists::Append,
            TableExistsOption::Replace => IfExists::Replace,
        },
    };
    let mut decoder = Decoder::default();
    let schema = first_schema(&mut decoder, &mut messages).await?;
    let batches = stream::try_unfold((decoder, messages), async |(mut decoder, mut messages)| {
        while let Some(message) = next(&mut messages).await? {
            match decoder.decode(&message)? {
                Decoded::Batch(batch) => return Ok(Some((batch, (decoder, messages)))),
                Decoded::Schema(_) => return Err(Error::invalid("the upload has a second schema")),
                Decoded::Other => {}
            }
        }
        Ok(None)
    });
    coordinator.statements.ingest(caller.clone(), ingest, &schema, batches.boxed()).await
}
