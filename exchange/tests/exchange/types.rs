//! Every kind of array crosses the wire, as payload and as key.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{OffsetBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::*;
use arrow::util::display::array_value_to_string;
use flightx_exchange::{Compression, Distribution, ExchangeClient, OutputBuffer, Source};
use futures::TryStreamExt;

use crate::support::*;

const ROWS: usize = 300;

fn arrays() -> Vec<ArrayRef> {
    use DataType::*;
    let ints = Int32Array::from_iter((0..ROWS as i32).map(|i| (i % 7 > 0).then_some(i % 50)));
    let ints: ArrayRef = Arc::new(ints);
    let text = |i| (i % 5 > 0).then(|| format!("{}{}", "long enough text ".repeat(i % 3), i % 40));
    let texts: ArrayRef = Arc::new(StringArray::from_iter((0..ROWS).map(text)));
    let dictionary = Dictionary(Box::new(Int8), Box::new(Utf8));
    let run_ends = Arc::new(Field::new("run_ends", Int32, false));
    let runs = RunEndEncoded(run_ends, Arc::new(Field::new("values", Utf8, true)));
    let numeric = [
        Boolean,
        Int8,
        UInt16,
        Int64,
        Float16,
        Float32,
        Float64,
        Date32,
        Time32(TimeUnit::Second),
        Decimal32(9, 2),
        Decimal64(18, 2),
        Decimal128(20, 2),
        Decimal256(50, 2),
        Timestamp(TimeUnit::Microsecond, Some("+01:00".into())),
        Duration(TimeUnit::Second),
    ];
    let textual = [Utf8, LargeUtf8, Utf8View, Binary, BinaryView, dictionary.clone(), runs];
    let mut arrays: Vec<_> = numeric.iter().map(|to| cast(&ints, to).unwrap()).collect();
    arrays.extend(textual.iter().map(|to| cast(&texts, to).unwrap()));
    arrays.push(Arc::new(NullArray::new(ROWS)));

    let (views, coded) = (cast(&texts, &Utf8View).unwrap(), cast(&texts, &dictionary).unwrap());
    let lengths = || OffsetBuffer::<i32>::from_lengths((0..ROWS).map(|i| i % 3));
    for items in [&views, &coded] {
        let item = Arc::new(Field::new("item", items.data_type().clone(), true));
        let list = ListArray::new(item.clone(), lengths(), items.clone(), ints.nulls().cloned());
        arrays.push(cast(&list, &LargeList(item.clone())).unwrap());
        arrays.push(cast(&list, &ListView(item.clone())).unwrap());
        arrays.push(Arc::new(list));
        arrays.push(Arc::new(FixedSizeListArray::new(item, 1, items.clone(), None)));
    }
    let record = StructArray::try_from(vec![("v", views.clone()), ("d", coded)]).unwrap();
    arrays.push(Arc::new(record));
    let keys: Vec<_> = (0..ROWS).map(|i| format!("key {i}")).collect();
    let keys = keys.iter().map(String::as_str);
    let offsets: Vec<_> = lengths().iter().map(|offset| *offset as u32).collect();
    arrays.push(Arc::new(MapArray::new_from_strings(keys, &views, &offsets).unwrap()));
    let fields = [Field::new("i", Int32, true), Field::new("t", Utf8, true)];
    let kinds = ScalarBuffer::from_iter((0..ROWS).map(|i| (i % 2) as i8));
    let fields = UnionFields::try_new([0, 1], fields).unwrap();
    arrays.push(Arc::new(UnionArray::try_new(fields, kinds, None, vec![ints, texts]).unwrap()));
    arrays
}

fn shown(pages: &[RecordBatch]) -> Vec<String> {
    let cells = |page: &RecordBatch| {
        let column = page.column(0).clone();
        (0..column.len()).map(move |row| array_value_to_string(&column, row).unwrap())
    };
    let mut cells: Vec<_> = pages.iter().flat_map(cells).collect();
    cells.sort();
    cells
}

