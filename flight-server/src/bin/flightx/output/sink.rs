//! Where results go: to standard output, or to the file that `.output` named.
//!
//! Writing waits until the bytes are taken. That wait is what lets a slow pipe suspend a query.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Arc;

use super::Format;
use crate::failure::{Failure, Outcome, blocking};

pub(crate) enum Output {
    Standard,
    File { path: PathBuf, file: Arc<File> },
}

impl Output {
    /// Empties the file, if there is one.
    pub(crate) async fn create(path: PathBuf) -> Outcome<Self> {
        let create = move || match File::create(&path) {
            Ok(file) => Ok(Self::File { path, file: Arc::new(file) }),
            Err(error) => Err(Failure::new(format!("cannot write {}: {error}", path.display()))),
        };
        blocking(create).await?
    }

    pub(crate) fn is_terminal(&self) -> bool {
        match self {
            Self::Standard => io::stdout().is_terminal(),
            Self::File { file, .. } => file.is_terminal(),
        }
    }

    pub(crate) fn check(&self, format: Format) -> Result<(), String> {
        if format == Format::Arrow && self.is_terminal() {
            return Err(
                "the arrow format is binary; send standard output to a file or a pipe, or use .output FILE".into()
            );
        }
        Ok(())
    }

    pub(crate) async fn write(&self, bytes: Vec<u8>) -> Outcome {
        let Self::File { path, file } = self else { return write(bytes).await };
        let file = Arc::clone(file);
        let written = blocking(move || (&*file).write_all(&bytes)).await?;
        written.map_err(|error| Failure::new(format!("cannot write {}: {error}", path.display())))
    }
}

/// Writes to standard output.
///
/// If cancelled, the bytes are still written, and before those of any later call.
pub(crate) async fn write(bytes: Vec<u8>) -> Outcome {
    let written = blocking(move || {
        let mut stdout = io::stdout().lock();
        stdout.write_all(&bytes).and_then(|()| stdout.flush())
    });
    written.await?.map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::ClosedPipe,
        _ => Failure::new(format!("cannot write to standard output: {error}")),
    })
}
