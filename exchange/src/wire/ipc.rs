//! Pages as Flight messages, and back.
//!
//! Every page carries its own dictionaries, so that it can be resent alone and decoded on any
//! thread. arrow-flight's encoder is not used: it re-cuts batches, and resends view buffers with
//! every piece.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, SchemaRef};
use arrow::ipc::reader::RecordBatchDecoder;
use arrow::ipc::writer::{IpcWriteOptions, StreamEncoder};
use arrow::ipc::{self, CompressionType, MessageHeader, reader};
use arrow_flight::{FlightData, SchemaAsIpc};
use bytes::Bytes;

use super::Compression;
use super::flat::FlatEncoder;
use super::message::{ALIGNMENT, Message};
use crate::error::panic_text;
use crate::kernel::{logical_bytes, read_text};
use crate::{Error, MAX_MESSAGE_BYTES, Result};

/// After a page that LZ4 did not shrink by a fifth, `auto` sends this many pages as they are.
const PAGES_BETWEEN_TRIALS: u32 = 16;

/// Arrays that need no bytes per row (nulls, runs) may claim this many rows.
const MAX_ROWS_WITHOUT_DATA: i64 = 1 << 26;

pub(crate) struct Encoder {
    schema: SchemaRef,
    has_dictionaries: bool,
    flat: FlatEncoder,
    plain: Stream,
    compressed: Option<Stream>,
    /// For `auto`: the pages to go until compression is tried again.
    resting: Option<u32>,
}

/// Arrow's encoder for IPC streams is the one that hands out a batch's buffers without copying them.
struct Stream {
    options: IpcWriteOptions,
    encoder: Option<StreamEncoder>,
}

impl Encoder {
    pub fn new(schema: SchemaRef, compression: Compression) -> Result<Self> {
        let plain = IpcWriteOptions::default();
        let with = |codec| plain.clone().try_with_compression(Some(codec));
        let compressed = match compression {
            Compression::None => None,
            Compression::Auto | Compression::Lz4 => Some(with(CompressionType::LZ4_FRAME)?),
            Compression::Zstd => {
                Some(with(CompressionType::ZSTD)?.try_with_compression_level(Some(1))?)
            }
        };
        let is_dictionary = |data_type: &DataType| matches!(data_type, DataType::Dictionary(..));
        let stream = |options| Stream { options, encoder: None };
        Ok(Self {
            has_dictionaries: schema
                .flattened_fields()
                .iter()
                .any(|f| is_dictionary(f.data_type())),
            schema,
            flat: FlatEncoder::default(),
            plain: stream(plain),
            compressed: compressed.map(stream),
            resting: (compression == Compression::Auto).then_some(0),
        })
    }

    pub fn schema(&self) -> Message {
        FlightData::from(SchemaAsIpc::new(&self.schema, &self.plain.options)).into()
    }

    /// The page's dictionaries, and then its rows with `metadata`.
    pub fn page(&mut self, page: &RecordBatch, metadata: Bytes) -> Result<Vec<Message>> {
        let compressed = self.compressed.as_mut().filter(|_| self.resting.unwrap_or(0) == 0);
        let flat = compressed.is_none().then(|| self.flat.page(page)).flatten();
        let messages = match flat {
            Some(rows) => Some(vec![rows]),
            None => {
                let stream = compressed.unwrap_or(&mut self.plain);
                let new =
                    || StreamEncoder::try_new_with_options(&self.schema, stream.options.clone());
                let mut encoder = stream.encoder.take().map_or_else(new, Ok)?;
                let messages = split_stream(encoder.encode(page)?);
                // An encoder remembers dictionaries, and would not send them again.
                stream.encoder = (!self.has_dictionaries).then_some(encoder);
                messages
            }
        };
        let unexpected = || Error::failed("Arrow encoded a page in an unexpected way");
        let mut messages = messages.ok_or_else(unexpected)?;
        let rows = messages.last_mut().ok_or_else(unexpected)?;
        rows.head.app_metadata = metadata;
        self.resting = self.resting.map(|pages| match pages {
            0 if rows.body_bytes() > logical_bytes(page) / 5 * 4 => PAGES_BETWEEN_TRIALS,
            _ => pages.saturating_sub(1),
        });
        Ok(messages)
    }
}

