//! The window functions that need a whole partition before their first value, within the memory limit.
//!
//! DataFusion would hold all of a driver's rows. Here each partition is done as soon as it has ended, and
//! the rows of a large one wait on disk. An aggregate over a whole partition then keeps only its state, and
//! any other function only the columns that it reads.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, NullArray, RecordBatch};
use datafusion::arrow::compute::{concat, concat_batches};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::utils::evaluate_partition_ranges;
use datafusion::common::{Result, ScalarValue};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::logical_expr::{Accumulator, WindowFrameBound, WindowFrameUnits};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::window::{PlainAggregateWindowExpr, WindowExpr};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::windows::WindowAggExec;
use flightx_exchange::internal::conform;
use flightx_exchange::kernel::{compact, retained_bytes};
use flightx_functions::Scope;
use flightx_planner::plan::{Plan, nullable};
use futures::{StreamExt, TryStreamExt, stream};

use super::feed::Rows;
use super::on_disk::{Disk, DiskWriter, OnDisk};
use super::stand_in::{OwnWay, stand_in};
use crate::compat::has_filter;
use crate::resources::TaskResources;

/// The most that the copies of whole partitions' values take in one batch.
const REPEATED_BYTES: usize = 4 << 20;

/// `operator` itself, unless it is such a window.
pub(crate) fn spilling(resources: &TaskResources, operator: Plan) -> Result<Plan> {
    let Some(planned) = operator.downcast_ref::<WindowAggExec>() else { return Ok(operator) };
    let metrics = ExecutionPlanMetricsSet::new();
    let window = Window {
        input: Arc::clone(planned.input()),
        functions: planned.window_expr().to_vec(),
        have_filters: planned.window_expr().iter().map(|it| has_filter(&**it)).collect(),
        keys: planned.partition_by_sort_keys()?,
        schema: nullable(&operator.schema()),
        disk: Disk::new(&resources.setup.disk, "a window", &metrics),
        metrics,
    };
    Ok(stand_in(operator, window))
}

#[derive(Debug)]
struct Window {
    input: Plan,
    functions: Vec<Arc<dyn WindowExpr>>,
    have_filters: Vec<bool>,
    /// The input is sorted by them.
    keys: Vec<PhysicalSortExpr>,
    schema: SchemaRef,
    disk: Disk,
    metrics: ExecutionPlanMetricsSet,
}

/// One driver.
struct Evaluation {
    window: Arc<Window>,
    context: Arc<TaskContext>,
    metrics: BaselineMetrics,
    input: stream::Fuse<Rows>,
    /// The partition that the last batch ended in, with its last row.
    open: Option<(Partition, RecordBatch)>,
    ready: VecDeque<Rows>,
}

/// The rows of one partition so far: those in memory, and then those on disk.
struct Partition {
    batches: Vec<RecordBatch>,
    memory: MemoryReservation,
    on_disk: OnDisk,
    writer: DiskWriter,
}

