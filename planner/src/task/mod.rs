//! A task: one fragment running on one node. It runs all partitions of its own copy of the plan,
//! concurrently, each as a driver that writes to the task's output buffer.

mod blame;
mod clock;
mod guard;
mod like;
mod lists;
mod local;
mod memory;
mod sink;
mod slots;
mod source;
mod stats;
mod writer;

use std::fmt::Debug;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, internal_err};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use flightx_exchange::{ErrorKind, OutputBuffer, Source};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::task::JoinSet;

pub use self::blame::naming_files;
pub use self::clock::{Activity, Times};
pub(crate) use self::clock::{Clock, Wait};
pub use self::memory::ExchangeMemory;
use self::memory::TaskMemory;
use self::sink::Sink;
pub(crate) use self::sink::page_schema;
pub use self::stats::{BufferSummary, FilterStats, LaneSummary, OperatorStats, TaskStats};
use crate::filters::{Collector, FilterBoard, FilteredScan, KeyFilter};
use crate::fragment::is_understood;
use crate::settings::Settings;
use crate::step::{Op, Step, partitions};
use crate::{Plan, codec};

/// All that a task needs from the node it runs on, so that plans can run with no server.
pub trait Host: Debug + Send + Sync {
    /// This task's index in its fragment.
    fn task(&self) -> usize;

    /// How many tasks the fragment has.
    fn tasks(&self) -> usize;

    /// How many tasks read this one's output.
    fn consumers(&self) -> usize;

    /// This task's lane in each task of `fragment`. It is asked when the task starts.
    fn sources(&self, fragment: usize) -> Result<Vec<Source>>;

    fn filters(&self) -> &FilterBoard;

    /// Takes this task's part of a runtime filter.
    fn report_filter(&self, id: usize, part: KeyFilter);

    /// Writes one driver's rows to files, and tells what it wrote.
    fn write(
        &self,
        spec: &str,
        writer: usize,
        context: Arc<TaskContext>,
        rows: SendableRecordBatchStream,
    ) -> BoxFuture<'static, Result<String>>;
}

/// What a step does inside a task.
pub(crate) trait Runner: Debug + Send + Sync {
    /// Called once every task of the query exists.
    fn start(&self) -> Result<()> {
        Ok(())
    }

    fn open(
        self: Arc<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream>;

    /// No driver will read from the step any more, whether or not one has opened it.
    fn close(&self) {}

    fn stats(&self) -> OperatorStats;
}

/// A fragment's plan, ready to become one task.
#[derive(Debug)]
pub struct TaskPlan(pub(crate) Step);

impl TaskPlan {
    pub fn decode(bytes: &[u8], context: &TaskContext) -> Result<Self> {
        codec::decode(bytes, context).map(Self)
    }
}

/// What the steps of one task share.
#[derive(Debug)]
struct Workshop {
    host: Arc<dyn Host>,
    settings: Settings,
    batch_rows: usize,
    clock: Arc<Clock>,
    memory: Arc<TaskMemory>,
}

impl Workshop {
    /// Gives every step its runner, and puts a guard over every operator. `runners` gets those at
    /// or below `node`.
    fn bind(self: &Arc<Self>, node: &Plan, runners: &mut Vec<Arc<dyn Runner>>) -> Result<Plan> {
        if !is_understood(node) {
            let is_scan = node.is::<DataSourceExec>();
            return Ok(if is_scan {
                guard::over(Arc::clone(node), Vec::new())
            } else {
                Arc::clone(node)
            });
        }
        let first = runners.len();
        let children = node.children().into_iter().map(|child| self.bind(child, runners));
        let children = children.collect::<Result<Vec<_>>>()?;
        let bound = match node.downcast_ref::<Step>() {
            None => like::by_pieces(replace_children_if_necessary(Arc::clone(node), children)?)?,
            Some(step) => {
                let mut step = step.clone();
                step.input = children.into_iter().next();
                step.runner = self.runner(&step)?;
                runners.extend(step.runner.clone());
                step.plan()
            }
        };
        Ok(guard::over(bound, runners[first..].to_vec()))
    }

