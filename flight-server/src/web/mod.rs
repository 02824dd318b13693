//! The web UI: its files, the JSON that it shows, Prometheus metrics and two health checks.
//!
//! Every route only reads the coordinator, but for the one that kills a query. `guard` sees each request
//! first. The page itself is in `ui/`, and polls these routes.

mod assets;
mod guard;
mod metrics;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{Path, Query, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use flightx_sql::Listing;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

pub(crate) use self::guard::Guard;
use crate::coordinator::{Admission, Coordinator};
use crate::node::listener::{self, Accepted, Port, Stream};
use crate::{Error, Result};

type Shared = State<Arc<Coordinator>>;

/// Serves the UI on `port`, and returns its URL.
pub(crate) fn start(port: Port, guard: Guard, coordinator: Arc<Coordinator>) -> String {
    let address = port.address;
    let tls = coordinator.node.resources.tls.acceptor("http/1.1");
    let url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
    let files = assets::ASSETS.iter().fold(Router::new(), |router, &(path, kind, content)| {
        router.route(path, get(async move || ([(header::CONTENT_TYPE, kind)], content)))
    });
    let router = Router::new()
        .route("/api/cluster", get(cluster))
        .route("/api/workers", get(workers))
        .route("/api/exchanges", get(exchanges))
        .route("/api/queries", get(queries))
        .route("/metrics", get(metrics))
        .route_layer(middleware::map_request_with_state(Arc::clone(&coordinator), settled))
        .route("/api/queries/{id}", get(query))
        .route("/api/queries/{id}/kill", post(kill))
        .route(guard::HEALTH, get(health))
        .route(guard::READY, get(ready))
        .merge(files)
        .layer(middleware::from_fn_with_state(Arc::new(guard), guard::check))
        .with_state(coordinator);
    tokio::spawn(axum::serve(Connections(port.open(tls), address), router).into_future());
    listener::from_here(&url)
}

struct Connections(mpsc::Receiver<Accepted>, SocketAddr);

impl axum::serve::Listener for Connections {
    type Io = Stream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Stream, SocketAddr) {
        match self.0.recv().await {
            Some(Accepted { stream, remote, .. }) => (stream, remote),
            None => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        Ok(self.1)
    }
}

fn not_found(error: Error) -> Response {
    (StatusCode::NOT_FOUND, Json(json!({ "error": error.to_string() }))).into_response()
}

async fn settled(State(coordinator): Shared, request: Request) -> Request {
    coordinator.history.settled().await;
    request
}

async fn cluster(State(coordinator): Shared) -> Json<Value> {
    let is_open = coordinator.scheduler.admission(Admission::check_open).is_ok();
    Json(json!({
        "version": crate::VERSION,
        "state": if is_open { "active" } else { "draining" },
        "url": coordinator.url,
        "uptime_ms": coordinator.started.elapsed().as_millis() as u64,
        "running_queries": coordinator.history.running(),
        "queued_queries": coordinator.scheduler.admission(Admission::queued),
        "workers": coordinator.cluster.all().len(),
        "exchanges": coordinator.exchanges.all().len(),
    }))
}

async fn workers(State(coordinator): Shared) -> Json<Value> {
    let listings = &coordinator.listings;
    Json(
        json!({ "workers": listings.json(Listing::Workers).await, "gone": listings.gone_workers() }),
    )
}

async fn exchanges(State(coordinator): Shared) -> Json<Value> {
    Json(json!({ "exchanges": coordinator.listings.json(Listing::Exchanges).await }))
}

#[derive(Deserialize)]
struct Search {
    q: Option<String>,
}

async fn queries(State(coordinator): Shared, Query(search): Query<Search>) -> Json<Value> {
    let queries = match search.q {
        Some(wanted) => coordinator.listings.queries_with(&wanted),
        None => coordinator.listings.json(Listing::Queries).await,
    };
    Json(json!({ "queries": queries }))
}

async fn query(State(coordinator): Shared, Path(id): Path<String>) -> Response {
    match coordinator.history.get(&id) {
        Ok(query) => {
            query.settled().await;
            Json(query.details()).into_response()
        }
        Err(error) => not_found(error),
    }
}

async fn kill(State(coordinator): Shared, Path(id): Path<String>) -> Response {
    let killed = coordinator.history.get(&id).map(|query| query.kill());
    killed.map_or_else(not_found, |()| StatusCode::NO_CONTENT.into_response())
}

async fn metrics(State(coordinator): Shared) -> Result<impl IntoResponse, StatusCode> {
    let text = metrics::render(&coordinator).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok((
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        text,
    ))
}

async fn health(State(coordinator): Shared) -> (StatusCode, &'static str) {
    match coordinator.scheduler.admission(Admission::check_open) {
        Ok(()) => (StatusCode::OK, "ok\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
    }
}

/// Whether a query could run now.
async fn ready(State(coordinator): Shared) -> (StatusCode, &'static str) {
    match coordinator.scheduler.active_workers() {
        Ok(_) => health(State(coordinator)).await,
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "no workers\n"),
    }
}
