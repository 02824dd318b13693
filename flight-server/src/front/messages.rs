//! Small helpers for the messages of Flight's calls, which the other files here share.
//!
//! All of them turn what a client got wrong into an error that says so.

use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::writer::IpcWriteOptions;
use arrow_flight::sql::Command;
use arrow_flight::{FlightData, IpcMessage, SchemaAsIpc};
use bytes::Bytes;
use flightx_exchange::internal::{Decoded, Decoder};
use futures::StreamExt;
use prost::Message;
use tonic::Status;

use super::Replies;
use crate::{Error, Result};

pub(super) fn decoded<T: Message + Default>(body: Bytes) -> Result<T> {
    T::decode(body)
        .map_err(|cause| Error::invalid(format!("the action's body is garbled: {cause}")))
}

pub(super) async fn next(messages: &mut Replies<FlightData>) -> Result<Option<FlightData>> {
    messages.next().await.transpose().map_err(|status| Error::invalid(status.message()))
}

pub(super) fn schema_bytes(schema: &Schema) -> Result<Bytes> {
    Ok(IpcMessage::try_from(SchemaAsIpc::new(schema, &IpcWriteOptions::default()))?.0)
}

pub(super) fn unsupported(command: &Command) -> Status {
    let name = command.type_url().rsplit('.').next().unwrap_or_default();
    Status::unimplemented(format!(
        "flightx does not support {} here",
        name.chars().take(100).collect::<String>()
    ))
}

pub(super) async fn first_schema(
    decoder: &mut Decoder,
    messages: &mut Replies<FlightData>,
) -> Result<SchemaRef> {
    loop {
        let message =
            next(messages).await?.ok_or_else(|| Error::invalid("the upload has no schema"))?;
        if let Decoded::Schema(schema) = decoder.decode(&message)? {
            return Ok(schema);
        }
    }
}
