//! The coordinator: it turns statements into answers, with its workers' help.
//!
//! It has six owners. Each is given only those that it needs, and all of those stand below it here:
//!
//! | owner | owns | needs |
//! |---|---|---|
//! | `statements` | what each statement does | all below |
//! | `catalog` | tables, views, SQL sessions and the rights to paths | |
//! | `exchanges` | named exchanges | `history` |
//! | `scheduler` | the queries that run or wait | `cluster`, `history` |
//! | `cluster` | which workers are alive, and their control streams | |
//! | `history` | what is known of each query | |
//!
//! [`Coordinator`] only puts them together, for `front` and `web`. None of them knows of it, or of
//! Flight's calls, or of HTTP. `listings` reads three of them, for SHOW and the web UI.

mod catalog;
mod cluster;
mod exchanges;
mod history;
mod listings;
mod scheduler;
mod statements;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

pub(crate) use self::catalog::{Catalog, Session, StartingTables, TableSource};
use self::cluster::Cluster;
pub(crate) use self::exchanges::{Exchanges, Named};
use self::history::History;
pub(crate) use self::history::State;
use self::listings::Listings;
use self::scheduler::Dispatcher;
pub(crate) use self::scheduler::{Admission, Limits, OwnAddress};
use self::statements::Statements;
pub(crate) use self::statements::{Answer, Caller};
use crate::Error;
use crate::node::Node;
use crate::protocol::{HEARTBEAT, NodeStatus};

pub(crate) struct Coordinator {
    pub node: Arc<Node>,
    pub url: String,
    pub statements: Arc<Statements>,
    pub catalog: Arc<Catalog>,
    pub exchanges: Arc<Exchanges>,
    pub scheduler: Arc<Dispatcher>,
    pub cluster: Arc<Cluster>,
    pub history: Arc<History>,
    pub listings: Listings,
    pub started: Instant,
    /// Tells the Flight service to close each connection once its calls have been answered.
    pub closing: CancellationToken,
}

impl Coordinator {
    /// It must be called where the sockets are.
    pub fn start(
        node: Arc<Node>,
        address: OwnAddress,
        catalog: Catalog,
        limits: Limits,
    ) -> Arc<Self> {
        let url = address.url.clone();
        let resources = &node.resources;
        let catalog = Arc::new(catalog);
        let history = Arc::new(History::new());
        let exchanges = Arc::new(Exchanges::new(Arc::clone(resources)));
        let scheduler = Dispatcher::start(Arc::clone(&node), address, Arc::clone(&history), limits);
        let listener = Arc::clone(&scheduler);
        let cluster = Arc::new(Cluster::new(
            resources.tls.clone(),
            node.gate.owner.clone(),
            Box::new(move |member, event| listener.hear(member, event)),
        ));
        let listings = Listings {
            cluster: Arc::clone(&cluster),
            history: Arc::clone(&history),
            exchanges: Arc::clone(&exchanges),
        };
        let statements = Arc::new(Statements {
            resources: Arc::clone(resources),
            catalog: Arc::clone(&catalog),
            exchanges: Arc::clone(&exchanges),
            scheduler: Arc::clone(&scheduler),
            history: Arc::clone(&history),
            listings: listings.clone(),
        });
        tokio::spawn(keep_house(Arc::clone(&exchanges), Arc::clone(&catalog)));
        Arc::new(Self {
            node,
            url,
            statements,
            catalog,
            exchanges,
            scheduler,
            cluster,
            history,
            listings,
            started: Instant::now(),
            closing: CancellationToken::new(),
        })
    }

    pub fn status(&self) -> NodeStatus {
        let mut status = self.node.status();
        status.buffered_bytes += self.exchanges.buffered_bytes();
        status.spilled_bytes += self.node.resources.spill.used_bytes();
        status
    }

    /// Refuses new queries, and waits for those that run and for the readers of named exchanges.
    pub async fn drain(&self) {
        self.scheduler.close();
        while self.is_busy() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        // The last message of a result is still on its way to the socket when its query ends.
        tokio::time::sleep(Duration::from_millis(200)).await;
    }

    pub fn is_busy(&self) -> bool {
        self.scheduler.admission(Admission::running) > 0 || self.exchanges.is_in_use()
    }

    pub fn stop(&self) {
        self.scheduler.close();
        self.history.all().iter().for_each(|query| query.abort(Error::stopping()));
        self.exchanges.drop_all(&Error::stopping());
    }
}

async fn keep_house(exchanges: Arc<Exchanges>, catalog: Arc<Catalog>) {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        exchanges.expire();
        catalog.forget_dropped_tables();
    }
}
