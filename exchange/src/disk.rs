//! Pages on disk, within a quota.
//!
//! Pages are appended to segment files that all lanes of a buffer share, so thousands of lanes need
//! neither thousands of files nor an open descriptor each. A segment is deleted with its last page.
//! Many lanes mean small pages, so those are written and read many at a time, and without their schema.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use arrow::array::RecordBatch;
use arrow::buffer::{Buffer, MutableBuffer};
use arrow::datatypes::SchemaRef;
use arrow::ipc::reader::StreamDecoder;
use bytes::Bytes;
use tempfile::TempPath;

use crate::wire::ipc::Encoder;
use crate::wire::message::Message;
use crate::{Compression, Error, Result};

const SEGMENT_BYTES: u64 = 16 << 20;

/// Pages are gathered until they make a write of this size.
const WRITE_BYTES: usize = 256 << 10;

/// A folder for the pages that buffers spill or retain, and a quota that they share.
#[derive(Clone, Debug)]
pub struct SpillStore(Arc<Quota>);

#[derive(Debug)]
struct Quota {
    dir: PathBuf,
    limit_bytes: u64,
    used_bytes: AtomicU64,
}

impl Quota {
    fn take(&self, bytes: u64) -> io::Result<()> {
        let Self { dir, limit_bytes, used_bytes } = self;
        let within = |used: u64| used.checked_add(bytes).filter(|sum| sum <= limit_bytes);
        let reached = |_| {
            io::Error::other(format!(
                "the spill limit of {limit_bytes} bytes (--spill-limit) is reached in {}",
                dir.display()
            ))
        };
        used_bytes.fetch_update(Relaxed, Relaxed, within).map(drop).map_err(reached)
    }
}

impl SpillStore {
    /// Keeps at most `limit_bytes` of files in `dir`, which must exist.
    pub fn new(dir: impl Into<PathBuf>, limit_bytes: u64) -> Self {
        Self(Arc::new(Quota { dir: dir.into(), limit_bytes, used_bytes: AtomicU64::new(0) }))
    }

    #[doc(hidden)]
    pub fn dir(&self) -> &std::path::Path {
        &self.0.dir
    }

    /// Counts bytes that are about to be written, unless they would pass the limit.
    #[doc(hidden)]
    pub fn take(&self, bytes: u64) -> io::Result<()> {
        self.0.take(bytes)
    }

    #[doc(hidden)]
    pub fn give_back(&self, bytes: u64) {
        self.0.used_bytes.fetch_sub(bytes, Relaxed);
    }

    /// The size of the files that exist now.
    pub fn used_bytes(&self) -> u64 {
        self.0.used_bytes.load(Relaxed)
    }
}

#[derive(Debug)]
struct Segment {
    path: TempPath,
    bytes: AtomicU64,
    quota: Arc<Quota>,
}

impl Drop for Segment {
    fn drop(&mut self) {
        // Before the quota is returned, so that a store that reads empty is empty.
        let _ = std::fs::remove_file(&self.path);
        self.quota.used_bytes.fetch_sub(*self.bytes.get_mut(), Relaxed);
    }
}

/// One page on disk, as the IPC messages of its dictionaries and rows.
#[derive(Clone, Debug)]
pub struct Extent {
    segment: Arc<Segment>,
    /// The message that would come before them in a stream.
    schema: Arc<Buffer>,
    offset: u64,
    /// On disk.
    pub bytes: usize,
}

impl Extent {
    fn read(&self, decoder: &mut StreamDecoder) -> io::Result<RecordBatch> {
        let mut bytes = MutableBuffer::from_len_zeroed(self.bytes);
        let mut file = File::open(&self.segment.path)?;
        file.seek(SeekFrom::Start(self.offset))?;
        file.read_exact(&mut bytes)?;
        if decoder.schema().is_none() {
            decode(decoder, Buffer::clone(&self.schema))?;
        }
        decode(decoder, bytes.into())?.ok_or_else(|| io::Error::other("the page is missing"))
    }
}

fn decode(decoder: &mut StreamDecoder, mut bytes: Buffer) -> io::Result<Option<RecordBatch>> {
    decoder.decode(&mut bytes).map_err(io::Error::other)
}

/// Reads pages that have the same schema. Blocks on the disk.
pub fn read_pages(extents: &[Extent]) -> Result<Vec<RecordBatch>> {
    let mut decoder = StreamDecoder::new();
    let read = |extent: &Extent| {
        extent.read(&mut decoder).map_err(|cause| {
            let path = extent.segment.path.display();
            Error::failed(format!("cannot read the spill file {path}: {cause}"))
        })
    };
    extents.iter().map(read).collect()
}

/// Pages that wait on disk for their turn. Dropping them frees the space.
pub struct StagedPages {
    appender: Appender,
    extents: VecDeque<Extent>,
}

