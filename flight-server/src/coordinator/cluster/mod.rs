//! Which workers are alive.
//!
//! `front` brings each worker's connection to [`Cluster::welcome`], which admits it as a [`Member`].
//! The cluster knows nothing of queries: it tells one listener when a worker joins, speaks or is
//! lost. With each heartbeat it passes on which homes have a starved reader. A worker that is alive,
//! but cut off from other nodes, is set aside until they reach it again.

mod member;
mod reach;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::SystemTime;

use parking_lot::Mutex;
use tokio::sync::mpsc;

use self::member::{Listener, Reconnection};
pub(crate) use self::member::{Member, MemberEvent};
use self::reach::Broken;
use crate::node::listener;
use crate::protocol::{self, Address, Hello, NodeId, Unreached, Wire};
use crate::security::{Gate, Tls, Token, Trust};
use crate::{Error, Result};

const MAX_DEPARTURES: usize = 100;

/// A worker that is gone.
#[derive(Clone)]
pub(crate) struct Departure {
    pub id: NodeId,
    pub url: String,
    pub at: SystemTime,
    /// Without one, it drained and left.
    pub loss: Option<String>,
}

pub(crate) struct Cluster {
    tls: Tls,
    /// A worker that knows it is inside this process.
    owner_token: Token,
    token_digest: Option<[u8; 32]>,
    on_event: Listener,
    /// In the order they joined.
    members: Mutex<Vec<Arc<Member>>>,
    joined: AtomicUsize,
    /// Newest first.
    departures: Mutex<VecDeque<Departure>>,
}

impl Cluster {
    pub(super) fn new(tls: Tls, gate: &Gate, on_event: Listener) -> Self {
        Self {
            tls,
            owner_token: gate.owner.clone(),
            token_digest: gate.client.as_ref().map(Token::digest),
            on_event,
            members: Mutex::default(),
            joined: AtomicUsize::new(0),
            departures: Mutex::default(),
        }
    }

    pub fn all(&self) -> Vec<Arc<Member>> {
        self.members.lock().clone()
    }

    pub fn departures(&self) -> Vec<Departure> {
        self.departures.lock().iter().cloned().collect()
    }

    /// The homes that have a starved reader on another worker than `member`.
    fn starved_beside(&self, member: &Member) -> Vec<u64> {
        if member.pulses.lock().is_empty() {
            return Vec::new();
        }
        let others = self.all().into_iter().filter(|other| other.id != member.id);
        let pulses = others.flat_map(|other| other.pulses.lock().clone());
        pulses.filter(|pulse| pulse.is_starved).map(|pulse| pulse.id).collect()
    }

    /// `None` for a worker that has gone.
    fn node_at(&self, address: &Address) -> Option<NodeId> {
        let member = self
            .members
            .lock()
            .iter()
            .find(|member| member.address == *address)
            .map(|member| member.id);
        member.or(address.embedded.then_some(NodeId::COORDINATOR))
    }

    pub(super) fn worth_rechecking(&self, unreached: &[Unreached]) -> Vec<Address> {
        let addresses = unreached.iter().map(|peer| peer.address.clone());
        addresses.filter(|address| self.node_at(address).is_some()).collect()
    }

    /// Sets workers aside, and takes them back. `own` are the nodes that the coordinator cannot reach.
    pub(super) fn review_reach(&self, own: Vec<Unreached>) {
        let members = self.all();
        let reports = members.iter().map(|member| (member.id, member.unreached.lock().clone()));
        let mut pairs = Vec::new();
        for (from, peers) in reports.chain([(NodeId::COORDINATOR, own)]) {
            for Unreached { address, cause, was_ever_reached } in peers {
                pairs.extend(self.node_at(&address).map(|to| Broken {
                    from,
                    to,
                    cause,
                    has_ever_worked: was_ever_reached,
                }));
            }
        }
        // The nodes of one process can only be slow.
        let is_here = |node: NodeId| {
            members.iter().find(|it| it.id == node).is_none_or(|it| it.address.embedded)
        };
        pairs.retain(|pair| !is_here(pair.from) || !is_here(pair.to));
        let chosen = reach::to_set_aside(pairs);
        for member in &members {
            let pairs = chosen.get(&member.id);
            match (member.is_set_aside.swap(pairs.is_some(), Relaxed), pairs) {
                (false, Some(pairs)) => self.set_aside(member, pairs),
                (true, None) => {
                    tracing::info!("{} can be reached again", member.title());
                    (self.on_event)(member, MemberEvent::Reachable);
                }
                _ => {}
            }
        }
    }

