//! DoGet at the coordinator for an exchange under task retry, whose rows are also in the spool.
//!
//! A reader that resumes is served from there. Any other is relayed to its home, and goes on from the spool
//! without noticing if the home is lost.

use std::sync::Arc;

use arrow_flight::{FlightData, Ticket};
use flightx_exchange::internal::Messages;
use futures::{StreamExt, TryStreamExt, stream};
use tonic::{Code, Request, Status};

use super::{Front, Replies};
use crate::coordinator::{Member, Named};
use crate::node::Resources;

struct Relayed {
    messages: Replies<FlightData>,
    named: Arc<Named>,
    partition: usize,
    resources: Arc<Resources>,
    /// `None` until the schema has gone to the reader.
    rows: Option<u64>,
}

impl Front {
    pub(super) async fn relay_or_resume(
        &self,
        named: Arc<Named>,
        home: &Arc<Member>,
        partition: usize,
        request: Request<Ticket>,
    ) -> Messages {
        let messages = match self.relay.do_get(home, request).await {
            Ok(response) => response.into_inner(),
            Err(status) => stream::iter([Err(status)]).boxed(),
        };
        let resources = Arc::clone(&self.node.resources);
        let relayed = Relayed { messages, named, partition, resources, rows: None };
        stream::try_unfold(Some(relayed), next_part).try_flatten().boxed()
    }
}

async fn next_part(
    relayed: Option<Relayed>,
) -> Result<Option<(Messages, Option<Relayed>)>, Status> {
    let Some(mut relayed) = relayed else { return Ok(None) };
    match relayed.messages.try_next().await {
        Ok(Some(message)) => {
            relayed.rows = Some(relayed.rows.unwrap_or(0) + rows_in(&message));
            Ok(Some((stream::iter([Ok(message.into())]).boxed(), Some(relayed))))
        }
        Err(status) if status.code() == Code::Unavailable => {
            let Relayed { named, partition, resources, rows, .. } = relayed;
            let rest = named.read_spooled(partition, rows.unwrap_or(0), &resources).await?;
            Ok(Some((rest.skip(rows.is_some().into()).boxed(), None)))
        }
        other => other.map(|_| None),
    }
}

fn rows_in(message: &FlightData) -> u64 {
    let header = arrow::ipc::root_as_message(&message.data_header).ok();
    header.and_then(|header| header.header_as_record_batch()).map_or(0, |rows| rows.length() as u64)
}
