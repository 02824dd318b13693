//! Tells the folders of Delta Lake, Iceberg and Hudi tables from plain ones, by names alone.
//!
//! Such a folder also holds files whose rows have been deleted. So reading its files as they lie earns a
//! warning, and COPY does not write there.

use std::fmt;
use std::path::{Path, PathBuf};

use datafusion::common::Result;
use futures::StreamExt;
use futures::future::join_all;

use crate::file::{Store, blocking};
use crate::location::store_path;

pub(crate) const DELTA_LOG: &str = "_delta_log";
const HUDI_FOLDER: &str = ".hoodie";
const ICEBERG_FOLDER: &str = "metadata";
pub(crate) const MARKS: [&str; 3] = [DELTA_LOG, HUDI_FOLDER, ICEBERG_FOLDER];
/// Of a bucket's folder that may be a mark, no more names than these are looked at.
const MAX_NAMES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TableFormat {
    Delta,
    Hudi,
    Iceberg,
}

impl fmt::Display for TableFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Delta => "a Delta Lake table",
            Self::Hudi => "a Hudi table",
            Self::Iceberg => "an Iceberg table",
        })
    }
}

/// If a file of this path belongs to a table's log: the table's folder, as the start of `path`.
pub(crate) fn marked_by(path: &str) -> Option<(&str, TableFormat)> {
    let mut start = 0;
    for name in path.split_inclusive('/') {
        let rest = &path[start + name.len()..];
        let is_of_iceberg = || {
            let is_named_so = rest.contains(".metadata.json")
                || rest.ends_with("-m0.avro")
                || rest.starts_with("snap-");
            is_named_so && !rest.contains('/')
        };
        let format = match name.strip_suffix('/') {
            Some(DELTA_LOG) => Some(TableFormat::Delta),
            Some(HUDI_FOLDER) => Some(TableFormat::Hudi),
            Some(ICEBERG_FOLDER) if is_of_iceberg() => Some(TableFormat::Iceberg),
            _ => None,
        };
        if let Some(format) = format {
            return Some((&path[..start], format));
        }
        start += name.len();
    }
    None
}

pub(crate) fn of_local_folder(folder: &Path) -> Option<TableFormat> {
    MARKS.into_iter().find_map(|mark| {
        let mut children = folder.join(mark).read_dir().ok()?.flatten();
        children.find_map(|child| {
            Some(marked_by(&format!("{mark}/{}", child.file_name().display()))?.1)
        })
    })
}

/// The innermost table whose folder is `path` or holds it. A folder that cannot be listed is none.
pub(crate) async fn around(store: &Store, path: &Path) -> Result<Option<(PathBuf, TableFormat)>> {
    let folders: Vec<_> = path.ancestors().map(Path::to_owned).collect();
    if store.is_disk() {
        let find = |folder: PathBuf| of_local_folder(&folder).map(|format| (folder, format));
        return blocking(move || Ok(folders.into_iter().find_map(find))).await;
    }
    let mut looks = Vec::new();
    for (folder, mark) in folders.iter().flat_map(|folder| MARKS.map(|mark| (folder, mark))) {
        let prefix = store_path(&folder.join(mark))?;
        looks.push(async move {
            let mut objects = store.objects.list(Some(&prefix)).take(MAX_NAMES);
            while let Some(Ok(object)) = objects.next().await {
                if let Some((_, format)) =
                    marked_by(&format!("{mark}/{}", object.location.filename()?))
                {
                    return Some((folder.clone(), format));
                }
            }
            None
        });
    }
    Ok(join_all(looks).await.into_iter().flatten().next())
}
