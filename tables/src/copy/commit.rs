//! Commits what the writers of a COPY wrote, and sweeps up after them.
//!
//! Writers make hidden files that no reader takes for data. The commit renames them, removes the
//! files that they replace, and keeps a marker in the folder meanwhile. So a COPY that fails leaves
//! the old table, and one that dies while committing leaves a table that refuses to be read.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use datafusion::common::{DataFusionError, Result, exec_err, plan_datafusion_err};
use datafusion::execution::SessionState;
use futures::{StreamExt, stream};
use object_store::path::Path as StorePath;
use object_store::{ObjectStore, ObjectStoreExt, PutPayload};

use super::adding::Adding;
use super::existing::{Contents, Existing};
use super::options::Mode;
use super::spec::{WriteSpec, WrittenFile};
use super::target::CopyTarget;
use super::write;
use crate::file::{Store, blocking};
use crate::listing::{COMMIT_MARKER, COMMITS, Entry};
use crate::location::store_path;
use crate::outage::outage_behind;

/// Requests to the store that a commit has under way at once.
const CONCURRENCY: usize = 16;

/// Lets one commit at a time look at its target and change it.
static COMMITTING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

impl CopyTarget {
    /// Checks that the target may be written, and returns what its writers need to know.
    pub async fn begin(&self, state: &SessionState) -> Result<WriteSpec> {
        let spec = self.spec()?;
        let real = self.access.check_write(&self.location)?;
        let store = self.store(state)?;
        let (old, replaced) = self.replaced(&store, &real, &[]).await?;
        if self.options.mode == Mode::Keep {
            self.adding(&store).check_columns(&old).await?;
        }
        self.check_right_to_delete(&store, &spec, &replaced).await?;
        Ok(spec)
    }

    fn store(&self, state: &SessionState) -> Result<Store> {
        Store::at(state.runtime_env(), &self.location.store_url()?)
    }

    fn adding<'a>(&'a self, store: &'a Store) -> Adding<'a> {
        Adding {
            store,
            target: &self.location.written,
            schema: &self.schema,
            keys: &self.keys,
            format: &self.options.format,
        }
    }

    fn keeps_old_files(&self) -> bool {
        matches!(self.options.mode, Mode::Keep | Mode::ReplacePartitions)
    }

    /// The old data files that stay beside `new`, and all files that go.
    async fn replaced(
        &self,
        store: &Store,
        real: &Path,
        new: &[WrittenFile],
    ) -> Result<(Vec<Entry>, Vec<StorePath>)> {
        let existing = Existing {
            store,
            location: &self.location,
            real,
            is_single_file: self.is_single_file,
            options: &self.options,
        };
        let Contents { data, mut markers } = existing.contents().await?;
        let adding = self.adding(store);
        let mut goes = vec![true; data.len()];
        if self.keeps_old_files() && !adding.is_placeholder(&data).await? {
            adding.check_partitioning(&data)?;
            let new: Vec<_> = new.iter().map(|file| file.name.as_str()).collect();
            goes = match self.options.mode {
                Mode::ReplacePartitions => adding.in_same_partition(&data, &new)?,
                _ => vec![false; data.len()],
            };
        }
        if self.keeps_old_files() {
            // These would describe only the old files.
            markers.retain(|marker| marker.relative.ends_with("_metadata"));
        }
        let (gone, kept): (Vec<_>, Vec<_>) =
            data.into_iter().zip(goes).partition(|(_, goes)| *goes);
        let gone =
            gone.into_iter().map(|(file, _)| file).chain(markers).map(|file| file.meta.location);
        Ok((kept.into_iter().map(|(file, _)| file).collect(), gone.collect()))
    }

    /// A commit deletes its hidden files, its marker and the `old` ones, and cannot go back once it has begun.
    /// So a name is deleted in each of their folders first. S3 checks the right also where there is no object.
    async fn check_right_to_delete(
        &self,
        store: &Store,
        spec: &WriteSpec,
        old: &[StorePath],
    ) -> Result<()> {
        let folders = old.iter().filter_map(|path| Some(path.as_ref().rsplit_once('/')?.0));
        let folders: BTreeSet<_> =
            folders.chain((!store.is_disk()).then_some(spec.folder.as_str())).collect();
        let probes = folders.into_iter().map(|folder| {
            store_path(&Path::new(folder).join(format!("{}probe", spec.hidden_prefix())))
        });
        let probes = probes.collect::<Result<Vec<_>>>()?;
        let tried = async {
            for probe in probes.iter().filter(|_| store.is_disk()) {
                store.objects.put(probe, PutPayload::new()).await?;
            }
            delete(&store.objects, probes.clone()).await
        };
        tried.await.map_err(|error| match outage_behind(&error) {
            Some(_) => error,
            None => plan_datafusion_err!(
                "COPY needs the right to delete in '{}', and has changed nothing there: {}",
                self.location.written,
                error.message()
            ),
        })
    }

    /// What the user should know about the files that were written.
    pub fn warning(&self, files: &[WrittenFile]) -> Option<String> {
        let (folder, _) = files.iter().find_map(|file| file.name.split_once("=/"))?;
        Some(format!(
            "an empty text makes the folder '{folder}=/', which Spark and Hive refuse; \
             OPTIONS (empty_partition 'null') writes it as NULL, as they do"
        ))
    }

