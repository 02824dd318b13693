//! The coordinator's half of COPY: checking the target, and committing what the writers wrote.
//!
//! Writers make hidden files that no reader takes for Parquet. The commit renames them, removes the
//! files that they replace, and keeps a marker in the folder meanwhile. So a COPY that fails leaves
//! the old table, and one that dies while committing leaves a table that refuses to be read.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, Result, exec_err, plan_err};
use datafusion::execution::SessionState;
use datafusion::sql::parser::CopyToStatement;
use datafusion::sql::sqlparser::ast::Value;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path as StorePath;
use object_store::{ObjectStore, ObjectStoreExt, PutPayload};

use super::access::Access;
use super::kinds::{is_companion, is_hidden, is_marker, parquet_stem, text_format};
use super::listing::{COMMIT_MARKER, COMMITS, blocking, is_folder_object, unreadable};
use super::location::{Location, store_path};
use super::names::resolve_name;
use super::write::{self, WriteSpec, WrittenFile};

/// Requests to the store that a commit has under way at once.
const CONCURRENCY: usize = 16;

/// Lets one commit at a time look at its target and change it.
static COMMITTING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// An option's key without its `format.`, and its value.
pub(super) fn option((key, value): &(String, Value)) -> (String, String) {
    let key = key.to_ascii_lowercase();
    let key = key.strip_prefix("format.").unwrap_or(&key).to_owned();
    let text = value.clone().into_string();
    (key, text.unwrap_or_else(|| value.to_string()))
}

pub(super) fn flag(key: &str, value: &str) -> Result<bool> {
    let parsed = value.to_ascii_lowercase().parse();
    parsed.or_else(|_| plan_err!("the option {key} takes true or false, not '{value}'"))
}

/// The parser hands over the names in PARTITIONED BY with their quotes.
pub(super) fn unquote(name: &str) -> String {
    let inside = |quote: &str| {
        let inside = name.strip_prefix(quote)?.strip_suffix(quote)?;
        Some(inside.replace(&quote.repeat(2), quote))
    };
    let unquoted = inside("\"").or_else(|| inside("`"));
    unquoted.unwrap_or_else(|| name.to_owned())
}

/// A COPY whose target and options are in order, before its query is planned.
pub(super) struct Request {
    location: Location,
    access: Access,
    overwrite: bool,
    keys: Vec<String>,
    keeps_keys: bool,
    options: Vec<(String, String)>,
}

#[derive(Clone, Debug)]
pub(crate) struct CopyTarget {
    location: Location,
    access: Access,
    overwrite: bool,
    is_single_file: bool,
    schema: SchemaRef,
    keys: Vec<usize>,
    keeps_keys: bool,
    options: Vec<(String, String)>,
}

impl Request {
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
        if names.len() == if self.keeps_keys { 0 } else { keys.len() } {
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
            overwrite: self.overwrite,
            schema: Arc::clone(schema),
            keys,
            keeps_keys: self.keeps_keys,
            options: self.options,
        })
    }
}

impl CopyTarget {
    pub(super) fn check(access: &Access, copy: &CopyToStatement) -> Result<Request> {
        let location = Location::literal(&copy.target)?;
        access.check_write(&location)?;
        if copy.target.contains('*') {
            return plan_err!("COPY writes to a file or a folder, and '{}' is a glob", copy.target);
        }
        let mut request = Request {
            location,
            access: access.clone(),
            overwrite: false,
            keys: copy.partitioned_by.iter().map(|k| unquote(k)).collect(),
            keeps_keys: false,
            options: Vec::new(),
        };
        let mut formats: Vec<_> = copy.stored_as.iter().cloned().collect();
        formats.extend(text_format(&copy.target).map(Into::into));
        for (key, value) in copy.options.iter().map(option) {
            match key.trim_start_matches("execution.") {
                "overwrite" => request.overwrite = flag(&key, &value)?,
                "keep_partition_by_columns" => request.keeps_keys = flag(&key, &value)?,
                "format" => formats.push(value),
                _ => request.options.push((key, value)),
            }
        }
        if let Some(other) = formats.iter().find(|f| !f.eq_ignore_ascii_case("parquet")) {
            return plan_err!("flightx writes Parquet only, not {other}");
        }
        super::properties::build(&Default::default(), &request.options)?;
        Ok(request)
    }

