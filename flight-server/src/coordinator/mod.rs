//! The coordinator: it turns statements into answers, with its workers' help.
//!
//! ```text
//! execute (a statement) -> job (admission, retries) -> stage (one phase on every node) -> workers
//!                      \-> exchanges (named buffers)          \-> queries (what is known of it)
//! ```
//!
//! `attempt` makes a job's distributed plan. The coordinator knows nothing of Flight's calls or of
//! HTTP. Those are `front` and `web`.

mod admission;
mod answer;
mod attempt;
mod exchanges;
mod execute;
mod job;
mod listings;
mod queries;
mod session;
mod stage;
mod workers;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use datafusion::catalog::TableProvider;
use datafusion::execution::memory_pool::MemoryReservation;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub(crate) use self::admission::{Admission, Limits};
pub(crate) use self::answer::Answer;
pub(crate) use self::exchanges::{Exchanges, Named};
pub(crate) use self::execute::Caller;
pub(crate) use self::queries::{Queries, State};
pub(crate) use self::session::Session;
use self::workers::Workers;
use crate::control::HEARTBEAT;
use crate::node::{Node, NodeStatus, stopping};
use crate::tables::Access;

pub(crate) struct Coordinator {
    pub node: Arc<Node>,
    pub workers: Workers,
    pub queries: Queries,
    pub exchanges: Exchanges,
    pub admission: Admission,
    pub settings: Settings,
    pub started: Instant,
    /// Tells the Flight service to close each connection once its calls have been answered.
    pub closing: CancellationToken,
    /// What each table made by CREATE TABLE AS holds of the pool, until it is gone.
    table_memory: Mutex<Vec<(Weak<dyn TableProvider>, MemoryReservation)>>,
}

pub(crate) struct Settings {
    pub url: String,
    pub advertised: Option<String>,
    /// What the SQL of clients may read and write, and that of the server's own process.
    pub access: Access,
    pub owner_access: Access,
}

impl Coordinator {
    pub fn start(node: Arc<Node>, settings: Settings, limits: Limits) -> Arc<Self> {
        let coordinator = Arc::new(Self {
            workers: Workers::default(),
            queries: Queries::new(),
            exchanges: Exchanges::new(Arc::clone(&node.resources)),
            admission: Admission::new(limits),
            node,
            settings,
            started: Instant::now(),
            closing: CancellationToken::new(),
            table_memory: Mutex::default(),
        });
        tokio::spawn(Arc::clone(&coordinator).keep_house());
        coordinator
    }

    async fn keep_house(self: Arc<Self>) {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            self.exchanges.expire();
            self.forget_dropped_tables();
        }
    }

    fn forget_dropped_tables(&self) {
        self.table_memory.lock().retain(|(table, _)| table.strong_count() > 0);
    }

    pub fn status(&self) -> NodeStatus {
        let mut status = self.node.status();
        status.buffered_bytes += self.exchanges.buffered_bytes();
        status.spilled_bytes += self.node.resources.spill.used_bytes();
        status
    }

    /// Refuses new queries, and waits for those that run and for the readers of named exchanges.
    pub async fn drain(&self) {
        self.admission.close();
        while self.is_busy() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        // The last message of a result is still on its way to the socket when its query ends.
        tokio::time::sleep(Duration::from_millis(200)).await;
    }

    pub fn is_busy(&self) -> bool {
        self.admission.running() > 0 || self.exchanges.is_in_use()
    }

    pub fn stop(&self) {
        self.admission.close();
        self.queries.all().iter().for_each(|query| query.abort(stopping()));
        self.exchanges.drop_all(&stopping());
    }
}
