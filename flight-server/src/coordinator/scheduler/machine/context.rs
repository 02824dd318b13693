//! What all queries share, while one event is handled.

use std::time::Instant;

use super::admission::Admission;
use super::events::Order;
use super::splits::LastReaders;
use super::workers::Workers;

pub(super) struct Context<'a> {
    pub admission: &'a mut Admission,
    pub workers: &'a mut Workers,
    pub last_readers: &'a mut LastReaders,
    pub orders: &'a mut Vec<Order>,
    pub now: Instant,
}
