//! Table names for the files and folders given on the command line.
//!
//! Each Parquet file in a data folder is a table, and so is each folder with one somewhere below it. Only
//! names are looked at. The files are opened later, by `table`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use datafusion::common::{Result, plan_err};

use crate::file::unreadable;
use crate::kinds::{is_companion, is_hidden, parquet_stem};
use crate::location::Location;

/// How deep to look for a first Parquet file. This also ends a loop of links.
const MAX_DEPTH: usize = 16;

/// The name and location of each Parquet file in `dir`, and of each folder that holds any.
///
/// A `dir` made of Hive folders is itself one table. What is left out is logged as a warning.
pub fn discover(dir: &str) -> Result<Vec<(String, String)>> {
    let location = Location::literal(dir)?;
    if location.bucket.is_some() {
        return plan_err!("--data takes a local folder; use --table NAME={dir}");
    }
    if location.root.is_file() {
        return plan_err!("--data takes a folder, and '{dir}' is a file; use --table NAME={dir}");
    }
    let children = children(&location.root).map_err(|error| unreadable(Path::new(dir), &error))?;
    let is_partition = |path: &PathBuf| file_name(path).contains('=') && path.is_dir();
    if !children.is_empty() && children.iter().all(is_partition) {
        return Ok(vec![(name_of(dir), dir.to_owned())]);
    }
    let mut tables = BTreeMap::new();
    for child in children {
        let path = child.to_string_lossy().into_owned();
        if !may_hold_parquet(&child, MAX_DEPTH) {
            tracing::warn!("'{path}' is not made a table: flightx reads Parquet");
            continue;
        }
        let name = stem(&file_name(&child));
        if let Some(other) = tables.insert(name.clone(), path.clone()) {
            return plan_err!(
                "'{other}' and '{path}' would both be the table '{name}'; name them with --table"
            );
        }
    }
    Ok(tables.into_iter().collect())
}

/// The name of a file without its Parquet extensions, of a folder, or of the folder above a glob.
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
    parquet_stem(name).unwrap_or(name).to_owned()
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
fn may_hold_parquet(path: &Path, depth: usize) -> bool {
    if path.is_dir() {
        let inside = |child: &PathBuf| depth > 0 && may_hold_parquet(child, depth - 1);
        return children(path).map_or(true, |children| children.iter().any(inside));
    }
    let has_magic = || {
        let mut magic = [0; 4];
        let read = File::open(path).and_then(|mut file| file.read_exact(&mut magic));
        read.is_ok() && &magic == b"PAR1"
    };
    parquet_stem(&file_name(path)).is_some() || (path.is_file() && has_magic())
}
