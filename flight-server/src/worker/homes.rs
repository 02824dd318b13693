//! Carries out the coordinator's orders about a worker's homes. None of them waits for anything.

use std::sync::Arc;

use arrow::datatypes::Schema;
use arrow_flight::IpcMessage;
use bytes::Bytes;

use crate::Result;
use crate::node::Node;
use crate::protocol::{FromWorker, HomeOrder, Link, NO_BODY};

pub(super) fn obey(node: &Node, link: &Arc<Link>, order: HomeOrder, body: Bytes) -> Result<()> {
    match order {
        HomeOrder::Open(spec) => drop(node.homes.open(spec, Some(Arc::clone(link)))),
        HomeOrder::Fill(id) => {
            let schema = Schema::try_from(IpcMessage(body))?;
            node.homes.get(id)?.fill(Arc::new(schema), &node.resources)?;
        }
        HomeOrder::Fail(id, fault) => node.homes.get(id)?.fail(fault.into()),
        HomeOrder::Close(id, fault) => node.homes.close(id, fault.into()),
        HomeOrder::Report => report(node, link),
    }
    Ok(())
}

pub(super) fn report(node: &Node, link: &Link) {
    let named = node.homes.all().into_iter().filter(|home| !home.spec.is_result());
    link.send(&FromWorker::HomeReports(named.map(|home| home.report()).collect()), NO_BODY);
}

/// Lets the stall rule count the readers that are starved on other workers.
pub(super) fn note_starved(node: &Node, starved: &[u64]) {
    for home in node.homes.all() {
        if let Ok(buffer) = home.buffer() {
            buffer.set_starved_elsewhere(starved.contains(&home.spec.id));
        }
    }
}
