//! DataFusion's scan of files, for CSV and JSON: it opens a split, and yields its rows in batches.
//!
//! The plan knows only the table's columns. Everything else comes with the split, as its layout.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileOpenFuture, FileOpener, FileScanConfig, FileSource,
};
use datafusion::datasource::projection::{ProjectionOpener, SplitProjection};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_plan::apply_expression_roots;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use encoding_rs::Encoding;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::ObjectStore;

use super::convert::Converter;
use super::csv_rows::CsvRows;
use super::cuts::row_start;
use super::decode::{Ends, Text, reads};
use super::fault::{Fault, Outcome};
use super::json_rows::JsonRows;
use super::layout::{Layout, Rules};
use crate::facts::{FileFacts, Reading};
use crate::file::{Copies, OpenFile, Store, changed};
use crate::kinds::TextFormat;

/// A batch ends after this much text, however few its rows.
const BATCH_BYTES: usize = 2 << 20;

#[derive(Clone)]
pub(crate) struct TextSource {
    table: TableSchema,
    projection: SplitProjection,
    copies: Copies,
    batch_rows: usize,
    metrics: ExecutionPlanMetricsSet,
}

impl TextSource {
    pub fn new(table: TableSchema, copies: Copies) -> Self {
        let projection = SplitProjection::unprojected(&table);
        Self { table, projection, copies, batch_rows: 1, metrics: ExecutionPlanMetricsSet::new() }
    }
}

impl FileSource for TextSource {
    fn create_file_opener(
        &self,
        objects: Arc<dyn ObjectStore>,
        scan: &FileScanConfig,
        _: usize,
    ) -> Result<Arc<dyn FileOpener>> {
        let store = Store { url: scan.object_store_url.clone(), objects };
        let opener = Arc::new(Opener { source: self.clone(), store });
        ProjectionOpener::try_new(self.projection.clone(), opener, self.table.file_schema())
    }

    fn table_schema(&self) -> &TableSchema {
        &self.table
    }

    fn with_batch_size(&self, batch_rows: usize) -> Arc<dyn FileSource> {
        Arc::new(Self { batch_rows, ..self.clone() })
    }

    fn projection(&self) -> Option<&ProjectionExprs> {
        Some(&self.projection.source)
    }

    fn try_pushdown_projection(
        &self,
        above: &ProjectionExprs,
    ) -> Result<Option<Arc<dyn FileSource>>> {
        let projection = SplitProjection::new(
            self.table.file_schema(),
            &self.projection.source.try_merge(above)?,
        );
        Ok(Some(Arc::new(Self { projection, ..self.clone() })))
    }

    fn metrics(&self) -> &ExecutionPlanMetricsSet {
        &self.metrics
    }

    fn file_type(&self) -> &str {
        "text"
    }

    /// Only a split's facts say whether its file may be cut.
    fn supports_repartitioning(&self) -> bool {
        false
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(self.projection.source.iter(), visit)
    }
}

#[derive(Clone)]
struct Opener {
    source: TextSource,
    store: Store,
}

impl FileOpener for Opener {
    fn open(&self, split: PartitionedFile) -> Result<FileOpenFuture> {
        Ok(self.clone().batches(split).boxed())
    }
}

impl Opener {
    async fn batches(
        self,
        split: PartitionedFile,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let facts = FileFacts::of(&split)?;
        let Reading::Text(layout) = &facts.reading else { return Ok(stream::empty().boxed()) };
        let layout: Layout =
            serde_json::from_str(layout).map_err(|it| internal_datafusion_err!("{it}"))?;
        let file =
            Arc::new(OpenFile::open(&self.store, &split.object_meta, self.source.copies).await?);
        let ends = Ends::of(&file).await?;
        if facts.checksum != Some(ends.checksum) {
            return Err(changed(file.name()));
        }
        let syntax = layout.dialect.as_ref().map(|dialect| dialect.syntax);
        let (start, end) = split.range();
        let range = row_start(&file, start, syntax).await?..row_start(&file, end, syntax).await?;

        let columns = self.source.table.file_schema();
        let wanted = self.source.projection.file_indices;
        let schema = Arc::new(columns.project(&wanted)?);
        let encoding =
            Encoding::for_label(layout.encoding.as_bytes()).unwrap_or(encoding_rs::UTF_8);
        let reader = SplitReader {
            text: Some(Text::new(&file, range.clone(), ends.compression(), encoding)?),
            rows: match layout.dialect {
                Some(dialect) => Rows::Csv(Box::new(CsvRows::new(dialect, &schema, start == 0))),
                None => Rows::Json(JsonRows::new(columns, wanted, layout.ignores_new_keys)),
            },
            rules: layout.rules,
            batch_rows: self.source.batch_rows,
            file,
            range,
            schema,
        };
        let batches =
            stream::try_unfold(reader, async |mut reader| match reader.next_batch().await {
                Ok(batch) => Ok(batch.map(|batch| (batch, reader))),
                Err(fault) => Err(reader.explain(fault).await),
            });
        Ok(batches.boxed())
    }
}

