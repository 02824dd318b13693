//! Starts and stops a coordinator, with the workers and the web UI inside its process.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::TableReference;
use datafusion::prelude::SessionContext;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::coordinator::{Coordinator, Limits, Settings};
use crate::node::listener::{self, Port};
use crate::node::{Node, Process, Resources};
use crate::security::{Gate, Token, Trust};
use crate::tables::{self, Access};
use crate::worker::Membership;
use crate::{Client, Error, NodeOptions, Result, front, web};

/// How long clients get to hear why their calls end.
const FAREWELL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
enum Tables {
    One { name: String, location: String },
    EachIn(String),
}

/// Builds a [`Server`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerBuilder {
    listen: String,
    advertise: Option<String>,
    ui: Option<String>,
    workers: usize,
    node: NodeOptions,
    tables: Vec<Tables>,
    readable: Vec<String>,
    writable: Vec<String>,
    limits: Limits,
    owner_rights: bool,
    private: bool,
}

/// A coordinator with threads of its own. Dropping it stops it.
pub struct Server {
    url: String,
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
        self.tables.push(Tables::One { name: name.into(), location: location.into() });
        self
    }

    /// As [`table`](Self::table), named after `location`.
    pub fn file(self, location: impl Into<String>) -> Self {
        let location = location.into();
        self.table(tables::name_of(&location), location)
    }

    /// Makes a table of each Parquet file and each folder in `dir`.
    pub fn data(mut self, dir: impl Into<String>) -> Self {
        self.tables.push(Tables::EachIn(dir.into()));
        self
    }

    /// Lets SQL read under `path`, as well as under the tables.
    pub fn allow_read(mut self, path: impl Into<String>) -> Self {
        self.readable.push(path.into());
        self
    }

    /// Lets SQL write under `path`.
    pub fn allow_write(mut self, path: impl Into<String>) -> Self {
        self.writable.push(path.into());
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
        self.owner_rights = owner_rights;
        self
    }

    /// Refuses every client but [`Server::client`], unless a token is set.
    pub fn private(mut self, private: bool) -> Self {
        self.private = private;
        self
    }

    /// Opens the tables, and returns once the workers inside the process have joined.
    pub async fn start(self) -> Result<Server> {
        let (process, drain_timeout) = (Process::start(&self.node)?, self.node.drain_timeout);
        let resources = Arc::clone(&process.shared);
        let serving = TaskTracker::new();
        let (coordinator, ui_url) =
            process.shared.on_io(self.launch(resources, serving.clone())).await?;
        serving.close();
        Ok(Server {
            url: coordinator.settings.url.clone(),
            ui_url,
            coordinator,
            drain_timeout,
            serving,
            _process: process,
        })
    }

    async fn launch(
        self,
        resources: Arc<Resources>,
        serving: TaskTracker,
    ) -> Result<(Arc<Coordinator>, Option<String>)> {
        let (security, address) = (&self.node.security, listener::resolve(&self.listen).await?);
        let gate = self.gate(address)?;
        if let Some(url) = &self.advertise {
            resources.tls.endpoint(url, Trust::Authority)?;
        }
        let mut ui = None;
        if let Some(listen) = &self.ui {
            let address = listener::resolve(listen).await?;
            security.require(address, &security.token, "FLIGHTX_TOKEN")?;
            let names = [listen]
                .into_iter()
                .chain(&self.advertise)
                .map(|url| listener::host_of(url).to_owned());
            ui = Some((
                Port::bind(address)?,
                web::Guard::new(address, names.collect(), security.token.clone()),
            ));
        }
        let port = Port::bind(address)?;
        let access = resources.aside(self.clone().open_tables(Arc::clone(&resources))).await?;
        let settings = Settings {
            url: listener::url_of(port.address, resources.tls.is_on()),
            advertised: self.advertise.clone(),
            owner_access: if self.owner_rights { Access::unrestricted() } else { access.clone() },
            access,
        };
        let coordinator =
            Coordinator::start(Node::new(&resources, gate.clone(), None), settings, self.limits);
        serving.spawn(front::serve(
            port,
            Arc::clone(&coordinator.node),
            Some(Arc::clone(&coordinator)),
        ));
        for _ in 0..self.workers {
            let (node, port) = (
                Node::new(&resources, gate.clone(), None),
                Port::bind(SocketAddr::new(address.ip(), 0))?,
            );
            let url = listener::url_of(port.address, resources.tls.is_on());
            tokio::spawn(front::serve(port, Arc::clone(&node), None));
            let join = listener::from_here(&coordinator.settings.url);
            let membership = Membership::new(node, join, url, Trust::OwnCertificate)?;
            tokio::spawn(membership.join(CancellationToken::new()).await?);
        }
        let ui_url = ui.map(|(port, guard)| web::start(port, guard, Arc::clone(&coordinator)));
        Ok((coordinator, ui_url))
    }

    fn gate(&self, address: SocketAddr) -> Result<Gate> {
        let security = &self.node.security;
        security.require(address, &security.token, "FLIGHTX_TOKEN")?;
        let client = security.token.clone().or_else(|| self.private.then(Token::random));
        // Only a server that is open to every client is also open to every worker.
        let is_guarded = client.is_some() || (self.owner_rights && self.workers > 0);
        if is_guarded && self.workers == 0 && security.cluster_token.is_none() {
            return Err(Error::invalid(
                "no worker could join: set FLIGHTX_CLUSTER_TOKEN beside FLIGHTX_TOKEN",
            ));
        }
        let cluster = security.cluster_token.clone().or_else(|| is_guarded.then(Token::random));
        Ok(Gate { client, cluster, owner: Token::random() })
    }

    /// Returns what clients may read and write.
    async fn open_tables(self, resources: Arc<Resources>) -> Result<Access> {
        let (mut access, mut all) = (Access::restricted(), Vec::<(String, String)>::new());
        self.readable.iter().try_for_each(|path| access.allow_read(path))?;
        self.writable.iter().try_for_each(|path| access.allow_write(path))?;
        for tables in self.tables {
            match tables {
                Tables::One { name, location } => all.push((name, location)),
                Tables::EachIn(dir) => all.extend(tables::discover(&dir)?),
            }
        }
        all.iter().try_for_each(|(_, location)| access.allow_read(location))?;
        let rights = if self.owner_rights { Access::unrestricted() } else { access.clone() };
        let context = SessionContext::new_with_state(resources.state.clone());
        for (index, (name, location)) in all.iter().enumerate() {
            let reference = TableReference::bare(name.as_str());
            if context.table_exist(reference.clone())? {
                let first = all[..index]
                    .iter()
                    .find(|(other, _)| other == name)
                    .map_or("", |(_, first)| first);
                return Err(Error::invalid(format!(
                    "both '{first}' and '{location}' would be the table '{name}'; name one with --table NAME=PATH"
                )));
            }
            context.register_table(
                reference,
                tables::open(&resources.state, &rights, name, location).await?,
            )?;
        }
        Ok(access)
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
            tables: Vec::new(),
            readable: Vec::new(),
            writable: Vec::new(),
            limits: Limits::default(),
            owner_rights: false,
            private: false,
        }
    }

    /// Where it listens, with the real port.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Where the web UI is, if it was asked for.
    pub fn ui_url(&self) -> Option<&str> {
        self.ui_url.as_deref()
    }

    /// A client with a connection and a SQL session of its own, which needs no token.
    pub async fn client(&self) -> Result<Client> {
        let Node { resources, gate, .. } = &*self.coordinator.node;
        let url = listener::from_here(&self.url);
        Client::over(
            resources.tls.endpoint(&url, Trust::OwnCertificate)?,
            &url,
            Some(gate.owner.clone()),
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
            self.coordinator.workers.dismiss_all();
        }
    }

    /// Fails whatever still runs, and removes the spill files.
    pub async fn stop(self) {
        let was_busy = self.coordinator.is_busy();
        self.coordinator.stop();
        if was_busy {
            let _ = timeout(FAREWELL, self.coordinator.drain()).await;
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("url", &self.url).finish_non_exhaustive()
    }
}
