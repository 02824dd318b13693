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
    FileScanConfig, FileSource, ParquetFileReaderFactory, ParquetSource,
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
use crate::file::{Copies, OpenFile, Store, changed};
use crate::floats::Doubts;
use crate::footer::{self, FOOTER_HINT_BYTES, FooterFacts};
use crate::footer_cache::{CachedFooter, FooterCache};
use crate::intervals;

/// Gives a scan what no serialised plan carries: this reader, and the conforming of columns.
pub fn ready_to_read(
    mut scan: FileScanConfig,
    context: &TaskContext,
    query_began: SystemTime,
) -> Result<FileScanConfig> {
    let source = scan.file_source.downcast_ref::<ParquetSource>();
    let source = source.ok_or_else(|| internal_datafusion_err!("a scan is not of Parquet"))?;
    let store = Store::at(&context.runtime_env(), &scan.object_store_url)?;
    let config = context.session_config();
    let is_only_filter = config.options().execution.parquet.pushdown_filters;
    let doubts = match source.filter() {
        Some(filter) => Doubts::of_filter(&filter, scan.file_schema(), is_only_filter),
        None => Doubts::default(),
    };
    let mut readers = Readers::new(store, config, Copies::OlderThan(query_began), doubts);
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
    doubts: Arc<Doubts>,
    may_prune_pages: bool,
}

impl Readers {
    pub fn new(store: Store, config: &SessionConfig, copies: Copies, doubts: Doubts) -> Self {
        let cache = config.get_extension().unwrap_or_default();
        Self { store, cache, copies, doubts: Arc::new(doubts), may_prune_pages: false }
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
        let facts = file.extensions.get::<FooterFacts>();
        let facts = facts.ok_or_else(|| internal_datafusion_err!("a split has no version"))?;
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
    footer_checksum: u64,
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
        let doubts = Arc::clone(&self.scan.doubts);
        let mut footer = match self.scan.cache.get(&file, &doubts) {
            Some(footer) => footer,
            None => {
                let (metadata, checksum) = footer::fetch(&file, self.footer_hint_bytes).await?;
                let metadata = Arc::new(doubts.apply(intervals::as_bytes(metadata)?)?);
                let footer = CachedFooter { metadata, checksum, has_tried_page_index: false };
                self.scan.cache.put(&file, &doubts, footer.clone());
                footer
            }
        };
        if footer.checksum != self.footer_checksum {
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
            self.scan.cache.put(&file, &doubts, footer.clone());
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
