//! Which SQL session a call belongs to: that of its cookie, or else that of its connection.
//!
//! A session gets a cookie only once it holds something, so clients that never SET leave nothing here.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic::{Request, Response, Status};

use super::{Reply, rights};
use crate::coordinator::{Caller, Catalog, Session};
use crate::protocol::COOKIE;
use crate::security::unguessable;

const MAX_SESSIONS: usize = 2048;
const IDLE_LIFETIME: Duration = Duration::from_secs(24 * 3600);
/// Many clients ignore cookies. Their sessions must not pile up for a day after they have gone.
const UNCLAIMED_LIFETIME: Duration = Duration::from_secs(30);

/// One client's connection, for as long as it is open.
#[derive(Default)]
pub(super) struct Peer {
    /// The SQL session of calls that bring no cookie, and the cookie that would name it.
    session: OnceLock<(String, Arc<Session>)>,
}

pub(super) struct Sessions {
    catalog: Arc<Catalog>,
    by_cookie: Mutex<HashMap<String, KeptSession>>,
}

struct KeptSession {
    session: Arc<Session>,
    used: Instant,
    /// Whether its cookie has ever come back.
    is_claimed: bool,
}

impl KeptSession {
    fn is_wanted(&self) -> bool {
        let has_connection = Arc::strong_count(&self.session) > 1;
        let is_reachable = self.is_claimed || has_connection;
        self.used.elapsed() < if is_reachable { IDLE_LIFETIME } else { UNCLAIMED_LIFETIME }
    }
}

/// Who made a call, and in which session.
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
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self { catalog, by_cookie: Mutex::default() }
    }

    pub fn expire(&self) {
        self.by_cookie.lock().retain(|_, kept| kept.is_wanted());
        self.catalog.forget_dropped_tables();
    }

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
        let (cookie, session) =
            match pairs.find(|(name, value)| *name == COOKIE && !value.is_empty()) {
                Some((_, cookie)) => {
                    let known = self.by_cookie.lock().get_mut(cookie).map(|kept| {
                        kept.is_claimed = true;
                        Arc::clone(&kept.session)
                    });
                    let session = known.ok_or_else(|| {
                    // Going on in a new session would change answers in silence, as a time zone can.
                    let mut status = Status::not_found(
                        "the SQL session has ended, and its settings and temporary tables are gone",
                    );
                    set_cookie(status.metadata_mut(), "");
                    status
                })?;
                    (cookie.to_owned(), session)
                }
                None => {
                    let new = || (unguessable(), self.catalog.new_session());
                    peer.session.get_or_init(new).clone()
                }
            };
        let access = self.catalog.access(rights(request).owner);
        Ok(Call {
            caller: Caller { session, access, warnings: Arc::default() },
            peer: Arc::downgrade(peer),
            cookie,
        })
    }

    /// `message`, with the session's cookie if it has come to need one.
    pub fn reply<T>(&self, call: &Call, message: T) -> Reply<T> {
        let mut response = Response::new(message);
        if call.caller.session.is_changed() {
            let mut sessions = self.by_cookie.lock();
            let session = Arc::clone(&call.caller.session);
            let used = Instant::now();
            let new = KeptSession { session, used, is_claimed: false };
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

    pub fn close<T>(&self, call: &Call, message: T) -> Reply<T> {
        self.by_cookie.lock().remove(&call.cookie);
        call.caller.session.reset();
        self.catalog.forget_dropped_tables();
        let mut response = Response::new(message);
        set_cookie(response.metadata_mut(), "");
        Ok(response)
    }
}
