//! One connection to the node, and whether a proxy is at its other end.
//!
//! A proxy sends one client's calls over many connections, and many clients' calls over one. So nothing
//! may belong to such a connection. Most proxies say what they are in a header. nginx does not unless it
//! is told to, but the HTTP/2 settings with which it opens a connection are its own.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::InspectReader;
use tonic::Request;

use crate::coordinator::Session;

pub(super) const FORWARDED_FOR: &str = "x-forwarded-for";
const PROXY_HEADERS: [&str; 6] =
    ["forwarded", "via", FORWARDED_FOR, "x-forwarded-host", "x-forwarded-proto", "x-real-ip"];
/// After HTTP/2's greeting and a frame's header.
const SETTINGS_START: usize = 24 + 9;
/// No table of headers, no push, and the largest window.
const NGINX_SETTINGS: [u8; 18] = [0, 1, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 4, 127, 255, 255, 255];

/// It lives for as long as the connection is open.
#[derive(Default)]
pub(super) struct Peer {
    /// The SQL session of calls that name none, and the cookie that would name it.
    pub session: OnceLock<(String, Arc<Session>)>,
    is_nginx: AtomicBool,
}

impl Peer {
    /// The same stream. Its first bytes are looked at as they pass.
    pub fn watching<S: AsyncRead + AsyncWrite + Unpin>(
        self: Arc<Self>,
        stream: S,
    ) -> impl AsyncRead + AsyncWrite + Unpin {
        let mut first = Vec::new();
        InspectReader::new(stream, move |bytes: &[u8]| {
            let missing = SETTINGS_START + NGINX_SETTINGS.len() - first.len();
            if missing > 0 {
                first.extend(bytes.iter().take(missing));
                self.is_nginx.store(first.get(SETTINGS_START..) == Some(&NGINX_SETTINGS), Relaxed);
            }
        })
    }
}

pub(super) fn is_proxied<T>(request: &Request<T>) -> bool {
    let peer = request.extensions().get::<Arc<Peer>>();
    peer.is_some_and(|peer| peer.is_nginx.load(Relaxed))
        || PROXY_HEADERS.iter().any(|name| request.metadata().contains_key(*name))
}

/// Where the call is from, by the word of a proxy or the relay if it came through one.
pub(super) fn client_address<T>(request: &Request<T>) -> String {
    let said = request.metadata().get(FORWARDED_FOR).and_then(|list| list.to_str().ok());
    match said.and_then(|list| list.split(',').next()) {
        Some(first) => first.chars().take(64).collect(),
        None => request.remote_addr().map_or_else(String::new, |address| address.to_string()),
    }
}

/// Whether the client says that it is `product`, as in `user-agent: grpc-java-netty/1.70`.
pub(super) fn is_agent<T>(request: &Request<T>, product: &str) -> bool {
    let agent = request.metadata().get("user-agent").and_then(|agent| agent.to_str().ok());
    agent.is_some_and(|agent| agent.contains(product))
}
