//! DoGet and the actions on lanes, for the partitions of named exchanges and of results on the workers.
//!
//! A node serves those that it is the home of. The coordinator passes any others to the `relay`.

use std::sync::Arc;

use arrow_flight::flight_service_server::FlightService;
use arrow_flight::{Action, FlightData, Ticket};
use flightx_exchange::internal::{LaneAction, Messages, act, respond, serve_plain, ticket_row};
use flightx_sql::INTERNAL_PREFIX;
use futures::{StreamExt, stream};
use tonic::{Request, Response, Status};

use super::peer::client_address;
use super::relay::RELAYED;
use super::{Front, Replies, Reply, rights};
use crate::coordinator::{Location, used_or_expired};
use crate::node::Home;
use crate::protocol::{EndpointNews, RESULT_PREFIX};
use crate::{Error, Result};

impl Front {
    fn locate<T>(
        &self,
        request: &Request<T>,
        name: &str,
        partition: usize,
    ) -> Result<Location, Status> {
        if self.sql.is_none() {
            if !rights(request).homes {
                return Err(Status::unauthenticated(
                    "this call needs the clients' token, FLIGHTX_TOKEN",
                ));
            }
            return match self.node.homes.named(name) {
                Some(home) => Ok(Location::Here(home)),
                None if name.starts_with(RESULT_PREFIX) => Err(used_or_expired().into()),
                None => Err(Status::not_found(format!(
                    "there is no exchange '{name}' here: this is a worker; connect to its coordinator"
                ))),
            };
        }
        let coordinator = &self.for_client(request)?.coordinator;
        Ok(match name.starts_with(RESULT_PREFIX) {
            true => coordinator.results.get(name)?.homes.locate(partition),
            false => coordinator.exchanges.get(name)?.homes.locate(partition),
        })
    }

    /// `name` is how the ticket spells the exchange or the result.
    pub(super) async fn read_partition(
        &self,
        request: Request<Ticket>,
        name: &str,
        partition: usize,
    ) -> Reply<Replies<FlightData>> {
        if self.sql.is_none() && self.resumes_elsewhere(&request, name, partition)? {
            return self.relay.resume_at_coordinator(request).await;
        }
        let location = self.locate(&request, name, partition)?;
        let named = self.sql.as_ref().and_then(|sql| sql.coordinator.exchanges.get(name).ok());
        let spooled =
            named.filter(|named| named.is_spooled()).zip(ticket_row(&request.get_ref().ticket)?);
        let has_options = request.get_ref().ticket[name.len()..].contains(&b'?');
        let home = match (location, spooled) {
            (_, Some((named, row))) if has_options => {
                return Ok(respond(
                    named.read_spooled(partition, row, &self.node.resources).await?,
                ));
            }
            (Location::Here(home), _) => home,
            (Location::Worker(worker), Some((named, _))) => {
                return Ok(respond(self.relay_or_resume(named, &worker, partition, request).await));
            }
            (Location::Worker(worker), None) => {
                return self.relay.do_get(&worker, request).await;
            }
        };
        let rest = String::from_utf8_lossy(&request.get_ref().ticket[name.len()..]).into_owned();
        if home.spec.is_result() && rest.contains('?') {
            return Err(Status::invalid_argument("the ticket of a result takes no options"));
        } else if home.spec.is_result() {
            return Ok(respond(read_result(home, partition).await?));
        }
        home.ready_for(partition).await?;
        let reader = client_address(&request);
        let ticket = Ticket::new(format!("{}{rest}", home.spec.name));
        let messages = home.service.do_get(request.map(|_| ticket)).await?;
        home.note_reader(partition, reader);
        Ok(messages)
    }

    /// On a worker: whether the ticket resumes a partition that is not retained here, but may be in the spool.
    fn resumes_elsewhere(
        &self,
        request: &Request<Ticket>,
        name: &str,
        partition: usize,
    ) -> Result<bool, Status> {
        let ticket = &request.get_ref().ticket;
        let resumes = ticket[name.len()..].contains(&b'?') && ticket_row(ticket)?.is_some();
        let own =
            self.node.homes.named(name).filter(|home| home.check_partition(partition).is_ok());
        let is_served_here = own.is_some_and(|home| home.spec.retain);
        Ok(resumes
            && !is_served_here
            && rights(request).homes
            && !name.starts_with(RESULT_PREFIX)
            && !request.metadata().contains_key(RELAYED))
    }

    /// Carries the actions out in order, up to the first error.
    pub(super) async fn act_on_lanes(
        &self,
        request: &Request<Action>,
        actions: &[LaneAction],
    ) -> Reply<Replies<arrow_flight::Result>> {
        let mut done = 0;
        let mut outcome = Ok(());
        while let (Some(action), Ok(())) = (actions.get(done), &outcome) {
            outcome = self.act_on_lane(request, action).await.map(|()| done += 1);
        }
        LaneAction::answer(request.get_ref(), done, outcome).map(Response::new)
    }

    async fn act_on_lane(
        &self,
        request: &Request<Action>,
        action: &LaneAction,
    ) -> Result<(), Status> {
        if action.buffer().starts_with(INTERNAL_PREFIX) {
            Self::check_node(request)?;
            return Ok(act(&self.node.buffers, action)?);
        }
        match self.locate(request, action.buffer(), action.partition())? {
            Location::Here(home) => {
                if action.partition() < home.spec.partitions {
                    home.check_partition(action.partition())?;
                }
                Ok(act(&home.service, action)?)
            }
            Location::Worker(worker) => self.relay.do_action(&worker, action.encode()).await,
        }
    }
}

/// Tells the coordinator that a result's reader has left, unless it got to the end.
struct Reading(Option<Arc<Home>>);

impl Drop for Reading {
    fn drop(&mut self) {
        let Some(home) = &self.0 else { return };
        let failure =
            home.buffer().map_or_else(Some, |buffer| buffer.stats().error.map(Error::from));
        let reason = failure.unwrap_or_else(|| Error::cancelled("the client left before the end"));
        home.tell(EndpointNews::Unfinished(reason.into()));
    }
}

async fn read_result(home: Arc<Home>, endpoint: usize) -> Result<Messages, Error> {
    home.check_partition(endpoint)?;
    if !home.claim() {
        return Err(used_or_expired());
    }
    let mut reading = Reading(Some(Arc::clone(&home)));
    home.tell(EndpointNews::Opened);
    let messages = serve_plain(&home.ready_for(endpoint).await?, 0)?;
    // Whoever has read every endpoint then finds the query finished. A stream stops at its first error.
    let end = stream::once(async move {
        if let Some(noted) = reading.0.take().and_then(|home| home.tell(EndpointNews::Read)) {
            let _ = noted.await;
        }
    });
    Ok(messages.chain(end.filter_map(async |()| None)).boxed())
}
