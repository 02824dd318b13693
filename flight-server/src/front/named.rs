//! Flight's calls on a named exchange: describing it, reading a partition, and uploading.
//!
//! Reading is passed on to the exchange's own service. An upload that does not end cleanly fails the
//! whole exchange, since its readers could not otherwise tell that rows are missing.

use std::sync::Arc;

use arrow::datatypes::Schema;
use arrow_flight::flight_descriptor::DescriptorType;
use arrow_flight::flight_service_server::FlightService;
use arrow_flight::{FlightData, FlightDescriptor, FlightEndpoint, FlightInfo, PutResult, Ticket};
use flightx_exchange::internal::{Decoded, Decoder, conform, plain_schema};
use flightx_exchange::{Flow, OutputBuffer, Writer};
use tonic::Request;

use super::messages::next;
use super::{Replies, Reply};
use crate::coordinator::{Exchanges, Named};
use crate::{Error, Result};

/// The exchange that a path names, or `None` for a command.
pub(super) fn described(
    exchanges: &Exchanges,
    descriptor: &FlightDescriptor,
) -> Result<Option<Arc<Named>>> {
    match descriptor.path.as_slice() {
        _ if descriptor.r#type() == DescriptorType::Cmd => Ok(None),
        [name] => exchanges.get(name).map(Some),
        _ => Err(Error::invalid("a descriptor is a command, or a path of one exchange's name")),
    }
}

/// Before the first upload, the schema has no columns.
pub(super) fn flight_info(named: &Named) -> Result<FlightInfo> {
    let name = &named.spec.name;
    let schema = named
        .buffer()
        .map_or_else(|| Arc::new(Schema::empty()), |buffer| plain_schema(buffer.schema()));
    let endpoint =
        |partition| FlightEndpoint::new().with_ticket(Ticket::new(format!("{name}/{partition}")));
    Ok(FlightInfo::new()
        .try_with_schema(&schema)?
        .with_descriptor(FlightDescriptor::new_path(vec![name.clone()]))
        .with_endpoints((0..named.spec.partitions).map(endpoint).collect()))
}

/// `name` is how the ticket spells the exchange.
pub(super) async fn read(
    exchanges: &Exchanges,
    name: &str,
    request: Request<Ticket>,
) -> Reply<Replies<FlightData>> {
    let named = exchanges.get(name)?;
    let rest = String::from_utf8_lossy(&request.get_ref().ticket[name.len()..]).into_owned();
    let partition = rest[1..].split('?').next().and_then(|digits| digits.parse().ok());
    named.ready_for(partition.unwrap_or(usize::MAX)).await?;
    named.service.do_get(request.map(|_| Ticket::new(format!("{}{rest}", named.spec.name)))).await
}

/// Fails the exchange unless it is disarmed, also when the call is dropped in the middle.
struct FailOnDrop<'a> {
    name: &'a str,
    buffer: OutputBuffer,
    writer: Option<Writer>,
}

impl FailOnDrop<'_> {
    fn fail(&self, cause: &dyn std::fmt::Display) {
        let message = format!("an upload to the exchange '{}' did not finish: {cause}", self.name);
        self.buffer.fail(Error::failed(message).into());
    }
}

impl Drop for FailOnDrop<'_> {
    fn drop(&mut self) {
        if self.writer.is_some() {
            self.fail(&"it was cancelled, or its connection broke");
        }
    }
}

pub(super) async fn upload(named: &Named, mut messages: Replies<FlightData>) -> Result<PutResult> {
    let mut decoder = Decoder::default();
    let schema = loop {
        let message =
            next(&mut messages).await?.ok_or_else(|| Error::invalid("the upload has no schema"))?;
        if let Decoded::Schema(schema) = decoder.decode(&message)? {
            break schema;
        }
    };
    let (buffer, writer) = named.upload(&schema)?;
    let mut upload =
        FailOnDrop { name: &named.spec.name, buffer: buffer.clone(), writer: Some(writer) };
    let copied = async {
        let mut rows = 0;
        let mut is_committed = false;
        while let Some(message) = next(&mut messages).await? {
            is_committed = message.app_metadata == "commit";
            match (decoder.decode(&message)?, &mut upload.writer) {
                (Decoded::Batch(batch), Some(writer)) => {
                    rows += batch.num_rows();
                    // Uploads may encode the same values differently, as views or dictionaries.
                    let batch = conform(batch.columns(), batch.num_rows(), buffer.schema())?;
                    if writer.write(batch).await? == Flow::Unwanted {
                        return Err(Error::cancelled(
                            "every reader has left, so the rows are not wanted",
                        ));
                    }
                }
                (Decoded::Schema(_), _) => {
                    return Err(Error::invalid("the upload has a second schema"));
                }
                (Decoded::Batch(_) | Decoded::Other, _) => {}
            }
        }
        if named.spec.commit && !is_committed {
            return Err(Error::conflict(
                "the upload's last message does not have the metadata 'commit'",
            ));
        }
        Ok(rows)
    };
    let rows = copied.await.inspect_err(|error| upload.fail(error))?;
    upload.writer.take().map_or(Ok(()), Writer::finish)?;
    Ok(PutResult { app_metadata: serde_json::json!({ "rows": rows }).to_string().into() })
}
