//! Distributed SQL over Parquet, on an Arrow Flight exchange.
//!
//! A [`Server`] is a coordinator, with any number of workers inside its process. More join it as a
//! [`Worker`]. A [`Client`] speaks Flight SQL to it, as any other Flight client can. Servers and
//! workers run on threads of their own, so they can be started from any tokio runtime.
//!
//! ```
//! use futures::TryStreamExt;
//!
//! # #[tokio::main]
//! # async fn main() -> flightx::Result<()> {
//! let server = flightx::Server::builder().workers(2).start().await?;
//! let client = server.client().await?;
//! let batches: Vec<_> = client.execute("SHOW WORKERS").await?.try_collect().await?;
//! assert_eq!(batches[0].num_rows(), 2);
//! server.stop().await;
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

mod client;
mod coordinator;
mod error;
mod front;
mod node;
mod options;
mod protocol;
mod security;
mod server;
#[cfg(test)]
mod tests;
mod web;
mod worker;

pub use client::{Client, Rows};
pub use error::{Error, Result};
pub use options::{NodeOptions, format_size, parse_duration, parse_size};
pub use security::Security;
pub use server::{Server, ServerBuilder};
pub use worker::{Worker, WorkerBuilder};

const VERSION: &str = env!("CARGO_PKG_VERSION");
