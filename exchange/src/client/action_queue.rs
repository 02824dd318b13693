//! Queues the acknowledgements and closes of all the lanes that share a connection.
//!
//! One call is in flight at a time, and the next takes all that came meanwhile. So an action never
//! waits for company, and the busier a connection is, the less each one costs.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tonic::Status;

use crate::wire::action::LaneAction;

/// With names of any usual length, so many fit the body of a batch.
const MAX_BATCH_ACTIONS: usize = 1024;

pub(super) type Outcome = Result<(), Status>;
pub(super) type QueuedAction = (LaneAction, oneshot::Sender<Outcome>);

/// What waits for the call in flight. `None` while there is no such call.
#[derive(Clone, Debug, Default)]
pub(crate) struct ActionQueue(Arc<Mutex<Option<Vec<QueuedAction>>>>);

impl ActionQueue {
    /// Returns whether the caller must start sending.
    pub fn post(&self, one: QueuedAction) -> bool {
        let mut waiting = self.0.lock();
        let was_idle = waiting.is_none();
        waiting.get_or_insert_default().push(one);
        was_idle
    }

    pub fn next_batch(&self) -> Option<Vec<QueuedAction>> {
        let mut waiting = self.0.lock();
        // A lane that has ended no longer waits for its acknowledgement, and will send its close.
        waiting.as_mut()?.retain(|(_, reply)| !reply.is_closed());
        waiting.take_if(|queued| queued.is_empty());
        let queued = waiting.as_mut()?;
        Some(queued.drain(..queued.len().min(MAX_BATCH_ACTIONS)).collect())
    }
}