    fn runner(self: &Arc<Self>, step: &Step) -> Result<Option<Arc<dyn Runner>>> {
        let keyed =
            |filters: &[_]| filters.iter().copied().zip(step.exprs.iter().cloned()).collect();
        let (host, input) = (Arc::clone(&self.host), || step.input().cloned());
        Ok(Some(match &step.op {
            Op::RemoteSource { .. } | Op::RemoteMerge { .. } => {
                Arc::new(source::Remote::new(self, step))
            }
            Op::LocalExchange { routing } => Arc::new(local::Exchange::new(self, step, *routing)?),
            Op::CollectKeys { filters } => Arc::new(Collector::new(host, input()?, keyed(filters))),
            Op::RuntimeFilter { filters } => Arc::new(FilteredScan::new(
                &*host,
                Arc::clone(&self.clock),
                input()?,
                keyed(filters),
            )),
            Op::TableWriter { spec } => Arc::new(writer::Files::new(host, step, spec)?),
            Op::ForgetOrder => return Ok(None),
            Op::Output { .. } => return internal_err!("an output is inside a fragment"),
        }))
    }
}

#[derive(Debug)]
enum Body {
    Live {
        plan: Plan,
        runners: Vec<Arc<dyn Runner>>,
    },
    /// The plan is gone, and with it every hash table.
    Ended(Vec<OperatorStats>),
}

/// A task, from when it is prepared until its query lets it go.
#[derive(Debug)]
pub struct Task {
    workshop: Arc<Workshop>,
    context: Arc<TaskContext>,
    sink: Arc<Sink>,
    body: Mutex<Body>,
}

impl Task {
    /// Prepares a task and reserves the least memory that its buffers need. It writes to `output`
    /// if that is given, which must then have the fragment's schema and one writer to spare.
    pub fn new(
        plan: TaskPlan,
        context: TaskContext,
        settings: Settings,
        memory: &Arc<ExchangeMemory>,
        host: Arc<dyn Host>,
        output: Option<OutputBuffer>,
    ) -> Result<Self> {
        let TaskPlan(step) = plan;
        let Op::Output { routing, .. } = step.op else {
            return internal_err!("a task has no output");
        };
        let (memory, context) = TaskMemory::install(memory, context);
        let batch_rows = context.session_config().batch_size();
        let workshop =
            Arc::new(Workshop { host, settings, batch_rows, clock: Arc::default(), memory });
        let sink = match output {
            Some(buffer) => Sink::into(buffer),
            None => Sink::remote(&workshop, &step, routing)?,
        };
        let mut runners = Vec::new();
        let plan = workshop.bind(step.input()?, &mut runners)?;
        let body = Mutex::new(Body::Live { plan, runners });
        Ok(Self { workshop, context: Arc::new(context), sink: Arc::new(sink), body })
    }

    pub fn output(&self) -> &OutputBuffer {
        &self.sink.buffer
    }

    /// Runs the drivers until they have finished, failed, or lost their last reader. An error has
    /// also gone to the output buffer. Dropping the future stops the task and frees its operators.
    pub async fn run(&self) -> flightx_exchange::Result<()> {
        struct Ending<'a>(&'a Task);
        impl Drop for Ending<'_> {
            fn drop(&mut self) {
                self.0.end();
            }
        }
        let _ending = Ending(self);
        let mut drivers = JoinSet::new();
        self.workshop.clock.start();
        let started = sink::caught(async { self.start(&mut drivers) }).await;
        started.inspect_err(|error| self.output().fail(error.clone()))?;
        while let Some(driver) = drivers.join_next().await {
            driver.map_err(|cause| {
                flightx_exchange::Error::new(ErrorKind::Failed, cause.to_string())
            })??;
        }
        Ok(())
    }

    fn start(&self, drivers: &mut JoinSet<flightx_exchange::Result<()>>) -> Result<()> {
        let Body::Live { plan, runners } = &*self.body.lock() else {
            return internal_err!("a task runs only once");
        };
        runners.iter().try_for_each(|runner| runner.start())?;
        self.workshop.memory.started();
        // Every driver is opened before any runs, so that none is taken for gone too early.
        let open = |driver| plan.execute(driver, Arc::clone(&self.context));
        for rows in (0..partitions(plan)).map(open).collect::<Result<Vec<_>>>()? {
            let clock = &self.workshop.clock;
            drivers
                .spawn(clock.driver(Arc::clone(&self.sink).drain(rows, Some(Arc::clone(clock)))));
        }
        Ok(())
    }

    fn end(&self) {
        self.workshop.clock.stop();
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
        TaskStats {
            times: self.workshop.clock.times(),
            peak_memory_bytes: self.workshop.memory.peak_bytes(),
            output: self.output().stats().into(),
            operators,
        }
    }
}

/// An error as it travels through an exchange: its text, and whether memory ran out.
pub fn to_exchange_error(error: &DataFusionError) -> flightx_exchange::Error {
    let root = error.find_root();
    if let DataFusionError::External(cause) = root
        && let Some(passed_on) = cause.downcast_ref::<flightx_exchange::Error>()
    {
        return passed_on.clone();
    }
    // DataFusion's own advice is to change a setting that a session cannot change.
    if root.to_string().contains("datafusion.runtime.max_temp_directory_size") {
        let message = "a sort or an aggregation needs more disk than --spill-limit allows";
        return flightx_exchange::Error::new(ErrorKind::Exhausted, message);
    }
    let exhausted = matches!(root, DataFusionError::ResourcesExhausted(_));
    let kind = if exhausted { ErrorKind::Exhausted } else { ErrorKind::Failed };
    flightx_exchange::Error::new(kind, error.strip_backtrace())
}

fn from_exchange_error(error: flightx_exchange::Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}
