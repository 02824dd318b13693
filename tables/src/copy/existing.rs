//! What the target of a COPY holds already, and whether the COPY may replace it.
//!
//! `target` asks twice: before the query runs, so that a refusal is quick, and again at the commit.
//! Only Parquet files and their markers are ever replaced.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::common::{Result, plan_err};
use futures::TryStreamExt;
use object_store::path::Path as StorePath;
use object_store::{ObjectStore, ObjectStoreExt};

use crate::file::{blocking, unreadable};
use crate::kinds::{is_companion, is_hidden, is_marker, parquet_stem};
use crate::listing::{COMMIT_MARKER, is_folder_object};
use crate::location::{Location, store_path};

pub(super) struct Existing<'a> {
    pub store: &'a Arc<dyn ObjectStore>,
    pub location: &'a Location,
    /// Where `location` leads.
    pub real: &'a Path,
    pub is_single_file: bool,
    pub overwrite: bool,
}

impl Existing<'_> {
    /// The files at the target that this COPY replaces, or the reason why it may not.
    pub async fn replaced(&self) -> Result<Vec<StorePath>> {
        let Self { store, real, .. } = *self;
        let written = &self.location.written;
        let root = store_path(real)?;
        let is_file = match self.location.bucket {
            None => real.exists() && !real.is_dir(),
            Some(_) if self.is_single_file => match store.head(&root).await {
                Err(object_store::Error::NotFound { .. }) => false,
                found => found.map(|_| true)?,
            },
            Some(_) => false,
        };
        match (is_file, self.is_single_file) {
            (true, true) if !self.overwrite => {
                return plan_err!(
                    "'{written}' already exists; add OPTIONS (overwrite true) to replace it"
                );
            }
            (true, false) => {
                return plan_err!("'{written}' is a file, and this COPY writes a folder");
            }
            (_, true) => return Ok(Vec::new()),
            (false, false) => {}
        }

        let mut old = Vec::new();
        for (path, size) in self.contents().await? {
            let name = path.filename().unwrap_or("");
            if !self.overwrite {
                return plan_err!(
                    "'{written}' already holds files, such as {name}; add OPTIONS (overwrite true) \
                     to replace them"
                );
            }
            // A mistyped target must not cost anyone a folder of other things.
            if is_marker(name)
                || name == COMMIT_MARKER
                || parquet_stem(name).is_some()
                || (size >= 4 && store.get_range(&path, 0..4).await? == b"PAR1"[..])
            {
                old.push(path);
            } else if !is_companion(name) {
                return plan_err!(
                    "overwrite replaces only Parquet files, and '{written}' holds '{}'",
                    self.location.show(&path)
                );
            }
        }
        Ok(old)
    }

    /// The files below the target and their sizes, but for hidden ones that are not markers.
    async fn contents(&self) -> Result<Vec<(StorePath, u64)>> {
        let Self { store, real, .. } = *self;
        if self.location.bucket.is_none() {
            let real = real.to_owned();
            return blocking(move || local_contents(real)).await;
        }
        let root = store_path(real)?;
        let objects: Vec<_> = store.list(Some(&root)).try_collect().await?;
        let shown = objects.into_iter().filter(|meta| {
            let below = meta.location.as_ref().get(root.as_ref().len()..).unwrap_or("");
            let name = meta.location.filename().unwrap_or("");
            below.split('/').all(counts) && (is_hidden(name) || !is_folder_object(meta, name))
        });
        Ok(shown.map(|meta| (meta.location, meta.size)).collect())
    }
}

fn counts(name: &str) -> bool {
    !is_hidden(name) || is_marker(name) || name == COMMIT_MARKER
}

fn local_contents(root: PathBuf) -> Result<Vec<(StorePath, u64)>> {
    let mut files = Vec::new();
    let mut folders = vec![root];
    while let Some(folder) = folders.pop() {
        let children = match fs::read_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            children => children.map_err(|error| unreadable(&folder, &error))?,
        };
        for child in children {
            let child = child.map_err(|error| unreadable(&folder, &error))?;
            if !counts(&child.file_name().to_string_lossy()) {
                continue;
            }
            let path = child.path();
            let found = child.metadata().map_err(|error| unreadable(&path, &error))?;
            if found.is_dir() {
                folders.push(path);
            } else if found.is_file() {
                files.push((store_path(&path)?, found.len()));
            } else {
                // A partition's folder could lead anywhere.
                return plan_err!(
                    "COPY does not write to a folder that holds a link or a special file: '{}'",
                    path.display()
                );
            }
        }
    }
    Ok(files)
}
