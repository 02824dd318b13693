//! Looks at a location, decides what kind of table it holds, and takes a snapshot of it.
//!
//! A look is repeated for every query. It reads the footers, or the first rows, only of files that are new.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::ObjectMeta;

use crate::access::Access;
use crate::delta;
use crate::file::{Copies, OpenFile, Store};
use crate::footer::{self, Footer};
use crate::kinds::text_format;
use crate::listing::{self, Entry, Listing};
use crate::location::{Location, store_path};
use crate::outage::outage_behind;
use crate::snapshot::Snapshot;
use crate::table_formats::{self, DELTA_LOG, TableFormat};
use crate::text::{self, Sample, TextOptions};

#[derive(Clone, Debug)]
pub enum ReadAs {
    /// Delta Lake if the folder has its log, CSV or JSON if all files are named so, and else Parquet.
    Found,
    Parquet,
    Delta {
        version: Option<u64>,
    },
    Text(Box<TextOptions>),
}

/// Where a table's files are, and how they may be read.
#[derive(Debug)]
pub(crate) struct Source {
    pub name: String,
    pub location: Location,
    pub access: Access,
    pub read_as: ReadAs,
    pub binary_as_string: bool,
}

/// The outcome of one look.
#[derive(Debug)]
pub(crate) struct Look {
    pub snapshot: Snapshot,
    pub origin: Origin,
    pub warnings: Vec<String>,
    /// The data files, or those of a Delta table's log.
    listed: Vec<Entry>,
}

/// What the snapshot was made from. A list has an item for each listed file.
#[derive(Debug)]
pub(crate) enum Origin {
    Parquet(Vec<Arc<Footer>>),
    Text(Vec<Arc<Sample>>),
    Delta(Arc<delta::Version>),
}

impl Source {
    pub async fn look(&self, state: &dyn Session, last: Option<Arc<Look>>) -> Result<Arc<Look>> {
        // Before a client is made for a bucket that may not be read.
        if self.location.bucket.is_some() {
            self.access.check_read(&self.location)?;
        }
        let store = Store::at(state.runtime_env(), &self.location.store_url()?)?;
        if let ReadAs::Delta { version } = self.read_as {
            return self.look_at_log(&store, version, last).await;
        }
        let may_be_delta = matches!(self.read_as, ReadAs::Found) && self.location.glob.is_empty();
        let mut listing =
            listing::list(&store.objects, &self.access, &self.location, may_be_delta).await?;
        if may_be_delta && listing.is_of_delta_table() {
            return self.look_at_log(&store, None, last).await;
        }
        if let Some(last) = last.as_ref().filter(|last| last.listed == listing.entries) {
            return Ok(Arc::clone(last));
        }
        let table = self.table_format(&store, &listing).await?;
        let at_once = state.config_options().execution.meta_fetch_concurrency.get();
        let entries = std::mem::take(&mut listing.entries);
        let look = self.look_at_files(&store, entries, last.as_deref(), at_once).await;
        let mut look = look.map_err(|error| match &table {
            Some((folder, format)) if outage_behind(&error).is_none() => {
                plan_datafusion_err!(
                    "{}, and its files cannot be read as they lie: {}",
                    without_log(folder, *format),
                    error.message()
                )
            }
            _ => error,
        })?;
        look.warnings.extend(table.map(|(folder, format)| {
            format!(
                "{}: deleted rows, and old versions of rows, may be among those of '{}'",
                without_log(&folder, format),
                self.location.written
            )
        }));
        look.warnings.iter().for_each(|warning| tracing::info!("{warning}"));
        Ok(Arc::new(look))
    }

    async fn look_at_log(
        &self,
        store: &Store,
        version: Option<u64>,
        last: Option<Arc<Look>>,
    ) -> Result<Arc<Look>> {
        let listed = delta::list_log(store, &self.access, &self.location).await?;
        if let Some(last) = last.filter(|last| last.listed == listed) {
            return Ok(last);
        }
        let (version, snapshot) = delta::open(store, &self.access, &self.location, version).await?;
        Ok(Arc::new(Look {
            snapshot,
            origin: Origin::Delta(version),
            warnings: Vec::new(),
            listed,
        }))
    }

    /// A table of another format that some of the listed files belong to, with its folder.
    async fn table_format(
        &self,
        store: &Store,
        listing: &Listing,
    ) -> Result<Option<(String, TableFormat)>> {
        let root = self.location.real_root();
        let mut below = listing.tables.iter();
        let below = below.find(|(folder, _)| {
            listing.entries.iter().any(|entry| entry.relative.starts_with(folder))
        });
        let found = match below {
            Some((folder, format)) => Some((root.join(folder), *format)),
            // Whoever reads a log's own files knows what they are.
            None if root.iter().any(|name| name == DELTA_LOG) => None,
            None => table_formats::around(store, &root).await?,
        };
        found.map(|(folder, format)| Ok((store.show(&store_path(&folder)?), format))).transpose()
    }

