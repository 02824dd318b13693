//! The ways in which a command ends early, with the message and the exit code of each.
//!
//! A command returns one of these to `main`, which prints it and exits. The shell prints it and goes on.

use std::io::{self, IsTerminal};

use arrow::error::ArrowError;
use nu_ansi_term::Color;

use crate::text;

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug, PartialEq)]
pub(crate) enum Failure {
    Error(String),
    Usage(String),
    /// The reader of standard output has left, as `head` does. That is no fault.
    ClosedPipe,
    Interrupted,
    Terminated,
}

impl Failure {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self::Error(message.into())
    }

    /// Tells the user, and returns the exit code.
    pub(crate) fn report(&self) -> i32 {
        let complain = |message: &str| {
            let style = text::style(io::stderr().is_terminal(), Color::Red.bold());
            note!("{} {}", style.paint("error:"), text::escape_lines(message));
        };
        match self {
            Self::Error(message) => {
                complain(message);
                1
            }
            Self::Usage(message) => {
                complain(message);
                2
            }
            Self::ClosedPipe => 0,
            Self::Interrupted => {
                note!("Cancelled.");
                130
            }
            Self::Terminated => 143,
        }
    }
}

impl From<flightx::Error> for Failure {
    fn from(error: flightx::Error) -> Self {
        Self::Error(error.to_string())
    }
}

impl From<ArrowError> for Failure {
    fn from(error: ArrowError) -> Self {
        Self::Error(format!("cannot print the result: {error}"))
    }
}

/// Runs work that may block on a thread of its own, so that signals are still heard.
///
/// If cancelled, the work goes on and its result is dropped.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Outcome<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Failure::new(format!("internal error: {error}")))
}
