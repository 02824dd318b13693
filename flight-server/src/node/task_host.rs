//! What a node gives a task of the outside: its inputs, its homes, and a way to the scheduler.
//!
//! The runtime knows only the [`Host`] trait. Here an input on the same node becomes a reference to
//! its buffer, and one on another node a DoGet stream.

use std::fmt;
use std::sync::Arc;

use datafusion::common::DataFusionError;
use flightx_exchange::internal::until_released;
use flightx_exchange::{ExchangeService, OutputBuffer, Reader, Source};
use flightx_runtime::{Host, KeyFilter};
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use tokio::sync::SetOnce;

use super::Node;
use super::homes::NodeHomes;
use super::peers::Peers;
use crate::protocol::{PhaseSpec, TaskId, TaskInput, TaskSpec};
use crate::{Error, Result};

/// Takes what running tasks have to tell the scheduler.
pub(crate) trait Reporter: Send + Sync {
    fn filter_part(&self, task: TaskId, id: usize, part: KeyFilter);

    fn splits_wanted(&self, task: TaskId, scan: usize);

    fn input_wanted(&self, task: TaskId, fragment: usize);

    fn take_turns(&self, task: TaskId, rows: usize) -> BoxFuture<'static, Result<usize>>;
}

/// What the hosts of one phase share on one node.
pub(super) struct PhaseHost {
    pub spec: PhaseSpec,
    pub buffers: ExchangeService,
    homes: Arc<NodeHomes>,
    peers: Arc<Peers>,
    reporter: Box<dyn Reporter>,
    /// Once one node has released the phase, all the others do.
    pub released: Arc<SetOnce<()>>,
}

pub(super) struct TaskHost {
    pub phase: Arc<PhaseHost>,
    pub spec: TaskSpec,
}

impl PhaseHost {
    pub fn new(spec: PhaseSpec, node: &Node, reporter: Box<dyn Reporter>) -> Arc<Self> {
        Arc::new(Self {
            spec,
            buffers: node.buffers.clone(),
            homes: Arc::clone(&node.homes),
            peers: Arc::clone(&node.peers),
            reporter,
            released: Arc::default(),
        })
    }

    fn source(&self, input: &TaskInput, lane: usize) -> Result<Source> {
        let name = input.task.buffer_name();
        if input.node == self.spec.receiver {
            return Ok(Source::local(self.buffers.buffer(&name)?, lane));
        }
        let address = self.spec.addresses.get(&input.node);
        let address = address.ok_or_else(|| Error::failed("a task is on no node"))?;
        let source = Source::remote(self.peers.connection(address)?, name, lane);
        Ok(until_released(source, Arc::clone(&self.released)))
    }
}

impl fmt::Debug for TaskHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.spec.id.fmt(f)
    }
}

impl Host for TaskHost {
    fn sources(&self, fragment: usize) -> Result<Vec<Source>, DataFusionError> {
        let inputs = self.spec.inputs.iter().filter(|input| input.task.fragment == fragment);
        let sources = inputs.map(|input| self.phase.source(input, self.spec.id.index));
        let error = match sources.collect::<Result<Vec<_>>>() {
            Ok(sources) if !sources.is_empty() => return Ok(sources),
            // No source at all would look like no rows.
            Ok(_) => Error::failed(format!("a task was given no input from fragment {fragment}")),
            Err(error) => error,
        };
        Err(external(error))
    }

    fn report_filter(&self, id: usize, part: KeyFilter) {
        self.phase.reporter.filter_part(self.spec.id, id, part);
    }

    fn want_splits(&self, scan: usize) {
        self.phase.reporter.splits_wanted(self.spec.id, scan);
    }

    fn want_input(&self, fragment: usize) {
        self.phase.reporter.input_wanted(self.spec.id, fragment);
    }

    fn take_turns(&self, rows: usize) -> BoxFuture<'static, Result<usize, DataFusionError>> {
        self.phase.reporter.take_turns(self.spec.id, rows).map_err(external).boxed()
    }

    fn home_buffer(&self, id: u64) -> Result<OutputBuffer, DataFusionError> {
        self.phase.homes.get(id).and_then(|home| home.buffer()).map_err(external)
    }

    fn home_readers(&self, id: u64) -> Result<Vec<Reader>, DataFusionError> {
        self.phase.homes.get(id).and_then(|home| home.readers()).map_err(external)
    }
}

fn external(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(flightx_exchange::Error::from(error)))
}
