//! From a range of a file's bytes to UTF-8, piece by piece.
//!
//! DataFusion decompresses, and `encoding_rs` decodes and takes off a byte order mark.

use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use datafusion::common::Result;
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use encoding_rs::{Decoder, DecoderResult, Encoding};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use twox_hash::XxHash3_64;

use super::fault::{Fault, Outcome};
use crate::file::OpenFile;

/// Reads begin small, for a sample or a LIMIT, and double up to this.
const FIRST_READ_BYTES: u64 = 256 << 10;
const LARGEST_READ_BYTES: u64 = 4 << 20;
const PIECE_BYTES: usize = 32 << 10;
const END_BYTES: u64 = 4 << 10;

/// What the two ends of a file tell.
pub(super) struct Ends {
    /// A part of the file's version.
    pub checksum: u64,
    pub start: Bytes,
}

impl Ends {
    pub async fn of(file: &OpenFile) -> Result<Self> {
        let size = file.size();
        let ends =
            file.read(vec![0..size.min(END_BYTES), size.saturating_sub(END_BYTES)..size]).await?;
        Ok(Self { checksum: XxHash3_64::oneshot(&ends.concat()), start: ends[0].clone() })
    }

    pub fn compression(&self) -> FileCompressionType {
        match self.start[..] {
            [0x1f, 0x8b, ..] => FileCompressionType::GZIP,
            [0x28, 0xb5, 0x2f, 0xfd, ..] => FileCompressionType::ZSTD,
            _ => FileCompressionType::UNCOMPRESSED,
        }
    }
}

pub(super) struct Text {
    reads: BoxStream<'static, Result<Bytes>>,
    unread: Bytes,
    decoder: Decoder,
    state: State,
    piece: Vec<u8>,
}

#[derive(PartialEq)]
enum State {
    Reading,
    Ended,
    Malformed,
}

impl Text {
    pub fn new(
        file: &Arc<OpenFile>,
        range: Range<u64>,
        compression: FileCompressionType,
        encoding: &'static Encoding,
    ) -> Result<Self> {
        let decoder = match range.start {
            0 => encoding.new_decoder(),
            _ => encoding.new_decoder_without_bom_handling(),
        };
        let reads = compression.convert_stream(reads(file, range))?;
        Ok(Self { reads, unread: Bytes::new(), decoder, state: State::Reading, piece: Vec::new() })
    }

    /// A byte order mark wins over the encoding that was given.
    pub fn encoding(&self) -> &'static Encoding {
        self.decoder.encoding()
    }

    /// All the text before a fault comes first.
    pub async fn next(&mut self) -> Outcome<Option<&[u8]>> {
        match self.state {
            State::Reading => {}
            State::Ended => return Ok(None),
            State::Malformed => return Err(Fault::NotEncodedAs(self.encoding().name())),
        }
        if self.unread.is_empty() {
            match self.reads.try_next().await? {
                Some(bytes) => self.unread = bytes,
                None => self.state = State::Ended,
            }
        }
        self.piece.resize(PIECE_BYTES, 0);
        let is_last = self.state == State::Ended;
        let (outcome, read, written) =
            self.decoder.decode_to_utf8_without_replacement(&self.unread, &mut self.piece, is_last);
        self.unread.advance(read);
        if let DecoderResult::Malformed(..) = outcome {
            self.state = State::Malformed;
        }
        Ok(Some(&self.piece[..written]))
    }
}

pub(super) fn reads(file: &Arc<OpenFile>, range: Range<u64>) -> BoxStream<'static, Result<Bytes>> {
    let first = (Arc::clone(file), range, FIRST_READ_BYTES);
    let reads = stream::try_unfold(first, async |(file, range, bytes)| {
        if range.is_empty() {
            return Ok(None);
        }
        let end = range.end.min(range.start + bytes);
        let read = file.read_one(range.start..end).await?;
        Ok(Some((read, (file, end..range.end, (2 * bytes).min(LARGEST_READ_BYTES)))))
    });
    reads.boxed()
}
