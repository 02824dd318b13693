//! What the server's front and flightx's own client agree on, beyond Flight SQL.
//!
//! Other clients may ignore all of it, and `docs/clients.md` describes them for those that do not.

use serde::{Deserialize, Serialize};

/// The cookie that names a SQL session.
pub(crate) const COOKIE: &str = "flightx_session";

/// The location of an endpoint that means "where you asked".
pub(crate) const SAME_CONNECTION: &str = "arrow-flight-reuse-connection://?";

/// The `app_metadata` of a statement's FlightInfo, as JSON.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Notes {
    pub query_id: Option<String>,
    /// Whether the result is that of EXPLAIN.
    pub plan: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// Given to every client behind a proxy. One that sends it would send a session's cookie too.
pub(crate) const PROBE_COOKIE: &str = "flightx_keeps_cookies";
