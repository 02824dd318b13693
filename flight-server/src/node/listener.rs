//! A listening port, and its connections once any TLS handshake is done.
//!
//! Flight and the web UI both get their connections from here. The rest of the file is about the URLs
//! at which a port can be reached, since one that listens on `0.0.0.0` has a different one for each peer.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use flightx_exchange::internal::accept;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;
use tonic::transport::server::TcpIncoming;

use crate::{Error, Result};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Notices a client whose machine vanished, in hours less than the system would. HTTP/2 pings would
/// also drop one that is only suspended, or stopped in a debugger.
const KEEPALIVE: Duration = Duration::from_secs(5);
const KEEPALIVE_PROBES: u32 = 4;

pub(crate) struct Port {
    pub address: SocketAddr,
    listener: TcpListener,
}

pub(crate) type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

pub(crate) struct Accepted {
    pub stream: Stream,
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

fn cannot_listen(address: impl std::fmt::Display, cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("cannot listen on {address}: {cause}"))
}

/// The address of `HOST:PORT`, or of the same after `grpc://`.
pub(crate) async fn resolve(text: &str) -> Result<SocketAddr> {
    let address = text.split_once("://").map_or(text, |(_, address)| address);
    let found =
        tokio::net::lookup_host(address).await.map_err(|cause| cannot_listen(text, cause))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| cannot_listen(text, "no such host"))
}

impl Port {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let bind = || -> io::Result<Self> {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(cfg!(unix))?;
            socket.bind(address)?;
            let listener = socket.listen(1024)?;
            Ok(Self { address: listener.local_addr()?, listener })
        };
        bind().map_err(|cause| cannot_listen(address, cause))
    }

    /// Accepts connections until the receiver is dropped.
    pub fn open(self, tls: Option<TlsAcceptor>) -> mpsc::Receiver<Accepted> {
        let (ready, connections) = mpsc::channel(64);
        let mut incoming = TcpIncoming::from(self.listener)
            .with_keepalive(Some(KEEPALIVE))
            .with_keepalive_interval(Some(KEEPALIVE))
            .with_keepalive_retries(Some(KEEPALIVE_PROBES));
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    () = ready.closed() => return,
                    stream = accept(&mut incoming) => {
                        tokio::spawn(greet(stream, tls.clone(), ready.clone()));
                    }
                }
            }
        });
        connections
    }
}

async fn greet(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    ready: mpsc::Sender<Accepted>,
) -> io::Result<()> {
    let local = stream.local_addr()?;
    let remote = stream.peer_addr()?;
    let stream = match tls {
        None => Either::Left(stream),
        Some(tls) => {
            Either::Right(Box::new(timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await??))
        }
    };
    let _ = ready.send(Accepted { stream, local, remote }).await;
    Ok(())
}

/// The URL of a node that listens on `address`. Its host is unspecified if that of `address` is.
pub(crate) fn url_of(address: SocketAddr, encrypted: bool) -> String {
    format!("{}://{address}", if encrypted { "grpc+tls" } else { "grpc" })
}

/// The host of a URL, with its brackets if it is an IPv6 address.
pub(crate) fn host_of(url: &str) -> &str {
    let address = url.split_once("://").map_or(url, |(_, address)| address);
    address
        .rsplit_once(':')
        .filter(|(_, port)| !port.ends_with(']'))
        .map_or(address, |(host, _)| host)
}

/// `url` with `host` in the place of an unspecified one, which others cannot connect to.
pub(crate) fn specified(url: &str, host: &str) -> String {
    match host_of(url) {
        unspecified @ ("0.0.0.0" | "[::]") => url.replacen(unspecified, host, 1),
        _ => url.to_owned(),
    }
}

/// `url` as this machine can reach it.
pub(crate) fn from_here(url: &str) -> String {
    specified(url, if host_of(url) == "[::]" { "[::1]" } else { "127.0.0.1" })
}

/// Refuses a worker on another machine whose `url` is on loopback, as it is by default. Every query
/// would fail to fetch its pages.
pub(crate) fn check_reachable(url: &str, remote: SocketAddr, local: SocketAddr) -> Result<()> {
    let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
    let is_private = host_of(url).trim_matches(['[', ']']).parse().is_ok_and(is_loopback);
    if is_private && remote.ip() != local.ip() && !is_loopback(remote.ip()) {
        return Err(Error::invalid(format!(
            "other machines cannot reach this worker at {url}; give it --listen 0.0.0.0:PORT"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_worker_on_the_same_machine_may_stay_on_loopback() {
        let [here, there] = ["192.0.2.1:9", "192.0.2.2:9"].map(|end| end.parse().unwrap());
        for url in ["grpc://127.0.0.1:7", "grpc://[::1]:7"] {
            assert!(
                check_reachable(url, there, here).unwrap_err().to_string().contains("--listen")
            );
            check_reachable(url, here, here).unwrap();
        }
        check_reachable("grpc://0.0.0.0:7", there, here).unwrap();
    }
}
