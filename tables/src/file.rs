//! One open file, which yields the bytes of the version that was listed, or else an error.
//!
//! A file may be replaced at any moment, and a query must not mix two versions of it.
//!
//! - In an object store, every request carries the listed ETag as `If-Match`.
//! - On a disk, all reads go through one handle, and each is followed by a look at the file's
//!   [`stamp`], which any write changes. A node may hold its own copy of a file, with another stamp
//!   than the coordinator listed. [`Copies`] says when such a file is accepted, and `reader` then
//!   compares the checksum of its footer.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::{Bytes, BytesMut};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::TryStreamExt;
use object_store::path::Path as StorePath;
use object_store::{
    GetOptions, OBJECT_STORE_COALESCE_DEFAULT, ObjectMeta, ObjectStore, coalesce_ranges,
};
use parking_lot::Mutex;

use crate::outage::outage_behind;
use crate::s3::real_key;

/// The local file system, or one bucket.
#[derive(Clone, Debug)]
pub(crate) struct Store {
    pub url: ObjectStoreUrl,
    pub objects: Arc<dyn ObjectStore>,
}

impl Store {
    pub fn at(runtime: &RuntimeEnv, url: &ObjectStoreUrl) -> Result<Self> {
        Ok(Self { objects: runtime.object_store(url)?, url: url.clone() })
    }

    pub fn is_disk(&self) -> bool {
        self.url.as_str().starts_with("file:")
    }

    pub fn show(&self, path: &StorePath) -> String {
        full_name(&self.url, path)
    }
}

/// A file's name for messages: `/path`, or `s3://bucket/key`.
pub fn full_name(store: &ObjectStoreUrl, path: &StorePath) -> String {
    format!("{}{}", store.as_str().trim_start_matches("file://"), real_key(path.as_ref()))
}

/// Whether a file on a disk may have another stamp than the one that was listed.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Copies {
    /// This node listed the file itself.
    Refused,
    /// It may, if it has not been touched since this time, when the query began. A replacement can
    /// have the very same footer, and this tells it from a copy that was there all along.
    OlderThan(SystemTime),
}

#[derive(Debug)]
pub(crate) struct OpenFile {
    /// The full name.
    name: String,
    /// As this node sees the file.
    meta: ObjectMeta,
    source: Source,
}

#[derive(Debug)]
enum Source {
    Disk(Arc<DiskFile>),
    Bucket(Arc<dyn ObjectStore>),
}

#[derive(Debug)]
struct DiskFile {
    path: PathBuf,
    handle: Mutex<File>,
    when_opened: Metadata,
}

impl OpenFile {
    pub async fn open(store: &Store, listed: &ObjectMeta, copies: Copies) -> Result<Self> {
        let name = store.show(&listed.location);
        let mut meta = listed.clone();
        if !store.is_disk() {
            return Ok(Self { name, meta, source: Source::Bucket(Arc::clone(&store.objects)) });
        }
        let path = PathBuf::from(&name);
        let file = blocking(move || DiskFile::open(path)).await?;
        let found = &file.when_opened;
        meta.e_tag = stamp(found);
        meta.last_modified = found.modified()?.into();
        let is_old_copy = match copies {
            Copies::Refused => false,
            Copies::OlderThan(query_began) => changed_at(found)? < query_began,
        };
        // A Delta table's log has no stamps, and its files are never written again.
        let has_other_stamp = listed.e_tag.is_some() && meta.e_tag != listed.e_tag;
        if found.len() != listed.size || (has_other_stamp && !is_old_copy) {
            return Err(changed(&name));
        }
        Ok(Self { name, meta, source: Source::Disk(Arc::new(file)) })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    pub fn size(&self) -> u64 {
        self.meta.size
    }

    pub async fn read_one(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.read(vec![range]).await?.remove(0))
    }

    pub async fn read(&self, ranges: Vec<Range<u64>>) -> Result<Vec<Bytes>> {
        // A damaged footer can ask for anything, and must not get the memory for it.
        if let Some(range) = ranges.iter().find(|r| r.start > r.end || r.start > self.size()) {
            let name = &self.name;
            return Err(exec_datafusion_err!("'{name}' is damaged: it has no bytes {range:?}"));
        }
        match &self.source {
            Source::Disk(file) => {
                let file = Arc::clone(file);
                blocking(move || file.read(&ranges)).await
            }
            Source::Bucket(objects) => {
                let fetch = |range| self.fetch(&**objects, range);
                coalesce_ranges(&ranges, fetch, OBJECT_STORE_COALESCE_DEFAULT).await
            }
        }
    }

