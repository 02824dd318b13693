//! Flight's calls that describe a named exchange, or upload to it. Reading is in `homes`.
//!
//! An upload counts only if it ends cleanly. What one that breaks does to the exchange is up to its
//! [`Producer`].

use std::sync::Arc;

use arrow::datatypes::Schema;
use arrow_flight::flight_descriptor::DescriptorType;
use arrow_flight::{FlightData, FlightDescriptor, FlightInfo, PutResult};
use flightx_exchange::internal::{Decoded, Decoder, plain_schema};
use serde_json::json;

use super::Replies;
use super::endpoints::Origin;
use super::messages::{first_schema, next};
use crate::coordinator::{Committed, Exchanges, Named, Producer};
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

/// Before the first upload, the schema may have no columns.
pub(super) fn flight_info(named: &Named, origin: &Origin) -> Result<FlightInfo> {
    let name = &named.spec.name;
    let schema = named.schema().unwrap_or_else(|| Arc::new(Schema::empty()));
    Ok(FlightInfo::new()
        .try_with_schema(&plain_schema(&schema))?
        .with_descriptor(FlightDescriptor::new_path(vec![name.clone()]))
        .with_endpoints(origin.endpoints(name, named.spec.partitions, &named.homes)))
}

/// `path` is the exchange's name, and perhaps a producer's number.
pub(super) async fn upload(
    exchanges: &Exchanges,
    path: &[String],
    mut messages: Replies<FlightData>,
) -> Result<PutResult> {
    let (name, number) = match path {
        [name] => (name, None),
        [name, digits] if let Ok(number) = digits.parse() => (name, Some(number)),
        _ => {
            return Err(Error::invalid(
                "a descriptor is a command, or a path of one exchange's name, which an upload may \
                 follow with its producer's number",
            ));
        }
    };
    let named = exchanges.get(name)?;
    let needs_commit = named.spec.commit;
    let mut decoder = Decoder::default();
    let schema = first_schema(&mut decoder, &mut messages).await?;
    let mut producer = Producer::begin(named, number, &schema).await?;
    let copied = async {
        let mut is_committed = false;
        while let Some(message) = next(&mut messages).await? {
            is_committed = message.app_metadata == "commit";
            match decoder.decode(&message)? {
                Decoded::Batch(batch) => producer.write(&batch).await?,
                Decoded::Schema(_) => return Err(Error::invalid("the upload has a second schema")),
                Decoded::Other => {}
            }
        }
        if needs_commit && !is_committed {
            return Err(Error::conflict(
                "the upload's last message does not have the metadata 'commit'",
            ));
        }
        Ok(())
    };
    copied.await.inspect_err(|error| producer.fail(error))?;
    let answer = match producer.commit().await? {
        Committed { rows, is_duplicate: None } => json!({ "rows": rows }),
        Committed { rows, is_duplicate: Some(duplicate) } => {
            json!({ "rows": rows, "duplicate": duplicate })
        }
    };
    Ok(PutResult { app_metadata: answer.to_string().into() })
}
