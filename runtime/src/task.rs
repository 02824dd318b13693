//! A task: one fragment running on one node.
//!
//! [`Task::new`] makes its buffers and binds its plan, which reserves memory and may be refused.
//! [`Task::run`] then runs all partitions of that plan at once, each as a driver that writes to the
//! task's output buffer. A failure goes into that buffer too, and so to whoever reads it.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use datafusion::common::{Result, internal_err};
use datafusion::execution::TaskContext;
use flightx_exchange::{ErrorKind, OutputBuffer};
use flightx_planner::plan::{
    Op, OperatorStats, Plan, Routing, Runner, SplitBatch, Step, TaskStats, partitions,
};
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::bind::Binder;
use crate::clock::Clock;
use crate::errors::caught;
use crate::memory::{ExchangeMemory, TaskMemory};
use crate::operators::TableScan;
use crate::resources::{Spooling, TaskResources, TaskSetup};
use crate::sink::Sink;
use crate::spool::{InputBatch, SpoolIndex, SpoolInput, write_lanes};
use crate::stats;
use crate::turns::Turns;

#[derive(Debug)]
enum Body {
    Live {
        plan: Plan,
        runners: Vec<Arc<dyn Runner>>,
        scans: HashMap<usize, Arc<TableScan>>,
        inputs: HashMap<usize, Arc<SpoolInput>>,
    },
    /// The plan is gone, and with it every hash table.
    Ended(Vec<OperatorStats>),
}

/// A task, from when it is prepared until its query lets it go.
#[derive(Debug)]
pub struct Task {
    resources: Arc<TaskResources>,
    context: Arc<TaskContext>,
    sink: Arc<Sink>,
    routing: Routing,
    body: Mutex<Body>,
}

impl Task {
    /// Prepares a task for the fragment that ends in `plan`, and reserves the least memory that its
    /// buffers need. It writes to `output` if that is given, which must then have the fragment's
    /// schema and one writer to spare.
    pub fn new(
        plan: &Step,
        context: TaskContext,
        setup: TaskSetup,
        memory: &Arc<ExchangeMemory>,
        output: Option<OutputBuffer>,
    ) -> Result<Self> {
        let Op::Output { routing, .. } = plan.op else {
            return internal_err!("a task has no output");
        };
        let (memory, context) = TaskMemory::install(memory, context);
        let batch_rows = context.session_config().batch_size();
        let clock = Arc::new(Clock::new(Turns::new(setup.sizes.memory_bytes)));
        let resources =
            Arc::new(TaskResources { setup, batch_rows, clock, memory, home: OnceLock::new() });
        let sink = match output {
            Some(buffer) => Sink::for_buffer(&resources, buffer),
            None if resources.setup.is_spooled() => Sink::spooled(&resources, plan, routing)?,
            None => Sink::remote(&resources, plan, routing)?,
        };
        let mut binder = Binder::new(&resources, &context);
        let plan = binder.bind(plan.input()?)?;
        let Binder { runners, scans, inputs, .. } = binder;
        let body = Mutex::new(Body::Live { plan, runners, scans, inputs });
        Ok(Self { resources, context: Arc::new(context), sink: Arc::new(sink), routing, body })
    }

    /// Gives a scan its first splits, or those that it has asked its host for.
    pub fn add_splits(&self, batch: SplitBatch) {
        if let Body::Live { scans, .. } = &*self.body.lock()
            && let Some(scan) = scans.get(&batch.scan)
        {
            scan.add_splits(batch);
        }
    }

    /// Gives an input its first pages of the spool, or those that it has asked its host for.
    pub fn add_input(&self, batch: InputBatch) {
        if let Body::Live { inputs, .. } = &*self.body.lock()
            && let Some(input) = inputs.get(&batch.fragment)
        {
            input.add(batch);
        }
    }

    /// Stops operators that are in the middle of a long loop. The future of [`Self::run`] can then be dropped.
    pub fn cancel(&self) {
        self.resources.clock.turns.cancel();
    }

