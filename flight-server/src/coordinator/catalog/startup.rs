//! The tables that a server is started with, and the rights to paths that follow from them.
//!
//! Clients may read under every such table, and wherever else they are expressly allowed to.

use std::sync::Arc;

use datafusion::common::TableReference;
use datafusion::execution::SessionState;
use datafusion::prelude::SessionContext;
use flightx_tables::{Access, ParquetTable, discover};

use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) enum TableSource {
    One { name: String, location: String },
    EachIn(String),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct StartingTables {
    pub sources: Vec<TableSource>,
    pub readable: Vec<String>,
    pub writable: Vec<String>,
    /// Whether the server's own process may use any path.
    pub owner_rights: bool,
}

/// What SQL may read and write.
pub(super) struct PathRights {
    pub clients: Access,
    pub owner: Access,
}

impl StartingTables {
    /// Opens the tables, and puts them into the catalog of `state`.
    pub(super) async fn open(self, state: &SessionState) -> Result<PathRights> {
        let mut clients = Access::restricted();
        self.readable.iter().try_for_each(|path| clients.allow_read(path))?;
        self.writable.iter().try_for_each(|path| clients.allow_write(path))?;
        let mut all = Vec::new();
        for source in self.sources {
            match source {
                TableSource::One { name, location } => all.push((name, location)),
                TableSource::EachIn(dir) => all.extend(discover(&dir)?),
            }
        }
        all.iter().try_for_each(|(_, location)| clients.allow_read(location))?;
        let owner = if self.owner_rights { Access::unrestricted() } else { clients.clone() };

        let context = SessionContext::new_with_state(state.clone());
        let as_string = state.config_options().execution.parquet.binary_as_string;
        for (index, (name, location)) in all.iter().enumerate() {
            if let Some((_, first)) = all[..index].iter().find(|(other, _)| other == name) {
                return Err(Error::invalid(format!(
                    "both '{first}' and '{location}' would be the table '{name}'; name one with \
                     --table NAME=PATH"
                )));
            }
            let table = ParquetTable::open(state, &owner, name, location, as_string).await?;
            context.register_table(TableReference::bare(name.as_str()), Arc::new(table))?;
        }
        Ok(PathRights { clients, owner })
    }
}
