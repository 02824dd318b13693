//! What a distributed plan is made of. The rest of the planner builds these, and the runtime runs them.
//!
//! A [`DistributedPlan`] is a list of [`Fragment`]s in [`Phase`]s. A fragment is a tree of
//! DataFusion's operators and of flightx's own, the [`Step`]s. A step does nothing until a task gives
//! it a [`Runner`], and a task reports on itself in [`TaskStats`].

mod fragments;
mod homes;
mod operators;
mod place;
mod scan;
mod settings;
mod stats;
mod step;

use std::sync::Arc;

use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::ExecutionPlan;
pub use flightx_exchange::internal::Routing;

pub use self::fragments::{DistributedPlan, Fragment, FragmentType, Phase, ScanSplits, SplitBatch};
pub use self::homes::Homes;
pub use self::operators::{follows_probe, is_understood};
pub use self::place::Place;
pub use self::scan::{LARGEST_SPLIT_BYTES, Scan};
pub(crate) use self::settings::JoinDistribution;
pub use self::settings::{ResultEndpoints, Retry, ServeFrom, Settings};
pub use self::stats::{
    Activity, BufferSummary, FilterStats, HotKey, LaneSummary, OperatorStats, TaskStats, Times,
};
pub use self::step::{
    FilterSpec, Op, Runner, Step, nullable, ordering, page_schema, partitions, with_unpacked,
};

/// An operator, with all that is below it.
pub type Plan = Arc<dyn ExecutionPlan>;
pub type Expr = Arc<dyn PhysicalExpr>;
