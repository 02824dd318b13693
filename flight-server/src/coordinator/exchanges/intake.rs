//! What an exchange that takes uploads keeps of them: the buffer that they fill, and their counts.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::SchemaRef;
use flightx_exchange::{OutputBuffer, SpillStore};
use futures::future::BoxFuture;
use parking_lot::Mutex;

use crate::{Error, Result};

/// Gives the exchange, an `E`, its schema, and returns its inlet. That is its home's own buffer, or else one that a
/// query reads.
pub(in crate::coordinator) type Connect<E> =
    Box<dyn Fn(Arc<E>, SchemaRef) -> BoxFuture<'static, Result<OutputBuffer>> + Send + Sync>;

pub(in crate::coordinator) struct Uploads<E> {
    pub(super) connect: Connect<E>,
    pub(super) disk: SpillStore,
    /// Held while the inlet is being made.
    pub(super) connecting: Arc<tokio::sync::Mutex<()>>,
    pub(super) inlet: OnceLock<OutputBuffer>,
    pub(super) counts: Mutex<Counts>,
}

#[derive(Default)]
pub(super) struct Counts {
    pub(super) unnumbered: usize,
    /// The numbered uploads that are under way.
    pub(super) staging: usize,
    /// By producer, the rows of the commit that counts.
    pub(super) committed: BTreeMap<usize, usize>,
}

impl<E> Uploads<E> {
    pub fn new(connect: Connect<E>, disk: SpillStore) -> Self {
        Self {
            connect,
            disk,
            connecting: Arc::default(),
            inlet: OnceLock::new(),
            counts: Mutex::default(),
        }
    }

    pub(super) fn fail(&self, reason: &Error) {
        self.inlet.get().inspect(|inlet| inlet.fail(reason.clone().into()));
    }
}
