//! What the target of a COPY holds already, and whether the COPY may go there.
//!
//! `target` asks twice: before the query runs, so that a refusal is quick, and again at the commit.
//! Only files of the COPY's own format and their markers are ever replaced.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};
use futures::TryStreamExt;
use object_store::{ObjectMeta, ObjectStoreExt};

use super::options::{CopyOptions, Mode};
use crate::file::{Store, blocking, unreadable};
use crate::kinds::{is_companion, is_hidden, is_marker, parquet_stem, text_format};
use crate::listing::{COMMIT_MARKER, Entry, is_folder_object, local_meta};
use crate::location::{Location, store_path};
use crate::s3::real_key;
use crate::table_formats::{self, TableFormat};

pub(super) struct Existing<'a> {
    pub store: &'a Store,
    pub location: &'a Location,
    /// Where `location` leads.
    pub real: &'a Path,
    pub is_single_file: bool,
    pub options: &'a CopyOptions,
}

/// In the order of their names.
#[derive(Default)]
pub(super) struct Contents {
    pub data: Vec<Entry>,
    pub markers: Vec<Entry>,
}

fn of_table_format(folder: &str, format: TableFormat) -> DataFusionError {
    plan_datafusion_err!(
        "COPY does not write into '{folder}': it is {format}, whose log would not know of the change"
    )
}

impl Existing<'_> {
    /// What is at the target, or the reason why the COPY may not write there.
    pub async fn contents(&self) -> Result<Contents> {
        let Self { store, real, options, .. } = *self;
        let written = &self.location.written;
        let root = store_path(real)?;
        let own_log = table_formats::marked_by(&format!("{root}/"))
            .map(|(folder, format)| (Path::new("/").join(folder), format));
        if let Some((folder, format)) = own_log.or(table_formats::around(store, real).await?) {
            return Err(of_table_format(&store.show(&store_path(&folder)?), format));
        }
        let is_file = match self.location.bucket {
            None => real.exists() && !real.is_dir(),
            Some(_) if self.is_single_file => match store.objects.head(&root).await {
                Err(object_store::Error::NotFound { .. }) => false,
                found => found.map(|_| true)?,
            },
            Some(_) => false,
        };
        match (is_file, self.is_single_file) {
            (true, true) if options.mode == Mode::Refuse => {
                return plan_err!(
                    "'{written}' already exists; add OPTIONS (overwrite true) to replace it"
                );
            }
            (true, false) => {
                return plan_err!("'{written}' is a file, and this COPY writes a folder");
            }
            (_, true) => return Ok(Contents::default()),
            (false, false) => {}
        }

        let mut contents = Contents::default();
        let mut entries = self.entries().await?;
        entries.sort_by(|a, b| a.relative.cmp(&b.relative));
        for entry in entries {
            let name = entry.meta.location.filename().unwrap_or("");
            if options.mode == Mode::Refuse {
                return plan_err!(
                    "'{written}' already holds files, such as {name}; add OPTIONS (append true) to add to them, \
                     (overwrite 'partitions') to replace the partitions that get rows, or (overwrite true) to replace all"
                );
            }
            // A mistyped target must not cost anyone a folder of other things.
            if is_marker(name) || name.starts_with(COMMIT_MARKER) {
                contents.markers.push(entry);
            } else if self.is_of_own_format(&entry.meta).await? {
                contents.data.push(entry);
            } else if !is_companion(name) {
                let verb = if options.mode == Mode::Keep {
                    "append adds only to"
                } else {
                    "overwrite replaces only"
                };
                let (format, other) = (options.format.name(), store.show(&entry.meta.location));
                return plan_err!("{verb} {format} files, and '{written}' holds '{other}'");
            }
        }
        let is_odd = |entry: &&Entry| real_key(&entry.relative) != entry.relative;
        if let Some(odd) = contents.data.iter().find(is_odd).filter(|_| options.mode != Mode::Keep)
        {
            return plan_err!(
                "overwrite cannot delete '{}', whose key has an empty name in it",
                store.show(&odd.meta.location)
            );
        }
        Ok(contents)
    }

    async fn is_of_own_format(&self, file: &ObjectMeta) -> Result<bool> {
        let name = file.location.filename().unwrap_or("");
        Ok(match self.options.format.text() {
            Some(format) => text_format(name) == Some(format),
            None => {
                parquet_stem(name).is_some()
                    || (file.size >= 4
                        && self.store.objects.get_range(&file.location, 0..4).await? == b"PAR1"[..])
            }
        })
    }

    /// The files below the target, but for hidden ones that are not markers.
    async fn entries(&self) -> Result<Vec<Entry>> {
        let Self { store, real, .. } = *self;
        if self.location.bucket.is_none() {
            let real = real.to_owned();
            return blocking(move || local_entries(&real)).await;
        }
        let root = store_path(real)?;
        let mut entries = Vec::new();
        let mut objects = store.objects.list(Some(&root));
        while let Some(meta) = objects.try_next().await? {
            if let Some((folder, format)) = table_formats::marked_by(meta.location.as_ref()) {
                return Err(of_table_format(&format!("{}{folder}", store.url), format));
            }
            let relative = meta
                .location
                .as_ref()
                .get(root.as_ref().len()..)
                .unwrap_or("")
                .trim_start_matches('/')
                .to_owned();
            let name = meta.location.filename().unwrap_or("");
            if relative.split('/').all(counts)
                && (is_hidden(name) || !is_folder_object(&meta, name))
            {
                entries.push(Entry { relative, meta });
            }
        }
        Ok(entries)
    }
}

fn counts(name: &str) -> bool {
    !is_hidden(name) || is_marker(name) || name.starts_with(COMMIT_MARKER)
}

fn local_entries(root: &Path) -> Result<Vec<Entry>> {
    let mut files = Vec::new();
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        if let Some(format) = table_formats::of_local_folder(&folder) {
            return Err(of_table_format(&folder.to_string_lossy(), format));
        }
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
            let found = match child.metadata() {
                // Another COPY has taken its marker away.
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                found => found.map_err(|error| unreadable(&path, &error))?,
            };
            if found.is_dir() {
                folders.push(path);
            } else if found.is_file() {
                let relative =
                    path.strip_prefix(root).unwrap_or(&path).to_string_lossy().into_owned();
                files.push(Entry { relative, meta: local_meta(&path, &found)? });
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
