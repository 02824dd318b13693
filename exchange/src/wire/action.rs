//! The actions by which a reader acknowledges pages and closes lanes, alone or in a batch.
//!
//! Each is a DoAction with a JSON body. A batch is carried out in order up to its first error, and its
//! receipt says how far it got.

use arrow_flight::Action;
use futures::stream::{self, BoxStream, StreamExt};
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::{Error, Result};

const ACKNOWLEDGE: &str = "acknowledge";
const CLOSE: &str = "close";
const BATCH: &str = "lane_batch";

/// Each action's type, and what `ListActions` says of it.
pub(crate) const ACTIONS: [(&str, &str); 3] = [
    (ACKNOWLEDGE, "Frees the pages of a partition that have been consumed"),
    (CLOSE, "Gives up a partition, so that it holds nobody up"),
    (BATCH, "Carries out several of 'acknowledge' and 'close', in order"),
];

const MAX_BATCH_BYTES: usize = 1 << 20;

type Reply<T> = std::result::Result<T, Status>;
type Answer = BoxStream<'static, Reply<arrow_flight::Result>>;

/// How many of a batch's actions were carried out.
#[derive(Serialize, Deserialize)]
pub(crate) struct Receipt {
    pub done: usize,
}

/// One thing that a reader tells a lane. As JSON it is an item of a batch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum LaneAction {
    Acknowledge(Acknowledge),
    Close(Close),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Acknowledge {
    pub name: String,
    pub partition: usize,
    pub page: u64,
    pub window: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Close {
    pub name: String,
    pub partition: usize,
}

impl LaneAction {
    /// The name of the buffer that it is for.
    pub fn buffer(&self) -> &str {
        let (Self::Acknowledge(Acknowledge { name, .. }) | Self::Close(Close { name, .. })) = self;
        name
    }

    /// The lane that it is for.
    pub fn partition(&self) -> usize {
        match self {
            Self::Acknowledge(body) => body.partition,
            Self::Close(body) => body.partition,
        }
    }

    /// As a call of its own.
    pub fn encode(&self) -> Action {
        match self {
            Self::Acknowledge(body) => Action::new(ACKNOWLEDGE, to_json(body)),
            Self::Close(body) => Action::new(CLOSE, to_json(body)),
        }
    }

    pub(crate) fn encode_batch<'a>(actions: impl Iterator<Item = &'a Self>) -> Action {
        Action::new(BATCH, to_json(&Vec::from_iter(actions)))
    }

    /// All that a call asks for. It is `None` if the action is not the exchange's.
    pub fn decode(Action { r#type: kind, body }: &Action) -> Option<Result<Vec<Self>>> {
        let actions = match kind.as_str() {
            ACKNOWLEDGE => serde_json::from_slice(body).map(|body| vec![Self::Acknowledge(body)]),
            CLOSE => serde_json::from_slice(body).map(|body| vec![Self::Close(body)]),
            // Before it is read, since the items take several times the memory of their text.
            BATCH if body.len() > MAX_BATCH_BYTES => {
                return Some(Err(Error::invalid("the body of a batch may take at most 1 MiB")));
            }
            BATCH => serde_json::from_slice(body),
            _ => return None,
        };
        Some(actions.map_err(|cause| {
            Error::invalid(format!("the body of the action '{kind}' is garbled: {cause}"))
        }))
    }

    /// Has `act` do all that `action` asks for, up to the first error, and returns the call's answer.
    /// It is `None` if the action is not the exchange's.
    pub(crate) fn carry_out(
        action: &Action,
        mut act: impl FnMut(&Self) -> Reply<()>,
    ) -> Option<Reply<Answer>> {
        let mut done = 0;
        let outcome = match Self::decode(action)? {
            Ok(actions) => actions.iter().try_for_each(|action| act(action).map(|()| done += 1)),
            Err(error) => Err(error.into()),
        };
        Some(Self::answer(action, done, outcome))
    }

    /// The answer to `action`, of which `done` parts were carried out before `outcome`.
    pub fn answer(action: &Action, done: usize, outcome: Reply<()>) -> Reply<Answer> {
        if action.r#type != BATCH || done == 0 {
            return outcome.map(|()| stream::empty().boxed());
        }
        let receipt = arrow_flight::Result::new(to_json(&Receipt { done }));
        let answer = [Ok(receipt)].into_iter().chain(outcome.err().map(Err));
        Ok(stream::iter(answer).boxed())
    }
}

fn to_json(body: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(body).expect("text and numbers always serialise")
}
