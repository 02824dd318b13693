//! A worker's side of staying in the cluster: joining, taking up a cut link, and joining afresh.
//!
//! A link that is only cut is resumed, and the worker keeps its tasks. If the coordinator no longer knows
//! it, it drops them and joins as a new worker. Meanwhile `orders` gets every message.

use std::sync::Arc;
use std::time::Duration;

use arrow_flight::flight_service_client::FlightServiceClient;
use flightx_exchange::{ErrorKind, MAX_MESSAGE_BYTES, tuned_endpoint};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::Endpoint;

use super::orders::OrderHandler;
use crate::node::Node;
use crate::protocol::{self, Ending, Hello, NO_BODY, Welcome, Wire};
use crate::security::{Trust, authorized, unguessable};
use crate::{Error, Result};

const FIRST_JOIN_TIMEOUT: Duration = Duration::from_secs(10);
const CALL_TIMEOUT: Duration = Duration::from_secs(3);
/// Less than the coordinator's patience, so that a new connection can still replace a stalled one.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long tasks are kept for a coordinator that cannot be reached.
const RESUME_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Membership {
    node: Arc<Node>,
    coordinator: String,
    endpoint: Endpoint,
    advertised: String,
    /// Where clients reach the worker, if not where the nodes do.
    pub client_url: Option<String>,
    trust: Trust,
}

impl Membership {
    pub fn new(node: Arc<Node>, coordinator: String, url: String, trust: Trust) -> Result<Self> {
        let endpoint = tuned_endpoint(node.resources.tls.endpoint(&coordinator, trust)?);
        node.coordinator.get_or_init(|| endpoint.clone());
        Ok(Self { node, coordinator, endpoint, advertised: url, client_url: None, trust })
    }

    /// Joins. The future that it returns does the work, until the worker has drained or is refused.
    pub async fn join(
        self,
        draining: CancellationToken,
    ) -> Result<impl Future<Output = Result<()>>> {
        let mut id = unguessable();
        let mut joined = self.connect(&id, None, Some(FIRST_JOIN_TIMEOUT)).await?;
        Ok(async move {
            loop {
                let handler = OrderHandler::new(Arc::clone(&self.node));
                let reason = tokio::select! {
                    reason = self.serve(&id, &handler, joined) => reason,
                    () = handler.drain_after(&draining) => return Ok(()),
                };
                tracing::warn!("lost the coordinator, and dropped its tasks: {reason}");
                handler.drop_tasks(&Error::unavailable(format!(
                    "the worker at {} lost its coordinator",
                    self.advertised
                )));
                id = unguessable();
                let again = draining.run_until_cancelled(self.connect(&id, None, None));
                let Some(again) = again.await.transpose()? else { return Ok(()) };
                tracing::info!("joined {} again, as {}", self.coordinator, again.1.name);
                joined = again;
            }
        })
    }

    /// Serves one membership, over as many connections as it takes. Returns why it ended.
    async fn serve(
        &self,
        id: &str,
        handler: &Arc<OrderHandler>,
        mut joined: (Wire, Welcome),
    ) -> Error {
        loop {
            let (wire, Welcome { received, .. }) = joined;
            let heartbeat = || handler.heartbeat();
            let obey = |order, body| handler.obey(order, body);
            if let Ending::Garbled(error) =
                handler.link.converse(wire, received, PATIENCE, heartbeat, obey).await
            {
                return error;
            }
            let patience = self.or_longer_if_embedded(RESUME_TIMEOUT);
            match self.connect(id, Some(handler.link.received()), Some(patience)).await {
                Ok(again) => joined = again,
                Err(error) => return error,
            }
        }
    }

    fn or_longer_if_embedded(&self, usual: Duration) -> Duration {
        match self.trust == Trust::OwnCertificate {
            true => protocol::EMBEDDED_RECONNECT_TIMEOUT,
            false => usual,
        }
    }

    /// Tries until the coordinator answers, one way or the other, or `patience` has run out.
    async fn connect(
        &self,
        id: &str,
        received: Option<u64>,
        patience: Option<Duration>,
    ) -> Result<(Wire, Welcome)> {
        let began = Instant::now();
        let call_timeout = self.or_longer_if_embedded(CALL_TIMEOUT);
        loop {
            let silent = |_| Error::unavailable(format!("{} does not answer", self.coordinator));
            match timeout(call_timeout, self.greet(id, received)).await.map_err(silent).flatten() {
                Err(error)
                    if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Failed)
                        && patience.is_none_or(|patience| began.elapsed() < patience) =>
                {
                    let pause = began.elapsed() / 2;
                    sleep(pause.clamp(Duration::from_millis(5), Duration::from_millis(500))).await;
                }
                outcome => return outcome,
            }
        }
    }

    async fn greet(&self, id: &str, received: Option<u64>) -> Result<(Wire, Welcome)> {
        let Node { gate, resources, .. } = &*self.node;
        let hello = Hello {
            version: protocol::build(),
            id: id.to_owned(),
            url: self.advertised.clone(),
            client_url: self.client_url.clone(),
            cores: resources.cores,
            received,
            owner: (self.trust == Trust::OwnCertificate).then(|| gate.owner.reveal().to_owned()),
            status: self.node.status(),
        };
        let (outgoing, messages) = mpsc::channel(16);
        let _ = outgoing.try_send(protocol::encode(&hello, NO_BODY));
        let mut client = FlightServiceClient::new(self.endpoint.connect_lazy())
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        let refused = |status| Error::from_peer(&self.coordinator, &status);
        let request = authorized(ReceiverStream::new(messages), gate.cluster.as_ref())?;
        let mut incoming = client.do_exchange(request).await.map_err(refused)?.into_inner();
        let hung_up = || Error::unavailable(format!("{} hung up", self.coordinator));
        let welcome = incoming.message().await.map_err(refused)?.ok_or_else(hung_up)?;
        let welcome: Welcome = protocol::decode(&welcome)?;
        gate.learn(welcome.token_digest);
        Ok((Wire { incoming, outgoing }, welcome))
    }
}
