//! Signals as futures. Work is cancelled by dropping it, so whoever owns a server still gets to
//! stop it and remove its spill files.

use std::io;

#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows;

use tokio_util::sync::CancellationToken;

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

/// If `is_watched`, a token that is cancelled when standard input ends. The system closes a pipe however
/// its holder ends, so this is how a node learns that the program which started it is gone.
pub(crate) fn end_of_stdin(is_watched: bool) -> CancellationToken {
    let ended = CancellationToken::new();
    if is_watched {
        let guard = ended.clone().drop_guard();
        tokio::task::spawn_blocking(move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            drop(guard);
        });
    }
    ended
}