async fn filled(batches: &[RecordBatch], distribution: Distribution) -> OutputBuffer {
    let builder = OutputBuffer::builder(batches[0].schema(), distribution);
    let buffer = builder.limit_bytes(1 << 30).build().unwrap();
    let mut writer = buffer.writer().unwrap();
    for batch in batches {
        writer.write(batch.clone()).await.unwrap();
    }
    writer.finish().unwrap();
    buffer
}

async fn fetch(buffer: &OutputBuffer, lane: usize, compression: Compression) -> Vec<RecordBatch> {
    let source = Source::remote(connect(serve(buffer)), "x", lane);
    let client = ExchangeClient::builder(buffer.schema().clone()).source(source);
    soon(client.compression(compression).start().unwrap().try_collect()).await.unwrap()
}

#[tokio::test]
async fn every_type_is_partitioned_and_sent_to_both_kinds_of_client() {
    for array in arrays() {
        let batch = RecordBatch::try_from_iter_with_nullable([("c", array, true)]).unwrap();
        let batches = [batch.slice(0, 100), batch.slice(100, 0), batch.slice(100, ROWS - 100)];
        let buffer = filled(&batches, hash(4)).await;
        let plain = read_plain(serve(&buffer), "x/0").await;
        let mut pages = plain.unwrap_or_else(|error| panic!("{}: {error}", batch.schema()));
        for page in &pages {
            let name = format!("{:?}", page.column(0).data_type());
            let special = ["View", "Dictionary", "RunEnd", "Decimal32", "Decimal64"];
            assert!(!special.iter().any(|word| name.contains(word)), "{name}");
        }
        for (lane, compression) in
            (1..).zip([Compression::None, Compression::Lz4, Compression::Zstd])
        {
            pages.extend(fetch(&buffer, lane, compression).await);
        }
        assert_eq!(shown(&pages), shown(&batches), "{}", batch.schema());
    }
}

#[tokio::test]
async fn batches_without_columns_keep_their_rows() {
    let rows = |count| RecordBatchOptions::new().with_row_count(Some(count));
    let batch =
        |count| RecordBatch::try_new_with_options(Arc::new(Schema::empty()), vec![], &rows(count));
    let batches = [5, 0, 70_000].map(|count| batch(count).unwrap());
    let buffer = filled(&batches, Distribution::Broadcast { lanes: 2 }).await;
    let plain = read_plain(serve(&buffer), "x/1").await.unwrap();
    for pages in [fetch(&buffer, 0, Compression::None).await, plain] {
        assert_eq!(pages.iter().map(RecordBatch::num_rows).sum::<usize>(), 70_005);
    }
}

#[tokio::test]
async fn strings_cross_the_network_once_however_many_lanes_there_are() {
    let texts = StringViewArray::from_iter_values((0..8192).map(|i| format!("{i:0200}")));
    let batch = RecordBatch::try_from_iter([("c", Arc::new(texts) as ArrayRef)]).unwrap();
    let buffer = filled(&[batch], hash(64)).await;
    for lane in 0..64 {
        fetch(&buffer, lane, Compression::None).await;
    }
    let sent: u64 = buffer.stats().lanes.iter().map(|lane| lane.network_bytes).sum();
    assert!((8192 * 200..8192 * 230).contains(&sent), "{sent}");
}

/// `read_plain` keeps gRPC's default limit of 4 MiB, so it fails on any larger message.
#[tokio::test]
async fn a_page_that_expands_reaches_a_plain_client_in_small_messages() {
    let values = Arc::new(StringArray::from(vec!["x".repeat(10_000)]));
    let repeated: ArrayRef = Arc::new(DictionaryArray::new(Int8Array::from(vec![0; 5000]), values));
    let buffer =
        filled(&[RecordBatch::try_from_iter([("c", repeated)]).unwrap()], Distribution::Single)
            .await;
    let pages = read_plain(serve(&buffer), "x/0").await.unwrap();
    assert_eq!(pages.iter().map(RecordBatch::num_rows).sum::<usize>(), 5000);
}
