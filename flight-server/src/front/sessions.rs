//! Which SQL session a call belongs to.
//!
//! | the call has | its session |
//! |---|---|
//! | a session's cookie | that one |
//! | a bearer token from the handshake | the one that the token names, which begins with its first call |
//! | neither, and a connection of its own | the connection's |
//! | neither, and came through a proxy | a new one, which only its cookie can find again |
//!
//! A session gets a cookie only once it holds something, so clients that never SET leave nothing here.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic::{Request, Response, Status};

use super::peer::{self, Peer};
use super::{Reply, rights};
use crate::Error;
use crate::coordinator::{Caller, Catalog, Session};
use crate::protocol::{COOKIE, PROBE_COOKIE};
use crate::security::{split_session, unguessable};

const MAX_SESSIONS: usize = 2048;
const MAX_LOST: usize = 8 * MAX_SESSIONS;
pub(super) const IDLE_LIFETIME: Duration = Duration::from_secs(24 * 3600);
/// Many clients ignore cookies. Their sessions must not pile up for a day after they have gone.
const UNCLAIMED_LIFETIME: Duration = Duration::from_secs(30);
/// Behind a proxy, no connection shows whether the client is still there.
const UNCLAIMED_PROXIED_LIFETIME: Duration = Duration::from_secs(3600);
const NEEDS_IDENTITY: &str = "behind a proxy, settings and temporary tables last only for a client \
    that keeps cookies or logs in with a user name and a password";

pub(super) struct Sessions {
    catalog: Arc<Catalog>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    by_id: HashMap<String, KeptSession>,
    /// The sessions that held something when they were dropped, oldest first.
    lost: VecDeque<String>,
}

struct KeptSession {
    session: Arc<Session>,
    used: Instant,
    /// Whether its client has shown that it can name it.
    is_claimed: bool,
    is_proxied: bool,
}

impl KeptSession {
    fn is_wanted(&self) -> bool {
        let is_in_use = Arc::strong_count(&self.session) > 1;
        let lifetime = if is_in_use || (self.is_claimed && self.session.is_changed()) {
            IDLE_LIFETIME
        } else if self.is_proxied && self.session.is_changed() {
            UNCLAIMED_PROXIED_LIFETIME
        } else {
            UNCLAIMED_LIFETIME
        };
        self.used.elapsed() < lifetime
    }
}

impl Table {
    fn keep(&mut self, id: &str, new: impl FnOnce() -> KeptSession) -> Arc<Session> {
        if self.by_id.len() >= MAX_SESSIONS && !self.by_id.contains_key(id) {
            let worth =
                |kept: &KeptSession| (kept.session.is_changed(), kept.is_claimed, kept.used);
            let stalest = self.by_id.iter().min_by_key(|(_, kept)| worth(kept));
            let stalest = stalest.map(|(id, _)| id.clone());
            self.forget(stalest.unwrap_or_default());
        }
        let kept = self.by_id.entry(id.to_owned()).or_insert_with(new);
        kept.used = Instant::now();
        Arc::clone(&kept.session)
    }

    fn forget(&mut self, id: String) {
        if self.by_id.remove(&id).is_some_and(|kept| kept.is_claimed && kept.session.is_changed()) {
            if self.lost.len() == MAX_LOST {
                self.lost.pop_front();
            }
            self.lost.push_back(id);
        }
    }
}

/// How a call named its session.
#[derive(Clone, Copy, PartialEq)]
enum Identity {
    Cookie,
    Token,
    Connection,
    /// It came through a proxy, and names none.
    Nothing(Cookies),
}

/// What is known of whether a client would send a cookie back.
#[derive(Clone, Copy, PartialEq)]
enum Cookies {
    Kept,
    Ignored,
    Unknown,
}

/// Who made a call, and in which session.
pub(super) struct Call {
    pub caller: Caller,
    /// The connection, unless that is a proxy's.
    pub peer: Option<Weak<Peer>>,
    id: String,
    identity: Identity,
}

impl Call {
    /// Says that the client has had an answer before this call, and so the probe.
    pub fn follows_another(&mut self) {
        if self.identity == Identity::Nothing(Cookies::Unknown) {
            self.identity = Identity::Nothing(Cookies::Ignored);
        }
    }

    /// What to tell the client, if what it has changed may be gone at its next call.
    pub fn warning(&self) -> Option<String> {
        let is_unsure = self.identity == Identity::Nothing(Cookies::Unknown);
        (is_unsure && self.caller.session.is_changed()).then(|| NEEDS_IDENTITY.to_owned())
    }
}

fn cookie<'a>(metadata: &'a MetadataMap, wanted: &str) -> Option<&'a str> {
    let headers = metadata.get_all("cookie").into_iter().filter_map(|value| value.to_str().ok());
    let mut pairs =
        headers.flat_map(|header| header.split(';')).filter_map(|pair| pair.trim().split_once('='));
    pairs.find(|(name, value)| *name == wanted && !value.is_empty()).map(|(_, value)| value)
}

fn set_cookie(metadata: &mut MetadataMap, name: &str, value: &str) {
    let expiry = if value.is_empty() { "; Max-Age=0" } else { "" };
    if let Ok(header) = MetadataValue::try_from(format!("{name}={value}{expiry}")) {
        metadata.insert("set-cookie", header);
    }
}

