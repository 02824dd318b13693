//! A location as a DataFusion table that follows its files.
//!
//! Each query lists the location again and reads only the footers that are new. A query, a view or
//! a prepared statement holds the table with its columns pinned, so a change of the files can make
//! it fail but never shift its columns.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{
    DFSchema, Result, TableReference, plan_datafusion_err, plan_err, project_schema,
};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileGroup, FileScanConfigBuilder, FileSource, ParquetSource,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::table_schema::{TableSchema, TableSchemaBuilder};
use datafusion::execution::SessionState;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{CastExpr, Column, case, is_not_null};
use datafusion::physical_expr::projection::{ProjectionExpr, ProjectionExprs};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use parking_lot::Mutex;

use crate::access::Access;
use crate::annotations::Leaves;
use crate::conform::conformed;
use crate::file::{Copies, Store};
use crate::floats::Doubts;
use crate::footer::INT96_UNIT;
use crate::location::Location;
use crate::reader::Readers;
use crate::renames::Renames;
use crate::snapshot::{DataFile, Snapshot};
use crate::source::{Look, Origin, ReadAs, Source};
use crate::text::TextSource;
use crate::unite::unite;
use crate::{names, statistics};

/// What is known of the paths that were last queried in quotes, which have no table to keep it.
static RECENT: Mutex<VecDeque<(String, Arc<Look>)>> = Mutex::new(VecDeque::new());
const MAX_RECENT: usize = 8;

#[derive(Debug)]
pub struct FileTable {
    source: Arc<Source>,
    /// Shared by the table in the catalog and all that were pinned from it.
    latest: Arc<Mutex<Arc<Look>>>,
    pin: Option<Pin>,
    /// Whether a statement may create another table of its name, which then takes its place.
    pub gives_way: bool,
}

#[derive(Debug)]
struct Pin {
    look: Arc<Look>,
    /// The start of the query that took the look. Only that query may scan it unchecked.
    query: Option<i64>,
}

fn query_start(state: &dyn Session) -> Option<i64> {
    let start = state.execution_props().query_execution_start_time;
    start.and_then(|start| start.timestamp_nanos_opt())
}

impl FileTable {
    /// As of the last look at its files.
    pub fn rows(&self) -> usize {
        statistics::rows(&self.latest.lock().snapshot.statistics)
    }

    /// What whoever reads it should know.
    pub fn warnings(&self) -> Vec<String> {
        self.latest.lock().warnings.clone()
    }

    pub(crate) fn annotations(&self, column: &str) -> Option<Leaves> {
        let Origin::Parquet(footers) = &self.latest.lock().origin else { return None };
        let mut of_each = footers
            .iter()
            .filter(|footer| footer.fields.find(column).is_some())
            .map(|footer| footer.annotations.get(column));
        let first = of_each.next()??;
        of_each.all(|other| other == Some(first)).then(|| first.clone())
    }

    /// Opens a file, a folder, a glob or an `s3://` URL as a table, and reads every footer.
    pub async fn open(
        state: &SessionState,
        access: &Access,
        name: &str,
        location: &str,
        read_as: ReadAs,
        binary_as_string: bool,
    ) -> Result<Self> {
        let location = Location::parse(location)?;
        let source = Source {
            name: name.to_owned(),
            location,
            access: access.clone(),
            read_as,
            binary_as_string,
        };
        let latest = Arc::new(Mutex::new(source.look(state, None).await?));
        Ok(Self { source: Arc::new(source), latest, pin: None, gives_way: false })
    }

    /// A quoted path as a table, pinned for one statement.
    pub async fn of_path(
        state: &SessionState,
        access: &Access,
        path: &str,
        read_as: ReadAs,
    ) -> Result<Self> {
        let binary_as_string = state.config_options().execution.parquet.binary_as_string;
        let key = format!("{binary_as_string} {read_as:?} {path}");
        let location = Location::parse(path)?;
        let source = Source {
            name: path.to_owned(),
            location,
            access: access.clone(),
            read_as,
            binary_as_string,
        };
        let last = RECENT.lock().iter().find(|(k, _)| *k == key).cloned();
        let look = source.look(state, last.map(|(_, last)| last)).await?;
        let mut recent = RECENT.lock();
        recent.retain(|(k, _)| *k != key);
        recent.push_front((key, Arc::clone(&look)));
        recent.truncate(MAX_RECENT);
        Ok(Self {
            source: Arc::new(source),
            latest: Arc::new(Mutex::new(Arc::clone(&look))),
            pin: Some(Pin { look, query: query_start(state) }),
            gives_way: false,
        })
    }

