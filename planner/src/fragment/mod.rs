//! From a logical plan to fragments: DataFusion optimises, `place` puts in the exchanges, and this
//! file cuts the plan at the remote ones.

mod piece;
mod place;

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, ScalarValue, internal_datafusion_err};
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::logical_expr::physical_planning_context::{ScalarSubqueryResults, SubqueryIndex};
use datafusion::physical_plan::ExecutionPlan;
use serde::{Deserialize, Serialize};

use self::place::Placer;
pub(crate) use self::place::{follows_probe, is_understood};
use crate::optimizer::windows::{merge_zeros, rewrite_windows};
use crate::scan::Scan;
use crate::settings::Settings;
pub use crate::step::Routing;
use crate::step::{Op, Step};
use crate::task::{TaskPlan, page_schema};
use crate::{Plan, codec, filters, optimizer};

/// Where a piece of the plan may run. When pieces share a fragment, the greatest wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Place {
    /// It is correct in any number of tasks, and this many would suit it.
    Spread(usize),
    /// It is correct only in one task.
    One,
    /// It is in the coordinator's memory, or cannot be sent.
    Coordinator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum FragmentType {
    Source,
    Hash,
    Single,
}

/// The nodes that a query may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cluster {
    pub workers: usize,
    pub cores: usize,
}

/// When each fragment is encoded and decoded, so that one which cannot be sent stays on the
/// coordinator. That is a twentieth of a small query's time, and seldom finds anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trial {
    Always,
    /// A plan of one phase fails to be sent before any of it has run, and can then be made again.
    IfSeveralPhases,
}

/// A piece of the plan between remote exchanges.
#[derive(Debug)]
pub struct Fragment {
    pub id: usize,
    pub kind: FragmentType,
    pub place: Place,
    pub routing: Routing,
    /// The fragment that reads this one. A root has none.
    pub consumer: Option<usize>,
    pub sources: Vec<usize>,
    /// The runtime filters that this fragment's tasks build together.
    pub builds_filters: Vec<usize>,
    pub uses_filters: Vec<usize>,
    pub(crate) output: Step,
}

/// A tree of fragments that run together: a scalar subquery, or in the end the query itself.
#[derive(Debug)]
pub struct Phase {
    /// The first is the root. It runs on the coordinator.
    pub fragments: std::ops::Range<usize>,
    value: Option<(ScalarSubqueryResults, SubqueryIndex)>,
}

/// What EXPLAIN prints, and what runs. It can run once.
#[derive(Debug)]
pub struct DistributedPlan {
    /// By id. Fragment 0 yields the result.
    pub fragments: Vec<Fragment>,
    /// In the order they must run.
    pub phases: Vec<Phase>,
    pub settings: Settings,
    is_tried: bool,
}

/// Writes the result to files instead of returning it.
#[derive(Clone, Debug)]
pub struct WriteTo {
    /// Passed to [`Host::write`](crate::task::Host::write).
    pub spec: String,
    pub one_writer: bool,
}

impl DistributedPlan {
    /// `state` must have been built with [`optimizer::rules`], and have optimised `query`.
    pub async fn new(
        mut state: SessionState,
        query: &LogicalPlan,
        cluster: Cluster,
        write: Option<WriteTo>,
        trial: Trial,
    ) -> Result<Self> {
        let options = state.config_mut().options_mut();
        let mut settings = Settings::of(options);
        let drivers = *settings.drivers.get_or_insert(cluster.cores.max(1));
        settings.workers = cluster.workers.max(1);
        optimizer::configure(options, drivers);
        options.extensions.insert(settings.clone());

        let query = rewrite_windows(query.clone(), |window, input| {
            Ok(codec::fold_window_filter(window)? | merge_zeros(window, input)?)
        })?;
        let mut physical = optimizer::physical_plan(&state, &query).await?;
        if settings.runtime_filters {
            physical = filters::insert(physical, &settings)?;
        }
        let reads_files = physical.exists(|node| Ok(Scan::of(&**node).is_some()))?;
        let mut placer = Placer::new(&settings, drivers, reads_files);
        let root = placer.root(&physical, write)?;
        let subqueries = placer.subqueries;

        let is_tried = trial == Trial::Always || !subqueries.is_empty();
        let mut plan = Self { fragments: Vec::new(), phases: Vec::new(), settings, is_tried };
        let context = is_tried.then(|| TaskContext::from(&state));
        let main = Phase { fragments: plan.cut_tree(root, context.as_ref())?, value: None };
        for (root, results, index) in subqueries {
            let fragments = plan.cut_tree(root, context.as_ref())?;
            plan.phases.push(Phase { fragments, value: Some((results, index)) });
        }
        plan.phases.push(main);
        Ok(plan)
    }

