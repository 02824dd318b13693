//! What goes over the wire: tickets, actions, page markers and Arrow IPC messages.
//!
//! `send` writes a DoGet through `ipc` or `flat`, `message` and `framer`. `receive` reads one through
//! `assembler`, `message` and `ipc`. `plain` is for clients that are not an exchange.

pub(crate) mod action;
pub(crate) mod assembler;
pub(crate) mod flat;
pub(crate) mod framer;
pub(crate) mod ipc;
pub(crate) mod message;
pub(crate) mod plain;
pub(crate) mod receive;
pub(crate) mod send;
#[cfg(test)]
mod tests;
pub(crate) mod ticket;

use std::fmt;
use std::str::FromStr;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The largest gRPC message that is accepted, and so the largest row that can cross the network.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

/// How an exchange client wants its pages compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Compression {
    /// None between processes of one host. Elsewhere LZ4, for as long as it shrinks the pages.
    #[default]
    Auto,
    /// Never.
    None,
    /// LZ4 frames.
    Lz4,
    /// Zstandard at level 1.
    Zstd,
}

impl Compression {
    const NAMES: [(Self, &str); 4] =
        [(Self::Auto, "auto"), (Self::None, "none"), (Self::Lz4, "lz4"), (Self::Zstd, "zstd")];
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = Self::NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
        known.map(|(compression, _)| *compression).ok_or_else(|| {
            Error::invalid(format!("'{text}' is not a compression: use auto, none, lz4 or zstd"))
        })
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let known = Self::NAMES.iter().find(|(compression, _)| compression == self);
        f.write_str(known.map_or("auto", |(_, name)| name))
    }
}

/// The `app_metadata` of the messages to an exchange client.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Marker {
    Page { number: u64, rows: u64, prompt: bool },
    End { pages: u64, rows: u64 },
}

impl Marker {
    pub fn encode(&self) -> Bytes {
        serde_json::to_vec(self).expect("numbers always serialise").into()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes)
            .map_err(|cause| Error::invalid(format!("a page's marker is garbled: {cause}")))
    }
}
