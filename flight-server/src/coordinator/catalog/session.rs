//! A SQL session: its settings, its PREPAREd statements and its temporary tables. Other tables belong to the server.
//!
//! `front/sessions.rs` decides which session a call belongs to. The settings that it has changed go
//! with each of its queries to the workers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::catalog::{CatalogProviderList, TableProvider};
use datafusion::common::config::ConfigEntry;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, SetVariable, Statement};
use datafusion::prelude::SessionContext;
use flightx_planner::plan::{Retry, Settings};
use parking_lot::Mutex;

use super::temporary::{Layers, TemporaryTables};
use crate::{Error, Result};

/// What a new session is.
#[derive(Clone)]
pub(super) struct Defaults {
    pub state: SessionState,
    /// The settings that every node starts with.
    of_nodes: Vec<ConfigEntry>,
    /// Those that the server was told to change.
    changed: Vec<(String, String)>,
    has_spool: bool,
}

impl Defaults {
    /// A name without a dot is one of flightx's.
    pub async fn new(
        state: SessionState,
        settings: Vec<(String, String)>,
        has_spool: bool,
    ) -> Result<Self> {
        let of_nodes = state.config_options().entries();
        let plain = Arc::new(Self { state, of_nodes, changed: Vec::new(), has_spool });
        let session = Session::new(&plain);
        for (name, value) in settings {
            let name = name.trim().to_lowercase();
            let variable = if name.contains('.') { name } else { format!("flightx.{name}") };
            if variable == "flightx.result_endpoints" {
                return Err(Error::invalid(
                    "result_endpoints cannot be a server's default, since a client that reads only one \
                     endpoint would miss rows; SET it in the SQL session",
                ));
            }
            session.change(Statement::SetVariable(SetVariable { variable, value })).await?;
        }
        let of_nodes = plain.of_nodes.clone();
        Ok(Self {
            state: session.context.state(),
            of_nodes,
            changed: session.changed_settings(),
            has_spool,
        })
    }
}

pub(crate) struct Session {
    pub context: SessionContext,
    defaults: Arc<Defaults>,
    /// The settings that differ from those that every node starts with.
    changed_settings: Mutex<Vec<(String, String)>>,
    temporary: Arc<TemporaryTables>,
    is_changed: AtomicBool,
}

impl Session {
    pub(super) fn new(defaults: &Arc<Defaults>) -> Self {
        Self {
            context: SessionContext::new_with_state(defaults.state.clone()),
            defaults: Arc::clone(defaults),
            changed_settings: Mutex::new(defaults.changed.clone()),
            temporary: Arc::default(),
            is_changed: AtomicBool::new(false),
        }
    }

    pub fn reset(&self) {
        *self.context.state_ref().write() = self.defaults.state.clone();
        self.changed_settings.lock().clone_from(&self.defaults.changed);
        self.temporary.clear();
        self.is_changed.store(false, Relaxed);
    }

    /// A context in which to create a table or a view. It has only the temporary ones, or only the others.
    pub fn for_creating(&self, is_temporary: bool) -> SessionContext {
        if !is_temporary {
            return self.with_tables(Arc::clone(self.defaults.state.catalog_list()));
        }
        self.context.register_catalog_list(self.layers(true));
        self.is_changed.store(true, Relaxed);
        self.only_temporary()
    }

    pub fn only_temporary(&self) -> SessionContext {
        self.with_tables(self.layers(false))
    }

    fn layers(&self, shows_shared_tables: bool) -> Arc<Layers> {
        let shared = Arc::clone(self.defaults.state.catalog_list());
        Arc::new(Layers { shared, temporary: Arc::clone(&self.temporary), shows_shared_tables })
    }

    fn with_tables(&self, tables: Arc<dyn CatalogProviderList>) -> SessionContext {
        let context = SessionContext::new_with_state(self.context.state());
        context.register_catalog_list(tables);
        context
    }

    /// The name of `table`, if it is one of this session's own.
    pub fn temporary_name(&self, table: &Arc<dyn TableProvider>) -> Option<String> {
        self.temporary
            .all()
            .into_iter()
            .find(|(_, own)| Arc::ptr_eq(own, table))
            .map(|(name, _)| name)
    }

    /// Whether it holds anything that a new session would not.
    pub fn is_changed(&self) -> bool {
        self.is_changed.load(Relaxed)
    }

    pub fn changed_settings(&self) -> Vec<(String, String)> {
        self.changed_settings.lock().clone()
    }

    pub fn settings(&self) -> Vec<ConfigEntry> {
        self.context.copied_config().options().entries()
    }

    /// Carries out SET, RESET, PREPARE or DEALLOCATE.
    pub async fn change(&self, statement: Statement) -> Result<()> {
        let Defaults { state, of_nodes, changed, has_spool } = &*self.defaults;
        let statement = match statement {
            Statement::SetVariable(set) if set.variable.starts_with("datafusion.runtime.") => {
                return Err(Error::invalid(format!(
                    "setting {} is not allowed; use --memory-limit, --spill-dir and --spill-limit",
                    set.variable
                )));
            }
            // DataFusion resets only its own settings, and only to its own defaults.
            Statement::ResetVariable(reset)
                if reset.variable.starts_with("flightx.")
                    || changed.iter().any(|(name, _)| *name == reset.variable) =>
            {
                let defaults = state.config_options().entries();
                let default = defaults.iter().find(|entry| entry.key == reset.variable);
                let value = default.and_then(|entry| entry.value.clone()).unwrap_or_default();
                let variable = reset.variable;
                Statement::SetVariable(SetVariable { variable, value })
            }
            other => other,
        };
        let setting = match &statement {
            Statement::SetVariable(set) => Some(set.variable.clone()),
            _ => None,
        };
        if let Statement::SetVariable(set) = &statement
            && set.variable.starts_with("flightx.")
            && Settings::check(&set.variable, &set.value)?.retry.0 == Retry::Task
            && !has_spool
        {
            return Err(Error::no_spool());
        }
        let done = flightx_sql::apply(&self.context, LogicalPlan::Statement(statement)).await;
        // Some of DataFusion's refusals do not say which setting they are about.
        done.map_err(Error::from).map_err(|error| match setting {
            Some(name) if !error.to_string().contains(&name) => {
                Error::invalid(format!("cannot set {name}: {error}"))
            }
            _ => error,
        })?;
        let changed = self.settings().into_iter().filter(|entry| {
            !of_nodes.iter().any(|old| old.key == entry.key && old.value == entry.value)
        });
        *self.changed_settings.lock() =
            changed.filter_map(|entry| Some((entry.key, entry.value?))).collect();
        self.is_changed.store(true, Relaxed);
        Ok(())
    }
}
