//! A worker: a node that runs the tasks that its coordinator gives it.
//!
//! This file starts and stops one in a process of its own. `membership` keeps its control stream to the
//! coordinator open, and `orders` and `homes` do what arrives on it.

mod homes;
mod membership;
mod orders;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::membership::Membership;
use crate::node::listener::{self, Port};
use crate::node::{Node, Process};
use crate::security::{Gate, Token, Trust};
use crate::{Error, NodeOptions, Result, front};

/// Builds a [`Worker`].
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkerBuilder {
    join: String,
    listen: String,
    advertise: Option<String>,
    client_url: Option<String>,
    node: NodeOptions,
}

/// A worker with threads of its own. If its coordinator goes, it drops its tasks, and joins again
/// when that returns. Dropping it stops it.
pub struct Worker {
    url: String,
    draining: CancellationToken,
    drain_timeout: Duration,
    /// `Ok` once it has drained, and `Err` once it has been refused for good.
    ended: watch::Receiver<Option<Result<()>>>,
    node: Arc<Node>,
    /// Tells the Flight service to close each connection once its calls have been answered.
    closing: CancellationToken,
    serving: TaskTracker,
    _process: Process,
}

impl WorkerBuilder {
    /// The `HOST:PORT` at which to serve the other nodes. The default is a free port on loopback.
    pub fn listen(mut self, address: impl Into<String>) -> Self {
        self.listen = address.into();
        self
    }

    /// The URL at which the other nodes reach this one, if not where it listens.
    pub fn advertise(mut self, url: impl Into<String>) -> Self {
        self.advertise = Some(url.into());
        self
    }

    /// The URL at which clients read the partitions that this worker serves, if not where the other
    /// nodes reach it.
    pub fn client_url(mut self, url: impl Into<String>) -> Self {
        self.client_url = Some(url.into());
        self
    }

    /// Memory, disk and security.
    pub fn node(mut self, options: NodeOptions) -> Self {
        self.node = options;
        self
    }

    /// Returns once the worker has joined. It tries for ten seconds to reach the coordinator.
    pub async fn start(self) -> Result<Worker> {
        self.start_boxed().await
    }

    /// Boxed so that it is compiled here, and not in every crate that awaits `start`.
    fn start_boxed(self) -> BoxFuture<'static, Result<Worker>> {
        let starting = async move {
            let process = Process::start(&self.node)?;
            let draining = CancellationToken::new();
            let resources = Arc::clone(&process.resources);
            let drain_timeout = self.node.drain_timeout;
            let (end, ended) = watch::channel(None);
            let drain = draining.clone();
            let closing = CancellationToken::new();
            let serving = TaskTracker::new();
            let close = closing.clone();
            let services = serving.clone();
            let started = process.resources.on_io(async move {
                let security = &self.node.security;
                let address = listener::resolve(&self.listen).await?;
                security.require(address, &security.cluster_token, "FLIGHTX_CLUSTER_TOKEN")?;
                for url in self.advertise.iter().chain(&self.client_url) {
                    resources.tls.endpoint(url, Trust::Authority)?;
                }
                // Only `status` and the homes are open to clients here.
                let client = (security.token.clone())
                    .or_else(|| security.is_exposed(address).then(Token::random));
                let gate = Gate::new(client, security.cluster_token.clone());
                let node = Node::new(&resources, gate, Some(self.join.clone()));
                let port = Port::bind(address)?;
                let url = listener::url_of(port.address, resources.tls.is_on());
                services.spawn(front::serve(port, Arc::clone(&node), None, close));
                services.close();
                let advertised = self.advertise.unwrap_or_else(|| url.clone());
                let mut membership =
                    Membership::new(Arc::clone(&node), self.join, advertised, Trust::Authority)?;
                membership.client_url = self.client_url;
                let serving = membership.join(drain).await?;
                tokio::spawn(async move { end.send_replace(Some(serving.await)) });
                Ok((url, node))
            });
            let (url, node) = started.await?;
            Ok(Worker {
                url,
                draining,
                drain_timeout,
                ended,
                node,
                closing,
                serving,
                _process: process,
            })
        };
        starting.boxed()
    }
}

impl Worker {
    /// Starts a worker for the coordinator at `grpc://HOST:PORT`.
    pub fn builder(coordinator: impl Into<String>) -> WorkerBuilder {
        WorkerBuilder {
            join: coordinator.into(),
            listen: "127.0.0.1:0".to_owned(),
            advertise: None,
            client_url: None,
            node: NodeOptions::default(),
        }
    }

    /// Where it listens, with the real port.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Takes no new queries, and waits for those that it has and for the readers of its partitions, up
    /// to the drain timeout.
    pub async fn drain(&self) {
        self.draining.cancel();
        let mut ended = self.ended.clone();
        let drained = async {
            let _ = ended.wait_for(Option::is_some).await;
            // A slow client may still lack pages that the buffer has long handed to its connection.
            if self.node.homes.was_used() {
                self.closing.cancel();
                self.serving.wait().await;
            }
        };
        let _ = tokio::time::timeout(self.drain_timeout, drained).await;
    }

    /// Returns if a coordinator that came back refuses this worker, as one of another build does.
    pub async fn refused(&self) -> Error {
        let mut ended = self.ended.clone();
        let outcome = ended.wait_for(Option::is_some).await.ok().and_then(|end| end.clone());
        match outcome {
            Some(Err(error)) => error,
            Some(Ok(())) => std::future::pending().await,
            None => Error::failed("the worker stopped unexpectedly"),
        }
    }

    /// Stops at once. Its coordinator retries or fails the queries that were using it.
    pub async fn stop(self) {}
}

impl Drop for Worker {
    /// Tasks that merely died with their threads would read as failed, and not be run again.
    fn drop(&mut self) {
        let reason = Error::unavailable(format!("the worker at {} is shutting down", self.url));
        self.node.homes.close_all(&reason);
        for tasks in self.node.phases() {
            drop(self.node.release(tasks.id(), reason.clone()));
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("url", &self.url).finish_non_exhaustive()
    }
}
