//! Turns the transport's chunks back into messages.
//!
//! Arrays point into a message, so it must be aligned, and must not keep a much larger buffer alive.
//! Chunks that cannot serve as they are get copied.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow_flight::FlightData;
use bytes::{Buf, Bytes};
use prost::Message as _;

use super::message::{ALIGNMENT, CACHE_LINE_BYTES, LONE_BYTES, PREFIX_BYTES};
use crate::{Error, MAX_MESSAGE_BYTES, Result};

/// The largest chunk that any stream of a connection has had.
///
/// h2 reads into one buffer per connection, which it grows to at most twice that, and uses again when
/// nothing points into it. So a much smaller chunk may lie in it, and would keep all of it alive.
#[derive(Clone, Debug, Default)]
pub(crate) struct LargestChunk(Arc<AtomicUsize>);

impl LargestChunk {
    /// Counts `chunk` in, and says whether it is at least half as large.
    fn is_matched_by(&self, chunk: &[u8]) -> bool {
        chunk.len() >= self.0.fetch_max(chunk.len(), Relaxed) / 2
    }
}

/// Collects chunks into messages that arrays can point into.
///
/// A message's body comes last and is padded, so it is aligned if the message's end is. A large
/// message that comes as one chunk with such an end is not copied.
#[derive(Debug, Default)]
pub(crate) struct Assembler {
    largest: LargestChunk,
    prefix: Vec<u8>,
    message: Vec<u8>,
    start: usize,
    missing_bytes: usize,
}

impl Assembler {
    pub fn new(largest: LargestChunk) -> Self {
        Self { largest, ..Self::default() }
    }

    /// Takes bytes from `chunk` until it is empty or a message is whole.
    pub fn take(&mut self, chunk: &mut Bytes) -> Result<Option<FlightData>> {
        if self.largest.is_matched_by(chunk)
            && self.prefix.is_empty()
            && is_one_aligned_message(chunk)
        {
            return decode(std::mem::take(chunk).slice(PREFIX_BYTES..));
        }
        if self.prefix.len() < PREFIX_BYTES {
            move_bytes(chunk, PREFIX_BYTES - self.prefix.len(), &mut self.prefix);
            let Ok([flag, length @ ..]) = <[u8; PREFIX_BYTES]>::try_from(&self.prefix[..]) else {
                return Ok(None);
            };
            self.begin(flag, u32::from_be_bytes(length) as usize)?;
        }
        self.missing_bytes -= move_bytes(chunk, self.missing_bytes, &mut self.message);
        if self.missing_bytes > 0 {
            return Ok(None);
        }
        self.prefix.clear();
        decode(Bytes::from(std::mem::take(&mut self.message)).slice(self.start..))
    }

    fn begin(&mut self, flag: u8, bytes: usize) -> Result<()> {
        if flag != 0 {
            return Err(Error::invalid("a gRPC message is compressed, which was not asked for"));
        }
        if bytes > MAX_MESSAGE_BYTES {
            let text = format!("a message has {bytes} bytes, and the limit is {MAX_MESSAGE_BYTES}");
            return Err(Error::invalid(text));
        }
        self.message = Vec::with_capacity(bytes + CACHE_LINE_BYTES);
        self.start = (self.message.as_ptr().addr() + bytes).wrapping_neg() % CACHE_LINE_BYTES;
        self.message.resize(self.start, 0);
        self.missing_bytes = bytes;
        Ok(())
    }
}

fn is_one_aligned_message(chunk: &[u8]) -> bool {
    let Some((&[0, ref length @ ..], message)) = chunk.split_first_chunk::<PREFIX_BYTES>() else {
        return false;
    };
    chunk.len() >= LONE_BYTES
        && u32::from_be_bytes(*length) as usize == message.len()
        && message.as_ptr_range().end.addr() % ALIGNMENT == 0
}

fn decode(message: Bytes) -> Result<Option<FlightData>> {
    let garbled = |cause| Error::invalid(format!("a Flight message is garbled: {cause}"));
    FlightData::decode(message).map(Some).map_err(garbled)
}

fn move_bytes(from: &mut Bytes, at_most: usize, to: &mut Vec<u8>) -> usize {
    let bytes = at_most.min(from.len());
    to.extend_from_slice(&from[..bytes]);
    from.advance(bytes);
    bytes
}