    /// Whether the target is one file, which takes exactly one writer.
    pub(crate) fn is_single_file(&self) -> bool {
        self.is_single_file
    }

    /// Checks that the target may be written, and returns what its writers need to know.
    pub(crate) async fn begin(&self, state: &SessionState) -> Result<WriteSpec> {
        let real = self.access.check_write(&self.location)?;
        let target = store_path(&real)?;
        let folder = match (self.is_single_file, real.parent()) {
            (true, Some(parent)) => parent,
            _ => &real,
        };
        let spec = WriteSpec {
            id: format!("{:016x}", rand::random::<u64>()),
            store_url: self.location.store_url()?.to_string(),
            folder: store_path(folder)?.into(),
            file_name: target.filename().filter(|_| self.is_single_file).map(Into::into),
            columns: self.schema.fields().iter().map(|f| f.name().clone()).collect(),
            keys: self.keys.clone(),
            keeps_keys: self.keeps_keys,
            options: self.options.clone(),
            is_new_folder: self.location.bucket.is_none() && !folder.exists(),
        };
        self.replaced(&spec.store(state.runtime_env())?, &real).await?;
        Ok(spec)
    }

    /// Makes `files` the table at the target, and returns their rows. With no rows it writes one
    /// file that has only the columns.
    ///
    /// Once begun it goes on even if this future is dropped. After an error, call `abort`.
    pub(crate) async fn commit(
        &self,
        state: &SessionState,
        spec: &WriteSpec,
        mut files: Vec<WrittenFile>,
    ) -> Result<u64> {
        if files.is_empty() {
            files.push(write::empty_file(spec, &state.task_ctx(), &self.schema).await?);
        }
        let rows = files.iter().map(|file| file.rows).sum();
        let (target, spec) = (self.clone(), spec.clone());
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
        let old = self.replaced(store, &real).await?;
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

    /// Removes the hidden files that writers of `spec` left.
    pub(crate) async fn abort(&self, state: &SessionState, spec: &WriteSpec) {
        let prefix = spec.hidden_prefix();
        let clean = async {
            if self.location.bucket.is_some() {
                let store = spec.store(state.runtime_env())?;
                let found = store.list_with_delimiter(Some(&spec.path("")?)).await?;
                let paths = found.objects.into_iter().map(|meta| meta.location);
                let ours = paths.filter(|p| p.filename().is_some_and(|n| n.starts_with(&prefix)));
                return self.remove(&store, Path::new(""), ours.collect()).await;
            }
            let (folder, is_new) = (PathBuf::from(format!("/{}", spec.folder)), spec.is_new_folder);
            blocking(move || {
                for child in fs::read_dir(&folder).into_iter().flatten().flatten() {
                    if child.file_name().to_string_lossy().starts_with(&prefix) {
                        let _ = fs::remove_file(child.path());
                    }
                }
                if is_new {
                    let _ = fs::remove_dir(&folder);
                }
                Ok(())
            })
            .await
        };
        if let Err(error) = clean.await {
            let target = &self.location.written;
            tracing::warn!("hidden files of a failed COPY may remain in '{target}': {error}");
        }
    }

    /// The files at the target that this COPY replaces, or the reason why it may not.
    async fn replaced(&self, store: &Arc<dyn ObjectStore>, real: &Path) -> Result<Vec<StorePath>> {
        let (written, root) = (&self.location.written, store_path(real)?);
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
        for (path, size) in self.contents(store, real).await? {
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
    async fn contents(
        &self,
        store: &Arc<dyn ObjectStore>,
        real: &Path,
    ) -> Result<Vec<(StorePath, u64)>> {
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
    let (mut files, mut folders) = (Vec::new(), vec![root]);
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
