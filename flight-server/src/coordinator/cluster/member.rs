//! One worker as the coordinator sees it, and the task that talks to it.
//!
//! A worker keeps its membership across broken connections: each new one is handed to the same task,
//! which takes up the control stream where it stopped. It is lost when it falls silent, or when no
//! new connection comes soon enough.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Cluster;
use crate::protocol::{
    self, Address, Ending, Fault, FromWorker, Hello, HomeOrder, HomePulse, HomeReport, Link,
    NO_BODY, NodeId, NodeStatus, ToWorker, Unreached, Welcome, Wire,
};
use crate::{Error, Result};

/// A worker that has said nothing for this long is frozen, or cut off.
const PATIENCE: Duration = Duration::from_secs(7);
/// Several heartbeats.
const OVERDUE: Duration = Duration::from_millis(1500);
/// A worker whose connection was only cut is back well within this.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// What becomes of a worker, in order. `Joined` comes first, and `Lost` once.
pub(crate) enum MemberEvent {
    Joined,
    Said(FromWorker, Bytes),
    Disconnected,
    Reconnected,
    /// With the nodes between which and it no page has ever passed.
    SetAside(Error, Vec<NodeId>),
    Reachable,
    Lost(Error),
}

pub(super) type Listener = Box<dyn Fn(&Arc<Member>, MemberEvent) + Send + Sync>;

pub(crate) struct Member {
    pub id: NodeId,
    pub address: Address,
    /// Where clients reach it, if it says.
    pub client_url: Option<String>,
    pub cores: usize,
    pub link: Link,
    /// What the worker calls this membership when it connects again.
    pub(super) secret: String,
    pub(super) reconnections: mpsc::UnboundedSender<Reconnection>,
    pub(super) is_lost: CancellationToken,
    status: Mutex<NodeStatus>,
    last_heard: Mutex<Instant>,
    pub(super) pulses: Mutex<Vec<HomePulse>>,
    home_reports: Mutex<Vec<HomeReport>>,
    /// As of its last heartbeat.
    pub(super) unreached: Mutex<Vec<Unreached>>,
    pub(super) is_set_aside: AtomicBool,
    is_draining: AtomicBool,
    is_dismissed: AtomicBool,
}

pub(super) struct Reconnection {
    pub wire: Wire,
    /// The messages that the worker has had.
    pub received: u64,
}

impl Member {
    pub(super) fn new(
        id: NodeId,
        address: Address,
        hello: Hello,
        reconnections: mpsc::UnboundedSender<Reconnection>,
    ) -> Arc<Self> {
        Arc::new(Self {
            id,
            address,
            client_url: hello.client_url,
            cores: hello.cores.clamp(1, 1024),
            link: Link::default(),
            secret: hello.id,
            reconnections,
            is_lost: CancellationToken::new(),
            status: Mutex::new(hello.status),
            last_heard: Mutex::new(Instant::now()),
            pulses: Mutex::default(),
            home_reports: Mutex::default(),
            unreached: Mutex::default(),
            is_set_aside: AtomicBool::new(false),
            is_draining: AtomicBool::new(false),
            is_dismissed: AtomicBool::new(false),
        })
    }

    pub fn url(&self) -> &str {
        self.address.url.as_deref().unwrap_or_default()
    }

    /// How errors name it.
    pub fn title(&self) -> String {
        format!("{} ({})", self.id, self.url())
    }

    /// As of its last heartbeat.
    pub fn status(&self) -> NodeStatus {
        self.status.lock().clone()
    }

    /// As of its last heartbeat.
    pub fn pulse(&self, home: u64) -> Option<HomePulse> {
        self.pulses.lock().iter().find(|pulse| pulse.id == home).copied()
    }

    /// As of its last answer to [`HomeOrder::Report`].
    pub fn home_report(&self, home: u64) -> Option<HomeReport> {
        self.home_reports.lock().iter().find(|report| report.id == home).cloned()
    }

