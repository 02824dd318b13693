//! An Arrow IPC stream that no reader takes for whole unless it is.
//!
//! Readers accept a stream that just stops between two messages, end marker or not. But every
//! message, the end marker too, opens with the same four bytes. So those are always sent ahead, and
//! however this process ends, an unfinished stream stops inside a message.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use arrow::ipc::writer::StreamWriter;

use super::Encoder;
use crate::failure::Outcome;

const MESSAGE_START: [u8; 4] = [0xff; 4];

pub(super) struct Ipc {
    writer: StreamWriter<Vec<u8>>,
    bytes_sent_ahead: usize,
}

impl Ipc {
    pub(super) fn new(schema: &Schema) -> Outcome<Self> {
        Ok(Self { writer: StreamWriter::try_new(Vec::new(), schema)?, bytes_sent_ahead: 0 })
    }

    fn hand_over(&mut self, out: &mut Vec<u8>) {
        let written = self.writer.get_mut();
        out.reserve(written.len() + MESSAGE_START.len());
        out.extend_from_slice(&written[self.bytes_sent_ahead..]);
        written.clear();
    }
}

impl Encoder for Ipc {
    fn batch(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Outcome {
        self.writer.write(batch)?;
        self.hand_over(out);
        out.extend_from_slice(&MESSAGE_START);
        self.bytes_sent_ahead = MESSAGE_START.len();
        Ok(())
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Outcome {
        self.writer.finish()?;
        self.hand_over(out);
        Ok(())
    }
}
