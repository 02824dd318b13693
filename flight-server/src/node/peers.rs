//! A node's connections to the other nodes, on which its tasks fetch pages.
//!
//! There is one for each peer, which all queries share. It is opened when first used. The peers that
//! cannot be reached are reported, so that the coordinator can set a worker aside.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use flightx_exchange::Connection;
use parking_lot::Mutex;

use super::listener;
use super::process::Resources;
use crate::Result;
use crate::protocol::{Address, Unreached};
use crate::security::{Token, Trust};

/// Connections to more peers than this are mostly to workers that have long gone.
const MAX_CONNECTIONS: usize = 4096;

/// A connection that was only cut is back well within this.
const REPORTED_AFTER: Duration = Duration::from_secs(2);
/// An outage that nobody has tried to end for this long is of a node that has gone.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(20);

pub(crate) struct Peers {
    resources: Arc<Resources>,
    token: Option<Token>,
    /// For a worker in a process of its own: the URL that it joined.
    joined: Option<String>,
    connections: Mutex<HashMap<Address, Connection>>,
    probed: Mutex<HashSet<Address>>,
}

impl Peers {
    pub fn new(resources: &Arc<Resources>, token: Option<Token>, joined: Option<String>) -> Self {
        Self {
            resources: Arc::clone(resources),
            token,
            joined,
            connections: Mutex::default(),
            probed: Mutex::default(),
        }
    }

    pub fn unreached(&self) -> Vec<Unreached> {
        let unreached = |(address, connection): (&Address, &Connection)| {
            let outage = connection.outage()?;
            let is_news =
                outage.first.elapsed() > REPORTED_AFTER && outage.last.elapsed() < FORGOTTEN_AFTER;
            is_news.then(|| Unreached {
                address: address.clone(),
                cause: outage.cause,
                was_ever_reached: outage.was_reached,
            })
        };
        self.connections.lock().iter().filter_map(unreached).collect()
    }

    /// Tries a peer in the background, unless such a try is still going on.
    pub fn recheck(self: &Arc<Self>, peer: Address) {
        let Some(connection) = self.connections.lock().get(&peer).cloned() else { return };
        if self.probed.lock().insert(peer.clone()) {
            let peers = Arc::clone(self);
            self.resources.io.spawn(async move {
                connection.probe().await;
                peers.probed.lock().remove(&peer);
            });
        }
    }

    pub fn connection(&self, peer: &Address) -> Result<Connection> {
        let mut connections = self.connections.lock();
        if let Some(connection) = connections.get(peer) {
            return Ok(connection.clone());
        }
        let url = peer.url.as_ref().or(self.joined.as_ref()).map_or("", String::as_str);
        let (url, trust) = match &self.joined {
            Some(joined) => (listener::specified(url, listener::host_of(joined)), Trust::Authority),
            None if peer.embedded => (listener::from_here(url), Trust::OwnCertificate),
            None => (url.to_owned(), Trust::Authority),
        };
        let _io = self.resources.io.enter();
        let endpoint = self.resources.tls.endpoint(&url, trust)?;
        let mut connection = Connection::over_tcp(format!("the node at {url}"), endpoint)?;
        if let Some(token) = &self.token {
            connection = connection.with_token(token.reveal())?;
        }
        if connections.len() >= MAX_CONNECTIONS {
            connections.clear();
        }
        connections.insert(peer.clone(), connection.clone());
        Ok(connection)
    }
}
