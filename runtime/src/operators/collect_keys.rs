//! Watches a build side's rows go by, and reports their keys when all have passed.
//!
//! Each driver gathers its own keys. The last to finish makes the task's part of each runtime filter,
//! and gives it to the host, which sends it to the scheduler.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use flightx_planner::plan::{Expr, FilterSpec, OperatorStats, Plan, Runner, partitions};
use futures::{StreamExt, stream};
use parking_lot::Mutex;

use crate::filters::{KeyFilter, Keys};
use crate::resources::TaskResources;

#[derive(Debug)]
pub(crate) struct CollectKeys {
    resources: Arc<TaskResources>,
    input: Plan,
    filters: Vec<(FilterSpec, Expr)>,
    /// Per filter, the keys of the drivers that have finished. `None` once reported.
    finished: Mutex<Option<Vec<Vec<Keys>>>>,
    keys: Mutex<u64>,
}

/// One driver's part. If it is dropped before its input ends, as when a LIMIT is met or the join is
/// skipped, the keys are incomplete and the filters must let everything through.
struct DriverKeys {
    collector: Arc<CollectKeys>,
    keys: Option<Vec<Keys>>,
    memory: MemoryReservation,
}

impl Drop for DriverKeys {
    fn drop(&mut self) {
        if self.keys.is_some() {
            self.collector.close();
        }
    }
}

impl CollectKeys {
    pub fn new(
        resources: &Arc<TaskResources>,
        input: Plan,
        filters: Vec<(FilterSpec, Expr)>,
    ) -> Self {
        let finished = Mutex::new(Some(filters.iter().map(|_| Vec::new()).collect()));
        Self { resources: Arc::clone(resources), input, filters, finished, keys: Mutex::new(0) }
    }

    fn finish_driver(&self, keys: Vec<Keys>) {
        let mut finished = self.finished.lock();
        finished.iter_mut().flatten().zip(keys).for_each(|(parts, keys)| parts.push(keys));
        let all = finished.take_if(|filters| filters[0].len() == partitions(&self.input));
        drop(finished);
        for ((spec, _), parts) in self.filters.iter().zip(all.into_iter().flatten()) {
            let filter = KeyFilter::build(&parts, self.resources.setup.tasks, spec.exact_bits);
            *self.keys.lock() = filter.keys;
            self.resources.setup.host.report_filter(spec.id, filter);
        }
    }
}

impl Runner for CollectKeys {
    fn open(
        self: Arc<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let schema = self.input.schema();
        let memory = MemoryConsumer::new("runtime filter").register(context.memory_pool());
        let keys = self
            .filters
            .iter()
            .map(|(spec, key)| Ok(Keys::new(spec.exact_bits.is_some(), &key.data_type(&schema)?)));
        let keys = Some(keys.collect::<Result<_>>()?);
        let state =
            (self.input.execute(partition, context)?, DriverKeys { collector: self, keys, memory });
        let batches = stream::try_unfold(state, |(mut input, mut driver)| async move {
            let Some(batch) = input.next().await.transpose()? else {
                driver.collector.finish_driver(driver.keys.take().unwrap_or_default());
                return Result::Ok(None);
            };
            let keys = driver.keys.as_deref_mut().unwrap_or_default();
            for (keys, (_, key)) in keys.iter_mut().zip(&driver.collector.filters) {
                keys.add(&key.evaluate(&batch)?.into_array(batch.num_rows())?)?;
            }
            if driver.memory.try_resize(keys.iter().map(Keys::bytes).sum()).is_err() {
                keys.iter_mut().for_each(Keys::keep_only_bounds);
            }
            Ok(Some((batch, (input, driver))))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, batches)))
    }

    fn close(&self) {
        if self.finished.lock().take().is_some() {
            self.filters.iter().for_each(|(spec, _)| {
                self.resources.setup.host.report_filter(spec.id, KeyFilter::default())
            });
        }
    }

    fn stats(&self) -> OperatorStats {
        OperatorStats { rows: *self.keys.lock(), ..OperatorStats::default() }
    }
}
