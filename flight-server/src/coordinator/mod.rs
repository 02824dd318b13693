//! The coordinator: it turns statements into answers, with its workers' help.
//!
//! It has eight owners. Each is given only those that it needs, and all of those stand below it here:
//!
//! | owner | owns | needs |
//! |---|---|---|
//! | `statements` | what each statement does | all below |
//! | `catalog` | tables, views, SQL sessions and the rights to paths | |
//! | `exchanges` | named exchanges | `cluster`, `history`, `spool` |
//! | `results` | the results that the workers serve | `cluster`, `history` |
//! | `scheduler` | the queries that run or wait | `cluster`, `history`, `spool` |
//! | `cluster` | which workers are alive, and their control streams | |
//! | `history` | what is known of each query | |
//! | `spool` | the files of task retry | |
//!
//! [`Coordinator`] only puts them together, for `front` and `web`. None of them knows of it, or of
//! Flight's calls, or of HTTP. `listings` reads three of them, for SHOW and the web UI, and `homes` drives
//! the buffers of exchanges and results, wherever those are.

mod catalog;
mod cluster;
mod exchanges;
mod history;
mod homes;
mod listings;
mod results;
mod scheduler;
mod spool;
mod statements;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

pub(crate) use self::catalog::{Catalog, Session, StartingTables, TableSource};
pub(crate) use self::cluster::Member;
use self::cluster::{Cluster, MemberEvent};
use self::exchanges::ExchangeFunction;
pub(crate) use self::exchanges::{Committed, Exchanges, Named, Producer};
use self::history::History;
pub(crate) use self::history::{QueryLog, State};
pub(crate) use self::homes::{HomeSet, Location};
use self::listings::Listings;
use self::results::WorkerResults;
pub(crate) use self::results::{MAX_WAITING_RESULTS, RESULT_LIFETIME, used_or_expired};
use self::scheduler::Dispatcher;
pub(crate) use self::scheduler::{Admission, Limits, OwnAddress};
pub(crate) use self::spool::Spool;
use self::statements::Statements;
pub(crate) use self::statements::{Answer, Caller, IfExists, Ingest};
use crate::Error;
use crate::node::Node;
use crate::protocol::{FromWorker, HEARTBEAT, NO_BODY, NodeStatus, ToWorker};

pub(crate) struct Coordinator {
    pub node: Arc<Node>,
    pub url: String,
    pub statements: Arc<Statements>,
    pub catalog: Arc<Catalog>,
    pub exchanges: Arc<Exchanges>,
    pub results: Arc<WorkerResults>,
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
        mut catalog: Catalog,
        spool: Option<Arc<Spool>>,
        log: Option<QueryLog>,
        limits: Limits,
    ) -> Arc<Self> {
        let url = address.url.clone();
        let resources = &node.resources;
        let history = Arc::new(History::new(log));
        let exchanges = Arc::new(Exchanges::new(Arc::clone(&node)));
        catalog.add_function("exchange", Arc::new(ExchangeFunction(Arc::clone(&exchanges))));
        let catalog = Arc::new(catalog);
        let results = Arc::new(WorkerResults::default());
        let scheduler =
            Dispatcher::start(Arc::clone(&node), address, Arc::clone(&history), spool, limits);
        let listener = listener(Arc::clone(&scheduler), Arc::clone(&results));
        let cluster = Arc::new(Cluster::new(resources.tls.clone(), &node.gate, Box::new(listener)));
        let listings = Listings {
            cluster: Arc::clone(&cluster),
            history: Arc::clone(&history),
            exchanges: Arc::clone(&exchanges),
        };
        let statements = Arc::new(Statements {
            node: Arc::clone(&node),
            resources: Arc::clone(resources),
            results: Arc::clone(&results),
            catalog: Arc::clone(&catalog),
            exchanges: Arc::clone(&exchanges),
            scheduler: Arc::clone(&scheduler),
            history: Arc::clone(&history),
            listings: listings.clone(),
        });
        tokio::spawn(keep_house(
            Arc::clone(&exchanges),
            Arc::clone(&results),
            Arc::clone(&catalog),
        ));
        tokio::spawn(watch_reach(Arc::clone(&node), Arc::clone(&cluster)));
        Arc::new(Self {
            node,
            url,
            statements,
            catalog,
            exchanges,
            results,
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
        self.scheduler.admission(Admission::running) > 0
            || self.exchanges.is_in_use()
            || self.results.is_in_use()
    }

    pub fn stop(&self) {
        self.scheduler.close();
        self.history.all().iter().for_each(|query| query.abort(Error::stopping()));
        self.exchanges.drop_all(&Error::stopping());
        self.results.drop_all(&Error::stopping());
    }
}

/// Takes what becomes of a worker to whom it concerns.
fn listener(
    scheduler: Arc<Dispatcher>,
    results: Arc<WorkerResults>,
) -> impl Fn(&Arc<Member>, MemberEvent) {
    move |member, event| match event {
        MemberEvent::Said(FromWorker::Endpoint { call, result, news }, _) => {
            results.hear(&result, news);
            member.link.send(&ToWorker::Answer { call, number: 0 }, NO_BODY);
        }
        event => scheduler.hear(member, event),
    }
}

async fn watch_reach(node: Arc<Node>, cluster: Arc<Cluster>) {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        let unreached = node.peers.unreached();
        cluster.worth_rechecking(&unreached).into_iter().for_each(|peer| node.peers.recheck(peer));
        cluster.review_reach(unreached);
    }
}

async fn keep_house(exchanges: Arc<Exchanges>, results: Arc<WorkerResults>, catalog: Arc<Catalog>) {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        exchanges.expire();
        results.expire();
        catalog.forget_dropped_tables();
    }
}
