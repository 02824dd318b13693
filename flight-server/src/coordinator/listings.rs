//! Workers, queries and exchanges as JSON for the web UI, and the same as the rows of SHOW.
//!
//! The rows are made from the JSON, so the two cannot disagree. Keys and columns are public.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::json::ReaderBuilder;
use flightx_sql::Listing;
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::exchanges::Exchanges;
use super::history::History;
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
                    row
                })
                .collect(),
        }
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
