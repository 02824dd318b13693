//! Gathers the rows of a SHUFFLE, as they are read, into batches of one range of fingerprints each.
//!
//! Such a batch later goes to one home, with no copy. And the sort there picks each of its own batches from a
//! few of these, and not from all over memory, which would take three times as long.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::{Decimal128Type, SchemaRef};
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::physical_plan::projection::ProjectionExec;
use flightx_exchange::kernel::Partitioner;
use flightx_functions::{first_bits_of, is_fingerprint};
use flightx_planner::plan::Plan;
use futures::{StreamExt, TryStreamExt, stream};

use super::feed::Rows;
use crate::resources::BufferSizes;

const RANGE_BITS: u32 = 7;
const RANGES: usize = 1 << RANGE_BITS;

/// The column in which `operator` computes the fingerprints of its rows.
pub(super) fn fingerprints_of(operator: &Plan) -> Option<usize> {
    let columns = operator.downcast_ref::<ProjectionExec>()?.expr();
    columns.iter().position(|column| is_fingerprint(&*column.expr))
}

/// The same `rows`, of `schema`. Where memory is short, they stay as they come.
pub(super) fn by_ranges(
    rows: Rows,
    schema: &SchemaRef,
    fingerprints: usize,
    sizes: &BufferSizes,
    context: &TaskContext,
) -> Result<Rows> {
    // A buffer passes on a batch as it is, from a quarter of a page.
    let batch_bytes = sizes.page_bytes * 3 / 8;
    let memory = MemoryConsumer::new("a shuffle").register(context.memory_pool());
    let has_room =
        context.memory_pool().reserved() + RANGES * batch_bytes <= sizes.memory_bytes / 4;
    if !has_room || memory.try_grow(RANGES * batch_bytes).is_err() {
        return Ok(rows);
    }
    let batch_rows = context.session_config().batch_size();
    let mut ranges = Partitioner::by_number(Arc::clone(schema), RANGES, batch_bytes, batch_rows)?;
    let then_end = rows.map_ok(Some).chain(stream::iter([Ok(None)]));
    let gathered = then_end.map(move |next| {
        let _held = &memory;
        let batches = match next? {
            Some(batch) => add(&mut ranges, batch, fingerprints)?,
            None => rest(&mut ranges)?,
        };
        Result::<_>::Ok(stream::iter(batches).map(Ok))
    });
    Ok(gathered.try_flatten().boxed())
}

/// Returns the batches that are full by then.
fn add(ranges: &mut Partitioner, batch: RecordBatch, column: usize) -> Result<Vec<RecordBatch>> {
    let fingerprints = batch.column(column).as_primitive::<Decimal128Type>().values();
    let numbers = fingerprints.iter().map(|it| first_bits_of(*it, RANGE_BITS) as u16).collect();
    ranges.load_numbered(batch, numbers)?;
    let mut full = Vec::new();
    while !ranges.fill(usize::MAX, &mut full)? {}
    Ok(full.into_iter().map(|(_, batch)| batch).collect())
}

fn rest(ranges: &mut Partitioner) -> Result<Vec<RecordBatch>> {
    (0..RANGES).filter_map(|range| ranges.take(range).transpose()).map(|it| Ok(it?)).collect()
}
