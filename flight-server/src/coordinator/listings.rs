//! Workers, queries and exchanges as JSON for the web UI, and the same as the rows of SHOW.
//!
//! The rows are made from the JSON, so the two cannot disagree. Keys and columns are public.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::json::ReaderBuilder;
use flightx_sql::Listing;
use serde_json::{Value, json};

use super::cluster::{Cluster, Departure};
use super::exchanges::Exchanges;
use super::history::{History, epoch_ms};
use crate::Result;
use crate::node::listener;

pub(super) fn schema(listing: Listing) -> SchemaRef {
    // A column that begins with # is a number.
    let columns = match listing {
        Listing::Workers => {
            "name url state #cores version #tasks #buffered_bytes #memory_bytes #memory_limit_bytes \
             #rows_scanned #rows_joined #rows_aggregated"
        }
        Listing::Queries => "id state #elapsed_ms #rows #network_bytes #attempt sql error",
        Listing::Exchanges => {
            "name #partition state #readers #rows_in #rows_out #buffered_bytes #spilled_bytes error \
             node"
        }
    };
    let field = |column: &str| match column.strip_prefix('#') {
        Some(name) => Field::new(name, DataType::Int64, true),
        None => Field::new(column, DataType::Utf8, true),
    };
    Arc::new(Schema::new(columns.split(' ').map(field).collect::<Vec<_>>()))
}

#[derive(Clone)]
pub(crate) struct Listings {
    pub(super) cluster: Arc<Cluster>,
    pub(super) history: Arc<History>,
    pub(super) exchanges: Arc<Exchanges>,
}

impl Listings {
    pub async fn json(&self, listing: Listing) -> Vec<Value> {
        match listing {
            Listing::Queries => self.history.all().iter().map(|query| query.summary()).collect(),
            Listing::Exchanges => {
                self.exchanges.refresh().await;
                self.exchanges.all().iter().map(|named| named.summary()).collect()
            }
            Listing::Workers => (self.cluster.all().iter())
                .map(|worker| {
                    let mut row = json!(worker.status());
                    row["name"] = json!(worker.id.to_string());
                    row["url"] = json!(listener::from_here(worker.url()));
                    row["state"] = json!(worker.state());
                    row["cores"] = json!(worker.cores);
                    row["version"] = json!(crate::VERSION);
                    row["silent_ms"] = json!(worker.silence().map(|time| time.as_millis() as u64));
                    row
                })
                .collect(),
        }
    }

    /// The workers that have been lost or have left, newest first.
    pub fn gone_workers(&self) -> Vec<Value> {
        let row = |Departure { id, url, at, loss }| {
            json!({
                "name": id.to_string(),
                "url": listener::from_here(&url),
                "state": if loss.is_some() { "lost" } else { "drained" },
                "at_ms": epoch_ms(at),
                "reason": loss,
            })
        };
        self.cluster.departures().into_iter().map(row).collect()
    }

    /// The queries that have `wanted` in their SQL, id, state or error, in any letter case.
    pub fn queries_with(&self, wanted: &str) -> Vec<Value> {
        let wanted = wanted.trim().to_lowercase();
        let found = self.history.all().into_iter().filter_map(|query| {
            let excerpt = query.find(&wanted)?;
            let mut summary = query.summary();
            summary["excerpt"] = json!(excerpt);
            Some(summary)
        });
        found.collect()
    }

    pub(super) async fn rows(&self, listing: Listing) -> Result<RecordBatch> {
        let mut rows = self.json(listing).await;
        if listing == Listing::Exchanges {
            let partitions = |mut exchange: Value| {
                let Value::Array(mut partitions) = exchange["partitions"].take() else {
                    return Vec::new();
                };
                partitions.iter_mut().for_each(|row| row["name"] = exchange["name"].clone());
                partitions
            };
            rows = rows.into_iter().flat_map(partitions).collect();
        }
        let schema = schema(listing);
        let mut decoder = ReaderBuilder::new(Arc::clone(&schema))
            .with_batch_size(rows.len().max(1))
            .build_decoder()?;
        decoder.serialize(&rows)?;
        Ok(decoder.flush()?.unwrap_or_else(|| RecordBatch::new_empty(schema)))
    }
}
