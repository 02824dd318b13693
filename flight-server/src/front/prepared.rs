//! Prepared statements. Only the text and the parameters are kept: each run is planned afresh, for
//! the files and the workers that are there then.

use std::collections::HashMap;
use std::sync::Weak;
use std::time::{Duration, Instant};

use arrow_flight::FlightData;
use bytes::Bytes;
use datafusion::common::ScalarValue;
use flightx_exchange::internal::{Decoded, Decoder};
use flightx_sql::MAX_SQL_BYTES;
use futures::StreamExt;
use parking_lot::Mutex;

use super::messages::next;
use super::peer::Peer;
use super::sessions::IDLE_LIFETIME;
use super::{Replies, one};
use crate::security::unguessable;
use crate::{Error, Result};

const MAX_STATEMENTS: usize = 10_000;
/// Of all statements' text and parameters together.
const MAX_BYTES: usize = 16 * MAX_SQL_BYTES;
/// How long a statement outlives the connection that made it, without being used.
const ORPHAN_LIFETIME: Duration = Duration::from_secs(600);

struct Prepared {
    sql: String,
    parameters: Vec<ScalarValue>,
    /// The connection that made it, unless that is a proxy's.
    peer: Option<Weak<Peer>>,
    used: Instant,
}

#[derive(Default)]
pub(super) struct PreparedStatements(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_handle: HashMap<Bytes, Prepared>,
    bytes: usize,
}

fn size(values: &[ScalarValue]) -> usize {
    values.iter().map(ScalarValue::size).sum()
}

impl Prepared {
    fn bytes(&self) -> usize {
        self.sql.len() + size(&self.parameters)
    }

    /// Whether its client may be gone.
    fn is_orphan(&self) -> bool {
        self.peer.as_ref().is_none_or(|peer| peer.strong_count() == 0)
    }

    fn has_expired(&self) -> bool {
        let lifetime = if self.peer.is_some() { ORPHAN_LIFETIME } else { IDLE_LIFETIME };
        self.is_orphan() && self.used.elapsed() >= lifetime
    }
}

impl Table {
    fn get(&mut self, handle: &Bytes) -> Result<&mut Prepared> {
        let closed =
            || Error::not_found("there is no such prepared statement; it may have been closed");
        let prepared = self.by_handle.get_mut(handle).ok_or_else(closed)?;
        prepared.used = Instant::now();
        Ok(prepared)
    }

    fn remove(&mut self, handle: &Bytes) {
        self.bytes -= self.by_handle.remove(handle).map_or(0, |prepared| prepared.bytes());
    }

    fn make_room(&mut self, statements: usize, bytes: usize) -> Result<()> {
        let fits = |table: &Self| {
            table.by_handle.len() + statements <= MAX_STATEMENTS && table.bytes + bytes <= MAX_BYTES
        };
        while !fits(self) {
            let orphans = self.by_handle.iter().filter(|(_, it)| it.is_orphan());
            let Some((stalest, _)) = orphans.min_by_key(|(_, it)| it.used) else {
                return Err(Error::exhausted(format!(
                    "the limit of {MAX_STATEMENTS} prepared statements, or of 256 MiB in all, is reached; close some"
                )));
            };
            self.remove(&stalest.clone());
        }
        self.bytes += bytes;
        Ok(())
    }
}

impl PreparedStatements {
    pub fn create(&self, sql: String, peer: Option<Weak<Peer>>) -> Result<Bytes> {
        let handle = Bytes::from(unguessable());
        let mut table = self.0.lock();
        table.make_room(1, sql.len())?;
        table.by_handle.insert(
            handle.clone(),
            Prepared { sql, parameters: Vec::new(), peer, used: Instant::now() },
        );
        Ok(handle)
    }

    pub fn get(&self, handle: &Bytes) -> Result<(String, Vec<ScalarValue>)> {
        self.0
            .lock()
            .get(handle)
            .map(|prepared| (prepared.sql.clone(), prepared.parameters.clone()))
    }