    /// This table with the columns that its files have now, for one statement to hold.
    pub async fn pinned(&self, state: &SessionState) -> Result<Self> {
        Ok(Self {
            source: Arc::clone(&self.source),
            latest: Arc::clone(&self.latest),
            pin: Some(Pin { look: self.refresh(state).await?, query: query_start(state) }),
            gives_way: false,
        })
    }

    async fn refresh(&self, state: &dyn Session) -> Result<Arc<Look>> {
        let last = Arc::clone(&self.latest.lock());
        let look = self.source.look(state, Some(last)).await?;
        *self.latest.lock() = Arc::clone(&look);
        Ok(look)
    }

    /// How to compute `wanted`, a column as the plan knows it, from the scan's own columns.
    fn column(
        &self,
        snapshot: &Snapshot,
        scanned: &Schema,
        wanted: &Field,
        hint: usize,
    ) -> Result<ProjectionExpr> {
        let changed = |how: String| {
            plan_datafusion_err!(
                "column '{}' of '{}' {how} since the view or statement that reads it was made; \
                 create that again",
                wanted.name(),
                self.source.location.written
            )
        };
        let fields = snapshot.schema.fields();
        let index = if fields.get(hint).is_some_and(|f| f.name() == wanted.name()) {
            hint
        } else {
            let names = fields.iter().map(|field| field.name().as_str());
            let name = names::find("column", wanted.name(), names).ok().flatten();
            let found = name.and_then(|name| fields.find(name));
            found.ok_or_else(|| changed("has gone".to_owned()))?.0
        };
        let read = |place: usize| -> Arc<dyn PhysicalExpr> {
            Arc::new(Column::new(scanned.field(place).name(), place))
        };
        let places = &snapshot.sources[index];
        let mut expr = read(places[places.len() - 1]);
        for &place in places.iter().rev().skip(1) {
            expr = case(None, vec![(is_not_null(read(place))?, read(place))], Some(expr))?;
        }
        let now = &fields[index];
        if now.is_nullable() && !wanted.is_nullable() {
            return Err(changed("has come to allow NULL".to_owned()));
        }
        if now.as_ref() != wanted {
            let target = Arc::new(wanted.clone());
            let united = unite(wanted.data_type(), now.data_type());
            // The cast would lose a struct's field that is now spelled in another letter case.
            let is_respelled = conformed(now, &target) != *now;
            if united.as_ref() != Some(wanted.data_type()) || is_respelled {
                return Err(changed(format!("has become {}", now.data_type())));
            }
            expr = Arc::new(CastExpr::new_with_target_field(expr, target, None));
        }
        Ok(ProjectionExpr::new(expr, wanted.name()))
    }
}

/// The files whose Hive folders pass `filters`, which were planned against `planned`.
///
/// Every filter is applied to the rows again, so one that cannot be evaluated here is left out.
fn prune<'a>(
    state: &dyn Session,
    snapshot: &'a Snapshot,
    planned: &Schema,
    filters: &[Expr],
) -> Vec<&'a DataFile> {
    let keys = snapshot.keys.iter();
    let keys = keys.filter(|(field, _)| planned.fields().as_ref().contains(field));
    let (fields, values): (Vec<_>, Vec<_>) = keys.cloned().unzip();
    let mut keep = vec![true; snapshot.files.len()];
    if !fields.is_empty()
        && let Ok(folders) = RecordBatch::try_new(Arc::new(Schema::new(fields)), values)
        && let Ok(schema) = DFSchema::try_from(folders.schema())
    {
        for filter in filters.iter().filter(|filter| !filter.is_volatile()) {
            let passes = state
                .create_physical_expr(filter.clone(), &schema)
                .and_then(|filter| filter.evaluate(&folders)?.into_array(keep.len()));
            if let Some(passes) = passes.as_ref().ok().and_then(|p| p.as_boolean_opt()) {
                for (keep, passes) in keep.iter_mut().zip(passes) {
                    *keep &= passes == Some(true);
                }
            }
        }
    }
    let files = snapshot.files.iter().zip(keep);
    files.filter(|(_, keep)| *keep).map(|(f, _)| f).collect()
}

