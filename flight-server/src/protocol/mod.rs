//! What nodes say to each other, and the little that flightx adds to Flight for its clients.
//!
//! A coordinator and each worker share one DoExchange stream, on a connection that carries no pages.
//! `messages` and `homes` have what they send on it, `link` keeps it going across broken connections, and `ids`
//! names what the messages are about. Pages do not pass here: they are `flightx-exchange`'s.

mod calls;
mod clients;
mod fault;
mod homes;
mod ids;
mod link;
mod messages;

pub(crate) use self::clients::{COOKIE, Notes, PROBE_COOKIE, SAME_CONNECTION};
pub(crate) use self::fault::Fault;
pub(crate) use self::homes::{
    EndpointNews, HomeOrder, HomePulse, HomeReport, HomeSpec, PartitionReport, PartitionState,
    RESULT_PREFIX,
};
pub(crate) use self::ids::{NodeId, PhaseId, QueryId, TaskId};
pub(crate) use self::link::{
    EMBEDDED_RECONNECT_TIMEOUT, Ending, HEARTBEAT, Link, NO_BODY, Wire, decode, encode,
};
pub(crate) use self::messages::{
    Address, EncodedTask, FromWorker, Hello, NodeStatus, PhaseSpec, PrepareBody, RowTotals,
    TaskInput, TaskSpec, TaskUpdate, ToWorker, Unreached, Welcome, build,
};