    pub fn output(&self) -> &OutputBuffer {
        &self.sink.buffer
    }

    /// Runs the drivers until they have finished, failed, or lost their last reader. An error has
    /// also gone to the output buffer. Dropping the future stops the task and frees its operators.
    /// A task that writes to the spool yields the index of its file.
    pub fn run(&self) -> BoxFuture<'_, flightx_exchange::Result<SpoolIndex>> {
        let running = async { Ok(tokio::try_join!(self.run_drivers(), self.write_to_spool())?.1) };
        running.boxed()
    }

    async fn write_to_spool(&self) -> flightx_exchange::Result<SpoolIndex> {
        let setup = &self.resources.setup;
        let Some(Spooling { folder, file: Some(file), .. }) = &setup.spool else {
            return Ok(Vec::new());
        };
        caught(write_lanes(self.output(), self.routing, setup, folder, *file)).await
    }

    async fn run_drivers(&self) -> flightx_exchange::Result<()> {
        struct EndOnDrop<'a>(&'a Task);
        impl Drop for EndOnDrop<'_> {
            fn drop(&mut self) {
                self.0.end();
            }
        }
        let _end = EndOnDrop(self);
        let mut drivers = JoinSet::new();
        self.resources.clock.start();
        let started = caught(async { self.start(&mut drivers) }).await;
        started.inspect_err(|error| self.output().fail(error.clone()))?;
        while let Some(driver) = drivers.join_next().await {
            driver.map_err(|cause| {
                flightx_exchange::Error::new(ErrorKind::Failed, cause.to_string())
            })??;
        }
        Ok(())
    }

    fn start(&self, drivers: &mut JoinSet<flightx_exchange::Result<()>>) -> Result<()> {
        let Body::Live { plan, runners, .. } = &*self.body.lock() else {
            return internal_err!("a task runs only once");
        };
        runners.iter().try_for_each(|runner| runner.start())?;
        self.resources.memory.started();
        // Every driver is opened before any runs, so that none is taken for gone too early.
        let open = |driver| plan.execute(driver, Arc::clone(&self.context));
        for rows in (0..partitions(plan)).map(open).collect::<Result<Vec<_>>>()? {
            let clock = &self.resources.clock;
            drivers
                .spawn(clock.driver(Arc::clone(&self.sink).drain(rows, Some(Arc::clone(clock)))));
        }
        Ok(())
    }

    fn end(&self) {
        self.cancel();
        self.resources.clock.stop();
        let mut body = self.body.lock();
        let Body::Live { plan, .. } = &*body else { return };
        let ended = Body::Ended(stats::of_operators(plan));
        let live = std::mem::replace(&mut *body, ended);
        drop(body);
        if let Body::Live { runners, .. } = live {
            runners.iter().for_each(|runner| runner.close());
        }
    }

    /// Memory held now by the task's output buffer and its local exchanges.
    pub fn buffered_bytes(&self) -> usize {
        let local = match &*self.body.lock() {
            Body::Live { runners, .. } => {
                runners.iter().filter_map(|runner| runner.stats().exchange).map(|b| b.bytes).sum()
            }
            Body::Ended(_) => 0,
        };
        self.output().stats().buffered_bytes + local
    }

    pub fn stats(&self) -> TaskStats {
        let operators = match &*self.body.lock() {
            Body::Live { plan, .. } => stats::of_operators(plan),
            Body::Ended(operators) => operators.clone(),
        };
        let (buffer, keys) = match self.resources.home.get() {
            Some((buffer, keys)) => (buffer, keys),
            None => (&self.sink.buffer, &self.sink.keys),
        };
        TaskStats {
            hot_keys: keys.hottest(),
            times: self.resources.clock.times(),
            peak_memory_bytes: self.resources.memory.peak_bytes(),
            output: buffer.stats().into(),
            operators,
        }
    }
}