    pub fn bind(&self, handle: &Bytes, mut rows: Vec<Vec<ScalarValue>>) -> Result<()> {
        if rows.len() > 1 {
            return Err(Error::invalid(format!(
                "a query takes one row of parameters, not {}",
                rows.len()
            )));
        }
        let parameters = rows.pop().unwrap_or_default();
        let mut table = self.0.lock();
        table.bytes -= size(&std::mem::take(&mut table.get(handle)?.parameters));
        let bytes = size(&parameters);
        table.make_room(0, bytes)?;
        let bound = table.get(handle).map(|prepared| prepared.parameters = parameters);
        bound.inspect_err(|_| table.bytes -= bytes)
    }

    pub fn close(&self, handle: &Bytes) {
        self.0.lock().remove(handle);
    }

    pub fn expire(&self) {
        let Table { by_handle, bytes } = &mut *self.0.lock();
        let expired = by_handle.extract_if(|_, it| it.has_expired());
        *bytes -= expired.map(|(_, it)| it.bytes()).sum::<usize>();
    }
}

/// As [`parameters`], for an update that is not prepared. The C++ and Java clients wait for its answer
/// before they close their side, so the rest is read only if the first message declares columns.
pub(super) async fn declared_parameters(
    mut messages: Replies<FlightData>,
) -> Result<Vec<Vec<ScalarValue>>> {
    let first = next(&mut messages).await?.unwrap_or_default();
    match Decoder::default().decode(&first)? {
        Decoded::Schema(schema) if !schema.fields().is_empty() => {
            parameters(one(first).chain(messages).boxed()).await
        }
        _ => Ok(vec![Vec::new()]),
    }
}

/// The rows of an upload of parameters. One without columns counts as a row without values.
pub(super) async fn parameters(mut messages: Replies<FlightData>) -> Result<Vec<Vec<ScalarValue>>> {
    let mut decoder = Decoder::default();
    let mut rows = Vec::new();
    let mut bytes = 0;
    let mut has_columns = false;
    while let Some(message) = next(&mut messages).await? {
        let batch = match decoder.decode(&message)? {
            Decoded::Batch(batch) => batch,
            Decoded::Schema(schema) => {
                has_columns |= !schema.fields().is_empty();
                continue;
            }
            Decoded::Other => continue,
        };
        for row in (0..batch.num_rows()).take_while(|_| batch.num_columns() > 0) {
            let value = |column| Ok(ScalarValue::try_from_array(column, row)?.compacted());
            let values = batch
                .columns()
                .iter()
                .map(|column| value(&**column))
                .collect::<Result<Vec<_>>>()?;
            bytes += size(&values);
            if bytes > MAX_BYTES / 4 {
                return Err(Error::exhausted(
                    "the parameters are too large: the limit is 64 MiB in one call",
                ));
            }
            rows.push(values);
        }
    }
    Ok(if has_columns { rows } else { vec![Vec::new()] })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn there_is_room_for_ten_thousand_statements_of_open_connections() {
        let peer = Arc::new(Peer::default());
        let statements = PreparedStatements::default();
        let connection = Some(Arc::downgrade(&peer));
        let create = || statements.create("SELECT 1".to_owned(), connection.clone());
        let handles: Vec<_> = (0..10_000).map(|_| create().unwrap()).collect();
        assert!(create().unwrap_err().to_string().contains("10000 prepared statements"));
        statements.close(&handles[0]);
        assert!(create().is_ok() && create().is_err());
        drop(peer);
        create().unwrap();
    }

    #[test]
    fn behind_a_proxy_a_statement_lasts_while_it_is_used() {
        let statements = PreparedStatements::default();
        let create = |peer| statements.create("SELECT 1".to_owned(), peer).unwrap();
        let [proxied, orphan] = [None, Some(Weak::new())].map(create);
        for prepared in statements.0.lock().by_handle.values_mut() {
            prepared.used = prepared.used.checked_sub(ORPHAN_LIFETIME).unwrap_or(prepared.used);
        }
        let was_aged = statements.0.lock().by_handle[&orphan].used.elapsed() >= ORPHAN_LIFETIME;
        statements.expire();
        assert_eq!(statements.get(&orphan).is_err(), was_aged);

        let unused = create(None);
        for _ in 0..MAX_STATEMENTS {
            statements.get(&proxied).unwrap();
            create(None);
        }
        assert!(statements.get(&unused).is_err());
    }
}
