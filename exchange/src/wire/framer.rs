//! Turns messages into chunks for the transport. Large pieces of a body pass by reference.
//!
//! Small pieces are copied together, and a chunk is a list of pieces that goes out as one HTTP/2 frame.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::Message as _;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::message::{BODY_FIELD, LONE_BYTES, Message, PREFIX_BYTES};
use crate::{Error, Result};

/// Bytes for one HTTP/2 frame, in pieces that the kernel gathers as it writes them.
#[derive(Debug, Default)]
pub(crate) struct Chunk {
    /// Invariant: none is empty.
    pieces: VecDeque<Bytes>,
    bytes: usize,
}

impl Chunk {
    fn push(&mut self, piece: Bytes) {
        self.bytes += piece.len();
        self.pieces.extend(Some(piece).filter(|piece| !piece.is_empty()));
    }

    pub fn pop(&mut self) -> Option<Bytes> {
        self.pieces.pop_front().inspect(|piece| self.bytes -= piece.len())
    }
}

impl From<Bytes> for Chunk {
    fn from(piece: Bytes) -> Self {
        let mut chunk = Self::default();
        chunk.push(piece);
        chunk
    }
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes
    }

    fn chunk(&self) -> &[u8] {
        self.pieces.front().map_or(&[], |piece| piece)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let pairs = slices.iter_mut().zip(&self.pieces);
        pairs.map(|(slice, piece)| *slice = IoSlice::new(piece)).count()
    }

    fn advance(&mut self, mut bytes: usize) {
        self.bytes -= bytes;
        while let Some(piece) = self.pieces.pop_front_if(|piece| piece.len() <= bytes) {
            bytes -= piece.len();
        }
        if let Some(piece) = self.pieces.front_mut() {
            piece.advance(bytes);
        }
    }
}

#[derive(Debug)]
pub(crate) struct Framer {
    /// Smaller pieces are copied together.
    small_bytes: usize,
    ready: VecDeque<Chunk>,
    /// Follows `ready`.
    open: Chunk,
    /// Small pieces, which follow `open`.
    gathered: BytesMut,
}

impl Framer {
    pub fn new(small_bytes: usize) -> Self {
        let (ready, open, gathered) = Default::default();
        Self { small_bytes, ready, open, gathered }
    }

    pub fn push(&mut self, message: Message) -> Result<()> {
        let bytes = message.framed_bytes() - PREFIX_BYTES;
        let too_long = |_| Error::invalid(format!("gRPC cannot carry a row of {bytes} bytes"));
        let length = u32::try_from(bytes).map_err(too_long)?;
        if PREFIX_BYTES + bytes >= LONE_BYTES {
            self.flush();
        }
        let sizes = message.body.iter().map(Bytes::len);
        let large_bytes: usize = sizes.filter(|bytes| *bytes >= self.small_bytes).sum();
        self.gathered.reserve(PREFIX_BYTES + bytes - large_bytes);
        self.gathered.put_u8(0);
        self.gathered.put_u32(length);
        message.head.encode(&mut self.gathered).expect("the buffer grows");
        if let body_bytes @ 1.. = message.body_bytes() {
            encode_key(BODY_FIELD, WireType::LengthDelimited, &mut self.gathered);
            encode_varint(body_bytes as u64, &mut self.gathered);
        }
        for piece in message.body {
            if piece.len() < self.small_bytes {
                self.gathered.extend_from_slice(&piece);
            } else {
                self.open.push(self.gathered.split().freeze());
                self.open.push(piece);
            }
        }
        if self.open.bytes + self.gathered.len() >= LONE_BYTES {
            self.flush();
        }
        Ok(())
    }

    /// Stops waiting for more small messages to send along with those that were pushed.
    pub fn flush(&mut self) {
        // Not split off, or each of thousands of streams would keep a page's worth of memory.
        self.open.push(std::mem::take(&mut self.gathered).freeze());
        if self.open.bytes > 0 {
            self.ready.push_back(std::mem::take(&mut self.open));
        }
    }

    pub fn pop(&mut self) -> Option<Chunk> {
        self.ready.pop_front()
    }

    pub fn is_empty(&self) -> bool {
        self.ready.is_empty() && self.open.bytes == 0 && self.gathered.is_empty()
    }
}
