//! Pages that are encoded without Arrow's writer, as Arrow's reader sees them.

use std::collections::HashMap;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::DataType;
use arrow::ipc::reader::RecordBatchDecoder;
use arrow::ipc::root_as_message;
use arrow_flight::FlightData;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::arrays::{all_types, batch_of, random_array};
use crate::kernel::compact;
use crate::wire::flat::FlatEncoder;

/// Fails where a buffer lies so that Arrow would have to copy it.
fn read(page: &RecordBatch, data: &FlightData) -> RecordBatch {
    let message = root_as_message(&data.data_header).unwrap();
    let (rows, version) = (message.header_as_record_batch().unwrap(), message.version());
    assert_eq!(message.bodyLength(), data.data_body.len() as i64);
    assert!(rows.buffers().unwrap().iter().all(|buffer| buffer.offset() % 8 == 0));
    let (body, dictionaries) = (Buffer::from(&data.data_body[..]), HashMap::new());
    let decoder = RecordBatchDecoder::try_new(&body, rows, page.schema(), &dictionaries, &version);
    decoder.unwrap().with_require_alignment(true).read_record_batch().unwrap()
}

#[test]
fn any_slice_of_flat_columns_is_read_back_in_place() {
    let is_flat = |of: &DataType| {
        let is_encoded = matches!(of, DataType::Dictionary(..) | DataType::RunEndEncoded(..));
        !of.is_nested() && !of.is_null() && !is_encoded
    };
    let (flat, others): (Vec<_>, Vec<_>) = all_types().into_iter().partition(is_flat);
    let (rng, mut encoder) = (&mut StdRng::seed_from_u64(1), FlatEncoder::default());
    let mut encoded = 0;
    for _ in 0..500 {
        let (start, rows) =
            (rng.random_range(0..2) * rng.random_range(0..20), rng.random_range(0..70));
        let types = Vec::from_iter((0..4).map(|_| &flat[rng.random_range(0..flat.len())]));
        let whole = batch_of(types.iter().map(|of| random_array(rng, of, 100)));
        for page in [whole.slice(start, rows), compact(&whole.slice(start, rows)).unwrap()] {
            let Some(message) = encoder.page(&page) else { continue };
            assert_eq!(read(&page, &message.into()), page);
            encoded += 1;
        }
    }
    assert!(encoded > 700, "{encoded}");
    for of in others {
        assert!(encoder.page(&batch_of([random_array(rng, &of, 5)])).is_none(), "{of}");
    }
}
