//! Keeps other sites and strangers out of the web UI.
//!
//! Every request must name one of the server's own hosts and carry the token, if there is one. A write
//! must also show that it comes from the UI's own page.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::node::listener::host_of;
use crate::security::{Token, offered_token};

/// These two tell next to nothing, so a load balancer needs no token for them.
pub(super) const HEALTH: &str = "/healthz";
pub(super) const READY: &str = "/readyz";
/// A page of another site cannot send a header of our choosing without asking first, and is refused.
const OWN_REQUEST: &str = "x-flightx-request";

const RESPONSE_HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

pub(crate) struct Guard {
    is_public: bool,
    /// A name that is not ours may be one that an attacker's DNS has pointed at this machine.
    names: Vec<String>,
    token: Option<Token>,
}

impl Guard {
    pub fn new(address: SocketAddr, mut names: Vec<String>, token: Option<Token>) -> Self {
        names.extend(sysinfo::System::host_name().into_iter().chain(["localhost".to_owned()]));
        Self { is_public: !address.ip().is_loopback(), names, token }
    }

    fn refusal(&self, request: &Request) -> Option<Response> {
        let text = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
        let authority =
            text(header::HOST).or(request.uri().authority().map(|it| it.as_str())).unwrap_or("");
        let host = host_of(authority);
        let is_ours = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => self.is_public || address.is_loopback(),
            Err(_) => self.names.iter().any(|name| name.eq_ignore_ascii_case(host)),
        };
        if !is_ours {
            let message = "this Host is not one of the server's; name it in --ui or --advertise\n";
            return Some((StatusCode::FORBIDDEN, message).into_response());
        }
        let offered = text(header::AUTHORIZATION).and_then(|value| offered_token(value.as_bytes()));
        let is_known =
            self.token.as_ref().is_none_or(|token| offered.is_some_and(|it| token.matches(&it)));
        if !is_known && ![HEALTH, READY].contains(&request.uri().path()) {
            let challenge = [(header::WWW_AUTHENTICATE, "Basic realm=\"flightx\"")];
            return Some(
                (StatusCode::UNAUTHORIZED, challenge, "give FLIGHTX_TOKEN as the password\n")
                    .into_response(),
            );
        }
        let is_same_site = request.headers().contains_key(OWN_REQUEST)
            && text(header::ORIGIN).is_none_or(|origin| {
                origin.split_once("://").is_some_and(|(_, it)| it == authority)
            });
        (!request.method().is_safe() && !is_same_site).then(|| {
            let message = format!(
                "a write needs the header {OWN_REQUEST}, and cannot come from another site\n"
            );
            (StatusCode::FORBIDDEN, message).into_response()
        })
    }
}

pub(super) async fn check(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = match guard.refusal(&request) {
        Some(refusal) => refusal,
        None => next.run(request).await,
    };
    response
        .headers_mut()
        .extend(RESPONSE_HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
