//! A node's connections to the other nodes, on which its tasks fetch pages.
//!
//! There is one for each peer, which all queries share. It is opened when first used.

use std::collections::HashMap;
use std::sync::Arc;

use flightx_exchange::{Connection, tuned_endpoint};
use parking_lot::Mutex;

use super::listener;
use super::process::Resources;
use crate::Result;
use crate::protocol::Address;
use crate::security::{Token, Trust};

/// Connections to more peers than this are mostly to workers that have long gone.
const MAX_CONNECTIONS: usize = 4096;

pub(super) struct Peers {
    resources: Arc<Resources>,
    token: Option<Token>,
    /// For a worker in a process of its own: the URL that it joined.
    joined: Option<String>,
    connections: Mutex<HashMap<Address, Connection>>,
}

impl Peers {
    pub fn new(resources: &Arc<Resources>, token: Option<Token>, joined: Option<String>) -> Self {
        Self { resources: Arc::clone(resources), token, joined, connections: Mutex::default() }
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
        let endpoint = tuned_endpoint(self.resources.tls.endpoint(&url, trust)?);
        let mut connection = Connection::new(format!("the node at {url}"), endpoint)?;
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