/// The messages of an IPC stream, except its schema. Each is a marker, the header's length, the
/// header and the body.
pub(crate) fn split_stream(buffers: Vec<Buffer>) -> Option<Vec<Message>> {
    let mut pieces = VecDeque::from_iter(buffers.into_iter().map(Bytes::from));
    pieces.retain(|piece| !piece.is_empty());
    let mut messages = Vec::new();
    while !pieces.is_empty() {
        let length = u32::from_le_bytes(*take_bytes(&mut pieces, 8)?.concat().last_chunk()?);
        let header = take_bytes(&mut pieces, length as usize)?.concat();
        let parsed = ipc::root_as_message(&header).ok()?;
        let body = take_bytes(&mut pieces, parsed.bodyLength().try_into().ok()?)?;
        if parsed.header_type() != MessageHeader::Schema {
            messages.push(Message { head: FlightData::new().with_data_header(header), body });
        }
    }
    Some(messages)
}

fn take_bytes(pieces: &mut VecDeque<Bytes>, mut bytes: usize) -> Option<Vec<Bytes>> {
    let mut taken = Vec::new();
    while bytes > 0 {
        let mut piece = pieces.pop_front()?;
        if piece.len() > bytes {
            pieces.push_front(piece.split_off(bytes));
        }
        bytes -= piece.len();
        taken.push(piece);
    }
    Some(taken)
}

/// What one Flight message held.
#[derive(Debug)]
pub enum Decoded {
    /// The stream's schema.
    Schema(SchemaRef),
    /// Rows.
    Batch(RecordBatch),
    /// A dictionary, or only metadata.
    Other,
}

/// Decodes the messages of one stream. It trusts nothing in them: sizes are checked before anything
/// is allocated, and arrays are fully validated.
#[derive(Debug, Default)]
pub struct Decoder {
    schema: Option<SchemaRef>,
    dictionaries: HashMap<i64, ArrayRef>,
    /// A message keeps little else alive, so arrays may point into it.
    in_place: bool,
}

impl Decoder {
    /// For the messages of an [`Assembler`](super::assembler::Assembler).
    pub(crate) fn after(schema: SchemaRef) -> Self {
        Self { schema: Some(schema), dictionaries: HashMap::new(), in_place: true }
    }

    /// Decodes the next message.
    pub fn decode(&mut self, data: &FlightData) -> Result<Decoded> {
        if data.data_header.is_empty() {
            return Ok(Decoded::Other);
        }
        // arrow-ipc asserts on some malformed headers.
        let decoded = catch_unwind(AssertUnwindSafe(|| self.decode_message(data)));
        decoded
            .unwrap_or_else(|panic| Err(Error::invalid(panic_text(&*panic))))
            .map_err(|cause| Error::invalid(format!("the Arrow data is not valid: {cause}")))
    }

    fn decode_message(&mut self, data: &FlightData) -> Result<Decoded> {
        let missing = || Error::invalid("a message lacks its header");
        let message = ipc::root_as_message(&data.data_header)
            .map_err(|cause| Error::invalid(cause.to_string()))?;
        if let Some(schema) = message.header_as_schema() {
            let schema = Arc::new(ipc::convert::try_fb_to_schema(schema)?);
            self.schema = Some(Arc::clone(&schema));
            self.dictionaries.clear();
            return Ok(Decoded::Schema(schema));
        }
        if message.header_type() == MessageHeader::NONE {
            return Ok(Decoded::Other);
        }
        let schema = self.schema.clone();
        let schema = schema.ok_or_else(|| Error::invalid("rows came before their schema"))?;
        let body = match &data.data_body {
            body if self.in_place && body.as_ptr().addr() % ALIGNMENT == 0 => body.clone().into(),
            // The copy aligns the body, and frees the transport's larger buffer.
            body => Buffer::from(&body[..]),
        };
        let version = message.version();
        if let Some(dictionary) = message.header_as_dictionary_batch() {
            check_claims(dictionary.data().ok_or_else(missing)?, &body)?;
            reader::read_dictionary(&body, dictionary, &schema, &mut self.dictionaries, &version)?;
            return Ok(Decoded::Other);
        }
        let rows = message.header_as_record_batch().ok_or_else(missing)?;
        check_claims(rows, &body)?;
        let known = &self.dictionaries;
        let decoder = || RecordBatchDecoder::try_new(&body, rows, schema.clone(), known, &version);
        let is_text = |column: &usize| schema.field(*column).data_type() == &DataType::Utf8View;
        let (text, others): (Vec<_>, Vec<_>) = (0..schema.fields().len()).partition(is_text);
        if text.is_empty() {
            return Ok(Decoded::Batch(decoder()?.read_record_batch()?));
        }
        let (_, mut columns, count) =
            decoder()?.with_projection(Some(&others)).read_record_batch()?.into_parts();
        for (&index, column) in text.iter().zip(read_text(decoder()?, &text)?) {
            columns.insert(index, column);
        }
        let options = RecordBatchOptions::new().with_row_count(Some(count));
        Ok(Decoded::Batch(RecordBatch::try_new_with_options(schema, columns, &options)?))
    }
}

