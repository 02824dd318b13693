//! A Flight SQL client of a flightx server. The shell is built on it.
//!
//! A statement is two calls: GetFlightInfo, which plans it and returns a ticket, and DoGet, which runs
//! it. A result on the workers has a ticket for each, and all are read at once. The client makes sure that a result which was cut short never looks whole.

use std::collections::HashMap;
use std::error::Error as _;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::sql::{CommandStatementQuery, ProstMessageExt};
use arrow_flight::{Action, FlightData, FlightDescriptor, FlightEndpoint};
use bytes::Bytes;
use flightx_exchange::internal::{Decoded, Decoder};
use flightx_exchange::{MAX_MESSAGE_BYTES, tuned_endpoint};
use futures::future::try_join_all;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use parking_lot::Mutex;
use prost::Message;
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status, Streaming};

use crate::protocol::{COOKIE, Notes, PROBE_COOKIE};
use crate::security::{Tls, Token, Trust, authorized};
use crate::{Error, Result, Security};

/// What the server may send ahead of the reader, outside any buffer's bound.
const WINDOW_BYTES: u32 = 4 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// Longer than between nodes, since a client's link may be slow and its machine may doze.
const PING_TIMEOUT: Duration = Duration::from_secs(20);

/// One connection and one SQL session, which clones share. It needs a tokio runtime.
#[derive(Clone, Debug)]
pub struct Client {
    service: FlightServiceClient<Channel>,
    url: Arc<str>,
    token: Option<Token>,
    /// Without them, all endpoints are read through the coordinator.
    workers: Option<Arc<WorkerConnections>>,
    /// Names the session, so that it survives a broken connection.
    cookie: Arc<Mutex<Option<Token>>>,
}

#[derive(Debug)]
struct WorkerConnections {
    tls: Tls,
    /// By URL. One that could not be reached has `None`, and is not tried again.
    known: Mutex<HashMap<String, Option<FlightServiceClient<Channel>>>>,
}

impl WorkerConnections {
    fn service(&self, url: &str) -> Option<FlightServiceClient<Channel>> {
        let connect = || self.tls.endpoint(url, Trust::Authority).ok().map(service);
        self.known.lock().entry(url.to_owned()).or_insert_with(connect).clone()
    }
}

fn service(endpoint: Endpoint) -> FlightServiceClient<Channel> {
    let endpoint = tuned_endpoint(endpoint).initial_stream_window_size(WINDOW_BYTES);
    FlightServiceClient::new(flightx_exchange::internal::watched_channel(endpoint, PING_TIMEOUT))
        .max_decoding_message_size(MAX_MESSAGE_BYTES)
}

/// The result of a statement. It ends only when the server has said that it is whole, and dropping
/// it before that cancels the query.
pub struct Rows {
    schema: SchemaRef,
    notes: Notes,
    batches: BoxStream<'static, Result<RecordBatch>>,
}

impl Client {
    /// Connects to `grpc://HOST:PORT` or `grpc+tls://HOST:PORT`, with the token and the authority
    /// of `security`.
    pub async fn connect(url: &str, security: &Security) -> Result<Self> {
        let tls = Tls::load(security)?;
        Self::over(tls.endpoint(url, Trust::Authority)?, url, security.token.clone(), Some(tls))
            .await
    }

    /// With `for_workers`, it reads results where they are served.
    pub(crate) async fn over(
        endpoint: Endpoint,
        url: &str,
        token: Option<Token>,
        for_workers: Option<Tls>,
    ) -> Result<Self> {
        let workers =
            for_workers.map(|tls| Arc::new(WorkerConnections { tls, known: Mutex::default() }));
        let client = Self {
            service: service(endpoint),
            url: url.into(),
            token,
            workers,
            cookie: Arc::default(),
        };
        let silent = |_| Error::unavailable(format!("cannot reach {url}: it does not answer"));
        tokio::time::timeout(CONNECT_TIMEOUT, client.act("status", "")).await.map_err(silent)??;
        Ok(client)
    }

    /// Runs one statement.
    pub async fn execute(&self, sql: &str) -> Result<Rows> {
        flightx_sql::check_length(sql.len())?;
        let command = CommandStatementQuery { query: sql.to_owned(), transaction_id: None };
        let descriptor = FlightDescriptor::new_cmd(command.as_any().encode_to_vec());
        let mut info =
            self.answer(self.service.clone().get_flight_info(self.request(descriptor)?).await)?;
        let notes = serde_json::from_slice(&info.app_metadata).unwrap_or_default();
        let endpoints = std::mem::take(&mut info.endpoint);
        let schema = Arc::new(info.try_decode_schema()?);
        let parts = try_join_all(endpoints.into_iter().map(|endpoint| self.open(endpoint))).await?;
        let parts = parts.into_iter().map(|part| stream::try_unfold(part, next_batch).boxed());
        // After an error, the other parts must not go on as if nothing were missing.
        let batches = stream::try_unfold(stream::select_all(parts), async |mut parts| {
            Ok(parts.next().await.transpose()?.map(|batch| (batch, parts)))
        });
        Ok(Rows { schema, notes, batches: batches.fuse().boxed() })
    }