/// Its readers are for a scan that keeps its files in the plan, and so runs here. A task sets up its own.
fn parquet_source(
    state: &dyn Session,
    store: Store,
    layout: TableSchema,
    renames: Option<&Renames>,
) -> Arc<dyn FileSource> {
    let mut options = state.table_options().parquet.clone();
    options.global = state.config_options().execution.parquet.clone();
    options.global.coerce_int96 = Some(INT96_UNIT);
    options.global.coerce_int96_tz = None;
    Renames::put_into(renames, &mut options);
    let size_hint = options.global.metadata_size_hint;
    let doubts = Doubts::of_any_filter(layout.file_schema());
    let readers = Readers::new(store, state.config(), Copies::Refused, doubts, renames.cloned());
    let source = ParquetSource::new(layout)
        .with_table_parquet_options(options)
        .with_parquet_file_reader_factory(Arc::new(readers));
    Arc::new(size_hint.into_iter().fold(source, ParquetSource::with_metadata_size_hint))
}

#[async_trait]
impl TableProvider for FileTable {
    fn schema(&self) -> SchemaRef {
        match &self.pin {
            Some(pin) => Arc::clone(&pin.look.snapshot.schema),
            None => Arc::clone(&self.latest.lock().snapshot.schema),
        }
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let planned = self.schema();
        let look = match &self.pin {
            Some(pin) if pin.query.is_some() && pin.query == query_start(state) => {
                Arc::clone(&pin.look)
            }
            _ => self.refresh(state).await?,
        };
        let snapshot = &look.snapshot;
        let store_url = self.source.location.store_url()?;
        let store = Store::at(state.runtime_env(), &store_url)?;
        let mut files = prune(state, snapshot, &planned, filters);
        if let (Some(limit), [], true) =
            (limit, filters, statistics::is_exact(&snapshot.statistics))
        {
            let mut rows = 0_usize;
            files.retain(|file| {
                let is_needed = rows < limit;
                rows = rows.saturating_add(statistics::rows(&file.statistics));
                is_needed
            });
        }
        let of_log;
        if let Origin::Delta(version) = &look.origin {
            let Source { access, location, .. } = &*self.source;
            of_log = version.files_to_read(&store, access, location, files, filters).await?;
            files = of_log.iter().collect();
        }
        if files.is_empty() {
            let schema = project_schema(&planned, projection.as_ref())?;
            return Ok(Arc::new(EmptyExec::new(schema)));
        }

        let keys: Vec<_> = snapshot.keys.iter().map(|(f, _)| Arc::clone(f)).collect();
        let layout =
            TableSchemaBuilder::from(&snapshot.stored).with_table_partition_cols(keys).build();
        let scanned = Arc::clone(layout.table_schema());
        let all: Vec<_> = (0..planned.fields().len()).collect();
        let columns = projection.unwrap_or(&all).iter();
        let columns = columns.map(|&at| self.column(snapshot, &scanned, planned.field(at), at));
        let columns = ProjectionExprs::new(columns.collect::<Result<Vec<_>>>()?);

        let source = match &look.origin {
            Origin::Text(_) => Arc::new(TextSource::new(layout, Copies::Refused)),
            Origin::Parquet(_) => parquet_source(state, store, layout, None),
            Origin::Delta(version) => parquet_source(state, store, layout, Some(&version.renames)),
        };
        let source = source
            .try_pushdown_projection(&columns)?
            .ok_or_else(|| plan_datafusion_err!("the scan refused its projection"))?;

        let statistics = if files.len() == snapshot.files.len() {
            snapshot.statistics.clone()
        } else {
            let each: Vec<_> = files.iter().map(|file| file.statistics.as_ref()).collect();
            statistics::merge(&each, scanned.fields().len())
        };
        let table = TableReference::bare(self.source.name.as_str());
        let files = files.iter().map(|file| {
            let mut part = PartitionedFile::new_from_meta(file.entry.meta.clone())
                .with_partition_values(file.key_values.clone());
            part.statistics = Some(Arc::clone(&file.statistics));
            Arc::clone(&file.facts).attach(&mut part);
            part.table_reference = Some(table.clone());
            part
        });
        let groups =
            FileGroup::new(files.collect()).split_files(state.config().target_partitions());
        let config = FileScanConfigBuilder::new(store_url, source)
            .with_file_groups(groups)
            .with_statistics(statistics)
            // The wire holds 32 bits. The plan keeps its own limit above the scan.
            .with_limit(limit.filter(|&limit| u32::try_from(limit).is_ok()))
            .build();
        Ok(DataSourceExec::from_data_source(config))
    }

    async fn insert_into(
        &self,
        _: &dyn Session,
        _: Arc<dyn ExecutionPlan>,
        _: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        plan_err!(
            "INSERT cannot add to the table '{}', which is made of files; write more with COPY (query) TO 'folder/' OPTIONS (append true)",
            self.source.name
        )
    }
}