    /// Sends the order at once. The future ends when it has been carried out, and need not be awaited.
    pub fn order(&self, order: HomeOrder, body: Bytes) -> BoxFuture<'static, Result<usize>> {
        self.link.call(|call| ToWorker::Home { call, order }, body)
    }

    /// Since it was last heard from, if that is longer than it should be.
    pub fn silence(&self) -> Option<Duration> {
        Some(self.last_heard.lock().elapsed()).filter(|silence| *silence > OVERDUE)
    }

    /// Why it is gone, if it is.
    pub fn loss(&self) -> Option<Error> {
        self.link.calls.ending()
    }

    /// As SHOW WORKERS says it.
    pub fn state(&self) -> &'static str {
        match (self.is_draining.load(Relaxed), self.is_set_aside.load(Relaxed)) {
            (true, _) => "draining",
            (false, true) => "unreachable",
            (false, false) => "active",
        }
    }

    /// Tells a draining worker that it may exit.
    pub fn dismiss(&self) {
        self.is_dismissed.store(true, Relaxed);
        self.link.send(&ToWorker::Dismissed, NO_BODY);
    }

    pub(super) fn is_dismissed(&self) -> bool {
        self.is_dismissed.load(Relaxed)
    }

    /// Talks to the worker over one connection after another. Returns why there was no next.
    pub(super) async fn converse(
        self: &Arc<Self>,
        first: Wire,
        mut reconnections: mpsc::UnboundedReceiver<Reconnection>,
        cluster: &Cluster,
    ) -> String {
        let listener = &cluster.on_event;
        let heartbeat = || ToWorker::Heartbeat {
            starved: cluster.starved_beside(self),
            recheck: cluster.worth_rechecking(&self.unreached.lock().clone()),
        };
        let mut connection = Reconnection { wire: first, received: 0 };
        loop {
            let Reconnection { wire, received } = connection;
            let welcome = Welcome {
                name: self.id.to_string(),
                received: self.link.received(),
                token_digest: cluster.token_digest,
            };
            let _ = wire.outgoing.try_send(protocol::encode(&welcome, NO_BODY));
            let hear = |message, body| {
                self.note(&message);
                listener(self, MemberEvent::Said(message, body));
            };
            let next = tokio::select! {
                next = reconnections.recv() => next,
                ending = self.link.converse(wire, received, PATIENCE, heartbeat, hear) => {
                    match ending {
                        Ending::Silent => return format!("it has been silent for {PATIENCE:?}"),
                        Ending::Garbled(error) => return error.to_string(),
                        Ending::Broken => listener(self, MemberEvent::Disconnected),
                    }
                    timeout(self.reconnect_timeout(), reconnections.recv()).await.ok().flatten()
                }
            };
            let Some(next) = next else { return "its connection closed".to_owned() };
            connection = next;
            listener(self, MemberEvent::Reconnected);
        }
    }

    fn reconnect_timeout(&self) -> Duration {
        let is_leaving = self.is_dismissed() || self.is_draining.load(Relaxed);
        match self.address.embedded && !is_leaving {
            true => protocol::EMBEDDED_RECONNECT_TIMEOUT,
            false => RECONNECT_TIMEOUT,
        }
    }

    fn note(&self, message: &FromWorker) {
        *self.last_heard.lock() = Instant::now();
        match message {
            FromWorker::Heartbeat { status, homes, unreached, .. } => {
                self.unreached.lock().clone_from(unreached);
                self.status.lock().clone_from(status);
                self.pulses.lock().clone_from(homes);
            }
            FromWorker::Released { status, .. } => self.status.lock().clone_from(status),
            FromWorker::HomeReports(reports) => self.home_reports.lock().clone_from(reports),
            FromWorker::Answer { call, fault } => {
                let refused = |fault: &Fault| {
                    Error::new(fault.kind, format!("{}: {}", self.title(), fault.message))
                };
                self.link.calls.answered(*call, fault.as_ref().map(refused).map_or(Ok(0), Err));
            }
            FromWorker::Draining => {
                tracing::info!("{} is draining", self.title());
                self.is_draining.store(true, Relaxed);
            }
            FromWorker::Prepared { .. }
            | FromWorker::Endpoint { .. }
            | FromWorker::TurnsWanted { .. }
            | FromWorker::SplitsWanted { .. }
            | FromWorker::InputWanted { .. }
            | FromWorker::TaskEnded { .. }
            | FromWorker::FilterPart { .. } => {}
        }
    }
}
