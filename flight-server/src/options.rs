//! What every node is told about its machine, and how sizes and times are written.
//!
//! These are public. `node/process.rs` turns them into threads, a memory pool and a spill folder.

use std::path::PathBuf;
use std::time::Duration;

use crate::{Error, Result, Security};

/// The memory, disk and security of a process's nodes. Workers inside a server share them with it.
#[derive(Clone, Debug)]
#[must_use]
pub struct NodeOptions {
    pub(crate) memory_limit: Option<usize>,
    pub(crate) spill_dir: Option<PathBuf>,
    pub(crate) spill_limit: usize,
    pub(crate) security: Security,
    pub(crate) drain_timeout: Duration,
}

impl Default for NodeOptions {
    fn default() -> Self {
        Self {
            memory_limit: None,
            spill_dir: None,
            spill_limit: usize::try_from(100_u64 << 30).unwrap_or(usize::MAX),
            security: Security::default(),
            drain_timeout: Duration::from_secs(30),
        }
    }
}

impl NodeOptions {
    /// The bytes that operators and exchanges may hold together. The default is 60% of the
    /// machine's or the cgroup's memory.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// The folder under which spill files go. The default is the temporary folder.
    pub fn spill_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.spill_dir = Some(dir.into());
        self
    }

    /// The most bytes of spill files. The default is 100 GiB.
    pub fn spill_limit(mut self, bytes: usize) -> Self {
        self.spill_limit = bytes;
        self
    }

    /// Tokens and TLS.
    pub fn security(mut self, security: Security) -> Self {
        self.security = security;
        self
    }

    /// How long a drain waits for running work. The default is 30 seconds.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.drain_timeout = timeout;
        self
    }
}

/// Reads a size such as `512`, `64KiB` or `1.5GB`.
pub fn parse_size(text: &str) -> Result<usize> {
    flightx_tables::units::parse_size(text).map_err(Error::invalid)
}

/// Reads a time such as `500ms`, `30`, `5m` or `1.5h`, of up to a year. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    flightx_tables::units::parse_duration(text).map_err(Error::invalid)
}

/// A size to three figures, such as `1.50 MiB`.
pub fn format_size(bytes: u64) -> String {
    flightx_tables::units::format_size(bytes)
}
