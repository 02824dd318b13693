//! The one error type, which keeps its kind and its cause across the wire.
//!
//! Each kind is a gRPC code. A mark on the status tells the exchange's own verdict from a broken
//! connection, which alone is worth another try.

use std::any::Any;
use std::sync::Arc;

use arrow::error::ArrowError;
use serde::{Deserialize, Serialize};
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

/// A result with this crate's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// Marks a status as the exchange's own verdict, which a client must not retry as it would a broken
/// connection.
const VERDICT: &str = "flightx-verdict";
const CANCELLED: &str = "cancelled";

/// Status text travels percent-encoded in a header, and nginx allows 4 KiB for all headers.
const MAX_STATUS_BYTES: usize = 3000;

/// What went wrong, in the terms that a caller can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request or the data is malformed.
    Invalid,
    /// There is no buffer of that name.
    NotFound,
    /// There is no lane of that number.
    OutOfRange,
    /// The request is well formed, but not possible now: the lane has a reader, or was consumed.
    Conflict,
    /// Memory or disk ran out.
    Exhausted,
    /// A peer could not be reached, and resuming did not help.
    Unavailable,
    /// The buffer was withdrawn on purpose.
    Cancelled,
    /// A producer failed, so the data is incomplete.
    Failed,
}

/// An error of the exchange. It is cheap to clone, because every reader gets the same one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

impl Error {
    /// An error to pass to [`OutputBuffer::fail`](crate::OutputBuffer::fail).
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into().into() }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    pub(crate) fn failed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    /// The Python package reads a partition's count of rows from this text.
    pub(crate) fn no_such_row(lane: usize, rows: u64, wanted: u64) -> Self {
        let message = format!("partition {lane} has {rows} rows, and so no row {wanted}");
        Self::new(ErrorKind::OutOfRange, message)
    }

    /// The peer's own error, or `None` where `status` only tells of a broken connection.
    pub(crate) fn verdict_of(status: &Status) -> Option<Self> {
        let kind = match status.code() {
            Code::InvalidArgument => ErrorKind::Invalid,
            Code::NotFound => ErrorKind::NotFound,
            Code::OutOfRange => ErrorKind::OutOfRange,
            Code::FailedPrecondition => ErrorKind::Conflict,
            Code::Unauthenticated | Code::PermissionDenied | Code::Unimplemented => {
                ErrorKind::Failed
            }
            _ if !status.metadata().contains_key(VERDICT) => return None,
            Code::ResourceExhausted => ErrorKind::Exhausted,
            Code::Unavailable => ErrorKind::Unavailable,
            Code::Cancelled => ErrorKind::Cancelled,
            Code::Aborted if is_cancellation(status) => ErrorKind::Cancelled,
            _ => ErrorKind::Failed,
        };
        Some(Self::new(kind, status.message()))
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::invalid(error.to_string())
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error.kind {
            ErrorKind::Invalid => Code::InvalidArgument,
            ErrorKind::NotFound => Code::NotFound,
            ErrorKind::OutOfRange => Code::OutOfRange,
            ErrorKind::Conflict => Code::FailedPrecondition,
            ErrorKind::Exhausted => Code::ResourceExhausted,
            ErrorKind::Unavailable => Code::Unavailable,
            // pyarrow would turn CANCELLED into a KeyboardInterrupt, as if its own user had asked.
            ErrorKind::Cancelled | ErrorKind::Failed => Code::Aborted,
        };
        let mut status = Status::new(code, shorten(&error.message));
        let verdict = if error.kind == ErrorKind::Cancelled { CANCELLED } else { "1" };
        status.metadata_mut().insert(VERDICT, MetadataValue::from_static(verdict));
        status
    }
}

/// Whether `status` was made from an error of the kind [`ErrorKind::Cancelled`].
pub fn is_cancellation(status: &Status) -> bool {
    status.metadata().get(VERDICT).is_some_and(|verdict| verdict == CANCELLED)
}

/// At most what `letter` takes in a header.
fn encoded_bytes(letter: char) -> usize {
    let is_plain = letter.is_ascii_graphic() && !"\"#%<>`?{}".contains(letter);
    if is_plain { 1 } else { 3 * letter.len_utf8() }
}

/// Keeps both ends of a long message: the place tends to come first and the cause last.
fn shorten(text: &str) -> String {
    fn fitting(letters: impl Iterator<Item = char>, mut room: usize) -> usize {
        let fits = |letter: &char| {
            room.checked_sub(encoded_bytes(*letter)).map(|left| room = left).is_some()
        };
        letters.take_while(fits).map(char::len_utf8).sum()
    }
    if fitting(text.chars(), MAX_STATUS_BYTES) == text.len() {
        return text.to_owned();
    }
    let head = fitting(text.chars(), MAX_STATUS_BYTES * 2 / 3);
    let tail = fitting(text.chars().rev(), MAX_STATUS_BYTES / 3);
    format!("{} ... {}", &text[..head], &text[text.len() - tail..])
}

/// The message of a caught panic.
pub fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
