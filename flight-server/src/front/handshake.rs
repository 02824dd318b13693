//! Flight's handshake: the password is the token, and the answer is the bearer token for later calls.
//!
//! The password has been checked by now, like that of any call. The bearer token also names a SQL session,
//! except for a client that has a connection to itself and a token to give: it gets that token back.

use std::time::Duration;

use arrow_flight::{HandshakeRequest, HandshakeResponse};
use futures::{StreamExt, stream};
use tonic::{Request, Response, Status, Streaming};

use super::{Replies, Reply, one, peer};
use crate::security::{Gate, offered_token, with_new_session};

/// How long the call stays open for a client that does not close its side.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) fn answer(
    gate: &Gate,
    request: Request<Streaming<HandshakeRequest>>,
) -> Reply<Replies<HandshakeResponse>> {
    let header = request.metadata().get("authorization");
    let offered = header.and_then(|value| offered_token(value.as_bytes()));
    let token = match offered.filter(|_| gate.client.is_some()) {
        Some(token) if peer::is_proxied(&request) => with_new_session(&token),
        Some(token) => token,
        None => with_new_session("none"),
    };
    let bearer = format!("Bearer {token}")
        .parse()
        .map_err(|_| Status::unauthenticated("the token is wrong"))?;
    // The C++ client, and so ODBC, hangs if the call has ended well before it has written its request.
    let requests = request.into_inner().take_while(|request| std::future::ready(request.is_ok()));
    let client_is_done = stream::once(tokio::time::timeout(PATIENCE, requests.count()));
    let answers = one(HandshakeResponse { protocol_version: 0, payload: token.into() })
        .chain(client_is_done.flat_map(|_| stream::empty()));
    let mut response = Response::new(answers.boxed());
    response.metadata_mut().insert("authorization", bearer);
    Ok(response)
}
