//! What a node gives a task of the outside: its inputs, and a way to the scheduler.
//!
//! The runtime knows only the [`Host`] trait. Here an input on the same node becomes a reference to
//! its buffer, and one on another node a DoGet stream.

use std::fmt;
use std::sync::Arc;

use datafusion::common::DataFusionError;
use flightx_exchange::internal::until_released;
use flightx_exchange::{ExchangeService, Source};
use flightx_runtime::{Host, KeyFilter};
use tokio::sync::SetOnce;

use super::peers::Peers;
use crate::protocol::{PhaseSpec, TaskId, TaskInput, TaskSpec};
use crate::{Error, Result};

/// Takes what running tasks have to tell the scheduler.
pub(crate) trait Reporter: Send + Sync {
    fn filter_part(&self, task: TaskId, id: usize, part: KeyFilter);

    fn splits_wanted(&self, task: TaskId, scan: usize);
}

/// What the hosts of one phase share on one node.
pub(super) struct PhaseHost {
    pub spec: PhaseSpec,
    pub buffers: ExchangeService,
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
    pub fn new(
        spec: PhaseSpec,
        buffers: ExchangeService,
        peers: Arc<Peers>,
        reporter: Box<dyn Reporter>,
    ) -> Arc<Self> {
        Arc::new(Self { spec, buffers, peers, reporter, released: Arc::default() })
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
        Err(DataFusionError::External(Box::new(flightx_exchange::Error::from(error))))
    }

    fn report_filter(&self, id: usize, part: KeyFilter) {
        self.phase.reporter.filter_part(self.spec.id, id, part);
    }

    fn want_splits(&self, scan: usize) {
        self.phase.reporter.splits_wanted(self.spec.id, scan);
    }
}
