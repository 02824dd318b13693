//! CSV and JSON files as tables, and rows as CSV and JSON.
//!
//! ```text
//! planning   sample (decode, dialect, records | objects -> shape) -> guess -> table: columns, and a layout for each file
//! scanning   scan (cuts, decode) -> csv_rows (records) | json_rows (objects) -> convert (values)
//! writing    write
//! ```
//!
//! Values are read as text first, and become their column's type only if that loses nothing.

mod convert;
mod csv_rows;
mod cuts;
mod decode;
mod dialect;
mod fault;
mod guess;
mod json_rows;
mod layout;
mod objects;
mod options;
mod quotes;
mod records;
mod sample;
mod scan;
mod shape;
mod table;
mod values;
pub mod write;

pub use self::options::TextOptions;
pub(crate) use self::sample::{Sample, sample};
pub(crate) use self::scan::TextSource;
pub(crate) use self::table::footers;
