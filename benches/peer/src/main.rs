//! datafusion-distributed, set up as its quick start describes and with its default settings.
//!
//! `flightx-peer worker` prints its URL and serves. `flightx-peer coordinator DATA URL...` answers
//! statements as `engine.rs` describes.

#[path = "../../src/engine.rs"]
mod engine;

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use datafusion::error::DataFusionError;
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;
use datafusion_distributed::{
    DistributedExt, NetworkBoundaryExt, SessionStateBuilderExt, Worker, WorkerResolver,
};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use url::Url;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

struct Workers(Vec<Url>);

impl WorkerResolver for Workers {
    fn get_urls(&self) -> Result<Vec<Url>, DataFusionError> {
        Ok(self.0.clone())
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    match Vec::from_iter(std::env::args().skip(1)).as_slice() {
        [role] if role == "worker" => {
            // tonic's `serve` sets TCP_NODELAY too, but cannot tell which port it was given.
            let socket = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
            println!("http://{}", socket.local_addr()?);
            let service = Worker::default().into_worker_server();
            Ok(Server::builder().add_service(service).serve_with_incoming(socket).await?)
        }
        [role, data, urls @ ..] if role == "coordinator" => {
            let urls = urls.iter().map(|url| Url::parse(url)).collect::<Result<_, _>>()?;
            let state = SessionStateBuilder::new()
                .with_default_features()
                .with_distributed_worker_resolver(Workers(urls))
                .with_distributed_planner()
                .build();
            engine::serve(SessionContext::from(state), Path::new(data), tasks_by_stage).await
        }
        _ => Err("usage: flightx-peer worker | flightx-peer coordinator DATA URL...".into()),
    }
}

fn tasks_by_stage(plan: &Arc<dyn ExecutionPlan>) -> Vec<usize> {
    let own = plan.as_ref().as_network_boundary().map(|edge| edge.input_stage().task_count());
    own.into_iter().chain(plan.children().into_iter().flat_map(tasks_by_stage)).collect()
}
