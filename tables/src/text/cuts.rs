//! Finds where a row begins near a given byte, so that a large file can be read in parts.
//!
//! The two splits on either side of a cut both ask here, and so agree. In CSV a line may end inside quotes,
//! and the quotes that follow the cut tell whether it does. That can fail, on a value with very many lines.
//! The split before the cut then ends inside a row, and fails the query.

use std::sync::Arc;

use datafusion::common::Result;
use futures::TryStreamExt;

use super::decode::reads;
use super::quotes::Quotes;
use super::records::Syntax;
use crate::file::OpenFile;

/// How far after a cut a quote is looked for.
pub(super) const WINDOW_BYTES: u64 = 256 << 10;
/// More than the window, and than all that may stand above the first row.
pub(super) const LEAST_SPLIT_BYTES: u64 = 2 << 20;

/// The start of a row after `cut`, or the file's end. JSON has no `syntax`.
pub(super) async fn row_start(
    file: &Arc<OpenFile>,
    cut: u64,
    syntax: Option<Syntax>,
) -> Result<u64> {
    if cut == 0 || cut >= file.size() {
        return Ok(cut.min(file.size()));
    }
    let mut at = cut;
    let mut quotes = None;
    if let Some(Syntax { delimiter, quote: Some(quote), .. }) = syntax {
        let window = file.read_one(cut..file.size().min(cut + WINDOW_BYTES)).await?;
        if let Some((after, is_inside)) = telling_quote(&window, delimiter, quote) {
            at += after as u64;
            quotes = Some(Quotes::after_quote(delimiter, quote, is_inside));
        }
    }
    let mut rest = reads(file, at..file.size());
    while let Some(bytes) = rest.try_next().await? {
        let ends_row = |byte: &u8| {
            quotes.as_mut().is_none_or(|quotes| quotes.is_outside_after(*byte)) && *byte == b'\n'
        };
        match bytes.iter().position(ends_row) {
            Some(end) => return Ok(at + end as u64 + 1),
            None => at += bytes.len() as u64,
        }
    }
    Ok(file.size())
}

/// The place after the first quote that can only open a value or only close one, and whether it opens.
fn telling_quote(window: &[u8], delimiter: u8, quote: u8) -> Option<(usize, bool)> {
    let is_edge = |byte: &u8| [delimiter, b'\r', b'\n'].contains(byte);
    let mut end = 0;
    for run in window.chunk_by(|a, b| (*a == quote) == (*b == quote)) {
        let start = end;
        end += run.len();
        // Two quotes stand for one inside a value, or for an empty value.
        if run[0] == quote && run.len() % 2 == 1 && start > 0 {
            let is_after_edge = is_edge(&window[start - 1]);
            if is_after_edge != is_edge(window.get(end)?) {
                return Some((end, is_after_edge));
            }
        }
    }
    None
}
