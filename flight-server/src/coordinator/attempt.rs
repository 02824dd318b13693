//! The distributed plan of a job, for the workers that are there at one moment.

use std::sync::Arc;
use std::time::Duration;

use flightx_planner::explain::Report;
use flightx_planner::fragment::{Cluster, DistributedPlan, Trial};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::Coordinator;
use super::job::Job;
use super::workers::{Lease, Member};
use crate::{Error, Result};

/// Long enough for workers to find a coordinator that has just been restarted.
const WORKER_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Attempt {
    pub plan: Arc<DistributedPlan>,
    pub report: Report,
    pub workers: Vec<Arc<Member>>,
    pub leases: Vec<Lease>,
}

type Planned = (Arc<DistributedPlan>, Report);

/// A plan that is made while the client comes back with its ticket. It holds no worker, since the
/// client may never come.
pub(super) struct Forecast {
    cluster: Cluster,
    planning: AbortOnDropHandle<Result<Planned>>,
}

impl Attempt {
    fn new((plan, report): Planned, mut leases: Vec<Lease>) -> Self {
        leases.retain(|_| plan.needs_workers());
        let workers = leases.iter().map(|lease| Arc::clone(lease)).collect();
        Self { plan, report, workers, leases }
    }
}

impl Coordinator {
    fn cluster(&self, workers: &[Lease]) -> Cluster {
        let cores = workers.iter().map(|worker| worker.cores).min();
        Cluster { workers: workers.len(), cores: cores.unwrap_or(self.node.resources.cores) }
    }

    fn plan(
        &self,
        job: &Arc<Job>,
        cluster: Cluster,
        trial: Trial,
    ) -> impl Future<Output = Result<Planned>> + use<> {
        let (job, resources) = (Arc::clone(job), Arc::clone(&self.node.resources));
        let planning = async move {
            let (state, write) = (job.state.clone(), job.write.clone());
            let plan = DistributedPlan::new(state, &job.logical, cluster, write, trial).await?;
            let report = Report::of(&plan);
            Ok((Arc::new(plan), report))
        };
        async move { resources.aside(planning).await }
    }

    /// Plans for these workers, even if that is none.
    pub(super) async fn plan_for(&self, job: &Arc<Job>, leases: Vec<Lease>) -> Result<Attempt> {
        Ok(Attempt::new(self.plan(job, self.cluster(&leases), Trial::Always).await?, leases))
    }

    pub(super) fn forecast(&self, job: &Arc<Job>) -> Forecast {
        let cluster = self.cluster(&self.workers.lease());
        let planning = self.plan(job, cluster, Trial::IfSeveralPhases);
        let planning = self.node.resources.io.spawn(planning);
        Forecast { cluster, planning: AbortOnDropHandle::new(planning) }
    }

    /// The plan of `forecast`, if the workers are as they were. If it needs some, it waits for them.
    pub(super) async fn plan_attempt(
        &self,
        job: &Arc<Job>,
        forecast: Option<Forecast>,
    ) -> Result<Attempt> {
        let leases = self.workers.lease();
        let attempt = match forecast.filter(|forecast| forecast.cluster == self.cluster(&leases)) {
            Some(Forecast { planning, .. }) => {
                Attempt::new(planning.await.map_err(|_| crate::node::stopping())??, leases)
            }
            None => self.plan_for(job, leases).await?,
        };
        if !attempt.workers.is_empty() || !attempt.plan.needs_workers() {
            return Ok(attempt);
        }
        if !attempt.plan.is_tried() {
            return Box::pin(self.plan_attempt(job, None)).await;
        }
        let leases = timeout(WORKER_TIMEOUT, self.workers.lease_some()).await.map_err(|_| {
            let join = self.settings.advertised.as_ref().unwrap_or(&self.settings.url);
            Error::unavailable(format!(
                "there are no workers; start one with: flightx worker --join {join}"
            ))
        })?;
        self.plan_for(job, leases).await
    }
}
