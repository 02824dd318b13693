//! Which SQL session a call belongs to: that of its cookie, or else that of its connection.
//!
//! A session gets a cookie only once it holds something, so clients that never SET leave nothing here.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic::{Request, Response, Status};

use super::sql::Sql;
use super::transport::Peer;
use super::{Reply, rights};
use crate::coordinator::{Caller, Session};
use crate::security::unguessable;

pub(crate) const COOKIE: &str = "flightx_session";
const MAX_SESSIONS: usize = 2048;
const IDLE_LIFETIME: Duration = Duration::from_secs(24 * 3600);
/// Many clients ignore cookies. Their sessions must not pile up for a day after they have gone.
const UNCLAIMED_LIFETIME: Duration = Duration::from_secs(30);

/// By cookie.
#[derive(Default)]
pub(super) struct Sessions(Mutex<HashMap<String, Kept>>);

struct Kept {
    session: Arc<Session>,
    used: Instant,
    /// Whether its cookie has ever come back.
    is_claimed: bool,
}

impl Kept {
    fn is_wanted(&self) -> bool {
        let has_connection = Arc::strong_count(&self.session) > 1;
        let is_reachable = self.is_claimed || has_connection;
        self.used.elapsed() < if is_reachable { IDLE_LIFETIME } else { UNCLAIMED_LIFETIME }
    }
}

pub(super) struct Call {
    pub caller: Caller,
    pub peer: Weak<Peer>,
    cookie: String,
}

fn set_cookie(metadata: &mut MetadataMap, value: &str) {
    let expiry = if value.is_empty() { "; Max-Age=0" } else { "" };
    if let Ok(header) = MetadataValue::try_from(format!("{COOKIE}={value}{expiry}")) {
        metadata.insert("set-cookie", header);
    }
}

impl Sessions {
    pub fn expire(&self) {
        self.0.lock().retain(|_, kept| kept.is_wanted());
    }
}

impl Sql {
    pub fn call<T>(&self, request: &Request<T>) -> Result<Call, Status> {
        let peer = request
            .extensions()
            .get::<Arc<Peer>>()
            .ok_or_else(|| Status::internal("no connection"))?;
        let headers = request
            .metadata()
            .get_all("cookie")
            .into_iter()
            .filter_map(|value| value.to_str().ok());
        let mut pairs = headers
            .flat_map(|header| header.split(';'))
            .filter_map(|pair| pair.trim().split_once('='));
        let (cookie, session) = match pairs
            .find(|(name, value)| *name == COOKIE && !value.is_empty())
        {
            Some((_, cookie)) => {
                let known = self.sessions.0.lock().get_mut(cookie).map(|kept| {
                    kept.is_claimed = true;
                    Arc::clone(&kept.session)
                });
                let session = known.ok_or_else(|| {
                    // Going on in a new session would change answers in silence, as a time zone can.
                    let mut status =
                        Status::not_found("the SQL session has ended, and its settings are gone");
                    set_cookie(status.metadata_mut(), "");
                    status
                })?;
                (cookie.to_owned(), session)
            }
            None => {
                let new =
                    || (unguessable(), Arc::new(Session::new(&self.coordinator.node.resources)));
                peer.session.get_or_init(new).clone()
            }
        };
        let settings = &self.coordinator.settings;
        let access = if rights(request).owner { &settings.owner_access } else { &settings.access };
        Ok(Call {
            caller: Caller { session, access: access.clone() },
            peer: Arc::downgrade(peer),
            cookie,
        })
    }

    pub fn reply<T>(&self, call: &Call, message: T) -> Reply<T> {
        let mut response = Response::new(message);
        if call.caller.session.is_changed() {
            let mut sessions = self.sessions.0.lock();
            let (session, used) = (Arc::clone(&call.caller.session), Instant::now());
            let new = Kept { session, used, is_claimed: false };
            sessions.entry(call.cookie.clone()).or_insert(new).used = used;
            if sessions.len() > MAX_SESSIONS {
                let stalest = sessions
                    .iter()
                    .min_by_key(|(_, kept)| (kept.is_claimed, kept.used))
                    .map(|(cookie, _)| cookie.clone());
                sessions.remove(&stalest.unwrap_or_default());
            }
            set_cookie(response.metadata_mut(), &call.cookie);
        }
        Ok(response)
    }

    pub fn close_session<T>(&self, call: &Call, message: T) -> Reply<T> {
        self.sessions.0.lock().remove(&call.cookie);
        call.caller.session.reset(&self.coordinator.node.resources);
        let mut response = Response::new(message);
        set_cookie(response.metadata_mut(), "");
        Ok(response)
    }
}