/// Clients that use the handshake's payload, and not its header, send it as `auth-token-bin`.
fn named_by_token(metadata: &MetadataMap) -> Option<String> {
    let bearer = metadata.get("authorization").map(|value| value.as_bytes().to_vec());
    let payload = metadata.get_bin("auth-token-bin").and_then(|value| value.to_bytes().ok());
    let mut tokens = bearer.into_iter().chain(payload.map(Vec::from));
    tokens.find_map(|token| Some(split_session(str::from_utf8(&token).ok()?).1?.to_owned()))
}

/// Going on in a new session would change answers in silence, as a time zone can.
fn ended() -> Status {
    let mut status = Status::not_found(
        "the SQL session has ended, and its settings and temporary tables are gone",
    );
    set_cookie(status.metadata_mut(), COOKIE, "");
    status
}

impl Sessions {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self { catalog, table: Mutex::default() }
    }

    pub fn expire(&self) {
        let mut table = self.table.lock();
        let unwanted = table.by_id.iter().filter(|(_, kept)| !kept.is_wanted());
        let unwanted: Vec<_> = unwanted.map(|(id, _)| id.clone()).collect();
        unwanted.into_iter().for_each(|id| table.forget(id));
        drop(table);
        self.catalog.forget_dropped_tables();
    }

    pub fn call<T>(&self, request: &Request<T>) -> Result<Call, Status> {
        let peer = request.extensions().get::<Arc<Peer>>();
        let peer = peer.ok_or_else(|| Status::internal("no connection"))?;
        let peer = Some(peer).filter(|_| !peer::is_proxied(request));
        let metadata = request.metadata();
        let new = || (unguessable(), self.catalog.new_session());
        let (identity, (id, session)) = if let Some(id) = cookie(metadata, COOKIE) {
            (Identity::Cookie, (id.to_owned(), self.of_cookie(id)?))
        } else if let Some(id) = named_by_token(metadata) {
            let session = self.of_token(&id)?;
            (Identity::Token, (id, session))
        } else if let Some(peer) = peer {
            (Identity::Connection, peer.session.get_or_init(new).clone())
        } else if cookie(metadata, PROBE_COOKIE).is_some() {
            (Identity::Nothing(Cookies::Kept), new())
        } else {
            (Identity::Nothing(Cookies::Unknown), new())
        };
        let is_owner = rights(request).owner;
        let caller = Caller {
            session,
            access: self.catalog.access(is_owner),
            is_read_only: self.catalog.is_read_only && !is_owner,
            warnings: Arc::default(),
        };
        let mut call = Call { caller, peer: peer.map(Arc::downgrade), id, identity };
        // It asks for SqlInfo when it connects.
        if peer::is_agent(request, "ADBC") {
            call.follows_another();
        }
        Ok(call)
    }

    fn of_cookie(&self, id: &str) -> Result<Arc<Session>, Status> {
        let mut table = self.table.lock();
        let kept = table.by_id.get_mut(id).ok_or_else(ended)?;
        kept.is_claimed = true;
        Ok(Arc::clone(&kept.session))
    }

    /// A client cannot be made to forget its token, so it hears once that its session has ended.
    fn of_token(&self, id: &str) -> Result<Arc<Session>, Status> {
        let mut table = self.table.lock();
        if !table.by_id.contains_key(id)
            && let Some(index) = table.lost.iter().position(|lost| lost == id)
        {
            table.lost.remove(index);
            return Err(ended());
        }
        Ok(table.keep(id, || KeptSession {
            session: self.catalog.new_session(),
            used: Instant::now(),
            is_claimed: true,
            is_proxied: false,
        }))
    }

    /// `message`, with the session's cookie if it has come to need one. A change that its client could
    /// never see again is refused here, and goes with the session.
    pub fn reply<T>(&self, call: &Call, message: T) -> Reply<T> {
        let mut response = Response::new(message);
        match (call.identity, call.caller.session.is_changed()) {
            (Identity::Nothing(Cookies::Ignored), true) => {
                return Err(Error::conflict(format!(
                    "{NEEDS_IDENTITY}, and this one does neither; in ADBC, set \
                     adbc.flight.sql.rpc.with_cookie_middleware to true"
                ))
                .into());
            }
            (Identity::Nothing(Cookies::Ignored | Cookies::Unknown), false) => {
                set_cookie(response.metadata_mut(), PROBE_COOKIE, "1");
            }
            (Identity::Token, _) | (_, false) => {}
            (identity, true) => {
                self.table.lock().keep(&call.id, || KeptSession {
                    session: Arc::clone(&call.caller.session),
                    used: Instant::now(),
                    is_claimed: identity == Identity::Nothing(Cookies::Kept),
                    is_proxied: call.peer.is_none(),
                });
                set_cookie(response.metadata_mut(), COOKIE, &call.id);
            }
        }
        Ok(response)
    }

    pub fn close<T>(&self, call: &Call, message: T) -> Reply<T> {
        self.table.lock().by_id.remove(&call.id);
        call.caller.session.reset();
        self.catalog.forget_dropped_tables();
        let mut response = Response::new(message);
        set_cookie(response.metadata_mut(), COOKIE, "");
        Ok(response)
    }
}
