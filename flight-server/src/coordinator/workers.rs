//! The coordinator's side of membership: who is there, who is lost, and where their notices go.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{SetOnce, mpsc, watch};
use tokio::time::timeout;

use super::Coordinator;
use super::stage::Event;
use crate::control::{self, Ending, Hello, Link, NO_BODY, Notice, Order, Welcome, Wire};
use crate::node::{Address, NodeStatus, listener, stopping};
use crate::security::Trust;
use crate::{Error, Result};

/// A worker that has said nothing for this long is frozen, or cut off.
const PATIENCE: Duration = Duration::from_secs(7);
/// A worker whose connection was only cut is back well within this.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Member {
    pub name: String,
    pub address: Address,
    pub cores: usize,
    pub link: Link,
    pub lost: SetOnce<Error>,
    id: String,
    /// Each new connection, with the messages that the worker has had.
    connections: mpsc::UnboundedSender<(Wire, u64)>,
    standing: Mutex<Standing>,
}

#[derive(Clone, Default)]
pub(crate) struct Standing {
    pub status: NodeStatus,
    pub draining: bool,
    disconnected: bool,
    leases: usize,
}

/// A query's claim on a worker. One that drains stays until it has none.
pub(crate) struct Lease(Arc<Member>);

#[derive(Default)]
pub(crate) struct Workers {
    members: watch::Sender<Vec<Arc<Member>>>,
    joined: AtomicUsize,
    /// By the key of a run.
    stages: Mutex<HashMap<String, mpsc::UnboundedSender<Event>>>,
}

impl Member {
    pub fn url(&self) -> &str {
        self.address.url.as_deref().unwrap_or_default()
    }

    /// How errors name it.
    pub fn title(&self) -> String {
        format!("{} ({})", self.name, self.url())
    }

    pub fn standing(&self) -> Standing {
        self.standing.lock().clone()
    }

    fn change(&self, change: impl FnOnce(&mut Standing)) {
        let mut standing = self.standing.lock();
        change(&mut standing);
        if standing.draining && standing.leases == 0 {
            self.link.send(&Order::Dismissed, NO_BODY);
        }
    }
}

impl Deref for Lease {
    type Target = Arc<Member>;

    fn deref(&self) -> &Arc<Member> {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.change(|standing| standing.leases -= 1);
    }
}

impl Workers {
    pub fn all(&self) -> Vec<Arc<Member>> {
        self.members.borrow().clone()
    }

    /// Every worker that takes new queries.
    pub fn lease(&self) -> Vec<Lease> {
        let lease = |member: Arc<Member>| {
            let mut standing = member.standing.lock();
            let is_active = !standing.draining && !standing.disconnected;
            standing.leases += usize::from(is_active);
            drop(standing);
            is_active.then(|| Lease(member))
        };
        self.all().into_iter().filter_map(lease).collect()
    }

    /// As `lease`, once there is any.
    pub async fn lease_some(&self) -> Vec<Lease> {
        let mut changes = self.members.subscribe();
        loop {
            let leases = self.lease();
            if !leases.is_empty() || changes.changed().await.is_err() {
                return leases;
            }
        }
    }

    /// Ends every control stream, which would otherwise keep its connection open for ever.
    pub fn dismiss_all(&self) {
        self.members
            .send_replace(Vec::new())
            .iter()
            .for_each(|member| drop(member.lost.set(stopping())));
    }

    pub(super) fn listen(&self, key: &str, events: mpsc::UnboundedSender<Event>) {
        self.stages.lock().insert(key.to_owned(), events);
    }

    pub(super) fn stop_listening(&self, key: &str) {
        self.stages.lock().remove(key);
    }

    fn hear(&self, member: &Arc<Member>, notice: Notice, body: Bytes) {
        let tell = |key: String, event| drop(self.stages.lock().get(&key).map(|to| to.send(event)));
        match notice {
            Notice::Heartbeat { status, runs } => {
                member.standing.lock().status = status;
                runs.into_iter().for_each(|(key, tasks)| tell(key, Event::Stats(tasks)));
            }
            Notice::Prepared { key, refusal } => {
                tell(key, Event::Prepared(Arc::clone(member), refusal))
            }
            Notice::Filter { key, id } => tell(key, Event::EncodedFilter(id, body)),
            Notice::Released { key, tasks, status } => {
                member.standing.lock().status = status;
                tell(key.clone(), Event::Stats(tasks));
                tell(key, Event::Released(Arc::clone(member)));
            }
            Notice::Draining => {
                tracing::info!("{} is draining", member.title());
                member.change(|standing| standing.draining = true);
            }
        }
    }
}

