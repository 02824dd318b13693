//! The data files of a location at this moment, in the order of their names.
//!
//! Local folders are walked here, not by `object_store`, whose listing follows symbolic links
//! without saying so and leaves out broken ones.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use datafusion::common::{Result, plan_err};
use futures::TryStreamExt;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};

use crate::access::{Access, read_refused};
use crate::file::{blocking, stamp, unreadable};
use crate::kinds::{is_companion, is_hidden};
use crate::location::{Location, Progress, follow_links, store_path};
use crate::table_formats::{self, MARKS, TableFormat};

/// Lies in a folder while a COPY swaps its files, and stays if the COPY dies then. A COPY that keeps some
/// of the old files adds its id to the name, since another may be doing the same.
pub(crate) const COMMIT_MARKER: &str = "_flightx_incomplete";

/// Rises before each commit removes its marker. A listing that took longer than a whole commit
/// could otherwise see half of the new files and no marker.
pub(crate) static COMMITS: AtomicU64 = AtomicU64::new(0);

const COMMIT_POLL: Duration = Duration::from_millis(100);
const COMMIT_POLLS: usize = 20;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    /// The names from the location's root down to the file. Empty if the root is the file.
    pub relative: String,
    /// Its location holds no symbolic link, so workers read the very file that was checked.
    pub meta: ObjectMeta,
}

#[derive(Default)]
pub(crate) struct Listing {
    pub entries: Vec<Entry>,
    /// The folders at or below the root that belong to a table format. Each is empty or ends in a slash.
    pub tables: Vec<(String, TableFormat)>,
    is_incomplete: bool,
}

impl Listing {
    pub fn is_of_delta_table(&self) -> bool {
        self.tables.contains(&(String::new(), TableFormat::Delta))
    }
}

/// With `stops_at_delta`, a root that turns out to be a Delta table is listed no further.
pub(crate) async fn list(
    store: &Arc<dyn ObjectStore>,
    access: &Access,
    location: &Location,
    stops_at_delta: bool,
) -> Result<Listing> {
    let written = &location.written;
    let mut polls = 0;
    let mut listing = loop {
        let commits = COMMITS.load(Ordering::SeqCst);
        let listing = if location.bucket.is_some() {
            list_bucket(store, access, location, stops_at_delta).await?
        } else {
            let access = access.clone();
            let location = location.clone();
            blocking(move || list_local(&access, &location, stops_at_delta)).await?
        };
        polls += 1;
        if listing.is_incomplete {
            if polls >= COMMIT_POLLS {
                return plan_err!(
                    "'{written}' is incomplete: a COPY into it is finishing, or was cut off and \
                     left {COMMIT_MARKER} behind"
                );
            }
            tokio::time::sleep(COMMIT_POLL).await;
        } else if commits == COMMITS.load(Ordering::SeqCst) || polls >= COMMIT_POLLS {
            break listing;
        }
    };
    listing.entries.sort_unstable_by(|a, b| a.relative.cmp(&b.relative));
    Ok(listing)
}

async fn list_bucket(
    store: &Arc<dyn ObjectStore>,
    access: &Access,
    location: &Location,
    stops_at_delta: bool,
) -> Result<Listing> {
    let root = store_path(&access.check_read(location)?)?;
    let glob = &location.glob;
    let mut listing = Listing::default();
    let mut head_error = None;
    if glob.is_empty() && !root.as_ref().is_empty() && !location.written.ends_with('/') {
        match store.head(&root).await {
            // Hadoop marks a folder with an empty object of the same name.
            Ok(meta) if meta.size == 0 && crate::kinds::parquet_stem(root.as_ref()).is_none() => {}
            Ok(meta) => {
                let relative = String::new();
                listing.entries.push(Entry { relative, meta });
                return Ok(listing);
            }
            Err(object_store::Error::NotFound { .. }) => {}
            // A policy that covers only `folder/*` forbids asking about `folder` itself.
            Err(error @ object_store::Error::PermissionDenied { .. }) => head_error = Some(error),
            Err(error) => return Err(error.into()),
        }
    }
    let mut objects = store.list(Some(&root));
    while let Some(meta) = objects.try_next().await? {
        let relative = meta.location.as_ref().get(root.as_ref().len()..);
        let relative = relative.unwrap_or("").trim_start_matches('/').to_owned();
        if let Some((folder, format)) = table_formats::marked_by(&relative) {
            listing.tables.push((folder.to_owned(), format));
            listing.tables.dedup();
            if stops_at_delta && listing.is_of_delta_table() {
                break;
            }
        }
        let (folders, name) = relative.rsplit_once('/').unwrap_or(("", &relative));
        let down = |progress: Progress, name: &str| glob.advance(&progress, name, is_hidden(name));
        let progress = folders.split_terminator('/').fold(glob.start(), down);
        listing.is_incomplete |= name.starts_with(COMMIT_MARKER) && !progress.is_empty();
        if glob.is_matched(&down(progress, name))
            && !is_companion(name)
            && !is_folder_object(&meta, &relative)
        {
            listing.entries.push(Entry { relative, meta });
        }
    }
    match head_error {
        Some(error) if listing.entries.is_empty() => Err(error.into()),
        _ => Ok(listing),
    }
}

