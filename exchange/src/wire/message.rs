//! A Flight message whose body still lies in a page's buffers, and its size in gRPC's framing.
//!
//! tonic's codec wants a message in one piece and has buffers of its own, which costs two copies on
//! each side. `framer` and `assembler` need none, and the bytes on the wire are the same.

use arrow_flight::FlightData;
use bytes::Bytes;
use prost::Message as _;
use prost::encoding::{encoded_len_varint, key_len};

/// A flag for gRPC's own compression, and the length.
pub(super) const PREFIX_BYTES: usize = 5;
/// The number of `FlightData.data_body` in Flight.proto.
pub(super) const BODY_FIELD: u32 = 1000;
/// A message of this size travels in an HTTP/2 frame of its own. Smaller ones share theirs.
pub(super) const LONE_BYTES: usize = 32 << 10;
/// What arrays need at most, in order to point into a body.
pub(super) const ALIGNMENT: usize = 16;
pub(super) const CACHE_LINE_BYTES: usize = 64;
const HTTP2_HEADER_BYTES: usize = 9;

/// A `FlightData` whose body has not been put in one piece.
#[derive(Debug)]
pub struct Message {
    /// Everything but the body.
    pub(crate) head: FlightData,
    pub(crate) body: Vec<Bytes>,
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
    pub(crate) fn body_bytes(&self) -> usize {
        self.body.iter().map(Bytes::len).sum()
    }

    /// Its size on the wire.
    pub(crate) fn framed_bytes(&self) -> usize {
        let body_field = match self.body_bytes() {
            0 => 0,
            bytes => key_len(BODY_FIELD) + encoded_len_varint(bytes as u64) + bytes,
        };
        PREFIX_BYTES + self.head.encoded_len() + body_field
    }

    /// Pads the Arrow header with zeros, until the body is aligned within the message's HTTP/2 frame.
    /// h2 reads a large frame to the start of an allocation, and arrays can then point into that.
    pub(crate) fn aligned(mut self) -> Self {
        while self.framed_bytes() >= LONE_BYTES {
            let before_body = HTTP2_HEADER_BYTES + self.framed_bytes() - self.body_bytes();
            let padding = before_body.wrapping_neg() % CACHE_LINE_BYTES;
            if padding == 0 {
                break;
            }
            // The header's length may now take another byte, hence the loop.
            let zeros = &[0; CACHE_LINE_BYTES][..padding];
            self.head.data_header = [&self.head.data_header, zeros].concat().into();
        }
        self
    }
}
