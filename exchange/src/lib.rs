//! A columnar exchange on Arrow Flight.
//!
//! Producers put pages (Arrow record batches) into a bounded [`OutputBuffer`], which keeps one lane
//! per consumer. Consumers pull their lane, and a full buffer suspends its producers. There is no
//! rate controller: the slowest link sets the pace, and memory stays flat.
//!
//! | to | use |
//! |---|---|
//! | split rows between threads | [`OutputBuffer::reader`] on a buffer built with [`BufferBuilder::local`] |
//! | offer a buffer to other processes | [`ExchangeService`], alone or mounted in any tonic server |
//! | pull one lane from many producers, resuming after broken connections | [`ExchangeClient`] |
//!
//! ```
//! use std::sync::Arc;
//!
//! use arrow::array::{ArrayRef, Int64Array, RecordBatch};
//! use flightx_exchange::{Distribution, OutputBuffer};
//! use futures::TryStreamExt;
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let keys: ArrayRef = Arc::new(Int64Array::from_iter_values(0..1000));
//! let batch = RecordBatch::try_from_iter([("k", keys)])?;
//! let by_key = Distribution::Hash { keys: vec![0], lanes: 2 };
//! let buffer = OutputBuffer::builder(batch.schema(), by_key).build()?;
//!
//! let mut writer = buffer.writer()?;
//! writer.write(batch).await?;
//! writer.finish()?;
//!
//! let mut rows = 0;
//! for lane in 0..2 {
//!     let pages: Vec<RecordBatch> = buffer.reader(lane)?.try_collect().await?;
//!     rows += pages.iter().map(RecordBatch::num_rows).sum::<usize>();
//! }
//! assert_eq!(rows, 1000);
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

mod buffer;
mod client;
mod conform;
mod deadline;
mod disk;
mod error;
#[doc(hidden)]
pub mod kernel;
mod memory;
mod service;
mod spool;
mod sync;
mod transport;
mod watched;
mod wire;

pub use buffer::{
    BufferBuilder, BufferStats, Distribution, FillHistogram, Flow, LaneState, LaneStats, MAX_LANES,
    OutputBuffer, Reader, Writer,
};
pub use client::{ClientBuilder, Connection, ExchangeClient, Source};
pub use disk::SpillStore;
pub use error::{Error, ErrorKind, Result};
pub use memory::MemoryPool;
pub use service::ExchangeService;
pub use transport::{tuned_endpoint, tuned_server};
pub use wire::send::DirectPages;
pub use wire::{Compression, MAX_MESSAGE_BYTES};

/// What the flightx server shares with this crate. It is not covered by the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use crate::buffer::Routing;
    pub use crate::client::{Outage, until_released};
    pub use crate::conform::conform;
    pub use crate::disk::{Appender, Extent, StagedPages, read_pages};
    pub use crate::error::{is_cancellation, panic_text};
    pub use crate::service::{act, serve_plain, serve_skipping, ticket_lane, ticket_row};
    pub use crate::spool::{SpoolEncoder, decode_spooled};
    pub use crate::transport::{SILENCE, accept, serve_connection};
    pub use crate::watched::watched_channel;
    pub use crate::wire::action::LaneAction;
    pub use crate::wire::ipc::{Decoded, Decoder};
    pub use crate::wire::message::Message;
    pub use crate::wire::plain::{plain_schema, to_plain};
    pub use crate::wire::send::{Messages, respond};
}
