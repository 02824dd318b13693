//! Empties a task's output buffer into one file of the spool, while the drivers fill it.

use datafusion::common::Result;
use flightx_exchange::internal::SpoolEncoder;
use flightx_exchange::{Compression, OutputBuffer};
use flightx_planner::plan::Routing;
use flightx_tables::SpoolFolder;
use futures::{TryStreamExt, stream};

use super::{SpoolIndex, SpooledPage};
use crate::errors::from_exchange_error;
use crate::resources::TaskSetup;

/// A buffer that does not part its rows has one lane. A broadcast is then written once, and other pages
/// are dealt out in turn.
pub(crate) async fn write_lanes(
    buffer: &OutputBuffer,
    routing: Routing,
    setup: &TaskSetup,
    folder: &SpoolFolder,
    number: usize,
) -> Result<SpoolIndex> {
    let compression = match setup.compression {
        Compression::Auto if !folder.is_in_bucket() => Compression::None,
        asked => asked,
    };
    let mut encoder =
        SpoolEncoder::new(buffer.schema().clone(), compression).map_err(from_exchange_error)?;
    let mut lanes = Vec::new();
    for lane in 0..buffer.distribution().lanes() {
        lanes.push(
            buffer.reader(lane).map_err(from_exchange_error)?.map_ok(move |page| (lane, page)),
        );
    }
    let mut pages = stream::select_all(lanes);
    let consumers = setup.consumers.max(1);
    let mut turns = (0..consumers).cycle().skip(setup.index);
    let mut index = vec![Vec::new(); consumers];
    let mut file = folder.create(&number.to_string());
    while let Some((lane, page)) = pages.try_next().await.map_err(from_exchange_error)? {
        let range = file.append(encoder.encode(&page).map_err(from_exchange_error)?).await?;
        let page =
            SpooledPage { file: number, offset: range.start, bytes: range.end - range.start };
        match routing {
            Routing::Broadcast => index.iter_mut().for_each(|lane| lane.push(page)),
            Routing::RoundRobin => index[turns.next().unwrap_or(0)].push(page),
            _ => index[lane].push(page),
        }
    }
    file.finish().await?;
    Ok(index)
}
