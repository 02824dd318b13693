//! Keeps generated data between runs, and never mistakes anything else for it.
//!
//! Tables are written in a hidden folder. Once all are whole, a manifest of their files is renamed
//! into place, and then they are moved out. A run that is killed before the manifest starts again,
//! and one that is killed after it only finishes the moves. Nothing else is ever deleted.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

use etcetera::BaseStrategy;
use serde::{Deserialize, Serialize};

use super::generate::generate;
use crate::failure::{Failure, Outcome};
use crate::text;

const MANIFEST: &str = ".flightx-tpch.json";
const STAGING: &str = ".flightx-partial";
const LOCK: &str = ".flightx-lock";
const ADVICE: &str = "give --dir a new or empty folder";

#[derive(Deserialize, Serialize)]
struct Manifest {
    scale: f64,
    /// Bytes, by the path below the folder.
    files: BTreeMap<String, u64>,
}

pub(super) fn default_folder(scale: f64) -> Outcome<PathBuf> {
    let folders = etcetera::choose_base_strategy()
        .map_err(|error| Failure::new(format!("there is no cache folder ({error}); use --dir")))?;
    Ok(folders.cache_dir().join("flightx").join(format!("tpch-{scale}")))
}

/// Makes sure that `folder` holds TPC-H at `scale`, and nothing else.
pub(super) fn provide(folder: &Path, scale: f64) -> Outcome {
    ensure(folder, scale, |staging| generate(staging, scale))
        .map_err(|error| Failure::new(format!("cannot use {}: {error}", folder.display())))
}

fn ensure(
    folder: &Path,
    scale: f64,
    generate: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let staging = folder.join(STAGING);
    fs::create_dir_all(folder)?;
    // A finished folder needs no lock, so it may be read-only. A foreign one must not get one.
    if !folder.join(LOCK).exists() && read_manifest(folder)?.is_none() {
        refuse_strangers(&visible_files(folder)?, &BTreeMap::new())?;
    }
    if let Some(manifest) = read_manifest(folder)?.filter(|_| !staging.exists()) {
        verify(folder, &manifest, scale)?;
        note!("Using the TPC-H data in {}", folder.display());
        return Ok(());
    }

    let _lock = lock(folder)?;
    let manifest = match read_manifest(folder)? {
        Some(manifest) => manifest,
        None => {
            refuse_strangers(&visible_files(folder)?, &BTreeMap::new())?;
            if staging.exists() {
                fs::remove_dir_all(&staging)?;
            }
            fs::create_dir(&staging)?;
            note!("Generating TPC-H at scale {scale} in {}", folder.display());
            let started = Instant::now();
            generate(&staging).inspect_err(|_| drop(fs::remove_dir_all(&staging)))?;
            let files = visible_files(&staging)?;
            let size = flightx::format_size(files.values().sum());
            note!("Wrote {size} in {}", text::elapsed(started.elapsed()));
            let manifest = Manifest { scale, files };
            fs::write(staging.join(MANIFEST), serde_json::to_vec_pretty(&manifest)?)?;
            fs::rename(staging.join(MANIFEST), folder.join(MANIFEST))?;
            manifest
        }
    };
    if staging.exists() {
        for table in fs::read_dir(&staging)?.collect::<io::Result<Vec<_>>>()? {
            fs::rename(table.path(), folder.join(table.file_name()))?;
        }
        fs::remove_dir(&staging)?;
    }
    verify(folder, &manifest, scale)
}

/// The lock ends with its process, so a killed run blocks nobody.
fn lock(folder: &Path) -> io::Result<File> {
    let file = File::create(folder.join(LOCK))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            note!("Waiting for another flightx that is writing {}", folder.display());
            file.lock()?;
        }
        Err(TryLockError::Error(error)) => return Err(error),
    }
    Ok(file)
}