/// Consoles make a folder as an empty object `name/`, which is listed without its slash.
pub(crate) fn is_folder_object(meta: &ObjectMeta, relative: &str) -> bool {
    meta.size == 0 && crate::kinds::parquet_stem(relative).is_none()
}

fn list_local(access: &Access, location: &Location, stops_at_delta: bool) -> Result<Listing> {
    let root = access.check_read(location)?;
    let mut walk = Walk {
        access,
        location,
        stops_at_delta,
        ancestors: Vec::new(),
        listing: Listing::default(),
    };
    match fs::metadata(&root) {
        Ok(found) if found.is_dir() => walk.folder(root, "", &location.glob.start())?,
        Ok(found) if location.glob.is_empty() => walk.file(&root, String::new(), &found)?,
        Ok(_) => {}
        Err(error) if error.kind() == ErrorKind::NotFound && !location.glob.is_empty() => {}
        Err(error) => return Err(unreadable(Path::new(&location.written), &error)),
    }
    Ok(walk.listing)
}

struct Walk<'a> {
    access: &'a Access,
    location: &'a Location,
    stops_at_delta: bool,
    ancestors: Vec<PathBuf>,
    listing: Listing,
}

impl Walk<'_> {
    fn folder(&mut self, real: PathBuf, prefix: &str, progress: &Progress) -> Result<()> {
        if self.ancestors.contains(&real) {
            return Ok(()); // A link back up: those files are being listed already.
        }
        let glob = &self.location.glob;
        let children = fs::read_dir(&real).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let children = children.map_err(|error| unreadable(&real, &error))?;
        if children.iter().any(|child| MARKS.iter().any(|mark| child.file_name() == *mark)) {
            self.listing.tables.extend(
                table_formats::of_local_folder(&real).map(|format| (prefix.to_owned(), format)),
            );
            if self.stops_at_delta && self.listing.is_of_delta_table() {
                return Ok(());
            }
        }
        self.ancestors.push(real);
        for child in children {
            let name = child.file_name();
            let name = name.to_string_lossy();
            self.listing.is_incomplete |= name.starts_with(COMMIT_MARKER);
            let progress = glob.advance(progress, &name, is_hidden(&name));
            if progress.is_empty() {
                continue;
            }
            let is_data = glob.is_matched(&progress) && !is_companion(&name);
            let mut path = child.path();
            let mut found = child.metadata();
            if found.as_ref().is_ok_and(Metadata::is_symlink) {
                path = follow_links(&path);
                if !self.access.may_read(self.location, &path) {
                    return Err(read_refused(&child.path().to_string_lossy()));
                }
                found = fs::metadata(&path);
            } else if found.as_ref().is_err_and(|e| e.kind() == ErrorKind::NotFound) {
                continue; // Removed since the folder was read.
            }
            match found {
                Ok(found) if found.is_dir() => {
                    self.folder(path, &format!("{prefix}{name}/"), &progress)?;
                }
                Ok(found) if is_data => self.file(&path, format!("{prefix}{name}"), &found)?,
                Err(error) if is_data || error.kind() != ErrorKind::NotFound => {
                    return Err(unreadable(&child.path(), &error));
                }
                Ok(_) | Err(_) => {}
            }
        }
        self.ancestors.pop();
        Ok(())
    }

    fn file(&mut self, real: &Path, relative: String, found: &Metadata) -> Result<()> {
        if !found.is_file() {
            // Opening a pipe would wait for ever.
            return plan_err!("'{}' is not a regular file", real.display());
        }
        self.listing.entries.push(Entry { relative, meta: local_meta(real, found)? });
        Ok(())
    }
}

pub(crate) fn local_meta(real: &Path, found: &Metadata) -> Result<ObjectMeta> {
    let modified = found.modified().map_err(|error| unreadable(real, &error))?;
    Ok(ObjectMeta {
        location: store_path(real)?,
        last_modified: modified.into(),
        size: found.len(),
        e_tag: stamp(found),
        version: None,
    })
}