    async fn look_at_files(
        &self,
        store: &Store,
        listed: Vec<Entry>,
        last: Option<&Look>,
        at_once: usize,
    ) -> Result<Look> {
        let written = &self.location.written;
        if listed.is_empty() {
            return match self.location.glob.is_empty() {
                true => plan_err!("no Parquet files found in '{written}', and no others"),
                false => plan_err!("no files match '{written}'"),
            };
        }
        let (footers, origin, warnings) = match self.text_options(store, &listed).await? {
            Some(options) => {
                let known = last.and_then(|last| match &last.origin {
                    Origin::Text(samples) => Some(last.listed.iter().zip(samples)),
                    _ => None,
                });
                let read = |file: ObjectMeta| {
                    let (store, options) = (store.clone(), Arc::clone(&options));
                    async move { text::sample(&store, &file, &options).await }.boxed()
                };
                let samples = of_each(&listed, known, &read, at_once).await?;
                let (footers, warnings) = text::footers(written, &samples, &options)?;
                (footers, Origin::Text(samples), warnings)
            }
            None => {
                let known = last.and_then(|last| match &last.origin {
                    Origin::Parquet(footers) => Some(last.listed.iter().zip(footers)),
                    _ => None,
                });
                let read = |file: ObjectMeta| {
                    let (store, as_string) = (store.clone(), self.binary_as_string);
                    async move { footer::read(&store, &file, as_string).await }.boxed()
                };
                let footers = of_each(&listed, known, &read, at_once).await?;
                (footers.clone(), Origin::Parquet(footers), Vec::new())
            }
        };
        let snapshot =
            Snapshot::new(&self.location, listed.iter().cloned().zip(footers).collect())?;
        Ok(Look { snapshot, origin, warnings, listed })
    }

    /// `None` if the files are to be read as Parquet.
    async fn text_options(
        &self,
        store: &Store,
        listed: &[Entry],
    ) -> Result<Option<Arc<TextOptions>>> {
        match &self.read_as {
            ReadAs::Text(options) => return Ok(Some(Arc::new((**options).clone()))),
            ReadAs::Parquet | ReadAs::Delta { .. } => return Ok(None),
            ReadAs::Found => {}
        }
        // The name as it was given, and not that to which a link leads.
        let root = self.location.root.to_string_lossy();
        let format_of = |entry: &Entry| {
            text_format(if entry.relative.is_empty() { &root } else { &entry.relative })
        };
        let first = &listed[0];
        let Some(format) =
            format_of(first).filter(|it| listed.iter().all(|entry| format_of(entry) == Some(*it)))
        else {
            return Ok(None);
        };
        let is_parquet = first.meta.size >= 4
            && OpenFile::open(store, &first.meta, Copies::Refused).await?.read_one(0..4).await?
                == b"PAR1"[..];
        Ok((!is_parquet).then(|| Arc::new(TextOptions::new(format))))
    }
}

fn without_log(folder: &str, format: TableFormat) -> String {
    match format {
        TableFormat::Delta => format!(
            "'{folder}' is {format}, whose log is read only if just that folder is named, or with read_delta"
        ),
        TableFormat::Hudi | TableFormat::Iceberg => {
            format!("'{folder}' is {format}, whose log flightx does not read")
        }
    }
}

/// What `read` gives for each file, unless that is `known` for the same version of it.
async fn of_each<'a, T: Send + Sync + 'static>(
    files: &[Entry],
    known: Option<impl Iterator<Item = (&'a Entry, &'a Arc<T>)>>,
    read: &(dyn Fn(ObjectMeta) -> BoxFuture<'static, Result<T>> + Sync),
    at_once: usize,
) -> Result<Vec<Arc<T>>> {
    let known: HashMap<_, _> = known
        .into_iter()
        .flatten()
        .map(|(entry, item)| (&entry.meta.location, (entry, item)))
        .collect();
    let mut reads = Vec::with_capacity(files.len());
    for file in files {
        reads.push(
            match known.get(&file.meta.location).filter(|(entry, _)| entry.meta == file.meta) {
                Some((_, item)) => std::future::ready(Ok(Arc::clone(item))).boxed(),
                None => {
                    let reading = read(file.meta.clone());
                    let joined = async { SpawnedTask::spawn(reading).join().await };
                    joined
                        .map(|joined| {
                            Ok(Arc::new(joined.map_err(|error| {
                                DataFusionError::ExecutionJoin(Box::new(error))
                            })??))
                        })
                        .boxed()
                }
            },
        );
    }
    futures::stream::iter(reads).buffered(at_once).boxed().try_collect().await
}
