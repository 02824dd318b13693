//! Hashes rows, measures batches and cuts them into one page per lane. Knows nothing of buffers or sockets.
//!
//! ```text
//! keys -> hash -> group: each lane's row numbers -> plan: how many fit its page -> copy -> page
//! ```
//!
//! `measure` and `copy` are two passes of the same `walk` over a column, so the size of a page is known
//! to the byte before any of it is allocated. `docs/hash.md` defines the hash and the choice of lane.
//!
//! After a change to `unsafe` code, run the tests under AddressSanitizer:
//!
//! ```text
//! RUSTFLAGS=-Zsanitizer=address cargo +nightly test -p flightx-exchange --lib \
//!     --target x86_64-unknown-linux-gnu kernel
//! ```
#![allow(unsafe_code)]

mod cache;
mod column;
mod copy;
mod dictionary;
mod group;
mod hash;
mod isa;
mod measure;
mod page;
mod partitioner;
mod pass;
mod plan;
mod prefetch;
mod rows;
mod size;
mod tail;
#[cfg(test)]
mod tests;
mod text;
mod views;
mod walk;

pub(crate) use column::{Flat, flat};
pub use hash::{Level, hash_rows};
pub use partitioner::Partitioner;
pub(crate) use size::compact_if;
pub use size::{compact, logical_bytes, retained_bytes};
pub(crate) use text::read_text;

const _: () = assert!(
    cfg!(target_endian = "little"),
    "the kernel reads Arrow buffers as little-endian bytes"
);
