//! Pages as the bytes of a spool file, and back.
//!
//! Each page is the IPC messages of its dictionaries and rows, without a schema, so it can be read alone.
//! Where the bytes are kept, and which lane each page is of, is the caller's to know.

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::SchemaRef;
use arrow_flight::FlightData;
use bytes::Bytes;

use crate::disk::stream_header;
use crate::wire::ipc::{Decoded, Decoder, Encoder, split_stream};
use crate::{Compression, Error, Result};

/// Encodes the pages of one schema.
pub struct SpoolEncoder(Encoder);

impl SpoolEncoder {
    /// A reader need not be told `compression`.
    pub fn new(schema: SchemaRef, compression: Compression) -> Result<Self> {
        Encoder::new(schema, compression).map(Self)
    }

    /// The page's bytes in pieces, most of which point into the page.
    pub fn encode(&mut self, page: &RecordBatch) -> Result<Vec<Bytes>> {
        let mut pieces = Vec::new();
        for message in self.0.page(page, Bytes::new())? {
            pieces.push(stream_header(&message).into());
            pieces.extend(message.body);
        }
        Ok(pieces)
    }
}

/// The page is validated, and its arrays point into `bytes`.
pub fn decode_spooled(schema: SchemaRef, bytes: Bytes) -> Result<RecordBatch> {
    let damaged = || Error::failed("a page is damaged");
    let mut decoder = Decoder::after(schema);
    let mut last = Decoded::Other;
    for mut message in split_stream(vec![Buffer::from(bytes)]).ok_or_else(damaged)? {
        let data_body = message.body.pop().unwrap_or_default();
        last = decoder.decode(&FlightData { data_body, ..message.head })?;
    }
    match last {
        Decoded::Batch(page) => Ok(page),
        Decoded::Schema(_) | Decoded::Other => Err(damaged()),
    }
}
