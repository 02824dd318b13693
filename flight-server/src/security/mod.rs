//! Tokens and TLS: what a user configures, and who may do what as a result.
//!
//! [`Security`] is the public half. From it a node makes its [`Gate`], which turns the token of each
//! call into [`Rights`].

mod tls;

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tonic::Request;
use tonic::metadata::AsciiMetadataValue;

pub(crate) use self::tls::{Tls, Trust};
use crate::{Error, Result};

const SESSION_MARK: &str = ".flightx-session.";

/// The tokens and certificates of a node or a client.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Security {
    pub(crate) token: Option<Token>,
    pub(crate) cluster_token: Option<Token>,
    identity: Option<(PathBuf, PathBuf)>,
    ca: Option<PathBuf>,
    insecure: bool,
}

impl Security {
    /// The clients' bearer token, which also guards the web UI.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(Token(token.into()));
        self
    }

    /// The nodes' token, which guards joining and the buffers inside a query.
    pub fn cluster_token(mut self, token: impl Into<String>) -> Self {
        self.cluster_token = Some(Token(token.into()));
        self
    }

    /// The PEM files of a node's certificate chain and private key. They switch it to TLS.
    pub fn tls_identity(mut self, cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.identity = Some((cert.into(), key.into()));
        self
    }

    /// The PEM file of the authority to trust, instead of the system's.
    pub fn tls_ca(mut self, ca: impl Into<PathBuf>) -> Self {
        self.ca = Some(ca.into());
        self
    }

    /// Allows listening beyond loopback without tokens.
    pub fn insecure(mut self, insecure: bool) -> Self {
        self.insecure = insecure;
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.token.iter().chain(&self.cluster_token).try_for_each(|t| t.header().map(drop))?;
        match (&self.token, &self.cluster_token) {
            (Some(token), Some(other)) if token.matches(&other.0) => Err(Error::invalid(
                "FLIGHTX_TOKEN and FLIGHTX_CLUSTER_TOKEN must differ, or any client could join",
            )),
            _ => Ok(()),
        }
    }

    /// Whether strangers can reach `address`, and have not been invited.
    pub(crate) fn is_exposed(&self, address: SocketAddr) -> bool {
        !address.ip().to_canonical().is_loopback() && !self.insecure
    }

    /// Refuses an exposed address unless `token`, called `variable` in the message, is set.
    pub(crate) fn require(
        &self,
        address: SocketAddr,
        token: &Option<Token>,
        variable: &str,
    ) -> Result<()> {
        if self.is_exposed(address) && token.is_none() {
            return Err(Error::invalid(format!(
                "{} can be reached from other machines; set {variable}, or give --insecure",
                address.ip()
            )));
        }
        Ok(())
    }
}

/// A secret. It is never printed, and is compared in constant time.
#[derive(Clone)]
pub(crate) struct Token(String);

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

impl From<String> for Token {
    fn from(secret: String) -> Self {
        Self(secret)
    }
}

/// 128 bits that cannot be guessed, in hexadecimal.
pub(crate) fn unguessable() -> String {
    format!("{:032x}", rand::random::<u128>())
}

impl Token {
    pub fn random() -> Self {
        Self(unguessable())
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }

    pub fn matches(&self, offered: &str) -> bool {
        self.0.as_bytes().ct_eq(offered.as_bytes()).into()
    }

    pub fn digest(&self) -> [u8; 32] {
        Sha256::digest(&self.0).into()
    }

    pub fn header(&self) -> Result<AsciiMetadataValue> {
        let printable = !self.0.is_empty() && self.0.bytes().all(|byte| byte.is_ascii_graphic());
        let value = format!("Bearer {}", self.0).parse::<AsciiMetadataValue>().ok();
        let mut value = value.filter(|_| printable).ok_or_else(|| {
            Error::invalid("a token may hold only printable ASCII characters, and no spaces")
        })?;
        value.set_sensitive(true);
        Ok(value)
    }
}

pub(crate) fn authorized<T>(message: T, token: Option<&Token>) -> Result<Request<T>> {
    let mut request = Request::new(message);
    if let Some(token) = token {
        request.metadata_mut().insert("authorization", token.header()?);
    }
    Ok(request)
}

/// A bearer token that is as good as `token`, and also names a new SQL session.
pub(crate) fn with_new_session(token: &str) -> String {
    format!("{token}{SESSION_MARK}{}", unguessable())
}

/// A bearer token's own part, and the SQL session that it names.
pub(crate) fn split_session(bearer: &str) -> (&str, Option<&str>) {
    let is_id = |id: &str| id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    match bearer.rsplit_once(SESSION_MARK) {
        Some((token, id)) if is_id(id) => (token, Some(id)),
        _ => (bearer, None),
    }
}

/// The token in an `authorization` header: a bearer token, or the password of Basic.
pub(crate) fn offered_token(header: &[u8]) -> Option<String> {
    let (scheme, value) = std::str::from_utf8(header).ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(split_session(value.trim()).0.to_owned());
    }
    let decoded = STANDARD_NO_PAD.decode(value.trim().trim_end_matches('=')).ok()?;
    let pair = String::from_utf8(decoded).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    Some(pair.split_once(':')?.1.to_owned())
}

/// The tokens that one node accepts. Without a token of a kind, anybody has that right.
#[derive(Clone, Debug)]
pub(crate) struct Gate {
    pub client: Option<Token>,
    pub cluster: Option<Token>,
    /// Known only to the client that the server hands to its own process.
    pub owner: Token,
    /// On a worker: the digest of the token that its coordinator asks of clients.
    learned: Arc<Mutex<Option<[u8; 32]>>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rights {
    pub client: bool,
    pub node: bool,
    pub owner: bool,
    /// To read the partitions that a worker is the home of. The coordinator's relay has it as a node.
    pub homes: bool,
}

impl Gate {
    pub fn new(client: Option<Token>, cluster: Option<Token>) -> Self {
        Self { client, cluster, owner: Token::random(), learned: Arc::default() }
    }

    pub fn learn(&self, digest: Option<[u8; 32]>) {
        *self.learned.lock() = digest;
    }

    pub fn rights(&self, offered: Option<&str>) -> Rights {
        let is = |token: &Token| offered.is_some_and(|offered| token.matches(offered));
        let owner = is(&self.owner);
        let client = owner || self.client.as_ref().is_none_or(is);
        let node = self.cluster.as_ref().is_none_or(is);
        let is_reader = match *self.learned.lock() {
            Some(digest) => {
                offered.is_some_and(|offered| Sha256::digest(offered)[..].ct_eq(&digest).into())
            }
            None => client,
        };
        Rights { client, node, owner, homes: is_reader || node || owner }
    }
}
