//! A Flight message in gRPC's framing, written without copying its body and read with one copy.
//!
//! tonic's codec wants a message in one piece and has buffers of its own, which costs two copies on
//! each side. The bytes on the wire are the same. `flightx-benches stream` measures this.

use std::collections::VecDeque;

use arrow_flight::FlightData;
use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::Message as _;
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint, key_len};

use crate::{Error, MAX_MESSAGE_BYTES, Result};

/// A flag for gRPC's own compression, and the length.
const PREFIX_BYTES: usize = 5;
/// The number of `FlightData.data_body` in Flight.proto.
const BODY_FIELD: u32 = 1000;
/// Each chunk costs a frame and three system calls, which is more than copying a smaller piece.
const SMALL_PIECE_BYTES: usize = 128 << 10;
/// Small messages that are ready together share a chunk of about this size.
const SHARED_CHUNK_BYTES: usize = 32 << 10;
pub(super) const ALIGNMENT: usize = 64;

/// A `FlightData` whose body still lies in the page's own buffers.
#[derive(Debug)]
pub(crate) struct Message {
    /// Everything but the body.
    pub head: FlightData,
    pub body: Vec<Bytes>,
}

impl From<FlightData> for Message {
    fn from(mut head: FlightData) -> Self {
        Self { body: vec![std::mem::take(&mut head.data_body)], head }
    }
}

impl From<Message> for FlightData {
    fn from(Message { head, mut body }: Message) -> Self {
        let data_body = if body.len() == 1 { body.remove(0) } else { body.concat().into() };
        Self { data_body, ..head }
    }
}

impl Message {
    pub fn body_bytes(&self) -> usize {
        self.body.iter().map(Bytes::len).sum()
    }

    /// Its size on the wire.
    pub fn framed_bytes(&self) -> usize {
        let body_field = match self.body_bytes() {
            0 => 0,
            bytes => key_len(BODY_FIELD) + encoded_len_varint(bytes as u64) + bytes,
        };
        PREFIX_BYTES + self.head.encoded_len() + body_field
    }
}

/// Turns messages into chunks for the transport. Large pieces of a body pass by reference.
#[derive(Debug, Default)]
pub(crate) struct Framer {
    chunks: VecDeque<Bytes>,
    /// Small pieces, which follow `chunks`.
    gathered: BytesMut,
}

impl Framer {
    pub fn push(&mut self, message: Message) -> Result<()> {
        let bytes = message.framed_bytes() - PREFIX_BYTES;
        let too_long = |_| Error::invalid(format!("gRPC cannot carry a row of {bytes} bytes"));
        let length = u32::try_from(bytes).map_err(too_long)?;
        let is_small = |piece: &Bytes| piece.len() < SMALL_PIECE_BYTES;
        let large_bytes: usize = message.body.iter().filter(|p| !is_small(p)).map(Bytes::len).sum();
        self.gathered.reserve(PREFIX_BYTES + bytes - large_bytes);
        self.gathered.put_u8(0);
        self.gathered.put_u32(length);
        message.head.encode(&mut self.gathered).expect("the buffer grows");
        if let body_bytes @ 1.. = message.body_bytes() {
            encode_key(BODY_FIELD, WireType::LengthDelimited, &mut self.gathered);
            encode_varint(body_bytes as u64, &mut self.gathered);
        }
        for piece in message.body {
            if is_small(&piece) {
                self.gathered.extend_from_slice(&piece);
            } else {
                self.flush();
                self.chunks.push_back(piece);
            }
        }
        if !self.chunks.is_empty() || self.gathered.len() >= SHARED_CHUNK_BYTES {
            self.flush();
        }
        Ok(())
    }

    /// Stops waiting for more small messages to send along with those that were pushed.
    pub fn flush(&mut self) {
        if !self.gathered.is_empty() {
            self.chunks.push_back(self.gathered.split().freeze());
        }
    }

    pub fn pop(&mut self) -> Option<Bytes> {
        self.chunks.pop_front()
    }
}

/// Collects chunks into messages, each in an allocation of its own.
///
/// A message is placed so that its end is aligned. Its body comes last and is padded, so that is
/// aligned too, and arrays can point into it.
#[derive(Debug, Default)]
pub(crate) struct Assembler {
    prefix: Vec<u8>,
    message: Vec<u8>,
    start: usize,
    missing_bytes: usize,
}