fn read_manifest(folder: &Path) -> io::Result<Option<Manifest>> {
    match fs::read(folder.join(MANIFEST)) {
        Ok(bytes) => serde_json::from_slice(&bytes).map_err(|error| {
            io::Error::other(format!("{MANIFEST} is damaged ({error}); {ADVICE}"))
        }),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

fn verify(folder: &Path, manifest: &Manifest, scale: f64) -> io::Result<()> {
    if manifest.scale != scale {
        let found = manifest.scale;
        return Err(io::Error::other(format!(
            "it holds TPC-H at scale {found}, not {scale}; use --scale {found}, or {ADVICE}"
        )));
    }
    let found = visible_files(folder)?;
    refuse_strangers(&found, &manifest.files)?;
    match (manifest.files.iter()).find(|(name, bytes)| found.get(*name) != Some(bytes)) {
        Some((name, _)) => Err(io::Error::other(format!(
            "{name} is missing or has changed; delete the folder, or {ADVICE}"
        ))),
        None => Ok(()),
    }
}

fn refuse_strangers(found: &BTreeMap<String, u64>, ours: &BTreeMap<String, u64>) -> io::Result<()> {
    match found.keys().find(|name| !ours.contains_key(*name)) {
        Some(name) => Err(io::Error::other(format!(
            "it holds {name}, which flightx demo did not write; {ADVICE}"
        ))),
        None => Ok(()),
    }
}

/// The entries of `folder` and of its tables, with their sizes. Hidden ones are never read as data.
fn visible_files(folder: &Path) -> io::Result<BTreeMap<String, u64>> {
    let visible = |folder: &Path| -> io::Result<Vec<_>> {
        let entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
        let name = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let entries = entries.into_iter().map(|entry| (name(&entry), entry));
        Ok(entries.filter(|(name, _)| !name.starts_with('.')).collect())
    };
    let mut files = BTreeMap::new();
    for (name, entry) in visible(folder)? {
        let metadata = entry.metadata()?;
        let inside = if metadata.is_dir() { visible(&entry.path())? } else { Vec::new() };
        if inside.is_empty() {
            files.insert(name.clone(), metadata.len());
        }
        for (file, entry) in inside {
            files.insert(format!("{name}/{file}"), entry.metadata()?.len());
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_tables(staging: &Path) -> io::Result<()> {
        ["a", "b"].into_iter().try_for_each(|table| {
            fs::create_dir(staging.join(table))?;
            fs::write(staging.join(table).join("0.parquet"), "rows")
        })
    }

    fn reuse(folder: &Path, scale: f64) -> Result<(), String> {
        ensure(folder, scale, |_| panic!("generated again")).map_err(|error| error.to_string())
    }

    #[test]
    fn data_is_reused_only_while_it_is_what_was_written() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        ensure(folder, 0.1, two_tables).unwrap();
        assert_eq!(reuse(folder, 0.1), Ok(()));
        assert!(reuse(folder, 1.0).unwrap_err().contains("scale 0.1, not 1"));
        fs::write(folder.join("b/0.parquet"), "cut").unwrap();
        assert!(reuse(folder, 0.1).unwrap_err().contains("b/0.parquet is missing or has changed"));
        fs::write(folder.join("a/mine.parquet"), "").unwrap();
        assert!(reuse(folder, 0.1).unwrap_err().contains("a/mine.parquet"));
    }

    #[test]
    fn a_foreign_folder_is_left_untouched() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("notes.txt"), "mine").unwrap();
        assert!(reuse(folder.path(), 0.1).unwrap_err().contains("notes.txt"));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_run_killed_while_writing_starts_again() {
        let folder = tempfile::tempdir().unwrap();
        let half = folder.path().join(STAGING).join("a");
        fs::create_dir_all(&half).unwrap();
        fs::write(half.join("9.parquet"), "ro").unwrap();
        ensure(folder.path(), 0.1, two_tables).unwrap();
        let files = visible_files(folder.path()).unwrap();
        assert_eq!(Vec::from_iter(files.keys()), ["a/0.parquet", "b/0.parquet"]);
    }

    #[test]
    fn a_run_killed_while_moving_is_finished() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        ensure(folder, 0.1, two_tables).unwrap();
        fs::create_dir(folder.join(STAGING)).unwrap();
        fs::rename(folder.join("b"), folder.join(STAGING).join("b")).unwrap();
        assert_eq!(reuse(folder, 0.1), Ok(()));
        assert!(folder.join("b/0.parquet").exists());
    }
}
