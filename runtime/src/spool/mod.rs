//! A task's two ends under task retry: `output` leaves its pages in a file of the spool, and `input` reads
//! the pages that the scheduler names, all from attempts that have been committed.
//!
//! The index of a file travels with its commit and not in the file, so no reader pays a request for it.

mod input;
mod output;

use serde::{Deserialize, Serialize};

pub(crate) use self::input::SpoolInput;
pub use self::input::read_page;
pub(crate) use self::output::write_lanes;

/// Where one page lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpooledPage {
    pub file: usize,
    pub offset: u64,
    pub bytes: u64,
}

/// The pages of one file by lane. Each of them is in its writer's order.
pub type SpoolIndex = Vec<Vec<SpooledPage>>;

/// Some of a task's pages from one fragment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InputBatch {
    pub fragment: usize,
    pub pages: Vec<SpooledPage>,
    /// There are no more. An input ends only once it has been told so.
    pub is_last: bool,
}
