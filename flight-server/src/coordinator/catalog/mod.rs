//! What SQL can name: the server's tables and views, and the paths that a caller may use.
//!
//! The tables themselves are in DataFusion's catalog, which every [`Session`] shares. This adds what
//! DataFusion does not keep: the rights to paths, and the memory of tables made by CREATE TABLE AS.

mod session;
mod startup;
mod temporary;

use std::sync::{Arc, Weak};

use datafusion::catalog::{TableFunctionImpl, TableProvider};
use datafusion::execution::SessionState;
use datafusion::execution::memory_pool::MemoryReservation;
use flightx_tables::Access;
use parking_lot::Mutex;

use self::session::Defaults;
pub(crate) use self::session::Session;
use self::startup::PathRights;
pub(crate) use self::startup::{StartingTables, TableSource};
use crate::Result;

pub(crate) struct Catalog {
    defaults: Arc<Defaults>,
    rights: PathRights,
    /// For every client but the server's own.
    pub is_read_only: bool,
    memory_tables: Mutex<Vec<MemoryTable>>,
}

/// A table in the coordinator's memory, and what counts it against the limit until it is gone.
struct MemoryTable {
    table: Weak<dyn TableProvider>,
    reservation: Arc<MemoryReservation>,
}

impl Catalog {
    /// Every session starts from `state`, with these settings changed.
    pub async fn open(
        state: SessionState,
        settings: Vec<(String, String)>,
        has_spool: bool,
        tables: StartingTables,
    ) -> Result<Self> {
        let defaults = Defaults::new(state, settings, has_spool).await?;
        let is_read_only = tables.is_read_only;
        let rights = tables.open(&defaults.state).await?;
        Ok(Self {
            defaults: Arc::new(defaults),
            rights,
            is_read_only,
            memory_tables: Mutex::default(),
        })
    }

    /// For the sessions that are yet to begin.
    pub fn add_function(&mut self, name: &str, function: Arc<dyn TableFunctionImpl>) {
        Arc::make_mut(&mut self.defaults).state.register_udtf(name, function);
    }

    pub fn new_session(&self) -> Arc<Session> {
        Arc::new(Session::new(&self.defaults))
    }

    /// The owner is the server's own process.
    pub fn access(&self, is_owner: bool) -> Access {
        if is_owner { self.rights.owner.clone() } else { self.rights.clients.clone() }
    }

    /// Keeps `reservation` for as long as the catalog, a view or a query holds `table`.
    pub fn keep_while_used(&self, table: &Arc<dyn TableProvider>, reservation: MemoryReservation) {
        let table = Arc::downgrade(table);
        self.memory_tables.lock().push(MemoryTable { table, reservation: Arc::new(reservation) });
    }

    pub fn memory_of(&self, table: &Arc<dyn TableProvider>) -> Option<Arc<MemoryReservation>> {
        let tables = self.memory_tables.lock();
        let kept = tables.iter().find(|kept| kept.table.ptr_eq(&Arc::downgrade(table)))?;
        Some(Arc::clone(&kept.reservation))
    }

    pub fn forget_dropped_tables(&self) {
        self.memory_tables.lock().retain(|kept| kept.table.strong_count() > 0);
    }
}
