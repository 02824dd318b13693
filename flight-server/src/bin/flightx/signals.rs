//! Signals as futures. Work is cancelled by dropping it, so whoever owns a server still gets to
//! stop it and remove its spill files.

use std::io;

#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows;

use crate::failure::{Failure, Outcome};

fn deaf(error: io::Error) -> Failure {
    Failure::new(format!("cannot listen for signals: {error}"))
}

/// Hears every Ctrl-C from its creation on.
pub(crate) struct Interrupts(#[cfg(unix)] Signal, #[cfg(windows)] windows::CtrlC);

impl Interrupts {
    pub(crate) fn listen() -> Outcome<Self> {
        #[cfg(unix)]
        let stream = signal(SignalKind::interrupt());
        #[cfg(windows)]
        let stream = windows::ctrl_c();
        stream.map(Self).map_err(deaf)
    }

    pub(crate) async fn next(&mut self) {
        self.0.recv().await;
    }
}

/// Hears every request to terminate from its creation on.
pub(crate) struct Terminations(#[cfg(unix)] Signal, #[cfg(windows)] windows::CtrlClose);

impl Terminations {
    pub(crate) fn listen() -> Outcome<Self> {
        #[cfg(unix)]
        let stream = signal(SignalKind::terminate());
        #[cfg(windows)]
        let stream = windows::ctrl_close();
        stream.map(Self).map_err(deaf)
    }

    pub(crate) async fn next(&mut self) {
        self.0.recv().await;
    }
}

pub(crate) async fn until_interrupted<T>(work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    let mut interrupts = Interrupts::listen()?;
    tokio::select! {
        biased;
        () = interrupts.next() => Err(Failure::Interrupted),
        outcome = work => outcome,
    }
}

pub(crate) async fn until_terminated<T>(work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    let mut terminations = Terminations::listen()?;
    tokio::select! {
        biased;
        () = terminations.next() => Err(Failure::Terminated),
        outcome = work => outcome,
    }
}