enum Rows {
    Csv(Box<CsvRows>),
    Json(JsonRows),
}

impl Rows {
    /// `None` is the end.
    fn feed(&mut self, text: Option<&[u8]>) -> Outcome {
        match (self, text) {
            (Self::Csv(rows), Some(text)) => rows.feed(text),
            (Self::Csv(rows), None) => rows.finish(),
            (Self::Json(rows), Some(text)) => rows.objects.feed(text),
            (Self::Json(rows), None) => rows.objects.finish(),
        }
    }

    fn count(&self) -> usize {
        match self {
            Self::Csv(rows) => rows.count(),
            Self::Json(rows) => rows.objects.count(),
        }
    }

    fn line(&self) -> u64 {
        match self {
            Self::Csv(rows) => rows.line(),
            Self::Json(rows) => rows.objects.line(),
        }
    }
}

struct SplitReader {
    file: Arc<OpenFile>,
    range: Range<u64>,
    /// `None` after its end.
    text: Option<Text>,
    rows: Rows,
    rules: Rules,
    schema: SchemaRef,
    batch_rows: usize,
}

impl SplitReader {
    async fn next_batch(&mut self) -> Outcome<Option<RecordBatch>> {
        let mut bytes = 0;
        while self.rows.count() < self.batch_rows
            && (bytes < BATCH_BYTES || self.rows.count() == 0)
            && let Some(text) = &mut self.text
        {
            tokio::task::coop::consume_budget().await;
            let piece = text.next().await?;
            self.rows.feed(piece)?;
            match piece {
                Some(piece) => bytes += piece.len(),
                None => self.text = None,
            }
        }
        if self.rows.count() == 0 {
            return Ok(None);
        }
        let (format, (texts, lines)) = match &mut self.rows {
            Rows::Csv(rows) => (TextFormat::Csv, rows.take()),
            Rows::Json(rows) => (TextFormat::Json, rows.take()?),
        };
        let columns = self.schema.fields().iter().zip(&texts);
        let columns = columns.map(|(column, text)| {
            Converter { rules: &self.rules, format, column }.convert(text, &lines)
        });
        let options = RecordBatchOptions::new().with_row_count(Some(lines.len()));
        Ok(Some(RecordBatch::try_new_with_options(
            Arc::clone(&self.schema),
            columns.collect::<Outcome<_>>()?,
            &options,
        )?))
    }

    /// Only now are the lines before the split counted.
    async fn explain(self, mut fault: Fault) -> DataFusionError {
        if let Fault::Unclosed { line, what } = fault
            && self.range.end < self.file.size()
        {
            let what = format!(
                "{what} that begins here is not closed where the file was cut into parts; if it is closed \
                 later, say parallel => false"
            );
            fault = Fault::At { line, what };
        }
        if let (Fault::At { line: 1, what }, 1..) = (&mut fault, self.range.start) {
            what.push_str("; the file was cut into parts here, so if a row goes on over lines, say parallel => false");
        }
        let before = if matches!(fault, Fault::Other(_)) { 0 } else { self.range.start };
        let count = async |lines, bytes: bytes::Bytes| {
            Ok(lines + bytes.iter().filter(|it| **it == b'\n').count() as u64)
        };
        match reads(&self.file, 0..before).try_fold(0, count).await {
            Ok(lines) => fault.in_file(self.file.name(), lines, self.rows.line()),
            Err(error) => error,
        }
    }
}
