//! COPY: a query's rows as files, which appear all at once or not at all.
//!
//! The coordinator checks the target (`target`, `existing`, `adding`), each driver of the last fragment writes
//! hidden files (`write`, `pending`, `files`, `encoder`), and the coordinator renames them when all have reported
//! (`commit`). `portable` and `lineage` see to it that other programs can read the Parquet.

mod adding;
mod commit;
mod encoder;
mod existing;
mod files;
mod lineage;
mod options;
mod pending;
mod portable;
mod spec;
mod target;
mod write;

pub use self::spec::{WriteSpec, WriterId, WrittenFile};
pub use self::target::{CopyRequest, CopyTarget};
pub use self::write::write;
