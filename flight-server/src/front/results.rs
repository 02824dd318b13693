//! Answers between GetFlightInfo and DoGet, under tickets that cannot be guessed.
//!
//! A ticket is good for one read. Dropping an answer that was never read also cancels its query.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use arrow_flight::{FlightDescriptor, FlightEndpoint, FlightInfo, Ticket};
use parking_lot::Mutex;

use crate::coordinator::Answer;
use crate::protocol::Notes;
use crate::security::unguessable;
use crate::{Error, Result};

const PREFIX: &str = "@result:";
const MAX_WAITING: usize = 2048;
const LIFETIME: Duration = Duration::from_secs(600);
/// A larger descriptor is sent back empty: clients take only a few MiB in a message, and
/// pyarrow refuses an answer that has none.
const MAX_ECHOED_BYTES: usize = 1 << 20;

/// Oldest first.
#[derive(Default)]
pub(super) struct Results(Mutex<VecDeque<(String, Instant, Answer)>>);

pub(super) fn is_ticket(ticket: &[u8]) -> bool {
    ticket.starts_with(PREFIX.as_bytes())
}

impl Results {
    pub fn offer(&self, answer: Answer, descriptor: FlightDescriptor) -> Result<FlightInfo> {
        let notes = Notes { query_id: answer.query_id(), plan: answer.is_plan() };
        let mut info = FlightInfo::new()
            .try_with_schema(&answer.schema())?
            .with_app_metadata(serde_json::json!(notes).to_string())
            .with_ordered(true);
        let is_small = descriptor.cmd.len() <= MAX_ECHOED_BYTES;
        info.flight_descriptor =
            Some(if is_small { descriptor } else { FlightDescriptor::new_cmd("") });
        if matches!(answer, Answer::Nothing | Answer::Exchange(_)) {
            return Ok(info);
        }
        let ticket = format!("{PREFIX}{}", unguessable());
        let mut waiting = self.0.lock();
        let _evicted = (waiting.len() == MAX_WAITING).then(|| waiting.pop_front());
        waiting.push_back((ticket.clone(), Instant::now(), answer));
        Ok(info.with_endpoint(FlightEndpoint::new().with_ticket(Ticket::new(ticket))))
    }

    pub fn take(&self, ticket: &[u8]) -> Result<Answer> {
        let mut waiting = self.0.lock();
        let index = waiting.iter().rposition(|(known, ..)| known.as_bytes() == ticket);
        index.and_then(|index| waiting.remove(index)).map(|(.., answer)| answer).ok_or_else(|| {
            Error::not_found(
                "this ticket has been used or has expired; a result is read once, within ten minutes, \
                 unless it is an exchange with retain = true",
            )
        })
    }

    pub fn expire(&self) {
        self.0.lock().retain(|(_, offered, _)| offered.elapsed() < LIFETIME);
    }
}
