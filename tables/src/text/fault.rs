//! What can be wrong with a text file, before it is known in which file.

use datafusion::common::{DataFusionError, exec_datafusion_err};

/// A row may be no longer than this. It also ends a quote that is never closed.
pub(super) const MAX_ROW_BYTES: usize = 16 << 20;
const MAX_SHOWN_CHARACTERS: usize = 60;

pub(super) type Outcome<T = ()> = Result<T, Fault>;

#[derive(Debug)]
pub(super) enum Fault {
    /// The line is counted from where the reading began.
    At {
        line: u64,
        what: String,
    },
    /// The text ends inside the row that begins in this line.
    Unclosed {
        line: u64,
        what: &'static str,
    },
    /// The bytes after the last that were given are not text in this encoding.
    NotEncodedAs(&'static str),
    Other(DataFusionError),
}

pub(super) fn at<T>(line: u64, what: impl Into<String>) -> Outcome<T> {
    Err(Fault::At { line, what: what.into() })
}

pub(super) fn too_long<T>(line: u64) -> Outcome<T> {
    at(line, "the row is longer than the limit of 16 MiB, or a quote or bracket is never closed")
}

impl<E: Into<DataFusionError>> From<E> for Fault {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

impl Fault {
    /// The reading began after `lines_before` lines of the file, and has come to its `last_line`.
    pub fn in_file(self, file: &str, lines_before: u64, last_line: u64) -> DataFusionError {
        let (line, what) = match self {
            Self::At { line, what } => (line, what),
            Self::Unclosed { line, what } => {
                (line, format!("{what} that begins here is never closed"))
            }
            Self::NotEncodedAs(encoding) => (
                last_line,
                format!(
                    "the text is not in the encoding {encoding}; name the file's own, as in \
                     encoding => 'windows-1252'"
                ),
            ),
            Self::Other(DataFusionError::IoError(cause)) => {
                return match cause.downcast::<DataFusionError>() {
                    Ok(error) => error,
                    Err(cause) => exec_datafusion_err!("'{file}' is cut off or damaged: {cause}"),
                };
            }
            Self::Other(error) => return error,
        };
        exec_datafusion_err!("'{file}', line {}: {what}", lines_before + line)
    }
}

/// A user's value for a message: in quotes, short, and in one line.
pub(super) fn shown(value: &str) -> String {
    let mut characters = value.chars();
    let start: String = characters.by_ref().take(MAX_SHOWN_CHARACTERS).collect();
    let more = if characters.next().is_some() { "..." } else { "" };
    format!("'{}{more}'", start.replace(char::is_control, " "))
}
