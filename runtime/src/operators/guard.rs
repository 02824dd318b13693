//! Lets go of an operator's inputs the moment it is done with them.
//!
//! A join with an empty build side never reads its probe side, yet keeps the stream until it is
//! dropped itself. The unread lane would fill, and block its producer for every other reader. So a
//! guard drops each operator's stream as soon as it ends, and once all of them are gone it closes
//! every exchange below, including those that sit unopened in a join's shared state.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, ready};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_err};
use datafusion::execution::{RecordBatchStream, SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use flightx_exchange::kernel::compact;
use flightx_planner::plan::{Expr, Plan, Runner, partitions};
use futures::{Stream, StreamExt};

pub(crate) fn over(operator: Plan, below: Vec<Arc<dyn Runner>>) -> Plan {
    let open = Arc::new(OpenStreams { streams: AtomicUsize::new(partitions(&operator)), below });
    Arc::new(Guard { operator, open })
}

/// To all that look at the plan, it is the operator that it guards.
#[derive(Debug)]
struct Guard {
    operator: Plan,
    open: Arc<OpenStreams>,
}

/// How many of an operator's streams may still be read, and the runners to close after the last.
#[derive(Debug)]
struct OpenStreams {
    streams: AtomicUsize,
    below: Vec<Arc<dyn Runner>>,
}

/// Counts one stream as open.
struct OpenStream(Arc<OpenStreams>);

impl Drop for OpenStream {
    fn drop(&mut self) {
        if self.0.streams.fetch_sub(1, SeqCst) == 1 {
            self.0.below.iter().for_each(|runner| runner.close());
        }
    }
}

struct GuardedStream {
    schema: SchemaRef,
    live: Option<(SendableRecordBatchStream, OpenStream)>,
}

impl Stream for GuardedStream {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some((stream, _)) = &mut self.live else { return Poll::Ready(None) };
        // A cross join can yield batches for minutes without asking a source, which is where
        // DataFusion would give way to other tasks and to cancelling.
        let budget = ready!(tokio::task::coop::poll_proceed(cx));
        let item = ready!(stream.poll_next_unpin(cx));
        budget.made_progress();
        if item.is_none() {
            self.live = None;
        }
        Poll::Ready(item)
    }
}

impl RecordBatchStream for GuardedStream {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }
}

impl DisplayAs for Guard {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.operator.fmt_as(format, f)
    }
}

impl ExecutionPlan for Guard {
    fn name(&self) -> &str {
        self.operator.name()
    }

    fn downcast_delegate(&self) -> Option<&dyn ExecutionPlan> {
        Some(&*self.operator)
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.operator.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.operator.children()
    }

    fn fetch(&self) -> Option<usize> {
        self.operator.fetch()
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.operator.metrics()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.operator.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        internal_err!("a running plan cannot be rewritten")
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let mut stream = self.operator.execute(partition, context)?;
        // Each sorted batch of views keeps all of the sort's strings alive, and a merge above it
        // would be charged for them again and again.
        if self.operator.downcast_ref::<SortExec>().is_some() {
            let compacted = stream.map(|batch| Ok(compact(&batch?)?));
            stream = Box::pin(RecordBatchStreamAdapter::new(self.schema(), compacted));
        }
        let live = Some((stream, OpenStream(Arc::clone(&self.open))));
        Ok(Box::pin(GuardedStream { schema: self.schema(), live }))
    }
}