    /// The store's client gives up on a download that has taken long, however well it went. So as long as
    /// bytes arrive, it is asked again for the rest.
    async fn fetch(&self, objects: &dyn ObjectStore, range: Range<u64>) -> Result<Bytes> {
        let mut bytes =
            BytesMut::with_capacity((range.end.min(self.size()) - range.start) as usize);
        loop {
            let before = bytes.len();
            let options =
                GetOptions::new().with_range(Some(range.start + before as u64..range.end));
            let options = options.with_if_match(self.meta.e_tag.clone());
            let download = async {
                let mut pieces =
                    objects.get_opts(&self.meta.location, options).await?.into_stream();
                while let Some(piece) = pieces.try_next().await? {
                    bytes.extend_from_slice(&piece);
                }
                Ok(())
            };
            match download.await {
                Ok(()) => return Ok(bytes.freeze()),
                Err(object_store::Error::Precondition { .. }) => return Err(changed(&self.name)),
                Err(error) if bytes.len() > before && outage_behind(&error).is_some() => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl DiskFile {
    fn open(path: PathBuf) -> Result<Self> {
        let handle = File::open(&path).map_err(|error| unreadable(&path, &error))?;
        let when_opened = handle.metadata().map_err(|error| unreadable(&path, &error))?;
        Ok(Self { path, handle: Mutex::new(handle), when_opened })
    }

    fn read(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let failed = |error| unreadable(&self.path, &error);
        let read_range = |range| std::future::ready(self.read_range(range));
        // Pages that lie side by side are read in one call.
        let parts = futures::executor::block_on(coalesce_ranges(ranges, read_range, 0));
        let now = self.handle.lock().metadata().map_err(failed)?;
        if now.len() != self.when_opened.len() || stamp(&now) != stamp(&self.when_opened) {
            return Err(changed(&self.path.to_string_lossy()));
        }
        parts.map_err(failed)
    }

    /// `read_to_end` fills fresh memory without zeroing it first, which `read_exact` would need.
    fn read_range(&self, range: Range<u64>) -> io::Result<Bytes> {
        let length = range.end.min(self.when_opened.len()) - range.start;
        let mut bytes = Vec::with_capacity(length as usize);
        let mut handle = self.handle.lock();
        handle.seek(SeekFrom::Start(range.start))?;
        (&mut *handle).take(length).read_to_end(&mut bytes)?;
        match bytes.len() as u64 == length {
            true => Ok(bytes.into()),
            false => Err(ErrorKind::UnexpectedEof.into()),
        }
    }
}

pub(crate) fn changed(name: &str) -> DataFusionError {
    exec_datafusion_err!(
        "'{name}' is not the file that the query was planned for: it has changed since, or this \
         node has another version of it"
    )
}

/// Tells a file from one that replaced it with the same size and a preserved time, as `cp -p` does.
#[cfg(unix)]
pub(crate) fn stamp(found: &Metadata) -> Option<String> {
    use std::os::unix::fs::MetadataExt;
    Some(format!("{:x}-{:x}-{:x}", found.ino(), found.ctime(), found.ctime_nsec()))
}

#[cfg(not(unix))]
pub(crate) fn stamp(found: &Metadata) -> Option<String> {
    Some(format!("{:?}-{:?}", found.created().ok(), found.modified().ok()))
}

/// When the file was last written or renamed. Unlike the time of modification, no tool can set it.
#[cfg(unix)]
fn changed_at(found: &Metadata) -> io::Result<SystemTime> {
    use std::os::unix::fs::MetadataExt;
    let since_1970 =
        std::time::Duration::new(found.ctime().max(0) as u64, found.ctime_nsec() as u32);
    Ok(SystemTime::UNIX_EPOCH + since_1970)
}

#[cfg(not(unix))]
fn changed_at(found: &Metadata) -> io::Result<SystemTime> {
    found.modified()
}

/// Runs file system calls off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
}

pub(crate) fn unreadable(path: &Path, error: &io::Error) -> DataFusionError {
    match error.kind() {
        ErrorKind::NotFound => exec_datafusion_err!("'{}' does not exist", path.display()),
        _ => exec_datafusion_err!("cannot read '{}': {error}", path.display()),
    }
}
