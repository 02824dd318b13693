//! Starts and stops a coordinator, with the workers and the web UI inside its process.
//!
//! This is where the parts are put together: a process, a node, the coordinator, and the front that
//! serves it. A worker inside the server joins over a socket like any other.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::coordinator::{
    Catalog, Coordinator, Limits, OwnAddress, QueryLog, Spool, StartingTables, TableSource,
};
use crate::node::listener::{self, Port};
use crate::node::{Node, Process, Resources};
use crate::security::{Gate, Token, Trust};
use crate::worker::Membership;
use crate::{Client, Error, NodeOptions, Result, front, web};

/// How long clients get to hear why their calls end.
const FAREWELL: Duration = Duration::from_millis(500);

/// Builds a [`Server`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerBuilder {
    listen: String,
    advertise: Option<String>,
    ui: Option<String>,
    workers: usize,
    node: NodeOptions,
    tables: StartingTables,
    settings: Vec<(String, String)>,
    spool: Option<String>,
    query_log: Option<PathBuf>,
    limits: Limits,
    private: bool,
}

/// A coordinator with threads of its own. Dropping it stops it.
pub struct Server {
    ui_url: Option<String>,
    coordinator: Arc<Coordinator>,
    drain_timeout: Duration,
    /// Holds the Flight service, until its last connection has closed.
    serving: TaskTracker,
    _process: Process,
}

impl ServerBuilder {
    /// The `HOST:PORT` at which to serve clients and workers. The default is a free port on loopback.
    pub fn listen(mut self, address: impl Into<String>) -> Self {
        self.listen = address.into();
        self
    }

    /// The URL at which workers fetch the coordinator's pages, if not the one that they joined.
    pub fn advertise(mut self, url: impl Into<String>) -> Self {
        self.advertise = Some(url.into());
        self
    }

    /// Serves the web UI at `HOST:PORT`.
    pub fn ui(mut self, address: impl Into<String>) -> Self {
        self.ui = Some(address.into());
        self
    }

    /// The workers to start inside this process. The default is two.
    pub fn workers(mut self, workers: usize) -> Self {
        self.workers = workers;
        self
    }

    /// Memory, disk and security.
    pub fn node(mut self, options: NodeOptions) -> Self {
        self.node = options;
        self
    }

    /// Makes a table of a file, a folder, a glob or an `s3://` URL.
    pub fn table(mut self, name: impl Into<String>, location: impl Into<String>) -> Self {
        self.tables.sources.push(TableSource::One { name: name.into(), location: location.into() });
        self
    }

    /// As [`table`](Self::table), named after `location`.
    pub fn file(self, location: impl Into<String>) -> Self {
        let location = location.into();
        self.table(flightx_tables::name_of(&location), location)
    }

    /// Makes a table of each Parquet, CSV or JSON file and each folder in `dir`.
    pub fn data(mut self, dir: impl Into<String>) -> Self {
        self.tables.sources.push(TableSource::EachIn(dir.into()));
        self
    }

    /// Lets SQL read under `path`, as well as under the tables.
    pub fn allow_read(mut self, path: impl Into<String>) -> Self {
        self.tables.readable.push(path.into());
        self
    }

    /// Lets SQL write under `path`.
    pub fn allow_write(mut self, path: impl Into<String>) -> Self {
        self.tables.writable.push(path.into());
        self
    }

