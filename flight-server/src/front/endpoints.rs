//! The endpoints of a FlightInfo: for each partition its ticket, and where a client can use that.
//!
//! A partition on a worker lists the worker, and then the connection that asked, where the relay serves it.

use arrow_flight::{FlightEndpoint, Ticket};
use http::uri::Authority;
use tonic::Request;

use crate::coordinator::{HomeSet, Location, Member};
use crate::node::listener;
use crate::protocol::SAME_CONNECTION;

/// How a client reached the coordinator.
pub(super) struct Origin {
    host: Option<String>,
}

impl Origin {
    pub fn of<T>(request: &Request<T>) -> Self {
        let authority = request.extensions().get::<Authority>();
        Self { host: authority.map(|authority| authority.host().to_owned()) }
    }

    pub fn endpoints(&self, name: &str, partitions: usize, homes: &HomeSet) -> Vec<FlightEndpoint> {
        let endpoint = |partition| {
            let endpoint =
                FlightEndpoint::new().with_ticket(Ticket::new(format!("{name}/{partition}")));
            match homes.locate(partition) {
                Location::Here(_) => endpoint,
                Location::Worker(worker) => {
                    endpoint.with_location(self.url_of(&worker)).with_location(SAME_CONNECTION)
                }
            }
        };
        (0..partitions).map(endpoint).collect()
    }

    /// A worker inside the server has the server's addresses and its certificate, so the name that
    /// reached the one reaches the other.
    fn url_of(&self, worker: &Member) -> String {
        let url = worker.url();
        match (&worker.client_url, &self.host) {
            (Some(given), _) => with_scheme(given),
            (None, Some(host)) if worker.address.embedded && url.starts_with("grpc+tls://") => {
                url.replacen(listener::host_of(url), host, 1)
            }
            (None, Some(host)) if worker.address.embedded => listener::specified(url, host),
            (None, _) => with_scheme(&listener::from_here(url)),
        }
    }
}

fn with_scheme(url: &str) -> String {
    if url.contains("://") { url.to_owned() } else { format!("grpc://{url}") }
}