impl OwnWay for Window {
    fn open(self: Arc<Self>, driver: usize, context: Arc<TaskContext>) -> Result<Rows> {
        let input: Rows = self.input.execute(driver, Arc::clone(&context))?;
        let metrics = BaselineMetrics::new(&self.metrics, driver);
        let evaluation = Evaluation {
            window: self,
            context,
            metrics,
            input: input.fuse(),
            open: None,
            ready: VecDeque::new(),
        };
        Ok(stream::try_unfold(evaluation, Evaluation::next).try_flatten().boxed())
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

impl Evaluation {
    async fn next(mut self) -> Result<Option<(Rows, Self)>> {
        while self.ready.is_empty() {
            match self.input.try_next().await? {
                Some(batch) if batch.num_rows() > 0 => self.take(batch).await?,
                Some(_) => {}
                None if self.open.is_some() => self.close_partition().await?,
                None => return Ok(None),
            }
        }
        Ok(self.ready.pop_front().map(|rows| (rows, self)))
    }

    async fn take(&mut self, batch: RecordBatch) -> Result<()> {
        let schema = nullable(batch.schema_ref());
        let batch = conform(batch.columns(), batch.num_rows(), &schema)?;
        let mut ranges = VecDeque::from(self.window.ranges(&batch)?);
        let rows_of = |range: std::ops::Range<usize>| batch.slice(range.start, range.len());
        if let Some((partition, last_row)) = &mut self.open {
            let seam = concat_batches(&schema, [&*last_row, &batch.slice(0, 1)])?;
            if self.window.ranges(&seam)?.len() == 1 {
                partition.add(&ranges.pop_front().map_or_else(|| batch.clone(), rows_of))?;
            }
            if ranges.is_empty() {
                return Ok(());
            }
            self.close_partition().await?;
        }
        let Some(last) = ranges.pop_back() else { return Ok(()) };
        if let Some(first) = ranges.front() {
            let _timer = self.metrics.elapsed_compute().timer();
            let whole = self.window.evaluated(&rows_of(first.start..last.start))?;
            self.metrics.record_output(whole.num_rows());
            self.ready.push_back(stream::iter([Ok(whole)]).boxed());
        }
        let memory = MemoryConsumer::new("a window")
            .with_can_spill(true)
            .register(self.context.memory_pool());
        let writer = self.window.disk.writer();
        let mut partition =
            Partition { batches: Vec::new(), memory, on_disk: OnDisk::default(), writer };
        partition.add(&rows_of(last))?;
        self.open = Some((partition, batch.slice(batch.num_rows() - 1, 1)));
        Ok(())
    }

    async fn close_partition(&mut self) -> Result<()> {
        let Some((mut partition, _)) = self.open.take() else { return Ok(()) };
        partition.writer.flush()?;
        let mut values = Vec::new();
        for (function, has_filter) in self.window.functions.iter().zip(&self.window.have_filters) {
            values
                .push(Values::of(&**function, *has_filter, partition.read(), &self.metrics).await?);
        }
        let schema = Arc::clone(&self.window.schema);
        let metrics = self.metrics.clone();
        let mut first_row = 0;
        // A list for the whole partition is copied for each row.
        let bytes_per_row: usize = values
            .iter()
            .map(|it| if let Values::Same(value) = it { value.size() } else { 0 })
            .sum();
        let most_rows = (REPEATED_BYTES / bytes_per_row.max(1)).max(1);
        let pieces = move |batch: RecordBatch| {
            let starts = (0..batch.num_rows()).step_by(most_rows);
            stream::iter(starts.map(move |start| {
                Result::<_>::Ok(batch.slice(start, most_rows.min(batch.num_rows() - start)))
            }))
        };
        let rows = partition.read().map_ok(pieces).try_flatten().map(move |batch| {
            let _keeps_its_memory = &partition.memory;
            let batch = batch?;
            let mut columns = batch.columns().to_vec();
            for values in &values {
                columns.push(values.slice(first_row, batch.num_rows())?);
            }
            first_row += batch.num_rows();
            metrics.record_output(batch.num_rows());
            Ok(conform(&columns, batch.num_rows(), &schema)?)
        });
        self.ready.push_back(rows.boxed());
        Ok(())
    }
}

impl Window {
    fn ranges(&self, batch: &RecordBatch) -> Result<Vec<std::ops::Range<usize>>> {
        let keys = self.keys.iter().map(|key| key.evaluate_to_sort_column(batch));
        evaluate_partition_ranges(batch.num_rows(), &keys.collect::<Result<Vec<_>>>()?)
    }

    /// For a batch of whole partitions.
    fn evaluated(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let partitions: Vec<_> =
            self.ranges(batch)?.into_iter().map(|it| batch.slice(it.start, it.len())).collect();
        let mut columns = batch.columns().to_vec();
        for function in &self.functions {
            let values = partitions
                .iter()
                .map(|rows| function.evaluate(rows))
                .collect::<Result<Vec<_>>>()?;
            columns.push(concat(&values.iter().map(AsRef::as_ref).collect::<Vec<_>>())?);
        }
        Ok(conform(&columns, batch.num_rows(), &self.schema)?)
    }
}

impl Partition {
    fn add(&mut self, rows: &RecordBatch) -> Result<()> {
        let rows = compact(rows)?;
        if self.on_disk.rows == 0 && self.memory.try_grow(retained_bytes(&rows)).is_ok() {
            self.batches.push(rows);
            return Ok(());
        }
        self.writer.add(&rows, &mut self.on_disk)
    }

    fn read(&self) -> Rows {
        stream::iter(self.batches.clone()).map(Ok).chain(self.on_disk.read()).boxed()
    }
}

/// One function's values for the rows of a partition.
enum Values {
    Same(ScalarValue),
    Each(ArrayRef),
}

impl Values {
    /// Nothing is saved for a function with a FILTER, whose expression DataFusion does not tell.
    async fn of(
        function: &dyn WindowExpr,
        has_filter: bool,
        mut rows: Rows,
        metrics: &BaselineMetrics,
    ) -> Result<Self> {
        if let Some(mut accumulator) = whole_aggregate(function)?.filter(|_| !has_filter) {
            while let Some(batch) = rows.try_next().await? {
                let _timer = metrics.elapsed_compute().timer();
                accumulator.update_batch(&function.evaluate_args(&batch)?)?;
            }
            return accumulator.evaluate().map(Self::Same);
        }
        let read = (!has_filter).then(|| columns_read(function));
        let batches: Vec<_> =
            rows.map(|batch| narrowed(&batch?, read.as_ref())).try_collect().await?;
        Scope::check()?;
        let _timer = metrics.elapsed_compute().timer();
        let whole = concat_batches(batches[0].schema_ref(), &batches)?;
        drop(batches);
        function.evaluate(&whole).map(Self::Each)
    }

    fn slice(&self, first_row: usize, rows: usize) -> Result<ArrayRef> {
        match self {
            Self::Same(value) => value.to_array_of_size(rows),
            Self::Each(values) => Ok(values.slice(first_row, rows)),
        }
    }
}

/// The accumulator of an aggregate whose frame is always the whole partition.
fn whole_aggregate(function: &dyn WindowExpr) -> Result<Option<Box<dyn Accumulator>>> {
    let frame = function.get_window_frame();
    let reaches_the_end = |bound: &WindowFrameBound| match bound {
        WindowFrameBound::CurrentRow => {
            frame.units == WindowFrameUnits::Range && function.order_by().is_empty()
        }
        other => other.is_unbounded(),
    };
    let is_whole = reaches_the_end(&frame.start_bound) && reaches_the_end(&frame.end_bound);
    let aggregate =
        function.as_any().downcast_ref::<PlainAggregateWindowExpr>().filter(|_| is_whole);
    aggregate.map(|it| it.get_aggregate_expr().create_accumulator()).transpose()
}

fn columns_read(function: &dyn WindowExpr) -> BTreeSet<usize> {
    let keys = function.order_by().iter().map(|key| Arc::clone(&key.expr));
    let columns =
        function.expressions().into_iter().chain(keys).flat_map(|expr| collect_columns(&expr));
    columns.map(|column| column.index()).collect()
}

/// The columns keep their places, and those that are not `read` take no memory.
fn narrowed(batch: &RecordBatch, read: Option<&BTreeSet<usize>>) -> Result<RecordBatch> {
    let Some(read) = read.filter(|_| batch.num_columns() > 0) else { return Ok(batch.clone()) };
    let columns = batch.schema_ref().fields().iter().zip(batch.columns()).enumerate().map(
        |(index, (field, column))| {
            let unread = || Arc::new(NullArray::new(column.len())) as ArrayRef;
            (
                field.name().clone(),
                if read.contains(&index) { Arc::clone(column) } else { unread() },
                true,
            )
        },
    );
    // A page from the disk is one allocation, which any of its columns would keep alive.
    Ok(compact(&RecordBatch::try_from_iter_with_nullable(columns)?)?)
}
