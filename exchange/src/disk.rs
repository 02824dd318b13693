//! Pages on disk, within a quota.
//!
//! Pages are appended to segment files that all lanes of a buffer share, so thousands of lanes need
//! neither thousands of files nor an open descriptor each. A segment is deleted with its last page.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use arrow::array::RecordBatch;
use arrow::buffer::{Buffer, MutableBuffer};
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use tempfile::TempPath;

use crate::{Error, Result};

const SEGMENT_BYTES: u64 = 16 << 20;

/// A folder for the pages that buffers spill or retain, and a quota that they share.
#[derive(Clone, Debug)]
pub struct SpillStore(Arc<Quota>);

#[derive(Debug)]
struct Quota {
    dir: PathBuf,
    limit_bytes: u64,
    used_bytes: AtomicU64,
}

impl SpillStore {
    /// Keeps at most `limit_bytes` of files in `dir`, which must exist.
    pub fn new(dir: impl Into<PathBuf>, limit_bytes: u64) -> Self {
        Self(Arc::new(Quota { dir: dir.into(), limit_bytes, used_bytes: AtomicU64::new(0) }))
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

/// One page on disk, as a complete IPC stream.
#[derive(Clone, Debug)]
pub(crate) struct Extent {
    segment: Arc<Segment>,
    offset: u64,
    pub bytes: usize,
}

impl Extent {
    /// Blocks on the disk.
    pub fn read(&self) -> Result<RecordBatch> {
        let path = &self.segment.path;
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error::failed(format!("cannot read the spill file {}: {cause}", path.display()))
        };
        let mut bytes = MutableBuffer::from_len_zeroed(self.bytes);
        File::open(path)
            .and_then(|mut file| {
                file.seek(SeekFrom::Start(self.offset))?;
                file.read_exact(&mut bytes)
            })
            .map_err(|error| unreadable(&error))?;
        let page = StreamDecoder::new().decode(&mut Buffer::from(bytes));
        page.map_err(|error| unreadable(&error))?.ok_or_else(|| unreadable(&"the page is missing"))
    }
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
        self.extents.push_back(self.appender.append(page)?);
        Ok(())
    }

    /// The oldest page. Blocks on the disk.
    pub fn pop(&mut self) -> Result<Option<RecordBatch>> {
        self.extents.pop_front().map(|extent| extent.read()).transpose()
    }
}

/// Appends one buffer's pages to the store.
pub(crate) struct Appender {
    quota: Arc<Quota>,
    /// Weak, so that a segment whose pages have all been read disappears at once.
    current: Weak<Segment>,
}

impl Appender {
    pub fn new(store: &SpillStore) -> Self {
        Self { quota: Arc::clone(&store.0), current: Weak::new() }
    }

    /// Blocks on the disk.
    pub fn append(&mut self, page: &RecordBatch) -> io::Result<Extent> {
        let encoded = StreamWriter::try_new(Vec::new(), page.schema_ref())
            .and_then(|mut writer| writer.write(page).and_then(|()| writer.into_inner()))
            .map_err(io::Error::other)?;
        let segment = self.segment()?;
        let bytes = encoded.len() as u64;
        let Quota { limit_bytes, used_bytes, .. } = &*self.quota;
        let within = |used: u64| used.checked_add(bytes).filter(|total| total <= limit_bytes);
        if used_bytes.fetch_update(Relaxed, Relaxed, within).is_err() {
            let message = format!("the spill limit of {limit_bytes} bytes is reached");
            return Err(io::Error::other(message));
        }
        let offset = segment.bytes.fetch_add(bytes, Relaxed);
        OpenOptions::new()
            .append(true)
            .open(&segment.path)
            .and_then(|mut file| file.write_all(&encoded))
            .map_err(|error| io::Error::other(format!("{}: {error}", segment.path.display())))?;
        Ok(Extent { segment, offset, bytes: encoded.len() })
    }

    fn segment(&mut self) -> io::Result<Arc<Segment>> {
        // Small segments under a small quota, or pages that were read long ago would use it up.
        let full_bytes = SEGMENT_BYTES.min(self.quota.limit_bytes / 16);
        if let Some(open) = self.current.upgrade().filter(|s| s.bytes.load(Relaxed) < full_bytes) {
            return Ok(open);
        }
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