impl Coordinator {
    /// Takes a worker's connection, which came from `host`.
    pub fn welcome(self: &Arc<Self>, hello: Hello, host: &str, wire: Wire) -> Result<()> {
        let (Hello { version, id, url, cores, received, owner, status }, own) =
            (hello, control::build());
        if version != own {
            let version = version.chars().take(200).collect::<String>();
            let message =
                format!("the worker is flightx {version}, but the coordinator is flightx {own}");
            tracing::warn!("refused a worker at {host}: {}", message.escape_debug());
            return Err(Error::conflict(message));
        }
        if let Some(received) = received {
            let member = self.workers.all().into_iter().find(|member| member.id == id);
            let taken = member.and_then(|member| member.connections.send((wire, received)).ok());
            return taken
                .ok_or_else(|| Error::not_found("the coordinator no longer knows this worker"));
        }
        let embedded = owner.is_some_and(|token| self.node.gate.owner.matches(&token));
        let url = if embedded { url } else { listener::specified(&url, host) };
        if self.node.resources.tls.is_on() && !url.starts_with("grpc+tls://") {
            return Err(Error::invalid(format!(
                "this cluster uses TLS, and {url} does not; give the worker --tls-cert and --tls-key"
            )));
        }
        self.node
            .resources
            .tls
            .endpoint(&url, if embedded { Trust::OwnCertificate } else { Trust::Authority })?;
        let (connections, next_connections) = mpsc::unbounded_channel();
        let member = Arc::new(Member {
            name: format!("worker-{}", self.workers.joined.fetch_add(1, Relaxed) + 1),
            address: Address { url: Some(url), embedded },
            cores: cores.clamp(1, 1024),
            link: Link::default(),
            lost: SetOnce::new(),
            id,
            connections,
            standing: Mutex::new(Standing { status, ..Standing::default() }),
        });
        self.workers.members.send_modify(|members| {
            // A worker that was restarted on its port must not be listed, or used, twice.
            let is_replaced = |old: &mut Arc<Member>| old.address == member.address;
            members.extract_if(.., is_replaced).for_each(|old| lose(&old, "it was restarted"));
            members.push(Arc::clone(&member));
        });
        if !embedded {
            tracing::info!("{} joined", member.title());
        }
        let coordinator = Arc::clone(self);
        tokio::spawn(async move {
            let workers = &coordinator.workers;
            let why = tokio::select! {
                why = attend(workers, &member, wire, next_connections) => why,
                _ = member.lost.wait() => return,
            };
            workers.members.send_modify(|members| members.retain(|other| other.id != member.id));
            lose(&member, &why);
        });
        Ok(())
    }
}

fn lose(member: &Member, why: &str) {
    let error = Error::unavailable(format!("{} was lost: {why}", member.title()));
    match member.standing() {
        Standing { draining: true, leases: 0, .. } => tracing::info!("{} left", member.title()),
        _ if member.address.embedded => {}
        _ => tracing::warn!("{error}"),
    }
    let _ = member.lost.set(error);
}

/// Talks to a worker over one connection after another. Returns why there was no next.
async fn attend(
    workers: &Workers,
    member: &Arc<Member>,
    first: Wire,
    mut connections: mpsc::UnboundedReceiver<(Wire, u64)>,
) -> String {
    let mut connection = Some((first, 0));
    while let Some((wire, sent)) = connection.take() {
        let welcome = Welcome { name: member.name.clone(), received: member.link.received() };
        let _ = wire.outgoing.try_send(control::encode(&welcome, NO_BODY));
        member.standing.lock().disconnected = false;
        workers.members.send_modify(|_| {});
        let hear = |notice, body| workers.hear(member, notice, body);
        connection = tokio::select! {
            next = connections.recv() => next,
            ending = member.link.converse(wire, sent, PATIENCE, || Order::Heartbeat, hear) => {
                match ending {
                    Ending::Silent => return format!("it has been silent for {PATIENCE:?}"),
                    Ending::Garbled(error) => return error.to_string(),
                    Ending::Broken => member.standing.lock().disconnected = true,
                }
                timeout(RECONNECT_TIMEOUT, connections.recv()).await.ok().flatten()
            }
        };
    }
    "its connection closed".to_owned()
}
