//! Encodes the usual page, which has neither nested columns nor dictionaries, straight from its arrays.
//!
//! Arrow's encoder first copies each array's description, and pads each buffer to 64 bytes. Here a
//! buffer is padded only as far as the next one needs, so that most pages take one write.

use arrow::array::{Array, RecordBatch};
use arrow::buffer::Buffer;
use arrow::ipc::{self, FieldNode, MessageArgs, MessageHeader, MetadataVersion, RecordBatchArgs};
use arrow_flight::FlightData;
use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;

use super::message::{ALIGNMENT, CACHE_LINE_BYTES, Message};
use crate::kernel::{Flat, flat};

/// What the IPC format asks of every buffer.
const LEAST_ALIGNMENT: usize = 8;

/// Keeps its scratch space from page to page.
#[derive(Default)]
pub(crate) struct FlatEncoder {
    header: FlatBufferBuilder<'static>,
    nodes: Vec<FieldNode>,
    places: Vec<ipc::Buffer>,
    view_buffers: Vec<i64>,
}

struct Body<'a> {
    pieces: Vec<Bytes>,
    bytes: usize,
    places: &'a mut Vec<ipc::Buffer>,
}

impl Body<'_> {
    fn pad(&mut self, alignment: usize) {
        if let padding @ 1.. = self.bytes.wrapping_neg() % alignment {
            self.pieces.push(Bytes::from_static(&[0; CACHE_LINE_BYTES][..padding]));
            self.bytes += padding;
        }
    }

    fn push(&mut self, buffer: Option<Buffer>, value_bytes: usize) {
        self.pad(if value_bytes >= ALIGNMENT { ALIGNMENT } else { LEAST_ALIGNMENT });
        let bytes = buffer.as_ref().map_or(0, Buffer::len);
        self.places.push(ipc::Buffer::new(self.bytes as i64, bytes as i64));
        self.pieces.extend(buffer.filter(|_| bytes > 0).map(Bytes::from));
        self.bytes += bytes;
    }
}

impl FlatEncoder {
    /// `None` for a page that Arrow must encode.
    pub fn page(&mut self, page: &RecordBatch) -> Option<Message> {
        self.nodes.clear();
        self.places.clear();
        self.view_buffers.clear();
        let pieces = Vec::with_capacity(2 * page.num_columns());
        let mut body = Body { pieces, bytes: 0, places: &mut self.places };
        for column in page.columns() {
            let nulls = column.nulls().filter(|nulls| nulls.null_count() > 0);
            self.nodes.push(FieldNode::new(column.len() as i64, column.null_count() as i64));
            body.push(nulls.map(|nulls| nulls.inner().sliced()), 1);
            match flat(column)? {
                Flat::Values(values, width) => body.push(Some(values), width),
                Flat::Bytes { offsets, data } => {
                    body.push(Some(offsets), size_of::<i64>());
                    body.push(Some(data), 1);
                }
                Flat::Views { views, data } => {
                    body.push(Some(views), size_of::<u128>());
                    data.iter().for_each(|data| body.push(Some(data.clone()), 1));
                    self.view_buffers.push(data.len() as i64);
                }
            }
        }
        body.pad(CACHE_LINE_BYTES);
        let Body { pieces, bytes, .. } = body;
        let header = self.header(page.num_rows(), bytes).to_vec();
        Some(Message { head: FlightData::new().with_data_header(header), body: pieces })
    }

    fn header(&mut self, rows: usize, body_bytes: usize) -> &[u8] {
        let out = &mut self.header;
        out.reset();
        let has_views = !self.view_buffers.is_empty();
        let batch = RecordBatchArgs {
            length: rows as i64,
            nodes: Some(out.create_vector(&self.nodes)),
            buffers: Some(out.create_vector(&self.places)),
            variadicBufferCounts: has_views.then(|| out.create_vector(&self.view_buffers)),
            ..RecordBatchArgs::default()
        };
        let message = MessageArgs {
            version: MetadataVersion::V5,
            header_type: MessageHeader::RecordBatch,
            header: Some(ipc::RecordBatch::create(out, &batch).as_union_value()),
            bodyLength: body_bytes as i64,
            ..MessageArgs::default()
        };
        let message = ipc::Message::create(out, &message);
        out.finish(message, None);
        out.finished_data()
    }
}
