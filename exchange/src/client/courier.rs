//! Carries the acknowledgements and closes of all the lanes that share a connection.
//!
//! One call is in flight at a time, and the next takes all that came meanwhile. So an action never
//! waits for company, and the busier a connection is, the less each one costs.

use std::error::Error as _;
use std::sync::Arc;

use arrow_flight::Action;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tonic::Status;

use crate::Connection;
use crate::wire::action::{LaneAction, Receipt};

/// With names of any usual length, so many fit the body of a batch.
const MAX_BATCH_ACTIONS: usize = 1024;

type Outcome = Result<(), Status>;
type Letter = (LaneAction, oneshot::Sender<Outcome>);

/// What waits for the call in flight. `None` while there is no such call.
#[derive(Clone, Debug, Default)]
pub(crate) struct Courier(Arc<Mutex<Option<Vec<Letter>>>>);

impl Courier {
    /// Returns whether the caller must start the rounds.
    fn post(&self, letter: Letter) -> bool {
        let mut waiting = self.0.lock();
        let was_idle = waiting.is_none();
        waiting.get_or_insert_default().push(letter);
        was_idle
    }

    fn next_round(&self) -> Option<Vec<Letter>> {
        let mut waiting = self.0.lock();
        // A lane that has ended no longer waits for its acknowledgement, and will send its close.
        waiting.as_mut()?.retain(|(_, reply)| !reply.is_closed());
        waiting.take_if(|letters| letters.is_empty());
        let letters = waiting.as_mut()?;
        Some(letters.drain(..letters.len().min(MAX_BATCH_ACTIONS)).collect())
    }
}

/// Returns when the peer has carried out `action`. It must be called in the connection's runtime.
pub(super) async fn deliver(connection: &Connection, action: LaneAction) -> Outcome {
    let (reply, outcome) = oneshot::channel();
    if connection.courier.post((action, reply)) {
        tokio::spawn(make_rounds(connection.clone()));
    }
    outcome.await.unwrap_or_else(|_| Err(Status::unavailable("the connection's runtime stopped")))
}

async fn make_rounds(connection: Connection) {
    while let Some(mut letters) = connection.courier.next_round() {
        if letters.len() > 1 {
            let batch = LaneAction::encode_batch(letters.iter().map(|(action, _)| action));
            let mut done = 0;
            let outcome = call(&connection, batch, &mut done).await;
            let settle = |(_, reply): Letter, outcome| drop(reply.send(outcome));
            letters.drain(..done.min(letters.len())).for_each(|letter| settle(letter, Ok(())));
            // A fault of the connection is everybody's. A refusal is about one of them, or comes from
            // a peer that takes no batches.
            if outcome.as_ref().is_err_and(|status| status.source().is_some()) {
                letters.drain(..).for_each(|letter| settle(letter, outcome.clone()));
            }
        }
        let alone = async |(action, reply): Letter| {
            let _ = reply.send(call(&connection, action.encode(), &mut 0).await);
        };
        join_all(letters.into_iter().map(alone)).await;
    }
}

/// `done` gets the count of a batch's receipt, if one comes.
async fn call(connection: &Connection, action: Action, done: &mut usize) -> Outcome {
    let mut answer = connection.client().do_action(connection.request(action)).await?.into_inner();
    // Reading the answer to its end spares the stream a reset.
    while let Some(result) = answer.message().await? {
        *done = serde_json::from_slice(&result.body).map_or(0, |Receipt { done }| done);
    }
    Ok(())
}
