//! Hashes rows, measures batches and cuts them into one page per lane. Knows nothing of buffers or sockets.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, UInt32Array,
};
use arrow::compute::{concat_batches, take_arrays};
use arrow::datatypes::{DataType, SchemaRef};
use arrow::error::ArrowError;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use std::sync::Arc;

/// Which bits of the hash choose the lane: remote and local exchanges use independent halves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Remote,
    Local,
}

/// One 64-bit hash per row.
pub fn hash_rows(keys: &[ArrayRef], rows: usize) -> Result<Vec<u64>, ArrowError> {
    let mut hashers = vec![DefaultHasher::new(); rows];
    for key in keys {
        let text = ArrayFormatter::try_new(key, &FormatOptions::new())?;
        for (row, hasher) in hashers.iter_mut().enumerate() {
            text.value(row)
                .try_to_string()?
                .replace("-0.0", "0.0")
                .hash(hasher);
        }
    }
    Ok(hashers.iter().map(Hasher::finish).collect())
}

/// The same rows, keeping alive little more than they use.
pub fn compact(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    if retained_bytes(batch) <= logical_bytes(batch) * 5 / 4 + 64 {
        return Ok(batch.clone());
    }
    gather(batch, &(0..batch.num_rows() as u32).collect::<Vec<_>>())
}

fn gather(batch: &RecordBatch, rows: &[u32]) -> Result<RecordBatch, ArrowError> {
    let columns = take_arrays(batch.columns(), &UInt32Array::from(rows.to_vec()), None)?
        .into_iter()
        .map(|column| match column.data_type() {
            DataType::Utf8View => Arc::new(column.as_string_view().gc()) as ArrayRef,
            DataType::BinaryView => Arc::new(column.as_binary_view().gc()),
            _ => column,
        });
    let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
    RecordBatch::try_new_with_options(batch.schema(), columns.collect(), &options)
}

/// Bytes the batch really keeps alive.
pub fn retained_bytes(batch: &RecordBatch) -> usize {
    fn visit(data: &ArrayData, seen: &mut HashMap<usize, usize>) {
        for buffer in data
            .buffers()
            .iter()
            .chain(data.nulls().map(|nulls| nulls.buffer()))
        {
            seen.insert(buffer.data_ptr().addr().get(), buffer.capacity());
        }
        data.child_data()
            .iter()
            .for_each(|child| visit(child, seen));
    }
    let mut seen = HashMap::new();
    batch
        .columns()
        .iter()
        .for_each(|column| visit(&column.to_data(), &mut seen));
    seen.values()
        .sum::<usize>()
        .max(batch.num_rows().div_ceil(8))
        + 64
}

/// Estimates the bytes of just the rows in this batch once compacted.
pub fn logical_bytes(batch: &RecordBatch) -> usize {
    let size = |column: &ArrayRef| match column.as_string_view_opt() {
        Some(views) => views.len() * 16 + views.total_buffer_bytes_used(),
        None => column.to_data().get_slice_memory_size().unwrap_or(0),
    };
    batch.columns().iter().map(size).sum()
}

#[derive(Default)]
struct Lane {
    pieces: Vec<RecordBatch>,
    rows: usize,
    bytes: usize,
    closed: bool,
}

/// Holds one half-built page per lane.
pub struct Partitioner {
    schema: SchemaRef,
    keys: Vec<usize>,
    level: Level,
    page_bytes: usize,
    page_rows: usize,
    lanes: Vec<Lane>,
    held: usize,
    hand: Option<(RecordBatch, Vec<Vec<u32>>)>,
}

impl Partitioner {
    /// `keys` are column indices. Without keys every row goes to lane 0, in order.
    pub fn new(
        schema: SchemaRef,
        keys: Vec<usize>,
        lanes: usize,
        level: Level,
        page_bytes: usize,
        page_rows: usize,
    ) -> Result<Self, ArrowError> {
        for key in &keys {
            schema.project(&[*key])?;
        }
        let lanes = (0..lanes).map(|_| Lane::default()).collect();
        Ok(Self {
            schema,
            keys,
            level,
            page_bytes,
            page_rows,
            lanes,
            held: 0,
            hand: None,
        })
    }

    /// Hashes `batch` and takes it in hand.
    pub fn load(&mut self, batch: RecordBatch) -> Result<(), ArrowError> {
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        let batch = RecordBatch::try_new_with_options(
            self.schema.clone(),
            batch.columns().to_vec(),
            &options,
        )?;
        let keys: Vec<_> = self
            .keys
            .iter()
            .map(|key| batch.column(*key).clone())
            .collect();
        let mut rows = vec![Vec::new(); self.lanes.len()];
        for (row, hash) in hash_rows(&keys, batch.num_rows())?.into_iter().enumerate() {
            let half = match self.level {
                Level::Remote => hash >> 32,
                Level::Local => hash & 0xffff_ffff,
            };
            rows[((half * self.lanes.len() as u64) >> 32) as usize].push(row as u32);
        }
        self.hand = Some((batch, rows));
        Ok(())
    }

    /// Copies rows of the batch in hand into the lanes' pages. Returns true when the batch is done.
    pub fn fill(
        &mut self,
        _room: usize,
        full: &mut Vec<(usize, RecordBatch)>,
    ) -> Result<bool, ArrowError> {
        let Some((batch, mut rows)) = self.hand.take() else {
            return Ok(true);
        };
        let next = |rows: &[Vec<u32>], lanes: &[Lane]| {
            (0..rows.len()).find(|&lane| !rows[lane].is_empty() && !lanes[lane].closed)
        };
        let Some(lane) = next(&rows, &self.lanes) else {
            return Ok(true);
        };
        let mut count = rows[lane].len().min(self.page_rows - self.lanes[lane].rows);
        let mut piece = gather(&batch, &rows[lane][..count])?;
        while count > 1 && retained_bytes(&piece) > self.page_bytes {
            count /= 2;
            piece = gather(&batch, &rows[lane][..count])?;
        }
        rows[lane].drain(..count);
        let bytes = retained_bytes(&piece);
        if self.lanes[lane].bytes + bytes > self.page_bytes {
            full.extend(self.take(lane)?.map(|page| (lane, page)));
        }
        self.held += bytes;
        self.lanes[lane].bytes += bytes;
        self.lanes[lane].rows += count;
        self.lanes[lane].pieces.push(piece);
        if self.lanes[lane].rows >= self.page_rows {
            full.extend(self.take(lane)?.map(|page| (lane, page)));
        }
        self.hand = next(&rows, &self.lanes).map(|_| (batch, rows));
        Ok(self.hand.is_none())
    }

    /// Bytes that the half-built pages keep alive.
    pub fn held_bytes(&self) -> usize {
        self.held
    }

    /// Rows in the lane's half-built page.
    pub fn pending_rows(&self, lane: usize) -> usize {
        self.lanes[lane].rows
    }

    /// Finishes the lane's half-built page, if it has rows.
    pub fn take(&mut self, lane: usize) -> Result<Option<RecordBatch>, ArrowError> {
        if self.lanes[lane].rows == 0 {
            return Ok(None);
        }
        let lane = std::mem::take(&mut self.lanes[lane]);
        self.held -= lane.bytes;
        concat_batches(&self.schema, &lane.pieces).map(Some)
    }

    /// The lane's reader left: drops its half-built page and skips its rows from now on.
    pub fn close(&mut self, lane: usize) {
        self.held -= std::mem::take(&mut self.lanes[lane]).bytes;
        self.lanes[lane].closed = true;
    }
}
