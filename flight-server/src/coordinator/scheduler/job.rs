//! A query that is ready for the scheduler, and its distributed plan for the workers of one moment.
//!
//! Each attempt has a plan of its own. Making one may take long, so it has a thread to itself.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use flightx_planner::explain::{Report, Served};
use flightx_planner::fragment::{ClusterSize, SendCheck, Serving, Target, distribute};
use flightx_planner::plan::{DistributedPlan, nullable};
use tokio_util::task::AbortOnDropHandle;

use super::machine::PlanShape;
use crate::node::Resources;
use crate::{Error, Result};

/// An optimised query, with the SQL session as it was then.
pub(crate) struct Job {
    pub state: SessionState,
    pub logical: LogicalPlan,
    /// The settings that the session has changed, for the other nodes.
    pub changed_settings: Vec<(String, String)>,
    pub target: Target,
}

/// One plan, as the tasks, EXPLAIN and the scheduler each need it.
pub(crate) struct Planned {
    pub(super) plan: Arc<DistributedPlan>,
    pub report: Report,
    pub(super) shape: PlanShape,
}

impl Job {
    /// The schema of the result. Any column may hold NULLs, as in every page of a query.
    pub fn schema(&self) -> SchemaRef {
        nullable(self.logical.schema().inner())
    }

    pub async fn plan(
        self: Arc<Self>,
        resources: Arc<Resources>,
        cluster: ClusterSize,
        check: SendCheck,
    ) -> Result<Planned> {
        let planning = async move {
            let state = self.state.clone();
            let plan =
                distribute(state, &self.logical, cluster, self.target.clone(), check).await?;
            let mut report = Report::of(&plan);
            if let Target::Homes(Serving { shown: Some(served), .. }) = &self.target {
                report.serving(Served::clone(served));
            }
            let is_served = plan.is_spooled
                && matches!(&self.target, Target::Homes(it) if it.homes.id.is_some());
            let served = plan.last_before_homes().filter(|_| is_served).map(|fragment| fragment.id);
            let shape = PlanShape::of(&plan, served);
            Ok(Planned { plan: Arc::new(plan), report, shape })
        };
        resources.on_own_thread(planning).await
    }
}

/// A plan that is made while the client comes back with its ticket. It holds no worker, since the
/// client may never come, and it is used only if the cluster still has the same size.
pub(crate) struct EarlyPlan {
    pub(super) cluster: ClusterSize,
    planning: AbortOnDropHandle<Result<Planned>>,
}

impl EarlyPlan {
    pub fn start(job: &Arc<Job>, resources: &Arc<Resources>, cluster: ClusterSize) -> Self {
        let job = Arc::clone(job);
        let planning = job.plan(Arc::clone(resources), cluster, SendCheck::IfSeveralPhases);
        Self { cluster, planning: AbortOnDropHandle::new(resources.io.spawn(planning)) }
    }

    pub(super) async fn finish(self) -> Result<Planned> {
        self.planning.await.map_err(|_| Error::stopping())?
    }
}
