//! Statements over Flight: Flight SQL's commands, and plain SQL text as a command.
//!
//! GetFlightInfo takes the text out of its descriptor, has the coordinator plan or carry it out, and
//! leaves the answer in `results` under a ticket.

use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::SchemaRef;
use arrow_flight::sql::{Any, Command, DoPutPreparedStatementResult, DoPutUpdateResult};
use arrow_flight::{FlightData, FlightDescriptor, FlightInfo, PutResult};
use prost::Message;
use tonic::Status;

use super::endpoints::Origin;
use super::messages::unsupported;
use super::prepared::{self, PreparedStatements};
use super::results::{Offer, Results};
use super::sessions::{Call, Sessions};
use super::{Replies, columns, ingest, metadata, named};
use crate::coordinator::{Answer, Caller, Coordinator};
use crate::{Error, Result};

/// What only a coordinator's front has.
pub(super) struct Sql {
    pub coordinator: Arc<Coordinator>,
    pub results: Arc<Results>,
    pub sessions: Arc<Sessions>,
    pub prepared: Arc<PreparedStatements>,
}

enum Asked {
    Text(String),
    Command(Command),
}

impl Asked {
    fn is_flight_sql_statement(&self) -> bool {
        use Command::{CommandPreparedStatementQuery, CommandStatementQuery};
        matches!(self, Self::Command(CommandStatementQuery(_) | CommandPreparedStatementQuery(_)))
    }
}

fn asked(descriptor: &FlightDescriptor) -> Result<Asked> {
    // SQL that begins with a line break can look like a protobuf message, but not like this one.
    let any = Any::decode(descriptor.cmd.clone()).ok();
    if let Some(any) = any.filter(|any| any.type_url.starts_with("type.googleapis.com/")) {
        return Ok(Asked::Command(any.try_into()?));
    }
    flightx_sql::check_length(descriptor.cmd.len())?;
    let text = String::from_utf8(descriptor.cmd.to_vec());
    Ok(Asked::Text(
        text.map_err(|_| Error::invalid("a command is SQL in UTF-8, or a message of Flight SQL"))?,
    ))
}

impl Sql {
    pub fn new(coordinator: Arc<Coordinator>) -> Self {
        let sql = Self {
            results: Arc::default(),
            sessions: Arc::new(Sessions::new(Arc::clone(&coordinator.catalog))),
            prepared: Arc::default(),
            coordinator,
        };
        let results = Arc::clone(&sql.results);
        let sessions = Arc::clone(&sql.sessions);
        let prepared = Arc::clone(&sql.prepared);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(10)).await;
                results.expire();
                sessions.expire();
                prepared.expire();
            }
        });
        sql
    }

    pub async fn flight_info(
        &self,
        call: &mut Call,
        descriptor: FlightDescriptor,
        origin: &Origin,
    ) -> Result<FlightInfo, Status> {
        let caller = call.caller.clone();
        let execute =
            |sql, parameters| self.coordinator.statements.execute(caller.clone(), sql, parameters);
        let asked = asked(&descriptor)?;
        let is_for_driver = asked.is_flight_sql_statement();
        let answer = match asked {
            // A Flight SQL client would read the endpoints of CREATE EXCHANGE, and so use them up.
            Asked::Text(sql) => match execute(sql, Vec::new()).await? {
                Answer::Exchange(named) => return Ok(named::flight_info(&named, origin)?),
                answer => answer,
            },
            Asked::Command(Command::CommandStatementQuery(query)) => {
                execute(query.query, Vec::new()).await?
            }
            Asked::Command(Command::CommandPreparedStatementQuery(query)) => {
                call.follows_another();
                let (sql, parameters) = self.prepared.get(&query.prepared_statement_handle)?;
                execute(sql, parameters).await?
            }
            Asked::Command(command) => Answer::Rows(metadata::answer(&caller, command).await?),
        };
        let schema = answer.schema();
        let offer = Offer {
            schema: if is_for_driver { columns::described(&schema) } else { schema },
            warnings: caller.take_warnings().into_iter().chain(call.warning()).collect(),
            answer,
        };
        Ok(self.results.offer(&self.coordinator, offer, descriptor, origin).await?)
    }

    pub async fn schema(
        &self,
        caller: &Caller,
        descriptor: FlightDescriptor,
    ) -> Result<SchemaRef, Status> {
        let asked = asked(&descriptor)?;
        let is_for_driver = asked.is_flight_sql_statement();
        let sql = match asked {
            Asked::Text(sql) => sql,
            Asked::Command(Command::CommandStatementQuery(query)) => query.query,
            Asked::Command(Command::CommandPreparedStatementQuery(query)) => {
                self.prepared.get(&query.prepared_statement_handle)?.0
            }
            Asked::Command(command) => {
                return Ok(metadata::answer(caller, command).await?.schema());
            }
        };
        let (schema, _) = self.coordinator.statements.describe(caller.clone(), sql).await?;
        Ok(if is_for_driver { columns::described(&schema) } else { schema })
    }

    /// An update, a bulk upload, or the parameters of a prepared statement.
    pub async fn put(
        &self,
        call: &mut Call,
        descriptor: &FlightDescriptor,
        messages: Replies<FlightData>,
    ) -> Result<PutResult, Status> {
        let Asked::Command(command) = asked(descriptor)? else {
            return Err(Status::invalid_argument(
                "an upload's descriptor is a path of one exchange's name",
            ));
        };
        let (sql, rows) = match command {
            Command::CommandPreparedStatementQuery(query) => {
                let handle = query.prepared_statement_handle;
                self.prepared.bind(&handle, prepared::parameters(messages).await?)?;
                let result =
                    DoPutPreparedStatementResult { prepared_statement_handle: Some(handle) };
                return Ok(PutResult { app_metadata: result.encode_to_vec().into() });
            }
            Command::CommandPreparedStatementUpdate(update) => {
                call.follows_another();
                let (sql, _) = self.prepared.get(&update.prepared_statement_handle)?;
                (sql, prepared::parameters(messages).await?)
            }
            Command::CommandStatementUpdate(update) => {
                (update.query, prepared::declared_parameters(messages).await?)
            }
            Command::CommandStatementIngest(command) => {
                return Ok(counted(
                    ingest::ingest(&self.coordinator, &call.caller, command, messages).await?,
                ));
            }
            command => return Err(unsupported(&command)),
        };
        Ok(counted(self.coordinator.statements.update(&call.caller, &sql, rows).await?))
    }
}

fn counted(rows: u64) -> PutResult {
    PutResult {
        app_metadata: DoPutUpdateResult { record_count: rows as i64 }.encode_to_vec().into(),
    }
}