    fn set_aside(&self, member: &Arc<Member>, pairs: &[Broken]) {
        let Broken { from, to, cause, .. } = &pairs[0];
        let error = Error::unavailable(format!(
            "{} is set aside as unreachable: {from} cannot reach {to}: {cause}",
            member.title()
        ));
        tracing::warn!("{error}");
        let other_end = |pair: &Broken| if pair.to == member.id { pair.from } else { pair.to };
        let strangers = pairs.iter().filter(|pair| !pair.has_ever_worked).map(other_end).collect();
        (self.on_event)(member, MemberEvent::SetAside(error, strangers));
    }

    /// Takes a worker's connection, which came from `host`.
    pub fn welcome(self: &Arc<Self>, hello: Hello, host: &str, wire: Wire) -> Result<()> {
        check_build(&hello, host)?;
        if let Some(received) = hello.received {
            let member = self.all().into_iter().find(|member| member.secret == hello.id);
            let taken =
                member.and_then(|it| it.reconnections.send(Reconnection { wire, received }).ok());
            return taken
                .ok_or_else(|| Error::not_found("the coordinator no longer knows this worker"));
        }
        let address = self.address_of(&hello, host)?;
        // A worker that was restarted on its port must not be listed, or used, twice.
        for old in self.all().iter().filter(|old| old.address == address) {
            self.lose(old, "it was restarted");
        }
        let id = NodeId(self.joined.fetch_add(1, Relaxed) + 1);
        let (reconnections, later_connections) = mpsc::unbounded_channel();
        let member = Member::new(id, address, hello, reconnections);
        (self.on_event)(&member, MemberEvent::Joined);
        self.members.lock().push(Arc::clone(&member));
        if !member.address.embedded {
            tracing::info!("{} joined", member.title());
        }
        let cluster = Arc::clone(self);
        tokio::spawn(async move {
            let talking = member.converse(wire, later_connections, &cluster);
            if let Some(why) = member.is_lost.run_until_cancelled(talking).await {
                cluster.lose(&member, &why);
            }
        });
        Ok(())
    }

    fn address_of(&self, hello: &Hello, host: &str) -> Result<Address> {
        let embedded = hello.owner.as_ref().is_some_and(|token| self.owner_token.matches(token));
        let url = if embedded { hello.url.clone() } else { listener::specified(&hello.url, host) };
        let is_plain = |url: &&String| self.tls.is_on() && !url.starts_with("grpc+tls://");
        if let Some(url) =
            [Some(&url), hello.client_url.as_ref()].into_iter().flatten().find(is_plain)
        {
            return Err(Error::invalid(format!(
                "this cluster uses TLS, and {url} does not; give the worker --tls-cert and --tls-key"
            )));
        }
        self.tls.endpoint(&url, if embedded { Trust::OwnCertificate } else { Trust::Authority })?;
        Ok(Address { url: Some(url), embedded })
    }

    /// Ends every control stream, which would otherwise keep its connection open for ever.
    pub fn remove_all(&self) {
        self.all().iter().for_each(|member| self.remove(member, Error::stopping()));
    }

    fn lose(&self, member: &Arc<Member>, why: &str) {
        let error = Error::unavailable(format!("{} was lost: {why}", member.title()));
        if member.is_dismissed() {
            tracing::info!("{} left", member.title());
        } else if !member.address.embedded {
            tracing::warn!("{error}");
        }
        let mut departures = self.departures.lock();
        if departures.iter().all(|gone| gone.id != member.id) {
            departures.truncate(MAX_DEPARTURES - 1);
            departures.push_front(Departure {
                id: member.id,
                url: member.url().to_owned(),
                at: SystemTime::now(),
                loss: (!member.is_dismissed()).then(|| why.to_owned()),
            });
        }
        drop(departures);
        self.remove(member, error);
    }

    fn remove(&self, member: &Arc<Member>, error: Error) {
        let was_listed = self.members.lock().extract_if(.., |it| it.id == member.id).count() > 0;
        if was_listed {
            member.is_lost.cancel();
            member.link.calls.end(&error);
            (self.on_event)(member, MemberEvent::Lost(error));
        }
    }
}

fn check_build(hello: &Hello, host: &str) -> Result<()> {
    let own = protocol::build();
    if hello.version == own {
        return Ok(());
    }
    let version: String = hello.version.chars().take(200).collect();
    let message = format!("the worker is flightx {version}, but the coordinator is flightx {own}");
    tracing::warn!("refused a worker at {host}: {}", message.escape_debug());
    Err(Error::conflict(message))
}