    /// Whether it has had its [`Trial`].
    pub fn is_tried(&self) -> bool {
        self.is_tried
    }

    /// The schema of the result's pages.
    pub fn schema(&self) -> Result<SchemaRef> {
        self.fragments[0].schema()
    }

    pub fn needs_workers(&self) -> bool {
        self.fragments.iter().any(|fragment| fragment.place != Place::Coordinator)
    }

    fn cut_tree(
        &mut self,
        root: Step,
        trial: Option<&TaskContext>,
    ) -> Result<std::ops::Range<usize>> {
        let first = self.fragments.len();
        self.cut(root, None, trial)?;
        Ok(first..self.fragments.len())
    }

    /// Makes a fragment of `output`, and then of each producer below it. Returns its id.
    fn cut(
        &mut self,
        output: Step,
        consumer: Option<usize>,
        trial: Option<&TaskContext>,
    ) -> Result<usize> {
        let Op::Output { routing, place } = output.op else {
            return Err(internal_datafusion_err!("a fragment must end in an output"));
        };
        let id = self.fragments.len();
        self.fragments.push(Fragment {
            id,
            kind: FragmentType::Single,
            place,
            routing,
            consumer,
            sources: Vec::new(),
            builds_filters: Vec::new(),
            uses_filters: Vec::new(),
            output: output.clone(),
        });
        let body = Arc::clone(output.input()?).transform_down(|node| self.detach(node, id, trial));
        let fragment = &mut self.fragments[id];
        fragment.output.input = Some(body.data()?);
        let is_stuck = |context| !codec::can_send(&fragment.output, context);
        if place != Place::Coordinator && trial.is_some_and(is_stuck) {
            fragment.place = Place::Coordinator;
        }
        if fragment.kind == FragmentType::Single && matches!(fragment.place, Place::Spread(_)) {
            fragment.kind = FragmentType::Hash;
        }
        Ok(id)
    }

    fn detach(
        &mut self,
        node: Plan,
        id: usize,
        trial: Option<&TaskContext>,
    ) -> Result<Transformed<Plan>> {
        if Scan::of(&*node).is_some() {
            self.fragments[id].kind = FragmentType::Source;
        }
        let Some(step) = node.downcast_ref::<Step>() else { return Ok(Transformed::no(node)) };
        let mut step = step.clone();
        let ids =
            |filters: &[filters::FilterSpec]| filters.iter().map(|f| f.id).collect::<Vec<_>>();
        match &mut step.op {
            Op::CollectKeys { filters } => self.fragments[id].builds_filters.extend(ids(filters)),
            Op::RuntimeFilter { filters } => self.fragments[id].uses_filters.extend(ids(filters)),
            Op::RemoteSource { fragment, .. } | Op::RemoteMerge { fragment, .. } => {
                let producer = step.input.take();
                let producer = producer.as_ref().and_then(|plan| plan.downcast_ref::<Step>());
                let producer = producer.ok_or_else(|| internal_datafusion_err!("no producer"))?;
                *fragment = self.cut(producer.clone(), Some(id), trial)?;
                self.fragments[id].sources.push(*fragment);
                return Ok(Transformed::new(step.plan(), true, TreeNodeRecursion::Jump));
            }
            _ => {}
        }
        Ok(Transformed::no(node))
    }
}

impl Fragment {
    pub fn tasks(&self) -> usize {
        match self.place {
            Place::Spread(tasks) => tasks,
            Place::One | Place::Coordinator => 1,
        }
    }

    /// The schema of the fragment's pages.
    pub fn schema(&self) -> Result<SchemaRef> {
        page_schema(&self.output.schema(), &self.output.exprs)
    }

    /// The plan of one task, for a worker. The phases before it must have been resolved.
    pub fn encode(&self, task: usize) -> Result<Vec<u8>> {
        codec::encode(&self.output, Some((task, self.tasks())))
    }

    /// The plan of the one task of a fragment that runs on the coordinator.
    pub fn local(&self) -> TaskPlan {
        TaskPlan(self.output.clone())
    }
}

impl Phase {
    pub fn is_subquery(&self) -> bool {
        self.value.is_some()
    }

    /// Hands a subquery's value to the expressions that use it.
    pub fn resolve(&self, value: ScalarValue) -> Result<()> {
        self.value.as_ref().map_or(Ok(()), |(results, index)| results.set(*index, value))
    }
}