    /// Asks the endpoint's worker, or the coordinator if there is none that lets this client in.
    async fn open(&self, endpoint: FlightEndpoint) -> Result<Reading> {
        let ticket = endpoint.ticket.unwrap_or_default();
        if let (Some(workers), Some(location)) = (&self.workers, endpoint.location.first())
            && let Some(mut worker) = workers.service(&location.uri)
        {
            match worker.do_get(authorized(ticket.clone(), self.token.as_ref())?).await {
                Ok(answer) => {
                    let name = format!("the worker at {}", location.uri);
                    return Ok((answer.into_inner(), Decoder::default(), name.into()));
                }
                Err(status) if status.source().is_some() => {
                    drop(workers.known.lock().insert(location.uri.clone(), None))
                }
                Err(status) if status.code() == Code::Unauthenticated => {}
                Err(status) => return Err(Error::from_peer(&location.uri, &status)),
            }
        }
        let messages = self.answer(self.service.clone().do_get(self.request(ticket)?).await)?;
        Ok((messages, Decoder::default(), Arc::clone(&self.url)))
    }

    /// A query's state, plan and statistics: the JSON of `EXPLAIN (ANALYZE, FORMAT JSON)`.
    pub async fn report(&self, query_id: &str) -> Result<serde_json::Value> {
        serde_json::from_slice(&self.act("query", query_id).await?)
            .map_err(|cause| Error::failed(format!("{} sent a garbled report: {cause}", self.url)))
    }

    /// Stops a query on every node.
    pub async fn cancel(&self, query_id: &str) -> Result<()> {
        self.act("kill", query_id).await.map(drop)
    }

    /// Lets the server forget the session's settings.
    pub async fn close(&self) -> Result<()> {
        let has_session = self.cookie.lock().is_some();
        if has_session { self.act("CloseSession", "").await.map(drop) } else { Ok(()) }
    }

    async fn act(&self, kind: &str, body: &str) -> Result<Bytes> {
        let request = self.request(Action::new(kind, body.to_owned()))?;
        let mut results = self.answer(self.service.clone().do_action(request).await)?;
        let mut body = Bytes::new();
        while let Some(result) =
            results.message().await.map_err(|status| Error::from_peer(&self.url, &status))?
        {
            body = result.body;
        }
        Ok(body)
    }

    fn request<T>(&self, message: T) -> Result<Request<T>> {
        let mut request = authorized(message, self.token.as_ref())?;
        let cookie = match &*self.cookie.lock() {
            Some(cookie) => format!("{COOKIE}={}", cookie.reveal()),
            None => format!("{PROBE_COOKIE}=1"),
        };
        if let Ok(cookie) = cookie.parse() {
            request.metadata_mut().insert("cookie", cookie);
        }
        Ok(request)
    }

    fn answer<T>(&self, answer: Result<Response<T>, Status>) -> Result<T> {
        self.keep_cookie(answer.as_ref().map_or_else(Status::metadata, Response::metadata));
        answer.map(Response::into_inner).map_err(|status| Error::from_peer(&self.url, &status))
    }

    fn keep_cookie(&self, metadata: &MetadataMap) {
        let header = metadata.get("set-cookie").and_then(|header| header.to_str().ok());
        if let Some(value) = header
            .and_then(|header| header.split(';').next()?.strip_prefix(COOKIE)?.strip_prefix('='))
        {
            *self.cookie.lock() = (!value.is_empty()).then(|| Token::from(value.to_owned()));
        }
    }
}

type Reading = (Streaming<FlightData>, Decoder, Arc<str>);

async fn next_batch(
    (mut messages, mut decoder, url): Reading,
) -> Result<Option<(RecordBatch, Reading)>> {
    let failed = |status| Error::from_peer(&url, &status);
    while let Some(message) = messages.message().await.map_err(failed)? {
        if let Decoded::Batch(batch) = decoder.decode(&message)? {
            return Ok(Some((batch, (messages, decoder, url))));
        }
    }
    // tonic takes a stream that just stops for one that has ended well.
    match messages.trailers().await.map_err(failed)? {
        Some(trailers) if trailers.contains_key("grpc-status") => Ok(None),
        _ => Err(Error::unavailable(format!(
            "the connection to {url} ended in the middle of the result"
        ))),
    }
}

impl Rows {
    /// It has no columns if the statement has no result.
    pub fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    /// For [`Client::report`] and [`Client::cancel`]. Only a query has one.
    pub fn query_id(&self) -> Option<&str> {
        self.notes.query_id.as_deref()
    }

    /// What the user should know about the statement, such as that deleted rows may be among its result.
    pub fn warnings(&self) -> &[String] {
        &self.notes.warnings
    }

    /// Whether this is the one row and column of EXPLAIN.
    pub fn is_plan(&self) -> bool {
        self.notes.plan
    }
}

impl Stream for Rows {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.batches.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rows").field("schema", &self.schema).finish_non_exhaustive()
    }
}
