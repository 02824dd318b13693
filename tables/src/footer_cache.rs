//! The decoded footers that a node keeps for its scans, the most recently used first.
//!
//! DataFusion's own cache goes by the path, the size and the time of modification. That takes a
//! file for the one that it replaced under `cp -p`, or for its namesake in another bucket. Here the
//! key is the store, the path, and all that the node knows of the file. A scan that doubts some float
//! columns, or renames any, gets a footer of its own, which is kept under those edits.

use std::sync::Arc;

use datafusion::common::TableReference;
use datafusion::execution::cache::default_cache::DefaultCache;
use datafusion::execution::cache::{Cache, CacheKey, CacheValue};
use datafusion::parquet::file::metadata::ParquetMetaData;

use crate::file::OpenFile;
use crate::floats::Doubts;
use crate::renames::Renames;

const LIMIT_BYTES: usize = 50 << 20;

/// One for a process, as an extension of every session's configuration.
pub struct FooterCache(DefaultCache<Key, CachedFooter>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Key {
    full_name: String,
    size: u64,
    modified_nanos: Option<i64>,
    /// An object's ETag, or a disk file's stamp.
    tag: Option<String>,
    edits: Arc<Edits>,
}

/// How one scan changes the footers that it is given.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Edits {
    pub renames: Option<Renames>,
    pub doubts: Doubts,
}

#[derive(Clone, Debug)]
pub(crate) struct CachedFooter {
    pub metadata: Arc<ParquetMetaData>,
    pub checksum: u64,
    /// Whether the page index has been looked for. If the file has one, `metadata` holds it.
    pub has_tried_page_index: bool,
}

impl Default for FooterCache {
    fn default() -> Self {
        Self(DefaultCache::new(LIMIT_BYTES))
    }
}

impl std::fmt::Debug for FooterCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} footers", self.0.len())
    }
}

impl FooterCache {
    pub(crate) fn get(&self, file: &OpenFile, edits: &Arc<Edits>) -> Option<CachedFooter> {
        self.0.get(&Key::of(file, edits))
    }

    pub(crate) fn put(&self, file: &OpenFile, edits: &Arc<Edits>, footer: CachedFooter) {
        self.0.put(&Key::of(file, edits), footer);
    }
}

impl Key {
    fn of(file: &OpenFile, edits: &Arc<Edits>) -> Self {
        Self {
            full_name: file.name().to_owned(),
            size: file.size(),
            modified_nanos: file.meta().last_modified.timestamp_nanos_opt(),
            tag: file.meta().e_tag.clone(),
            edits: Arc::clone(edits),
        }
    }
}

impl CacheKey for Key {
    fn size(&self) -> usize {
        size_of::<Self>() + self.full_name.len() + self.tag.as_ref().map_or(0, String::len)
    }

    fn table_ref(&self) -> Option<&TableReference> {
        None
    }
}

impl CacheValue for CachedFooter {
    fn size(&self) -> usize {
        self.metadata.memory_size()
    }
}
