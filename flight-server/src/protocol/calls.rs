//! The messages of a control stream that wait for an answer.
//!
//! Each gets a number, which its answer brings back. When the stream ends for good, all that still wait
//! fail with the reason, and so does any later one.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct Calls(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    last_number: u64,
    answers: HashMap<u64, oneshot::Sender<Result<usize>>>,
    ending: Option<Error>,
}

impl Calls {
    /// The number of a new call, and its answer. Most answers are just 0.
    pub(super) fn begin(&self) -> (u64, impl Future<Output = Result<usize>> + use<>) {
        let (answer, answered) = oneshot::channel();
        let waiting = &mut *self.0.lock();
        waiting.last_number += 1;
        match &waiting.ending {
            Some(reason) => drop(answer.send(Err(reason.clone()))),
            None => drop(waiting.answers.insert(waiting.last_number, answer)),
        }
        (waiting.last_number, async { answered.await.map_err(|_| Error::stopping())? })
    }

    pub fn answered(&self, call: u64, answer: Result<usize>) {
        if let Some(waiting) = self.0.lock().answers.remove(&call) {
            let _ = waiting.send(answer);
        }
    }

    pub fn end(&self, reason: &Error) {
        let waiting = &mut *self.0.lock();
        waiting.ending = Some(reason.clone());
        waiting.answers.drain().for_each(|(_, answer)| drop(answer.send(Err(reason.clone()))));
    }

    /// Why the stream has ended, if it has.
    pub fn ending(&self) -> Option<Error> {
        self.0.lock().ending.clone()
    }
}
