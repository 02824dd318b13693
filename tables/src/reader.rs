//! How DataFusion's Parquet scan gets a split's bytes and its footer.
//!
//! DataFusion asks a factory for one reader per split. This one opens the file once, takes the
//! footer from the node's cache if it can, and refuses a file whose footer is not the one that the
//! query was planned with. `file` guards every read after that.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileScanConfig, FileSource, JsonSource, ParquetFileReaderFactory, ParquetSource,
};
use datafusion::execution::TaskContext;
use datafusion::parquet::arrow::arrow_reader::ArrowReaderOptions;
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::errors::{ParquetError, Result as ParquetResult};
use datafusion::parquet::file::metadata::{
    PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader,
};
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::prelude::SessionConfig;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use object_store::ObjectMeta;

use crate::conform::ConformToTable;
use crate::facts::FileFacts;
use crate::file::{Copies, OpenFile, Store, changed};
use crate::floats::Doubts;
use crate::footer::{self, FOOTER_HINT_BYTES};
use crate::footer_cache::{CachedFooter, Edits, FooterCache};
use crate::intervals;
use crate::renames::Renames;
use crate::text::TextSource;

/// The scan in a form that datafusion-proto can encode. A text scan is all in its columns and its splits,
/// so DataFusion's scan of JSON stands in for it, until [`ready_to_read`].
pub fn ready_to_send(scan: FileScanConfig) -> Result<FileScanConfig> {
    if !scan.file_source.is::<TextSource>() {
        return Ok(scan);
    }
    let stand_in = JsonSource::new(scan.file_source.table_schema().clone());
    with_source(scan, &stand_in)
}

fn with_source(mut scan: FileScanConfig, source: &dyn FileSource) -> Result<FileScanConfig> {
    let projected =
        scan.file_source.projection().map(|columns| source.try_pushdown_projection(columns));
    let projected = projected.transpose()?.flatten();
    scan.file_source =
        projected.ok_or_else(|| internal_datafusion_err!("a scan has no projection"))?;
    Ok(scan)
}

/// Gives a scan what no serialised plan carries: its reader, and the conforming of columns.
pub fn ready_to_read(
    mut scan: FileScanConfig,
    context: &TaskContext,
    query_began: SystemTime,
) -> Result<FileScanConfig> {
    let copies = Copies::OlderThan(query_began);
    let Some(source) = scan.file_source.downcast_ref::<ParquetSource>() else {
        let source = TextSource::new(scan.file_source.table_schema().clone(), copies);
        return with_source(scan, &source);
    };
    let store = Store::at(&context.runtime_env(), &scan.object_store_url)?;
    let config = context.session_config();
    let is_only_filter = config.options().execution.parquet.pushdown_filters;
    let doubts = match source.filter() {
        Some(filter) => Doubts::of_filter(&filter, scan.file_schema(), is_only_filter),
        None => Doubts::default(),
    };
    let renames = Renames::taken_from(source.table_parquet_options())?;
    let mut readers = Readers::new(store, config, copies, doubts, renames);
    readers.may_prune_pages =
        source.filter().is_some() && source.table_parquet_options().global.enable_page_index;
    scan.file_source = Arc::new(source.clone().with_parquet_file_reader_factory(Arc::new(readers)));
    scan.expr_adapter_factory = Some(Arc::new(ConformToTable));
    Ok(scan)
}

/// Makes the readers of one scan.
#[derive(Clone, Debug)]
pub(crate) struct Readers {
    store: Store,
    cache: Arc<FooterCache>,
    copies: Copies,
    edits: Arc<Edits>,
    may_prune_pages: bool,
}

impl Readers {
    pub fn new(
        store: Store,
        config: &SessionConfig,
        copies: Copies,
        doubts: Doubts,
        renames: Option<Renames>,
    ) -> Self {
        let cache = config.get_extension().unwrap_or_default();
        Self {
            store,
            cache,
            copies,
            edits: Arc::new(Edits { renames, doubts }),
            may_prune_pages: false,
        }
    }
}

impl ParquetFileReaderFactory for Readers {
    fn create_reader(
        &self,
        _partition: usize,
        file: PartitionedFile,
        footer_hint_bytes: Option<usize>,
        _: &ExecutionPlanMetricsSet,
    ) -> Result<Box<dyn AsyncFileReader + Send>> {
        let facts = FileFacts::of(&file)?;
        Ok(Box::new(SplitReader {
            scan: self.clone(),
            footer_checksum: facts.checksum,
            footer_hint_bytes: footer_hint_bytes.unwrap_or(FOOTER_HINT_BYTES),
            // DataFusion would decode the whole file's index again for each of its splits.
            keeps_page_index: self.may_prune_pages && file.range.is_some(),
            listed: file.object_meta,
            file: None,
        }))
    }
}

struct SplitReader {
    scan: Readers,
    listed: ObjectMeta,
    footer_checksum: Option<u64>,
    footer_hint_bytes: usize,
    keeps_page_index: bool,
    /// Opened when first needed: a split that its statistics rule out is never opened.
    file: Option<Arc<OpenFile>>,
}

impl SplitReader {
    async fn file(&mut self) -> Result<Arc<OpenFile>> {
        if let Some(file) = &self.file {
            return Ok(Arc::clone(file));
        }
        let file = OpenFile::open(&self.scan.store, &self.listed, self.scan.copies).await?;
        Ok(Arc::clone(self.file.insert(Arc::new(file))))
    }

    async fn footer(&mut self) -> Result<Arc<ParquetMetaData>> {
        let file = self.file().await?;
        let edits = Arc::clone(&self.scan.edits);
        let mut footer = match self.scan.cache.get(&file, &edits) {
            Some(footer) => footer,
            None => {
                let (metadata, checksum) = footer::fetch(&file, self.footer_hint_bytes).await?;
                let mut metadata = intervals::as_bytes(metadata)?;
                if let Some(renames) = &edits.renames {
                    metadata = renames.apply(metadata)?;
                }
                let metadata = Arc::new(edits.doubts.apply(metadata)?);
                let footer = CachedFooter { metadata, checksum, has_tried_page_index: false };
                self.scan.cache.put(&file, &edits, footer.clone());
                footer
            }
        };
        if self.footer_checksum.is_some_and(|planned| planned != footer.checksum) {
            return Err(changed(file.name()));
        }
        if self.keeps_page_index && !footer.has_tried_page_index {
            let bare = ParquetMetaData::clone(&footer.metadata);
            let reader = ParquetMetaDataReader::new_with_metadata(bare);
            let mut reader = reader.with_page_index_policy(PageIndexPolicy::Optional);
            // A damaged index must fail only a scan that turns out to need it.
            if reader.load_page_index(&mut *self).await.is_ok() {
                footer.metadata = Arc::new(reader.finish()?);
            }
            footer.has_tried_page_index = true;
            self.scan.cache.put(&file, &edits, footer.clone());
        }
        Ok(footer.metadata)
    }
}

fn passed_on(error: DataFusionError) -> ParquetError {
    ParquetError::External(Box::new(error))
}

impl AsyncFileReader for SplitReader {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, ParquetResult<Bytes>> {
        async move { self.file().await?.read_one(range).await }.map_err(passed_on).boxed()
    }

    fn get_byte_ranges(
        &mut self,
        ranges: Vec<Range<u64>>,
    ) -> BoxFuture<'_, ParquetResult<Vec<Bytes>>> {
        async move { self.file().await?.read(ranges).await }.map_err(passed_on).boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, ParquetResult<Arc<ParquetMetaData>>> {
        self.footer().map_err(passed_on).boxed()
    }
}
