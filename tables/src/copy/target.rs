//! The coordinator's half of COPY: checking the target, and committing what the writers wrote.
//!
//! Writers make hidden files that no reader takes for Parquet. The commit renames them, removes the
//! files that they replace, and keeps a marker in the folder meanwhile. So a COPY that fails leaves
//! the old table, and one that dies while committing leaves a table that refuses to be read.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, Result, exec_err, plan_err};
use datafusion::execution::SessionState;
use futures::{StreamExt, stream};
use object_store::path::Path as StorePath;
use object_store::{ObjectStore, ObjectStoreExt, PutPayload};

use super::existing::Existing;
use super::options::{CopyOptions, check_format};
use super::spec::{WriteSpec, WrittenFile};
use super::write;
use crate::access::Access;
use crate::file::blocking;
use crate::kinds::{parquet_stem, text_format};
use crate::listing::{COMMIT_MARKER, COMMITS};
use crate::location::{Location, store_path};
use crate::names::resolve_name;

/// Requests to the store that a commit has under way at once.
const CONCURRENCY: usize = 16;

/// Lets one commit at a time look at its target and change it.
static COMMITTING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// A COPY whose target and options are in order, before its query is planned.
pub struct CopyRequest {
    location: Location,
    access: Access,
    /// The names of the PARTITIONED BY columns.
    keys: Vec<String>,
    options: CopyOptions,
}

/// A COPY that also knows its columns.
#[derive(Clone, Debug)]
pub struct CopyTarget {
    location: Location,
    access: Access,
    is_single_file: bool,
    schema: SchemaRef,
    keys: Vec<usize>,
    options: CopyOptions,
}

impl CopyRequest {
    /// Checks all that can be checked without the query. `options` are pairs of a key and a value.
    pub fn new(
        access: &Access,
        target: &str,
        keys: Vec<String>,
        stored_as: Option<&str>,
        options: &[(String, String)],
    ) -> Result<Self> {
        let location = Location::literal(target)?;
        access.check_write(&location)?;
        if target.contains('*') {
            return plan_err!("COPY writes to a file or a folder, and '{target}' is a glob");
        }
        stored_as.into_iter().chain(text_format(target)).try_for_each(check_format)?;
        let options = CopyOptions::parse(options)?;
        Ok(Self { location, access: access.clone(), keys, options })
    }

    pub fn for_query(self, schema: &SchemaRef) -> Result<CopyTarget> {
        let names: Vec<_> = schema.fields().iter().map(|f| f.name().as_str()).collect();
        let mut seen = HashSet::new();
        if let Some(name) = names.iter().find(|name| !seen.insert(**name)) {
            return plan_err!("COPY cannot write two columns named '{name}'; give one an alias");
        }
        let mut keys = Vec::new();
        for key in &self.keys {
            let index = schema.index_of(resolve_name("partition column", key, &names)?)?;
            let data_type = schema.field(index).data_type();
            if data_type.is_nested() || data_type.is_binary() {
                return plan_err!("cannot partition by '{key}': {data_type} makes no folder name");
            }
            if keys.contains(&index) {
                return plan_err!("PARTITIONED BY names '{key}' twice");
            }
            keys.push(index);
        }
        if names.len() == if self.options.keeps_keys { 0 } else { keys.len() } {
            return plan_err!("COPY needs at least one column that is not in PARTITIONED BY");
        }
        let location = self.location;
        let is_folder = location.written.ends_with('/')
            || (location.bucket.is_none() && location.root.is_dir());
        Ok(CopyTarget {
            is_single_file: !is_folder
                && keys.is_empty()
                && parquet_stem(&location.written).is_some(),
            location,
            access: self.access,
            schema: Arc::clone(schema),
            keys,
            options: self.options,
        })
    }
}

impl CopyTarget {
    /// Checks that the target may be written, and returns what its writers need to know.
    pub async fn begin(&self, state: &SessionState) -> Result<WriteSpec> {
        let spec = self.spec()?;
        let real = self.access.check_write(&self.location)?;
        self.existing(&spec.store(state.runtime_env())?, &real).replaced().await?;
        Ok(spec)
    }

    /// What writers would be told. It does not look at what the target holds.
    pub fn spec(&self) -> Result<WriteSpec> {
        let real = self.access.check_write(&self.location)?;
        let target = store_path(&real)?;
        let folder = match (self.is_single_file, real.parent()) {
            (true, Some(parent)) => parent,
            _ => &real,
        };
        Ok(WriteSpec {
            id: format!("{:016x}", rand::random::<u64>()),
            store_url: self.location.store_url()?.to_string(),
            folder: store_path(folder)?.into(),
            file_name: target.filename().filter(|_| self.is_single_file).map(Into::into),
            columns: self.schema.fields().iter().map(|f| f.name().clone()).collect(),
            keys: self.keys.clone(),
            keeps_keys: self.options.keeps_keys,
            options: self.options.files.clone(),
            is_new_folder: self.location.bucket.is_none() && !folder.exists(),
        })
    }

    fn existing<'a>(&'a self, store: &'a Arc<dyn ObjectStore>, real: &'a Path) -> Existing<'a> {
        Existing {
            store,
            location: &self.location,
            real,
            is_single_file: self.is_single_file,
            overwrite: self.options.overwrite,
        }
    }

    /// Makes `files` the table at the target, and returns their rows. With no rows it writes one
    /// file that has only the columns.
    ///
    /// Once begun it goes on even if this future is dropped. Call `sweep` afterwards, whatever the outcome.
    pub async fn commit(
        &self,
        state: &SessionState,
        spec: &WriteSpec,
        mut files: Vec<WrittenFile>,
    ) -> Result<u64> {
        if files.is_empty() {
            files.push(write::empty_file(spec, &state.task_ctx(), &self.schema).await?);
        }
        let rows = files.iter().map(|file| file.rows).sum();
        let target = self.clone();
        let spec = spec.clone();
        let store = spec.store(state.runtime_env())?;
        tokio::spawn(async move { target.swap(&store, &spec, &files).await })
            .await
            .map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))??;
        Ok(rows)
    }

    async fn swap(
        &self,
        store: &Arc<dyn ObjectStore>,
        spec: &WriteSpec,
        files: &[WrittenFile],
    ) -> Result<()> {
        let _one_at_a_time = COMMITTING.lock().await;
        let real = self.access.check_write(&self.location)?;
        if store_path(&real)? != spec.path(spec.file_name.as_deref().unwrap_or(""))? {
            return exec_err!("'{}' was moved during the COPY", self.location.written);
        }
        let old = self.existing(store, &real).replaced().await?;
        let moves = files.iter();
        let moves = moves.map(|file| Ok((spec.path(&file.hidden)?, spec.path(&file.name)?)));
        let moves = moves.collect::<Result<Vec<_>>>()?;
        if self.is_single_file {
            let [(hidden, name)] = moves.as_slice() else {
                return exec_err!("{} writers wrote one file", moves.len());
            };
            return Ok(store.rename(hidden, name).await?);
        }

        let marker = spec.path(COMMIT_MARKER)?;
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
        let mut deletions = store.delete_stream(stream::iter(paths.clone()).map(Ok).boxed());
        while let Some(deleted) = deletions.next().await {
            match deleted {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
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
