//! Reading a partition straight from the spool, when its home is lost or its reader has been cut off.
//!
//! The home's lane is routed again, through a buffer like the home's that has only this partition. So the rows
//! come in the same order, and the reader's first ones can be left out.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::UInt16Type;
use flightx_exchange::internal::{Messages, conform, serve_skipping};
use flightx_exchange::{Distribution, Flow, OutputBuffer, Writer};
use futures::TryStreamExt;

use super::named::Named;
use crate::coordinator::spool::SpooledRows;
use crate::node::{Home, Resources};
use crate::protocol::HomeSpec;
use crate::{Error, Result};

const BUFFER_BYTES: usize = 4 << 20;

impl Named {
    pub fn is_spooled(&self) -> bool {
        self.spooled.lock().is_some()
    }

    /// The schema, and the rows of `partition` after the first `skipped`.
    pub async fn read_spooled(
        self: Arc<Self>,
        partition: usize,
        skipped: u64,
        resources: &Resources,
    ) -> Result<Messages> {
        let schema = self.ready().await?;
        self.check()?;
        let rows = self
            .spooled
            .lock()
            .clone()
            .ok_or_else(|| Error::failed("the exchange is not in the spool"))?;
        let homes = self.spec.partitions;
        let spec = HomeSpec {
            index: partition,
            homes,
            buffer_bytes: BUFFER_BYTES,
            retain: false,
            ..self.home.clone()
        };
        let home = Home::new(spec, None);
        home.check_partition(partition)?;
        let buffer = home.fill(schema, resources)?;
        let messages = serve_skipping(&buffer, partition, skipped)?;
        let mut writer = buffer.writer()?;
        resources.cpu.spawn(async move {
            let _keeps_it_from_expiring = self.schema.subscribe();
            let lane = partition % self.homes.placement.count();
            let outcome = tokio::select! {
                outcome = copy(&rows, lane, &buffer, &mut writer) => outcome,
                reason = rows.failure() => Err(reason),
                () = buffer.unwanted() => Err(Error::cancelled("the reader has left")),
            };
            match outcome {
                Ok(()) => drop(writer.finish()),
                Err(error) => buffer.fail(error.into()),
            }
            self.touch();
        });
        Ok(messages)
    }
}

async fn copy(
    rows: &SpooledRows,
    lane: usize,
    buffer: &OutputBuffer,
    writer: &mut Writer,
) -> Result<()> {
    let is_numbered = matches!(buffer.distribution(), Distribution::ByNumber { .. });
    let mut pages = rows.lane(lane);
    while let Some(page) = pages.try_next().await? {
        let last = page.columns().last().filter(|_| is_numbered);
        let numbers = last
            .and_then(|last| last.as_primitive_opt::<UInt16Type>())
            .map(|it| it.values().clone());
        let page = conform(page.columns(), page.num_rows(), buffer.schema())?;
        if writer.write_numbered(page, numbers).await? == Flow::Unwanted {
            break;
        }
    }
    Ok(())
}
