//! Turns the scheduler's `Prepare` order into a message for each worker and the coordinator's own tasks.
//!
//! The order names fragments and splits by number. Here they are looked up in the plan and encoded,
//! which may take long, so `execution` runs this on a thread of its own and sends the result.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::internal_datafusion_err;
use flightx_exchange::OutputBuffer;
use flightx_planner::codec;
use flightx_planner::plan::{DistributedPlan, Fragment, SplitBatch};
use flightx_runtime::KeptStore;
use prost::Message;

use super::dispatcher::{Dispatcher, OwnReporter};
use super::machine::{SplitGrant, TaskOrder};
use crate::coordinator::cluster::Member;
use crate::node::{NewTask, PhaseTasks};
use crate::protocol::{Address, EncodedTask, NodeId, PhaseSpec, PrepareBody, ToWorker};
use crate::{Error, Result};

/// A phase that is ready to be sent. No node has heard of it yet.
pub(super) struct Launch {
    pub own_tasks: Option<PhaseTasks>,
    pub messages: Vec<(Arc<Member>, ToWorker, Bytes)>,
}

impl Launch {
    /// `spec` lacks only the addresses. The root writes to `output`, if that is given.
    pub async fn new(
        dispatcher: Arc<Dispatcher>,
        plan: Arc<DistributedPlan>,
        mut spec: PhaseSpec,
        mut tasks: BTreeMap<NodeId, Vec<TaskOrder>>,
        output: Option<OutputBuffer>,
        kept: Arc<KeptStore>,
    ) -> Result<Self> {
        let own_orders = tasks.remove(&NodeId::COORDINATOR).unwrap_or_default();
        let lost = |worker| Error::unavailable(format!("{worker} was lost"));
        let members = tasks.keys().map(|id| dispatcher.member(*id).ok_or_else(|| lost(*id)));
        let members = members.collect::<Result<Vec<_>>>()?;
        let own = Address { url: Some(dispatcher.address.url.clone()), embedded: true };
        spec.addresses.insert(NodeId::COORDINATOR, own);
        spec.addresses.extend(members.iter().map(|member| (member.id, member.address.clone())));

        let mut encoded_plans = HashMap::new();
        let mut messages = Vec::new();
        for (member, orders) in members.into_iter().zip(tasks.into_values()) {
            let body = encode(&plan, &orders, &mut encoded_plans)?;
            let phase = Box::new(spec_for(&member, &spec, &dispatcher));
            let tasks = orders.into_iter().map(|order| order.spec).collect();
            messages.push((member, ToWorker::Prepare { phase, tasks }, body));
        }

        if own_orders.is_empty() {
            return Ok(Self { own_tasks: None, messages });
        }
        let own_tasks = own_orders.into_iter().map(|order| own_task(&plan, order, &kept));
        let own_tasks = own_tasks.collect::<Result<_>>()?;
        let node = &dispatcher.node;
        let context = node.session_for(&spec).await?;
        let reporter = Box::new(OwnReporter(Arc::downgrade(&dispatcher)));
        let own_tasks = node.prepare(spec, &context, own_tasks, output, reporter)?;
        Ok(Self { own_tasks: Some(own_tasks), messages })
    }
}

/// A worker in another process finds the coordinator by its own way.
fn spec_for(member: &Member, spec: &PhaseSpec, dispatcher: &Dispatcher) -> PhaseSpec {
    let mut spec = PhaseSpec { receiver: member.id, ..spec.clone() };
    if !member.address.embedded {
        let url = dispatcher.address.advertised.clone();
        spec.addresses.insert(NodeId::COORDINATOR, Address { url, embedded: true });
    }
    spec
}

/// All tasks of a fragment have the same plan, so `encoded_plans` keeps each by its fragment's id.
fn encode(
    plan: &DistributedPlan,
    orders: &[TaskOrder],
    encoded_plans: &mut HashMap<usize, Bytes>,
) -> Result<Bytes> {
    let mut body = PrepareBody::default();
    for order in orders {
        let fragment = &plan.fragments[order.spec.id.fragment];
        let plan = match encoded_plans.get(&fragment.id) {
            Some(known) => known.clone(),
            None => codec::encode(fragment)?.into(),
        };
        encoded_plans.insert(fragment.id, plan.clone());
        let batches = order.grants.iter().map(|grant| encode_grant(fragment, grant));
        body.tasks.push(EncodedTask { plan, split_batches: batches.collect::<Result<_>>()? });
    }
    Ok(body.encode_to_vec().into())
}

fn own_task(plan: &DistributedPlan, order: TaskOrder, kept: &Arc<KeptStore>) -> Result<NewTask> {
    let fragment = &plan.fragments[order.spec.id.fragment];
    let splits = order.grants.iter().map(|grant| look_up(fragment, grant));
    let splits = splits.collect::<Result<_>>()?;
    Ok(NewTask { spec: order.spec, plan: fragment.output.clone(), splits, kept: Arc::clone(kept) })
}

pub(super) fn look_up(fragment: &Fragment, grant: &SplitGrant) -> Result<SplitBatch> {
    let scan = fragment.scans.iter().find(|scan| scan.id == grant.scan);
    let scan = scan.ok_or_else(|| internal_datafusion_err!("there is no scan {}", grant.scan))?;
    let splits = grant.splits.iter().map(|place| scan.splits[*place].clone()).collect();
    Ok(SplitBatch { scan: grant.scan, splits, is_last: grant.is_last })
}

pub(super) fn encode_grant(fragment: &Fragment, grant: &SplitGrant) -> Result<Bytes> {
    Ok(codec::encode_splits(&look_up(fragment, grant)?)?.into())
}