impl Assembler {
    /// Takes bytes from `chunk` until it is empty or a message is whole.
    pub fn take(&mut self, chunk: &mut Bytes) -> Result<Option<FlightData>> {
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
        let message = Bytes::from(std::mem::take(&mut self.message)).slice(self.start..);
        let garbled = |cause| Error::invalid(format!("a Flight message is garbled: {cause}"));
        FlightData::decode(message).map(Some).map_err(garbled)
    }

    fn begin(&mut self, flag: u8, bytes: usize) -> Result<()> {
        if flag != 0 {
            return Err(Error::invalid("a gRPC message is compressed, which was not asked for"));
        }
        if bytes > MAX_MESSAGE_BYTES {
            let text = format!("a message has {bytes} bytes, and the limit is {MAX_MESSAGE_BYTES}");
            return Err(Error::invalid(text));
        }
        self.message = Vec::with_capacity(bytes + ALIGNMENT);
        self.start = (self.message.as_ptr().addr() + bytes).wrapping_neg() % ALIGNMENT;
        self.message.resize(self.start, 0);
        self.missing_bytes = bytes;
        Ok(())
    }
}

fn move_bytes(from: &mut Bytes, at_most: usize, to: &mut Vec<u8>) -> usize {
    let bytes = at_most.min(from.len());
    to.extend_from_slice(&from[..bytes]);
    from.advance(bytes);
    bytes
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn message(rng: &mut StdRng) -> Message {
        let mut piece = |bytes: usize| Bytes::from(vec![rng.random::<u8>(); bytes]);
        let (header, metadata) = (piece(70), piece(9));
        let sizes = [0, ALIGNMENT, 100 * ALIGNMENT, SMALL_PIECE_BYTES];
        let body = sizes.map(piece).into_iter().filter(|_| rng.random()).collect();
        let head = FlightData::new().with_data_header(header).with_app_metadata(metadata);
        Message { head: if rng.random_bool(0.9) { head } else { FlightData::new() }, body }
    }

    fn messages() -> impl Iterator<Item = Message> {
        let mut rng = StdRng::seed_from_u64(1);
        (0..40).map(move |_| message(&mut rng))
    }

    fn as_tonic_frames(message: Message) -> Vec<u8> {
        let framed_bytes = message.framed_bytes();
        let encoded = FlightData::from(message).encode_to_vec();
        assert_eq!(framed_bytes, PREFIX_BYTES + encoded.len());
        [&[0], &(encoded.len() as u32).to_be_bytes()[..], &encoded].concat()
    }

    #[test]
    fn the_wire_is_what_prost_writes_and_large_pieces_are_not_copied() {
        let (mut framer, mut large) = (Framer::default(), Vec::new());
        for message in messages() {
            large.extend(message.body.iter().filter(|p| p.len() >= SMALL_PIECE_BYTES).cloned());
            framer.push(message).unwrap();
        }
        framer.flush();
        let chunks = Vec::from_iter(std::iter::from_fn(|| framer.pop()));
        assert!(chunks.concat() == Vec::from_iter(messages().flat_map(as_tonic_frames)));
        let is_a_chunk = |piece: &Bytes| chunks.iter().any(|c| c.as_ptr() == piece.as_ptr());
        assert!(large.len() > 10 && large.iter().all(is_a_chunk));
    }

    #[test]
    fn messages_cut_anywhere_come_out_whole_with_aligned_bodies() {
        let mut rng = StdRng::seed_from_u64(2);
        for longest in [30, 500, 200_000] {
            let mut wire = Bytes::from_iter(messages().flat_map(as_tonic_frames));
            let (mut assembler, mut found) = (Assembler::default(), Vec::new());
            while !wire.is_empty() {
                let mut chunk = wire.split_to(rng.random_range(1..=longest).min(wire.len()));
                while !chunk.is_empty() {
                    found.extend(assembler.take(&mut chunk).unwrap());
                }
            }
            assert!(found == Vec::from_iter(messages().map(FlightData::from)));
            let bodies = found.iter().map(|data| &data.data_body).filter(|body| !body.is_empty());
            bodies.for_each(|body| assert_eq!(body.as_ptr().addr() % ALIGNMENT, 0));
        }
    }

    #[test]
    fn a_bad_prefix_or_message_is_refused() {
        let refusal = |wire: &'static [u8]| {
            Assembler::default().take(&mut Bytes::from(wire)).unwrap_err().to_string()
        };
        assert!(refusal(&[0, 255, 255, 255, 255]).contains("the limit is 268435456"));
        assert!(refusal(&[1, 0, 0, 0, 0]).contains("compressed"));
        assert!(refusal(&[0, 0, 0, 0, 2, 0x12, 9]).contains("garbled"));
    }
}