impl StagedPages {
    /// No pages yet.
    pub fn new(store: &SpillStore) -> Self {
        Self { appender: Appender::new(store), extents: VecDeque::new() }
    }

    /// Blocks on the disk.
    pub fn push(&mut self, page: &RecordBatch) -> io::Result<()> {
        let extent = self.appender.append(page)?;
        self.appender.flush()?;
        self.extents.push_back(extent);
        Ok(())
    }

    /// The oldest page. Blocks on the disk.
    pub fn pop(&mut self) -> Result<Option<RecordBatch>> {
        Ok(read_pages(self.extents.pop_front().as_slice())?.pop())
    }
}

/// How the pages of one schema become bytes.
struct Format {
    schema: SchemaRef,
    schema_message: Arc<Buffer>,
    encoder: Encoder,
}

impl Format {
    fn new(schema: SchemaRef) -> Result<Self> {
        let encoder = Encoder::new(Arc::clone(&schema), Compression::None)?;
        let mut message = Vec::new();
        put_in_stream(&encoder.schema(), &mut message);
        Ok(Self { schema, schema_message: Arc::new(message.into()), encoder })
    }
}

/// What comes before a message's body in an IPC stream: a marker, the header's length and the header.
/// It leaves the body aligned, so that arrays can point into that.
pub(crate) fn stream_header(message: &Message) -> Vec<u8> {
    let header = &message.head.data_header;
    let padded_bytes = (8 + header.len()).next_multiple_of(64) - 8;
    let mut bytes = [&[0xff; 4], &(padded_bytes as u32).to_le_bytes(), &header[..]].concat();
    bytes.resize(8 + padded_bytes, 0);
    bytes
}

fn put_in_stream(message: &Message, stream: &mut Vec<u8>) {
    stream.extend(stream_header(message));
    message.body.iter().for_each(|piece| stream.extend_from_slice(piece));
}

/// Appends one buffer's pages to the store.
pub struct Appender {
    quota: Arc<Quota>,
    /// Weak, so that a segment whose pages have all been read disappears at once.
    current: Weak<Segment>,
    format: Option<Format>,
    /// The end of the current segment, which is not in its file yet.
    unwritten: Vec<u8>,
}

impl Appender {
    /// It makes no file until it has a page.
    pub fn new(store: &SpillStore) -> Self {
        let quota = Arc::clone(&store.0);
        Self { quota, current: Weak::new(), format: None, unwritten: Vec::new() }
    }

    /// The page can be read after the next [`flush`](Self::flush). Blocks on the disk.
    pub fn append(&mut self, page: &RecordBatch) -> io::Result<Extent> {
        let segment = self.segment()?;
        let start = self.unwritten.len();
        let schema = self.encode(page).map_err(io::Error::other)?;
        let bytes = self.unwritten.len() - start;
        self.quota.take(bytes as u64).inspect_err(|_| self.unwritten.truncate(start))?;
        let offset = segment.bytes.fetch_add(bytes as u64, Relaxed);
        if self.unwritten.len() >= WRITE_BYTES {
            self.flush()?;
        }
        Ok(Extent { segment, schema, offset, bytes })
    }

    /// Adds the page to `unwritten`, and returns its schema's message.
    fn encode(&mut self, page: &RecordBatch) -> Result<Arc<Buffer>> {
        let known = self.format.take().filter(|format| &format.schema == page.schema_ref());
        let format = self.format.insert(known.map_or_else(|| Format::new(page.schema()), Ok)?);
        for message in format.encoder.page(page, Bytes::new())? {
            put_in_stream(&message, &mut self.unwritten);
        }
        Ok(Arc::clone(&format.schema_message))
    }

    /// Blocks on the disk.
    pub fn flush(&mut self) -> io::Result<()> {
        let unwritten = std::mem::take(&mut self.unwritten);
        let Some(segment) = self.current.upgrade().filter(|_| !unwritten.is_empty()) else {
            return Ok(());
        };
        OpenOptions::new()
            .append(true)
            .open(&segment.path)
            .and_then(|mut file| file.write_all(&unwritten))
            .map_err(|error| io::Error::other(format!("{}: {error}", segment.path.display())))
    }

    fn segment(&mut self) -> io::Result<Arc<Segment>> {
        // Small segments under a small quota, or pages that were read long ago would use it up.
        let full_bytes = SEGMENT_BYTES.min(self.quota.limit_bytes / 16);
        if let Some(open) = self.current.upgrade().filter(|s| s.bytes.load(Relaxed) < full_bytes) {
            return Ok(open);
        }
        self.flush()?;
        let file = tempfile::Builder::new()
            .prefix("pages-")
            .suffix(".spill")
            .tempfile_in(&self.quota.dir)?;
        let segment = Arc::new(Segment {
            path: file.into_temp_path(),
            bytes: AtomicU64::new(0),
            quota: Arc::clone(&self.quota),
        });
        self.current = Arc::downgrade(&segment);
        Ok(segment)
    }
}
