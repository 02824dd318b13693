//! The tables that a server is started with, and the rights to paths that follow from them.
//!
//! Clients may read under every such table, and wherever else they are expressly allowed to.

use std::sync::Arc;

use datafusion::common::TableReference;
use datafusion::execution::SessionState;
use datafusion::prelude::SessionContext;
use flightx_tables::names::same;
use flightx_tables::{Access, Discovered, FileTable, ReadAs, discover};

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
    pub is_read_only: bool,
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
                TableSource::One { name, location } => {
                    all.push(Discovered { name, location, has_parquet: true, is_optional: false })
                }
                TableSource::EachIn(dir) => all.extend(discover(&dir)?),
            }
        }
        let all = with_free_names(all)?;
        all.iter().try_for_each(|table| clients.allow_read(&table.location))?;
        let owner = if self.owner_rights { Access::unrestricted() } else { clients.clone() };

        let context = SessionContext::new_with_state(state.clone());
        let as_string = state.config_options().execution.parquet.binary_as_string;
        for Discovered { name, location, has_parquet, is_optional } in all {
            match FileTable::open(state, &owner, &name, &location, ReadAs::Found, as_string).await {
                Ok(mut table) => {
                    table.gives_way = !has_parquet;
                    context.register_table(TableReference::bare(name), Arc::new(table))?;
                }
                Err(error) if is_optional => {
                    tracing::warn!("'{location}' is not made a table: {}", Error::from(error))
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(PathRights { clients, owner })
    }
}

/// A text file that was only found gets its name if nothing else has it, in any letter case.
fn with_free_names(mut all: Vec<Discovered>) -> Result<Vec<Discovered>> {
    all.sort_by_key(|table| !table.has_parquet);
    let mut named: Vec<Discovered> = Vec::new();
    for table in all {
        let Discovered { name, location, has_parquet, .. } = &table;
        let other = named
            .iter()
            .find(|other| if *has_parquet { other.name == *name } else { same(&other.name, name) });
        let Some(Discovered { location: first, .. }) = other else {
            named.push(table);
            continue;
        };
        if *has_parquet {
            return Err(Error::invalid(format!(
                "both '{first}' and '{location}' would be the table '{name}'; name one with --table NAME=PATH"
            )));
        }
        tracing::warn!(
            "'{location}' is not made a table, since '{first}' has its name; give it another with --table"
        );
    }
    Ok(named)
}
