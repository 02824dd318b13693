//! Table names for the files and folders given on the command line.
//!
//! Each file of data in a folder is a table, and so is each folder with one somewhere below it. Only names
//! are looked at. The files are opened later, by `table`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use datafusion::common::{Result, plan_err};

use crate::file::unreadable;
use crate::kinds::{is_companion, is_hidden, parquet_stem, text_stem};
use crate::location::Location;
use crate::table_formats::{TableFormat, of_local_folder};

/// How deep to look for a first file. This also ends a loop of links.
const MAX_DEPTH: usize = 16;

pub struct Discovered {
    pub name: String,
    pub location: String,
    /// Whether it has Parquet files. Any other takes only a name that is free.
    pub has_parquet: bool,
    /// Whether the server starts without it, if it cannot be read.
    pub is_optional: bool,
}

/// The tables in `dir`, those with Parquet files first. What is left out is logged as a warning.
///
/// A `dir` made of Hive folders is itself one table, and so is a Delta table's.
pub fn discover(dir: &str) -> Result<Vec<Discovered>> {
    let location = Location::literal(dir)?;
    if location.bucket.is_some() {
        return plan_err!("--data takes a local folder; use --table NAME={dir}");
    }
    if location.root.is_file() {
        return plan_err!("--data takes a folder, and '{dir}' is a file; use --table NAME={dir}");
    }
    let children = children(&location.root).map_err(|error| unreadable(Path::new(dir), &error))?;
    let is_partition = |path: &PathBuf| file_name(path).contains('=') && path.is_dir();
    let table = |name, path: &Path, has_parquet: bool| Discovered {
        name,
        location: path.to_string_lossy().into_owned(),
        has_parquet,
        is_optional: !has_parquet || is_delta_table(path),
    };
    if !children.is_empty() && children.iter().all(is_partition) {
        return Ok(vec![table(name_of(dir), Path::new(dir), true)]);
    }
    let mut tables = BTreeMap::new();
    let mut others = Vec::new();
    others
        .extend(is_delta_table(&location.root).then(|| table(name_of(dir), Path::new(dir), false)));
    for child in children {
        let (path, own_name) = (child.display(), file_name(&child));
        if may_hold(is_parquet, &child, MAX_DEPTH) {
            let name = parquet_stem(&own_name).unwrap_or(&own_name).to_owned();
            if let Some(other) = tables.insert(name.clone(), table(name.clone(), &child, true)) {
                let other = other.location;
                return plan_err!(
                    "'{other}' and '{path}' would both be the table '{name}'; name them with --table"
                );
            }
        } else if is_delta_table(&child) || may_hold(is_text, &child, MAX_DEPTH) {
            others.push(table(stem(&own_name), &child, false));
        } else {
            tracing::warn!(
                "'{path}' is not made a table: flightx reads Parquet, Delta Lake, CSV and JSON"
            );
        }
    }
    Ok(tables.into_values().chain(others).collect())
}

fn is_delta_table(path: &Path) -> bool {
    of_local_folder(path) == Some(TableFormat::Delta)
}

/// The name of a file without its extensions, of a folder, or of the folder above a glob.
pub fn name_of(location: &str) -> String {
    let root = Location::parse(location).ok().map(|location| {
        match (location.root.file_name(), &location.bucket) {
            (Some(_), _) => location.root,
            (None, Some(bucket)) => PathBuf::from(bucket),
            (None, None) => location.real_root(),
        }
    });
    let name = root.map(|root| stem(&file_name(&root)));
    name.filter(|name| !name.is_empty()).unwrap_or_else(|| "data".to_owned())
}

fn stem(name: &str) -> String {
    parquet_stem(name).or(text_stem(name)).unwrap_or(name).to_owned()
}

fn file_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

fn children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for child in fs::read_dir(folder)? {
        let path = child?.path();
        let name = file_name(&path);
        if !is_hidden(&name) && (!is_companion(&name) || path.is_dir()) {
            paths.push(path);
        }
    }
    paths.sort();
    Ok(paths)
}

/// A folder that cannot be read counts too, so that opening it reports why.
fn may_hold(is_wanted: fn(&Path) -> bool, path: &Path, depth: usize) -> bool {
    if !path.is_dir() {
        return is_wanted(path);
    }
    let inside = |child: &PathBuf| depth > 0 && may_hold(is_wanted, child, depth - 1);
    children(path).map_or(true, |children| children.iter().any(inside))
}

fn is_text(path: &Path) -> bool {
    text_stem(&file_name(path)).is_some()
}

fn is_parquet(path: &Path) -> bool {
    let has_magic = || {
        let mut magic = [0; 4];
        let read = File::open(path).and_then(|mut file| file.read_exact(&mut magic));
        read.is_ok() && &magic == b"PAR1"
    };
    parquet_stem(&file_name(path)).is_some() || (path.is_file() && has_magic())
}