    /// Lets clients change no table, view or file. They may still make temporary tables and exchanges,
    /// and [`Server::client`] may do anything.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.tables.is_read_only = read_only;
        self
    }

    /// Appends a line of JSON to `file` for each query that ends.
    pub fn query_log(mut self, file: impl Into<PathBuf>) -> Self {
        self.query_log = Some(file.into());
        self
    }

    /// The default of a setting for every SQL session, as in `set("serve_from", "workers")`.
    pub fn set(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.push((name.into(), value.into()));
        self
    }

    /// Where tasks leave their output under `retry = 'task'`: a folder that all nodes see, or an `s3://` URL.
    pub fn spool(mut self, location: impl Into<String>) -> Self {
        self.spool = Some(location.into());
        self
    }

    /// The queries that may run at once. The default is 16.
    pub fn max_queries(mut self, queries: usize) -> Self {
        self.limits.max_queries = queries;
        self
    }

    /// The queries that may wait for their turn. The default is 1,000.
    pub fn max_queued(mut self, queries: usize) -> Self {
        self.limits.max_queued = queries;
        self
    }

    /// How long a query may wait for its turn. The default is five minutes.
    pub fn queue_timeout(mut self, timeout: Duration) -> Self {
        self.limits.queue_timeout = timeout;
        self
    }

    /// Lets the SQL of [`Server::client`], and of no other client, use any path that this process can.
    pub fn owner_rights(mut self, owner_rights: bool) -> Self {
        self.tables.owner_rights = owner_rights;
        self
    }

    /// Refuses every client but [`Server::client`], unless a token is set.
    pub fn private(mut self, private: bool) -> Self {
        self.private = private;
        self
    }

    /// Opens the tables, and returns once the workers inside the process have joined.
    pub async fn start(self) -> Result<Server> {
        self.start_boxed().await
    }

    /// Without the box, every crate that awaits `start` would compile half of the server again.
    fn start_boxed(self) -> BoxFuture<'static, Result<Server>> {
        let starting = async move {
            let process = Process::start(&self.node)?;
            let drain_timeout = self.node.drain_timeout;
            let resources = Arc::clone(&process.resources);
            let serving = TaskTracker::new();
            let (coordinator, ui_url) =
                process.resources.on_io(self.launch(resources, serving.clone())).await?;
            serving.close();
            Ok(Server { ui_url, coordinator, drain_timeout, serving, _process: process })
        };
        starting.boxed()
    }

    async fn launch(
        self,
        resources: Arc<Resources>,
        serving: TaskTracker,
    ) -> Result<(Arc<Coordinator>, Option<String>)> {
        let address = listener::resolve(&self.listen).await?;
        let gate = self.gate(address)?;
        if let Some(url) = &self.advertise {
            resources.tls.endpoint(url, Trust::Authority)?;
        }
        let log = self.query_log.clone().map(QueryLog::open).transpose()?;
        let ui = self.bind_ui().await?;
        let port = Port::bind(address)?;
        let catalog = Catalog::open(
            resources.state.clone(),
            self.settings,
            self.spool.is_some(),
            self.tables,
        );
        let catalog = resources.on_own_thread(catalog).await?;
        let spool = match &self.spool {
            Some(location) => Some(Spool::open(location, &resources).await?),
            None => None,
        };
        let url = listener::url_of(port.address, resources.tls.is_on());
        let own = OwnAddress { url, advertised: self.advertise };
        let node = Node::new(&resources, gate.clone(), None);
        let coordinator =
            Coordinator::start(Arc::clone(&node), own, catalog, spool, log, self.limits);
        let closing = &coordinator.closing;
        serving.spawn(front::serve(port, node, Some(Arc::clone(&coordinator)), closing.clone()));
        for _ in 0..self.workers {
            let node = Node::new(&resources, gate.clone(), None);
            let port = Port::bind(SocketAddr::new(address.ip(), 0))?;
            let url = listener::url_of(port.address, resources.tls.is_on());
            serving.spawn(front::serve(port, Arc::clone(&node), None, closing.clone()));
            let join = listener::from_here(&coordinator.url);
            let membership = Membership::new(node, join, url, Trust::OwnCertificate)?;
            tokio::spawn(membership.join(CancellationToken::new()).await?);
        }
        let ui_url = ui.map(|(port, guard)| web::start(port, guard, Arc::clone(&coordinator)));
        Ok((coordinator, ui_url))
    }

    async fn bind_ui(&self) -> Result<Option<(Port, web::Guard)>> {
        let Some(listen) = &self.ui else { return Ok(None) };
        let security = &self.node.security;
        let address = listener::resolve(listen).await?;
        security.require(address, &security.token, "FLIGHTX_TOKEN")?;
        let urls = [listen].into_iter().chain(&self.advertise);
        let names = urls.map(|url| listener::host_of(url).to_owned()).collect();
        Ok(Some((Port::bind(address)?, web::Guard::new(address, names, security.token.clone()))))
    }

    fn gate(&self, address: SocketAddr) -> Result<Gate> {
        let security = &self.node.security;
        security.require(address, &security.token, "FLIGHTX_TOKEN")?;
        let client = security.token.clone().or_else(|| self.private.then(Token::random));
        // Only a server that is open to every client is also open to every worker.
        let is_guarded = client.is_some() || (self.tables.owner_rights && self.workers > 0);
        if is_guarded && self.workers == 0 && security.cluster_token.is_none() {
            return Err(Error::invalid(
                "no worker could join: set FLIGHTX_CLUSTER_TOKEN beside FLIGHTX_TOKEN",
            ));
        }
        let cluster = security.cluster_token.clone().or_else(|| is_guarded.then(Token::random));
        Ok(Gate::new(client, cluster))
    }
}

impl Server {
    /// A server on a free port of loopback, with two workers and no tables.
    pub fn builder() -> ServerBuilder {
        ServerBuilder {
            listen: "127.0.0.1:0".to_owned(),
            advertise: None,
            ui: None,
            workers: 2,
            node: NodeOptions::default(),
            tables: StartingTables::default(),
            settings: Vec::new(),
            spool: None,
            query_log: None,
            limits: Limits::default(),
            private: false,
        }
    }

    /// Where it listens, with the real port.
    pub fn url(&self) -> &str {
        &self.coordinator.url
    }

    /// Where the web UI is, if it was asked for.
    pub fn ui_url(&self) -> Option<&str> {
        self.ui_url.as_deref()
    }

    /// A client with a connection and a SQL session of its own, which needs no token.
    pub async fn client(&self) -> Result<Client> {
        let Node { resources, gate, .. } = &*self.coordinator.node;
        let url = listener::from_here(self.url());
        Client::over(
            resources.tls.endpoint(&url, Trust::OwnCertificate)?,
            &url,
            Some(gate.owner.clone()),
            // The owner's token must not leave this process.
            None,
        )
        .await
    }

    /// Refuses new queries, and waits for those that run, up to the drain timeout. Then it
    /// takes no more calls.
    pub async fn drain(&self) {
        let _ = timeout(self.drain_timeout, self.close()).await;
    }

    /// A query has ended once its last page is with the socket, which may be long before a slow client
    /// has it.
    async fn close(&self) {
        self.coordinator.drain().await;
        self.coordinator.closing.cancel();
        // A worker may join again before it has heard that its connection is closing.
        while timeout(Duration::from_millis(20), self.serving.wait()).await.is_err() {
            self.coordinator.cluster.remove_all();
        }
    }

    /// Fails whatever still runs, and removes its files from the spill folder and the spool.
    pub async fn stop(self) {
        let was_busy = self.coordinator.is_busy();
        self.coordinator.stop();
        if was_busy {
            let _ = timeout(FAREWELL, self.coordinator.drain()).await;
        }
        self.coordinator.history.flush_log().await;
        if let Some(spool) = self.coordinator.scheduler.spool.clone() {
            let _ =
                self.coordinator.node.resources.io.spawn(async move { spool.close().await }).await;
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("url", &self.url()).finish_non_exhaustive()
    }
}
