//! A query as it runs: fragments, grouped into phases.
//!
//! `fragment` makes a [`DistributedPlan`], EXPLAIN prints it, and the scheduler turns each fragment
//! into tasks. It says how many tasks a fragment has, and mostly not where they run.

use std::ops::Range;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::physical_planning_context::{ScalarSubqueryResults, SubqueryIndex};
use datafusion::physical_plan::ExecutionPlan;
use flightx_exchange::internal::Routing;
use flightx_tables::Split;
use serde::Serialize;

use super::place::Place;
use super::settings::Settings;
use super::step::{Step, page_schema};

/// What EXPLAIN prints, and what runs. It can run once.
#[derive(Debug)]
pub struct DistributedPlan {
    /// By id. Fragment 0 yields the result.
    pub fragments: Vec<Fragment>,
    /// In the order they must run.
    pub phases: Vec<Phase>,
    pub settings: Settings,
    /// The drivers of each task.
    pub drivers: usize,
    /// Whether its nodes keep the rows of a shared subplan from phase to phase.
    pub keeps_rows: bool,
    /// Whether it uses up the rows of a named exchange, and so can run only once.
    pub consumes: bool,
    /// Whether each task but the roots leaves its output in the spool, so that it can be run again alone.
    pub is_spooled: bool,
    /// Whether every fragment for a worker is known to survive being sent there.
    pub is_send_checked: bool,
}

/// A tree of fragments that run together: a scalar subquery, a shared subplan, or in the end the query itself.
#[derive(Debug)]
pub struct Phase {
    /// The first is the root. It runs on the coordinator.
    pub fragments: Range<usize>,
    /// For a subquery, where its value goes.
    pub(crate) value: Option<(ScalarSubqueryResults, SubqueryIndex)>,
}

/// A piece of the plan between remote exchanges.
#[derive(Debug)]
pub struct Fragment {
    pub id: usize,
    pub kind: FragmentType,
    pub place: Place,
    /// The worker of each task, by number, if the fragment must run on the homes of an exchange.
    pub workers: Vec<usize>,
    pub routing: Routing,
    /// The fragment that reads this one. A root has none.
    pub consumer: Option<usize>,
    pub sources: Vec<usize>,
    pub scans: Vec<ScanSplits>,
    /// The runtime filters that this fragment's tasks build together.
    pub builds_filters: Vec<usize>,
    pub uses_filters: Vec<usize>,
    /// Whether its rows are those of a shared subplan.
    pub is_kept: bool,
    /// The fragment whose kept rows it reads.
    pub keeper: Option<usize>,
    /// The shared subplan that those rows are of.
    pub reads_subplan: Option<usize>,
    /// The top of its tree of operators.
    pub output: Step,
}

/// What EXPLAIN calls a fragment: one that scans files, works on hashed rows, or has one task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum FragmentType {
    Source,
    Hash,
    Single,
}

/// All splits of one `TableScan` step.
#[derive(Debug)]
pub struct ScanSplits {
    pub id: usize,
    pub splits: Vec<Split>,
}

/// Some splits of one `TableScan` step, on their way to a task.
#[derive(Debug)]
pub struct SplitBatch {
    pub scan: usize,
    pub splits: Vec<Split>,
    /// There are no more. A scan ends only once it has been told so.
    pub is_last: bool,
}

impl DistributedPlan {
    /// The schema of the result's pages.
    pub fn schema(&self) -> Result<SchemaRef> {
        self.fragments[0].page_schema()
    }

    /// The shared subplans that one fragment of this phase reads, and no other then or later. Their rows can
    /// be freed as they are read.
    pub fn last_reads(&self, phase: usize) -> Vec<usize> {
        let reads_of = |phases: &[Phase]| -> Vec<usize> {
            let fragments =
                phases.iter().flat_map(|phase| &self.fragments[phase.fragments.clone()]);
            fragments.filter_map(|fragment| fragment.reads_subplan).collect()
        };
        let mut reads = reads_of(&self.phases[phase..=phase]);
        if !reads.is_empty() {
            let from_now = reads_of(&self.phases[phase..]);
            reads.retain(|subplan| from_now.iter().filter(|other| *other == subplan).count() == 1);
        }
        reads
    }

    /// In a spooled plan for a named exchange: the fragment whose lanes the homes are filled from.
    pub fn last_before_homes(&self) -> Option<&Fragment> {
        let below = |fragment: &Fragment| fragment.sources.first().map(|id| &self.fragments[*id]);
        below(&self.fragments[0])
            .and_then(|next| if next.workers.is_empty() { Some(next) } else { below(next) })
    }
}

impl Phase {
    /// Whether it only works for the phases after it.
    pub fn is_subquery(&self) -> bool {
        self.fragments.start != 0
    }

    /// Hands a subquery's value to the expressions that use it.
    pub fn resolve(&self, value: ScalarValue) -> Result<()> {
        self.value.as_ref().map_or(Ok(()), |(results, index)| results.set(*index, value))
    }
}

impl Fragment {
    pub fn page_schema(&self) -> Result<SchemaRef> {
        page_schema(&self.output.schema(), &self.output.exprs)
    }

    pub fn tasks(&self) -> usize {
        match self.place {
            Place::Spread(tasks) => tasks,
            Place::One | Place::Coordinator => 1,
        }
    }
}
