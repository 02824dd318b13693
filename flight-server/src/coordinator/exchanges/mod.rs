//! Named exchanges: output buffers on the coordinator that any Flight client may read or feed.
//!
//! This file keeps them by name, and drops those that nobody uses. `statements` creates them, and
//! `front/named.rs` serves Flight's calls on them.

mod named;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use flightx_sql::ExchangeSpec;
use parking_lot::Mutex;

pub(crate) use self::named::Named;
use self::named::unknown;
use crate::node::Resources;
use crate::{Error, Result};

const MAX_EXCHANGES: usize = 1000;

pub(crate) struct Exchanges {
    resources: Arc<Resources>,
    /// By the name in lower case.
    named: Mutex<BTreeMap<String, Arc<Named>>>,
}

impl Exchanges {
    pub fn new(resources: Arc<Resources>) -> Self {
        Self { resources, named: Mutex::default() }
    }

    pub fn create(&self, spec: ExchangeSpec, schema: Option<SchemaRef>) -> Result<Arc<Named>> {
        let key = spec.name.to_lowercase();
        let mut all = self.named.lock();
        if all.contains_key(&key) {
            return Err(Error::conflict(format!("the exchange '{}' already exists", spec.name)));
        } else if all.len() >= MAX_EXCHANGES {
            let message =
                format!("the limit of {MAX_EXCHANGES} named exchanges is reached; drop one");
            return Err(Error::exhausted(message));
        }
        let named = Arc::new(Named::new(spec, schema, &self.resources)?);
        all.insert(key, Arc::clone(&named));
        Ok(named)
    }

    pub fn get(&self, name: &str) -> Result<Arc<Named>> {
        self.named.lock().get(&name.to_lowercase()).cloned().ok_or_else(|| unknown(name))
    }

    pub fn all(&self) -> Vec<Arc<Named>> {
        self.named.lock().values().cloned().collect()
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let named = self.named.lock().remove(&name.to_lowercase()).ok_or_else(|| unknown(name))?;
        named.close(Error::cancelled(format!("the exchange '{name}' was dropped")));
        Ok(())
    }

    pub fn drop_all(&self, reason: &Error) {
        let all = std::mem::take(&mut *self.named.lock());
        all.values().for_each(|named| named.close(reason.clone()));
    }

    pub fn expire(&self) {
        let expired: Vec<_> =
            self.named.lock().extract_if(.., |_, named| named.is_expired()).collect();
        for (_, named) in expired {
            let ExchangeSpec { name, idle_timeout, .. } = &named.spec;
            let message =
                format!("the exchange '{name}' expired after {idle_timeout:?} (idle_timeout)");
            tracing::info!("{}", message.escape_debug());
            named.close(Error::cancelled(message));
        }
    }

    pub fn buffered_bytes(&self) -> usize {
        self.all().iter().filter_map(|named| named.buffer()).map(|b| b.stats().buffered_bytes).sum()
    }

    pub fn is_in_use(&self) -> bool {
        let buffers = self.all().into_iter().filter_map(|named| named.buffer());
        buffers.flat_map(|buffer| buffer.stats().lanes).any(|lane| lane.readers > 0)
    }
}
