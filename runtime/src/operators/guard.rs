//! Lets go of an operator's inputs the moment it is done with them.
//!
//! A join with an empty build side never reads its probe side, yet keeps the stream until it is
//! dropped itself. The unread lane would fill, and block its producer for every other reader. So a
//! guard drops each operator's stream as soon as it ends, and once all of them are gone it closes
//! every exchange below, including those that sit unopened in a join's shared state.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, ready};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::sorts::sort::SortExec;
use flightx_exchange::kernel::compact;
use flightx_planner::plan::{Plan, Runner, partitions};
use futures::{Stream, StreamExt};

use super::feed::Rows;
use super::stand_in::{OwnWay, stand_in};
use crate::turns;

pub(crate) fn over(operator: Plan, below: Vec<Arc<dyn Runner>>) -> Plan {
    let open = Arc::new(OpenStreams { streams: AtomicUsize::new(partitions(&operator)), below });
    stand_in(Arc::clone(&operator), Guard { operator, open })
}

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
    live: Option<(Rows, OpenStream)>,
}

impl Stream for GuardedStream {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some((stream, _)) = &mut self.live else { return Poll::Ready(None) };
        // A cross join can yield batches for minutes without asking a source, which is where
        // DataFusion would give way to other tasks and to cancelling.
        if turns::is_over() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let item = ready!(stream.poll_next_unpin(cx));
        turns::made_progress();
        if item.is_none() {
            self.live = None;
        }
        Poll::Ready(item)
    }
}

impl OwnWay for Guard {
    fn open(self: Arc<Self>, partition: usize, context: Arc<TaskContext>) -> Result<Rows> {
        let mut rows: Rows = self.operator.execute(partition, context)?;
        // Each sorted batch of views keeps all of the sort's strings alive, and a merge above it
        // would be charged for them again and again.
        if self.operator.downcast_ref::<SortExec>().is_some() {
            rows = rows.map(|batch| Ok(compact(&batch?)?)).boxed();
        }
        Ok(GuardedStream { live: Some((rows, OpenStream(Arc::clone(&self.open)))) }.boxed())
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.operator.metrics()
    }
}
