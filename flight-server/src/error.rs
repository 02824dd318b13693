//! The one error of the server and its client: a message for people, and a kind for programs.
//!
//! The kind becomes a gRPC code on the way to a client, and comes back from one. The errors of
//! DataFusion, Arrow and the exchange turn into this where they reach the server.

use std::error::Error as _;

use arrow::error::ArrowError;
use datafusion::common::DataFusionError;
use datafusion::sql::sqlparser::parser::ParserError;
use flightx_exchange::ErrorKind;
use flightx_exchange::internal::is_cancellation;
use tonic::{Code, Status};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a node could not start, or a statement failed. Its text names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// The line and the column of the statement at which the error lies, counted from 1.
    pub fn position(&self) -> Option<(usize, usize)> {
        let (_, place) = self.message.rsplit_once("Line: ")?;
        let (line, rest) = place.split_once(", Column: ")?;
        let column = rest.split(|c: char| !c.is_ascii_digit()).next()?;
        Some((line.parse().ok()?, column.parse().ok()?))
    }

    /// Whether somebody stopped the query on purpose.
    pub fn is_cancelled(&self) -> bool {
        self.kind == ErrorKind::Cancelled
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub(crate) fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    pub(crate) fn exhausted(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Exhausted, message)
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(crate) fn cancelled(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Cancelled, message)
    }

    pub(crate) fn failed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    pub(crate) fn stopping() -> Self {
        Self::unavailable("the server is shutting down")
    }

    pub(crate) fn no_spool() -> Self {
        Self::invalid(
            "retry = 'task' needs a spool; start flightx with --spool, and a folder that all nodes see or an s3:// URL",
        )
    }

    /// What a reader gets that is still at a task's buffer when its query is over.
    pub(crate) fn query_ended() -> Self {
        Self::cancelled("the query has ended")
    }

    pub(crate) fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The answer of `peer`, or the reason why there was none.
    pub(crate) fn from_peer(peer: &str, status: &Status) -> Self {
        if let Some(root) = std::iter::successors(status.source(), |cause| (*cause).source()).last()
        {
            return Self::unavailable(format!("cannot reach {peer}: {root}"));
        }
        let kind = match status.code() {
            Code::InvalidArgument | Code::Unauthenticated | Code::PermissionDenied => {
                ErrorKind::Invalid
            }
            Code::NotFound => ErrorKind::NotFound,
            Code::OutOfRange => ErrorKind::OutOfRange,
            Code::FailedPrecondition => ErrorKind::Conflict,
            Code::ResourceExhausted => ErrorKind::Exhausted,
            Code::Unavailable => ErrorKind::Unavailable,
            Code::Cancelled => ErrorKind::Cancelled,
            Code::Aborted if is_cancellation(status) => ErrorKind::Cancelled,
            Code::Aborted => ErrorKind::Failed,
            code => return Self::failed(format!("{peer} answered {code:?}: {}", status.message())),
        };
        Self::new(kind, status.message())
    }
}

impl From<flightx_exchange::Error> for Error {
    fn from(error: flightx_exchange::Error) -> Self {
        Self::new(error.kind(), error.to_string())
    }
}

impl From<Error> for flightx_exchange::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind, error.message)
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        flightx_exchange::Error::from(error).into()
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::invalid(error.to_string())
    }
}

impl From<ParserError> for Error {
    fn from(error: ParserError) -> Self {
        match error {
            ParserError::TokenizerError(text) | ParserError::ParserError(text) => {
                Self::invalid(format!("syntax error: {text}"))
            }
            ParserError::RecursionLimitExceeded => Self::invalid(flightx_sql::too_deep()),
        }
    }
}

/// For errors before a plan runs. The root cause is given without the names of DataFusion's passes.
impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        if let Some(message) = flightx_runtime::explain_far_date(error.find_root()) {
            return Self::invalid(message);
        }
        if let Some(message) = flightx_tables::outage_behind(&error) {
            return Self::unavailable(message);
        }
        match error.find_root() {
            DataFusionError::SQL(cause, _) => (**cause).clone().into(),
            DataFusionError::Plan(text)
            | DataFusionError::Configuration(text)
            | DataFusionError::Execution(text) => Self::invalid(text),
            DataFusionError::ResourcesExhausted(text) => Self::exhausted(text),
            root => Self::invalid(root.strip_backtrace()),
        }
    }
}
