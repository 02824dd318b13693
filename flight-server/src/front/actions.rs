//! The DoAction calls of clients: Flight SQL's own, and flightx's for a query's report and for killing it.
//!
//! `status` and the actions on lanes are also served by workers, so `Front` takes those first.

use arrow_flight::sql::{
    ActionCancelQueryRequest, ActionCancelQueryResult, ActionClosePreparedStatementRequest,
    ActionCreatePreparedStatementRequest, ActionCreatePreparedStatementResult, Any,
    ProstMessageExt,
};
use arrow_flight::{
    Action, CancelFlightInfoRequest, CancelFlightInfoResult, CancelStatus, FlightInfo,
};
use bytes::Bytes;
use futures::{StreamExt, stream};
use prost::Message;
use tonic::{Request, Status};

use super::messages::{decoded, schema_bytes};
use super::sql::Sql;
use super::{Replies, Reply, columns, one, peer, session_options};
use crate::coordinator::State;
use crate::protocol::Notes;
use crate::{Error, Result};

pub(super) const STATUS: &str = "status";
const QUERY: &str = "query";

pub(super) const ALL: [(&str, &str); 10] = [
    (STATUS, "This node's tasks, buffered bytes and spilled bytes, as JSON"),
    (QUERY, "The state, plan and statistics of the query whose id is the body, as JSON"),
    ("kill", "Cancels the query whose id is the body"),
    ("CancelFlightInfo", "Cancels a query"),
    ("CancelQuery", "Cancels a query, for older clients"),
    ("CreatePreparedStatement", "Prepares a statement"),
    ("ClosePreparedStatement", "Forgets a prepared statement"),
    ("SetSessionOptions", "Changes settings of the SQL session"),
    ("GetSessionOptions", "The settings of the SQL session"),
    ("CloseSession", "Forgets the SQL session"),
];

/// Flight SQL wraps the bodies of its own actions in an `Any`. Those of Flight itself are bare.
fn unpacked<T: ProstMessageExt>(body: Bytes) -> Result<T> {
    let other = || Error::invalid(format!("the action's body is not a {}", T::type_url()));
    decoded::<Any>(body)?.unpack()?.ok_or_else(other)
}

fn answer(body: impl Into<Bytes>) -> Replies<arrow_flight::Result> {
    one(arrow_flight::Result::new(body))
}

impl Sql {
    pub async fn act(&self, request: Request<Action>) -> Reply<Replies<arrow_flight::Result>> {
        let call = self.sessions.call(&request)?;
        let is_java = peer::is_agent(&request, "grpc-java");
        let Action { r#type: kind, body } = request.into_inner();
        let query = || self.coordinator.history.get(&String::from_utf8_lossy(&body));
        let reply = match kind.as_str() {
            QUERY => {
                let query = query()?;
                query.settled().await;
                answer(query.details().to_string())
            }
            "kill" => {
                query()?.kill();
                stream::empty().boxed()
            }
            "CancelFlightInfo" => {
                let status = self
                    .cancel(decoded::<CancelFlightInfoRequest>(body)?.info.unwrap_or_default())?;
                answer(CancelFlightInfoResult::new(status).encode_to_vec())
            }
            "CancelQuery" => {
                // The two enums number their outcomes alike.
                let result =
                    self.cancel(decoded(unpacked::<ActionCancelQueryRequest>(body)?.info)?)?.into();
                answer(ActionCancelQueryResult { result }.as_any().encode_to_vec())
            }
            "CreatePreparedStatement" => {
                let sql = unpacked::<ActionCreatePreparedStatementRequest>(body)?.query;
                let (rows, parameters) =
                    self.coordinator.statements.describe(call.caller.clone(), sql.clone()).await?;
                let result = ActionCreatePreparedStatementResult {
                    dataset_schema: schema_bytes(&columns::described(&rows))?,
                    parameter_schema: schema_bytes(&columns::parameters(&parameters, is_java))?,
                    prepared_statement_handle: self.prepared.create(sql, call.peer.clone())?,
                };
                answer(result.as_any().encode_to_vec())
            }
            "ClosePreparedStatement" => {
                self.prepared.close(
                    &unpacked::<ActionClosePreparedStatementRequest>(body)?
                        .prepared_statement_handle,
                );
                stream::empty().boxed()
            }
            "SetSessionOptions" => answer(session_options::set(&call.caller.session, body).await?),
            "GetSessionOptions" => answer(session_options::get(&call.caller.session)),
            "CloseSession" => return self.sessions.close(&call, answer(session_options::closed())),
            _ => {
                let kind: String = kind.chars().take(100).collect();
                return Err(Status::unimplemented(format!("there is no action '{kind}'")));
            }
        };
        self.sessions.reply(&call, reply)
    }

    fn cancel(&self, info: FlightInfo) -> Result<CancelStatus> {
        let notes: Notes = serde_json::from_slice(&info.app_metadata).unwrap_or_default();
        let Some(id) = notes.query_id else { return Ok(CancelStatus::NotCancellable) };
        let query = self.coordinator.history.get(&id)?;
        query.kill();
        Ok(if query.state() == State::Cancelled {
            CancelStatus::Cancelled
        } else {
            CancelStatus::NotCancellable
        })
    }
}
