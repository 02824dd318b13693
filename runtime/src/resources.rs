//! What a task is given by its node, and what its operators share.
//!
//! The node fills in a [`TaskSetup`]. The task adds its clock and its view of the memory pool, and
//! hands the whole to each runner as [`TaskResources`].

use std::fmt::Debug;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use datafusion::common::Result;
use flightx_exchange::{Compression, OutputBuffer, Reader, Source, SpillStore};
use flightx_planner::plan::Settings;
use flightx_tables::SpoolFolder;
use futures::future::BoxFuture;

use crate::clock::Clock;
use crate::filters::{FilterBoard, KeyFilter};
use crate::kept::KeptStore;
use crate::key_sample::KeySample;
use crate::memory::TaskMemory;

/// A task's only way to other tasks and to the scheduler.
pub trait Host: Debug + Send + Sync {
    /// This task's lane in each task of `fragment`. It is asked when the task starts.
    fn sources(&self, fragment: usize) -> Result<Vec<Source>>;

    /// Takes this task's part of a runtime filter.
    fn report_filter(&self, id: usize, part: KeyFilter);

    /// Asks for more splits of a scan. They come through [`Task::add_splits`](crate::Task::add_splits).
    fn want_splits(&self, scan: usize);

    /// Asks for more of a fragment's spooled pages. They come through [`Task::add_input`](crate::Task::add_input).
    fn want_input(&self, fragment: usize);

    /// Claims the next `rows` turns in a round of partitions that all tasks share, and yields the first.
    fn take_turns(&self, rows: usize) -> BoxFuture<'static, Result<usize>>;

    /// The buffer to write to, of this node's home with this id.
    fn home_buffer(&self, id: u64) -> Result<OutputBuffer>;

    /// A reader for each partition that a query reads of this node's home with this id.
    fn home_readers(&self, id: u64) -> Result<Vec<Reader>>;
}

/// A task's place in the spool, under task retry.
#[derive(Debug)]
pub struct Spooling {
    pub folder: SpoolFolder,
    /// The number of the file to write. A root has none.
    pub file: Option<usize>,
    /// The fragment whose output stands for the rows of the shared subplan that the task reads.
    pub keeper: Option<usize>,
}

#[derive(Debug)]
pub struct TaskSetup {
    pub host: Arc<dyn Host>,
    /// How errors name the node.
    pub node: String,
    /// Under task retry.
    pub spool: Option<Spooling>,
    /// This task's index in its fragment.
    pub index: usize,
    /// How many tasks the fragment has.
    pub tasks: usize,
    /// How many tasks read this one's output.
    pub consumers: usize,
    /// Tells this run of the task from any other, in the names of the files that it writes.
    pub attempt: String,
    /// By this node's clock.
    pub query_began: SystemTime,
    pub sizes: BufferSizes,
    pub compression: Compression,
    /// For the joins and windows that do not fit into memory.
    pub disk: SpillStore,
    /// Shared with the node's other tasks of the same phase.
    pub filters: Arc<FilterBoard>,
    /// Shared with the node's tasks of the query's other phases.
    pub kept: Arc<KeptStore>,
    /// The shared subplans whose rows are not needed again once they have been read.
    pub last_reads: Vec<usize>,
    /// After this a scan starts without its filters, and uses them from whenever they come.
    pub filter_wait: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct BufferSizes {
    /// The node's limit.
    pub(crate) memory_bytes: usize,
    pub(crate) page_bytes: usize,
    pub(crate) output_bytes: usize,
    /// Of an exchange client, and of a local exchange.
    pub(crate) input_bytes: usize,
}

impl BufferSizes {
    /// The session's sizes, shrunk to what suits a node with this memory limit.
    pub fn new(settings: &Settings, memory_bytes: usize) -> Self {
        let largest_buffer = (memory_bytes / 16).max(1);
        Self {
            memory_bytes,
            page_bytes: settings.page_size.0.min((memory_bytes / 512).max(1)),
            output_bytes: settings.output_buffer_size.0.min(largest_buffer),
            input_bytes: settings.exchange_buffer_size.0.min(largest_buffer),
        }
    }

    /// Shrinks the pages for a node whose tasks each read from up to `nodes` others, and whose memory is
    /// shared by `sharers`. The page that is reserved for each source then stays a small part of it.
    pub fn among(mut self, nodes: usize, sharers: usize) -> Self {
        let affordable_bytes = self.memory_bytes / 64 / nodes.max(1) / sharers.max(1);
        self.page_bytes = self.page_bytes.min(affordable_bytes.max(1 << 10));
        self
    }

    /// Shrinks the buffers that a task has on the result's way to the client: its output, and for
    /// the root also its inputs. That way has one lane and no skew to absorb, and whatever waits
    /// there for a slow client is only memory lost.
    pub fn toward_client(mut self, is_root: bool) -> Self {
        let short = |bytes: usize| (bytes / 8).max(4 << 20).min(bytes);
        self.output_bytes = short(self.output_bytes);
        if is_root {
            self.input_bytes = short(self.input_bytes);
        }
        self
    }
}

impl TaskSetup {
    /// Whether the task's output goes to the spool.
    pub(crate) fn is_spooled(&self) -> bool {
        self.spool.as_ref().is_some_and(|spool| spool.file.is_some())
    }
}

#[derive(Debug)]
pub(crate) struct TaskResources {
    pub setup: TaskSetup,
    pub batch_rows: usize,
    pub clock: Arc<Clock>,
    /// If it fills a home: where its rows really go, and their keys.
    pub home: OnceLock<(OutputBuffer, Arc<KeySample>)>,
    pub memory: Arc<TaskMemory>,
}
