//! Puts a file's path into every error of decoding it.
//!
//! The Parquet decoder reports a damaged page, or panics on it, without saying in which file. A
//! driver reads one file at a time, so the file to blame is the one that it opened last.

use std::any::Any;
use std::fmt::{self, Formatter};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use datafusion::arrow::error::ArrowError;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result, Statistics, exec_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::DefaultParquetFileReaderFactory;
use datafusion::datasource::physical_plan::{
    FileScanConfig, ParquetFileReaderFactory, ParquetSource,
};
use datafusion::datasource::source::{DataSource, DataSourceExec, OpenArgs};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExpr};
use datafusion::physical_plan::DisplayFormatType;
use datafusion::physical_plan::execution_plan::SchedulingType;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use flightx_exchange::internal::panic_text;
use futures::StreamExt;
use parking_lot::Mutex;

use super::lists::MatchLists;
use crate::Plan;

/// `plan`, but if it is a scan, with errors that name the file and with lists of any kind.
///
/// This is the last step before running a scan: the result can be neither serialised nor taken for
/// a `FileScanConfig`. It shares its metrics with `plan`.
pub fn naming_files(plan: &Plan) -> Plan {
    let source = plan.downcast_ref::<DataSourceExec>().map(DataSourceExec::data_source);
    match source.and_then(|source| source.downcast_ref::<FileScanConfig>()) {
        Some(config) => DataSourceExec::from_data_source(Blaming(config.clone())),
        None => Arc::clone(plan),
    }
}

#[derive(Debug)]
struct Blaming(FileScanConfig);

/// The reader factory of one driver.
#[derive(Debug)]
struct LastOpened {
    inner: Arc<dyn ParquetFileReaderFactory>,
    path: Mutex<String>,
}

impl ParquetFileReaderFactory for LastOpened {
    fn create_reader(
        &self,
        partition: usize,
        file: PartitionedFile,
        metadata_size_hint: Option<usize>,
        metrics: &ExecutionPlanMetricsSet,
    ) -> Result<Box<dyn AsyncFileReader + Send>> {
        *self.path.lock() = file.object_meta.location.to_string();
        let inner = &self.inner;
        inner.create_reader(partition, file, metadata_size_hint, metrics)
    }
}

/// A scan also evaluates expressions, and a division by zero is not the file's fault.
fn is_of_file(error: &DataFusionError) -> bool {
    match error.find_root() {
        DataFusionError::ParquetError(_) | DataFusionError::IoError(_) => true,
        DataFusionError::ArrowError(error, _) => matches!(
            **error,
            ArrowError::ParquetError(_) | ArrowError::ExternalError(_) | ArrowError::IoError(..)
        ),
        _ => false,
    }
}

impl DataSource for Blaming {
    fn open(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.open_with_args(OpenArgs::new(partition, context))
    }

    fn open_with_args(&self, args: OpenArgs) -> Result<SendableRecordBatchStream> {
        let Some(source) = self.0.file_source.downcast_ref::<ParquetSource>() else {
            return self.0.open_with_args(args);
        };
        let url = &self.0.object_store_url;
        let inner = match source.parquet_file_reader_factory() {
            Some(factory) => Arc::clone(factory),
            None => {
                let store = args.context.runtime_env().object_store(url)?;
                Arc::new(DefaultParquetFileReaderFactory::new(store))
            }
        };
        let path = Mutex::default();
        let last = Arc::new(LastOpened { inner, path });
        let mut config = self.0.clone();
        config.expr_adapter_factory = Some(Arc::new(MatchLists));
        let factory = Arc::clone(&last);
        config.file_source = Arc::new(source.clone().with_parquet_file_reader_factory(factory));
        let stream = config.open_with_args(args)?;

        let schema = stream.schema();
        let store = url.as_str().trim_start_matches("file://").to_owned();
        let batches = AssertUnwindSafe(stream).catch_unwind().map(move |batch| {
            let cause = match batch {
                Ok(Err(error)) if is_of_file(&error) => error.strip_backtrace(),
                Ok(batch) => return batch,
                Err(panic) => format!("the scan panicked: {}", panic_text(&*panic)),
            };
            // Arrow and DataFusion each add this prefix.
            let cause = cause.replace("Parquet error: Parquet error:", "Parquet error:");
            let path = last.path.lock();
            Err(exec_datafusion_err!("cannot read '{store}{path}': {cause}"))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, batches)))
    }

    fn create_sibling_state(&self, config: &ConfigOptions) -> Option<Arc<dyn Any + Send + Sync>> {
        self.0.create_sibling_state(config)
    }

    fn fmt_as(&self, format: DisplayFormatType, f: &mut Formatter) -> fmt::Result {
        DataSource::fmt_as(&self.0, format, f)
    }

    fn output_partitioning(&self) -> Partitioning {
        self.0.output_partitioning()
    }

    fn eq_properties(&self) -> EquivalenceProperties {
        self.0.eq_properties()
    }

    fn scheduling_type(&self) -> SchedulingType {
        self.0.scheduling_type()
    }

    fn partition_statistics(&self, partition: Option<usize>) -> Result<Arc<Statistics>> {
        self.0.partition_statistics(partition)
    }

    fn with_fetch(&self, _: Option<usize>) -> Option<Arc<dyn DataSource>> {
        None
    }

    fn fetch(&self) -> Option<usize> {
        self.0.fetch()
    }

    fn metrics(&self) -> ExecutionPlanMetricsSet {
        self.0.metrics()
    }

    fn try_swapping_with_projection(
        &self,
        _: &ProjectionExprs,
    ) -> Result<Option<Arc<dyn DataSource>>> {
        Ok(None)
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.0.apply_expressions(visit)
    }
}
