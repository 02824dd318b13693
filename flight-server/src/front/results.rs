//! Answers between GetFlightInfo and DoGet, under tickets that cannot be guessed.
//!
//! A ticket is good for one read. Dropping an answer that was never read also cancels its query.

use std::collections::VecDeque;
use std::time::Instant;

use arrow::datatypes::SchemaRef;
use arrow_flight::{FlightDescriptor, FlightEndpoint, FlightInfo, Ticket};
use flightx_exchange::internal::Messages;
use parking_lot::Mutex;

use super::endpoints::Origin;
use crate::Result;
use crate::coordinator::{
    Answer, Coordinator, MAX_WAITING_RESULTS, RESULT_LIFETIME, used_or_expired,
};
use crate::protocol::{Notes, RESULT_PREFIX};
use crate::security::unguessable;

/// A larger descriptor is sent back empty: clients take only a few MiB in a message, and
/// pyarrow refuses an answer that has none.
const MAX_ECHOED_BYTES: usize = 1 << 20;

pub(super) struct Offer {
    pub answer: Answer,
    /// The answer's own, perhaps with more said about its columns.
    pub schema: SchemaRef,
    pub warnings: Vec<String>,
}

struct Waiting {
    ticket: String,
    offered: Instant,
    answer: Answer,
    schema: SchemaRef,
}

/// Oldest first.
#[derive(Default)]
pub(super) struct Results(Mutex<VecDeque<Waiting>>);

/// Whether it is one of these, and not that of a result on the workers.
pub(super) fn is_ticket(ticket: &[u8]) -> bool {
    ticket.starts_with(RESULT_PREFIX.as_bytes()) && !ticket.contains(&b'/')
}

impl Results {
    pub async fn offer(
        &self,
        coordinator: &Coordinator,
        Offer { answer, schema, warnings }: Offer,
        descriptor: FlightDescriptor,
        origin: &Origin,
    ) -> Result<FlightInfo> {
        let notes = Notes { query_id: answer.query_id(), plan: answer.is_plan(), warnings };
        let mut info = FlightInfo::new()
            .try_with_schema(&schema)?
            .with_app_metadata(serde_json::json!(notes).to_string())
            .with_ordered(true);
        let is_small = descriptor.cmd.len() <= MAX_ECHOED_BYTES;
        info.flight_descriptor =
            Some(if is_small { descriptor } else { FlightDescriptor::new_cmd("") });
        let answer = match answer {
            Answer::Nothing | Answer::Exchange(_) => return Ok(info),
            Answer::Query(pending) if pending.is_on_workers() => {
                let result = pending.offer_on_workers(&coordinator.statements).await?;
                let endpoints = origin.endpoints(&result.name, result.endpoints(), &result.homes);
                return Ok(info.with_endpoints(endpoints).with_ordered(false));
            }
            other => other,
        };
        let ticket = format!("{RESULT_PREFIX}{}", unguessable());
        let mut waiting = self.0.lock();
        let _evicted = (waiting.len() == MAX_WAITING_RESULTS).then(|| waiting.pop_front());
        waiting.push_back(Waiting {
            ticket: ticket.clone(),
            offered: Instant::now(),
            answer,
            schema,
        });
        Ok(info.with_endpoint(FlightEndpoint::new().with_ticket(Ticket::new(ticket))))
    }

    pub fn take(&self, ticket: &[u8]) -> Result<Messages> {
        let mut waiting = self.0.lock();
        let index = waiting.iter().rposition(|known| known.ticket.as_bytes() == ticket);
        let found = index.and_then(|index| waiting.remove(index)).ok_or_else(used_or_expired)?;
        drop(waiting);
        Ok(found.answer.into_messages(found.schema))
    }

    pub fn expire(&self) {
        self.0.lock().retain(|waiting| waiting.offered.elapsed() < RESULT_LIFETIME);
    }
}