/// Refuses a header that would make the reader allocate far more than a message may hold.
fn check_claims(header: ipc::RecordBatch<'_>, body: &[u8]) -> Result<()> {
    let mut bytes = body.len() as i64;
    if header.compression().is_some() {
        let buffers = header.buffers().into_iter().flatten().filter(|buffer| buffer.length() > 0);
        let claim = |buffer: &ipc::Buffer| {
            let prefix = body.get(usize::try_from(buffer.offset()).ok()?..)?.first_chunk()?;
            Some(i64::from_le_bytes(*prefix).max(buffer.length()))
        };
        bytes = buffers.map(|buffer| claim(buffer).unwrap_or(0)).fold(0, i64::saturating_add);
    }
    if bytes > MAX_MESSAGE_BYTES as i64 {
        let message = format!("it unpacks to {bytes} bytes, and the limit is {MAX_MESSAGE_BYTES}");
        return Err(Error::invalid(message));
    }
    let possible = 0..=MAX_ROWS_WITHOUT_DATA.max(bytes * 8);
    let lengths = header.nodes().into_iter().flatten().map(|node| node.length());
    match lengths.chain([header.length()]).find(|rows| !possible.contains(rows)) {
        Some(rows) => Err(Error::invalid(format!("it claims {rows} rows in {bytes} bytes"))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{Int64Array, StringArray, StringViewArray};
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn page() -> RecordBatch {
        let numbers: ArrayRef = Arc::new(Int64Array::from(vec![7; 500]));
        let texts = StringArray::from_iter((0..500).map(|i| (i % 3 > 0).then_some("some text")));
        let view = |i: usize| (!i.is_multiple_of(3)).then(|| "ab".repeat(i % 11));
        let views = Arc::new(StringViewArray::from_iter((0..500).map(view)));
        RecordBatch::try_from_iter([("n", numbers), ("v", views), ("t", Arc::new(texts))]).unwrap()
    }

    fn encode(encoder: &mut Encoder, page: &RecordBatch) -> FlightData {
        encoder.page(page, Bytes::new()).unwrap().pop().unwrap().into()
    }

    #[test]
    fn a_claimed_size_is_refused_before_it_is_allocated() {
        let page = page();
        let mut rows = encode(&mut Encoder::new(page.schema(), Compression::Lz4).unwrap(), &page);
        let mut body = rows.data_body.to_vec();
        body[..8].copy_from_slice(&(1_i64 << 40).to_le_bytes());
        rows.data_body = body.into();
        let message = Decoder::after(page.schema()).decode(&rows).unwrap_err().to_string();
        assert!(message.contains("the limit is 268435456"), "{message}");
    }

    #[test]
    fn damaged_messages_give_valid_rows_or_an_error() {
        let page = page();
        let mut rng = StdRng::seed_from_u64(2);
        let mut refused = 0;
        for compression in [Compression::None, Compression::Lz4, Compression::Zstd] {
            let rows = encode(&mut Encoder::new(page.schema(), compression).unwrap(), &page);
            for round in 0..1000 {
                let mut damaged = rows.clone();
                let part = [&mut damaged.data_header, &mut damaged.data_body];
                let part = part.into_iter().nth(round % 2).unwrap();
                let mut bytes = part.to_vec();
                bytes[rng.random_range(0..part.len())] = rng.random();
                *part = bytes.into();
                match Decoder::after(page.schema()).decode(&damaged) {
                    Ok(Decoded::Batch(batch)) => {
                        batch.columns().iter().for_each(|c| c.to_data().validate_full().unwrap());
                    }
                    Ok(_) => {}
                    Err(_) => refused += 1,
                }
            }
        }
        assert!(refused > 300);
    }

    #[test]
    fn auto_stops_compressing_what_does_not_shrink() {
        let mut rng = StdRng::seed_from_u64(3);
        let column = |values: Vec<i64>| {
            RecordBatch::try_from_iter([("n", Arc::new(Int64Array::from(values)) as ArrayRef)])
                .unwrap()
        };
        let noise = column((0..4096).map(|_| rng.random()).collect());
        let zeros = column(vec![0; 4096]);
        let mut encoder = Encoder::new(noise.schema(), Compression::Auto).unwrap();
        let mut shrinks = |page| encode(&mut encoder, page).data_body.len() < 4096;
        assert!(shrinks(&zeros) && !shrinks(&noise));
        assert!((0..PAGES_BETWEEN_TRIALS).all(|_| !shrinks(&zeros)));
        assert!(shrinks(&zeros));
    }
}
