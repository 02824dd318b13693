//! The kernel's own engine, held to the server's rules of access.
//!
//! A log may name any path or URL for a data file, a deletion vector or a part of a checkpoint. Each must lie
//! in the table's store and be readable to the caller. The engine is never allowed to write.

use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{DataFusionError, Result, plan_datafusion_err};
use delta_kernel::schema::SchemaRef;
use delta_kernel::{
    Engine, EngineData, EvaluationHandler, FileDataReadResultIterator, FileMeta, FileSlice,
    JsonHandler, KernelError, KernelResult, KernelResultIteratorStatic, ParquetFooter,
    ParquetHandler, PredicateRef, StorageHandler,
};
use delta_kernel_default_engine::DefaultEngineBuilder;
use delta_kernel_default_engine::executor::tokio::TokioMultiThreadExecutor;
use object_store::path::Path as StorePath;
use url::Url;

use crate::access::{Access, read_refused};
use crate::file::Store;
use crate::location::{Location, follow_links, store_path};
use crate::outage::{Outage, outage_behind};

/// Its calls block, and must be made off the async threads.
#[derive(Clone)]
pub(super) struct Kernel {
    pub root: Url,
    inner: Arc<dyn Engine>,
    access: Access,
    table: Location,
}

impl Kernel {
    pub fn new(store: &Store, access: &Access, table: &Location) -> Result<Self> {
        let mut root: Url = AsRef::<Url>::as_ref(&store.url).clone();
        let folder = store_path(&access.check_read(table)?)?;
        if let Ok(mut names) = root.path_segments_mut() {
            names.clear().extend(folder.parts().map(|name| name.as_ref().to_owned())).push("");
        }
        let executor = TokioMultiThreadExecutor::new(tokio::runtime::Handle::current());
        let inner = Arc::new(
            DefaultEngineBuilder::new(Arc::clone(&store.objects))
                .with_task_executor(Arc::new(executor))
                .build(),
        );
        Ok(Self { root, inner, access: access.clone(), table: table.clone() })
    }

    /// Of a file that the log names.
    pub fn path_of(&self, in_log: &str) -> Result<StorePath> {
        self.in_store(
            &self.root.join(in_log).map_err(|_| self.wrong(&format!("'{in_log}' is no path")))?,
        )
    }

    fn in_store(&self, url: &Url) -> Result<StorePath> {
        let scheme = if url.scheme() == "s3a" { "s3" } else { url.scheme() };
        if scheme != self.root.scheme() || url.authority() != self.root.authority() {
            return Err(self.wrong(&format!(
                "its log names a file in another store, {scheme}://{}",
                url.host_str().unwrap_or("")
            )));
        }
        StorePath::from_url_path(url.path()).map_err(|error| self.wrong(&error.to_string()))
    }

    /// Where `path` leads, if that may be read.
    pub fn allowed(&self, path: &StorePath) -> Result<StorePath> {
        let named = PathBuf::from(format!("/{path}"));
        let real = if self.table.bucket.is_some() { named } else { follow_links(&named) };
        match self.access.may_read(&self.table, &real) {
            true => store_path(&real),
            false => Err(read_refused(&self.table.show(path))),
        }
    }

    fn check(&self, url: &Url) -> KernelResult<()> {
        let allowed = self.in_store(url).and_then(|path| self.allowed(&path));
        allowed.map(drop).map_err(|error| KernelError::generic(error.message()))
    }

    pub fn wrong(&self, cause: &str) -> DataFusionError {
        plan_datafusion_err!("cannot read the Delta Lake table '{}': {cause}", self.table.written)
    }

    pub fn failed(&self, error: KernelError) -> DataFusionError {
        if let KernelError::Backtraced { source, .. } = error {
            return self.failed(*source);
        }
        let outage = match &error {
            KernelError::ObjectStore(cause) => outage_behind(cause),
            other => outage_behind(other),
        };
        match outage {
            Some(message) => DataFusionError::External(Box::new(Outage(message.to_owned()))),
            None => self.wrong(&error.to_string()),
        }
    }
}

fn never<T>() -> KernelResult<T> {
    Err(KernelError::unsupported("writing to a Delta Lake table"))
}

impl Engine for Kernel {
    fn evaluation_handler(&self) -> Arc<dyn EvaluationHandler> {
        self.inner.evaluation_handler()
    }

    fn storage_handler(&self) -> Arc<dyn StorageHandler> {
        Arc::new(self.clone())
    }

    fn json_handler(&self) -> Arc<dyn JsonHandler> {
        Arc::new(self.clone())
    }

    fn parquet_handler(&self) -> Arc<dyn ParquetHandler> {
        Arc::new(self.clone())
    }
}

impl StorageHandler for Kernel {
    fn list_from(&self, path: &Url) -> KernelResult<KernelResultIteratorStatic<FileMeta>> {
        self.check(path)?;
        self.inner.storage_handler().list_from(path)
    }

    fn read_files(&self, files: Vec<FileSlice>) -> KernelResult<KernelResultIteratorStatic<Bytes>> {
        files.iter().try_for_each(|(url, _)| self.check(url))?;
        self.inner.storage_handler().read_files(files)
    }

    fn head(&self, path: &Url) -> KernelResult<FileMeta> {
        self.check(path)?;
        self.inner.storage_handler().head(path)
    }

    fn copy_atomic(&self, _: &Url, _: &Url) -> KernelResult<()> {
        never()
    }

    fn put(&self, _: &Url, _: Bytes, _: bool) -> KernelResult<()> {
        never()
    }

    fn delete(&self, _: &Url) -> KernelResult<()> {
        never()
    }
}

impl JsonHandler for Kernel {
    fn parse_json(
        &self,
        texts: Box<dyn EngineData>,
        schema: SchemaRef,
    ) -> KernelResult<Box<dyn EngineData>> {
        self.inner.json_handler().parse_json(texts, schema)
    }

    fn read_json_files(
        &self,
        files: &[FileMeta],
        schema: SchemaRef,
        filter: Option<PredicateRef>,
    ) -> KernelResult<FileDataReadResultIterator> {
        files.iter().try_for_each(|file| self.check(&file.location))?;
        self.inner.json_handler().read_json_files(files, schema, filter)
    }

    fn write_json_file(
        &self,
        _: &Url,
        _: delta_kernel::KernelResultIterator<'_, delta_kernel::FilteredEngineData>,
        _: bool,
    ) -> KernelResult<u64> {
        never()
    }
}

impl ParquetHandler for Kernel {
    fn read_parquet_files(
        &self,
        files: &[FileMeta],
        schema: SchemaRef,
        filter: Option<PredicateRef>,
    ) -> KernelResult<FileDataReadResultIterator> {
        files.iter().try_for_each(|file| self.check(&file.location))?;
        self.inner.parquet_handler().read_parquet_files(files, schema, filter)
    }

    fn read_parquet_footer(&self, file: &FileMeta) -> KernelResult<ParquetFooter> {
        self.check(&file.location)?;
        self.inner.parquet_handler().read_parquet_footer(file)
    }

    fn write_parquet_file(
        &self,
        _: Url,
        _: KernelResultIteratorStatic<Box<dyn EngineData>>,
    ) -> KernelResult<u64> {
        never()
    }
}
