//! COPY: a query's rows as Parquet files, which appear all at once or not at all.
//!
//! The coordinator checks the target (`target`), each driver of the last fragment writes hidden files
//! (`write`), and the coordinator renames them when all have reported (`target` again).

mod existing;
mod options;
mod spec;
mod target;
mod write;

pub use self::options::parse_flag;
pub use self::spec::{WriteSpec, WriterId, WrittenFile};
pub use self::target::{CopyRequest, CopyTarget};
pub use self::write::write;