    /// Makes `files` the table at the target, or adds them to it, and returns their rows. A target that would
    /// have no file gets one that has only the columns.
    ///
    /// Once begun it goes on even if this future is dropped. Call `sweep` afterwards, whatever the outcome.
    pub async fn commit(
        &self,
        state: &SessionState,
        spec: &WriteSpec,
        mut files: Vec<WrittenFile>,
    ) -> Result<u64> {
        let store = self.store(state)?;
        if files.is_empty() {
            let real = self.access.check_write(&self.location)?;
            if self.keeps_old_files() && !self.replaced(&store, &real, &[]).await?.0.is_empty() {
                return Ok(0);
            }
            files.push(write::empty_file(spec, &state.task_ctx(), &self.schema).await?);
        }
        let rows = files.iter().map(|file| file.rows).sum();
        let target = self.clone();
        let spec = spec.clone();
        tokio::spawn(async move { target.swap(&store, &spec, &files).await })
            .await
            .map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))??;
        Ok(rows)
    }

    async fn swap(&self, store: &Store, spec: &WriteSpec, files: &[WrittenFile]) -> Result<()> {
        let _one_at_a_time = COMMITTING.lock().await;
        let real = self.access.check_write(&self.location)?;
        if store_path(&real)? != spec.path(spec.file_name.as_deref().unwrap_or(""))? {
            return exec_err!("'{}' was moved during the COPY", self.location.written);
        }
        let (kept, old) = self.replaced(store, &real, files).await?;
        self.adding(store).check_columns(&kept).await?;
        if !old.is_empty() {
            self.check_right_to_delete(store, spec, &old).await?;
        }
        let store = &store.objects;
        let moves = files.iter();
        let moves = moves.map(|file| Ok((spec.path(&file.hidden)?, spec.path(&file.name)?)));
        let moves = moves.collect::<Result<Vec<_>>>()?;
        if self.is_single_file {
            let [(hidden, name)] = moves.as_slice() else {
                return exec_err!("{} writers wrote one file", moves.len());
            };
            return Ok(store.rename(hidden, name).await?);
        }

        let own_marker = format!("{COMMIT_MARKER}-{}", spec.id);
        let marker = spec.path(if self.keeps_old_files() { &own_marker } else { COMMIT_MARKER })?;
        let was_incomplete = old.contains(&marker);
        store.put(&marker, PutPayload::new()).await?;
        let renames = moves.iter().map(|(hidden, name)| store.rename(hidden, name));
        // Every rename is awaited, so that none lands after the undoing.
        let renames = stream::iter(renames.collect::<Vec<_>>()).buffer_unordered(CONCURRENCY);
        let renamed: Vec<_> = renames.collect().await;
        let failure = renamed.into_iter().find_map(Result::err);
        let unwanted: Vec<_> = match failure {
            Some(_) => moves.into_iter().map(|(_, name)| name).collect(),
            None => old.into_iter().filter(|path| *path != marker).collect(),
        };
        self.remove(store, &real, unwanted).await?;
        if failure.is_none() || !was_incomplete {
            COMMITS.fetch_add(1, Ordering::SeqCst);
            store.delete(&marker).await?;
        }
        failure.map_or(Ok(()), |error| Err(error.into()))
    }

    /// Removes files, and the folders below `root` that this empties.
    async fn remove(
        &self,
        store: &Arc<dyn ObjectStore>,
        root: &Path,
        paths: Vec<StorePath>,
    ) -> Result<()> {
        delete(store, paths.clone()).await?;
        if self.location.bucket.is_some() {
            return Ok(());
        }
        let root = root.to_owned();
        blocking(move || {
            for path in paths {
                let path = PathBuf::from(format!("/{path}"));
                let mut folders = path.ancestors().skip(1).take_while(|f| *f != root);
                let _ = folders.try_for_each(fs::remove_dir);
            }
            Ok(())
        })
        .await
    }

    /// Removes the hidden files that writers of `spec` left: those of a COPY that failed, and those
    /// of attempts that did not count.
    pub async fn sweep(&self, state: &SessionState, spec: &WriteSpec) {
        let prefix = spec.hidden_prefix();
        let clean = async {
            if self.location.bucket.is_some() {
                let store = spec.store(state.runtime_env())?;
                let found = store.list_with_delimiter(Some(&spec.path("")?)).await?;
                let paths = found.objects.into_iter().map(|meta| meta.location);
                let ours = paths.filter(|p| p.filename().is_some_and(|n| n.starts_with(&prefix)));
                return self.remove(&store, Path::new(""), ours.collect()).await;
            }
            let folder = PathBuf::from(format!("/{}", spec.folder));
            let is_new = spec.is_new_folder;
            blocking(move || {
                for child in fs::read_dir(&folder).into_iter().flatten().flatten() {
                    if child.file_name().to_string_lossy().starts_with(&prefix) {
                        let _ = fs::remove_file(child.path());
                    }
                }
                if is_new {
                    // This fails, as it should, once the COPY has put files there.
                    let _ = fs::remove_dir(&folder);
                }
                Ok(())
            })
            .await
        };
        if let Err(error) = clean.await {
            let target = &self.location.written;
            tracing::warn!("hidden files of a COPY may remain in '{target}': {error}");
        }
    }
}

async fn delete(store: &Arc<dyn ObjectStore>, paths: Vec<StorePath>) -> Result<()> {
    let mut deletions = store.delete_stream(stream::iter(paths).map(Ok).boxed());
    while let Some(deleted) = deletions.next().await {
        match deleted {
            Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
