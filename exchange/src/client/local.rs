//! Fetching from a buffer in this process: the same pages and windows, with no copy and no socket.
//!
//! It moves pages from the lane to the inbox, and acknowledges them as they are consumed.

use std::future::poll_fn;
use std::sync::Arc;

use super::inbox::{ArrivedPage, Inbox};
use crate::buffer::{Delivery, Mode};
use crate::{OutputBuffer, Result};

pub(super) async fn fetcher(
    inbox: Arc<Inbox>,
    index: usize,
    buffer: OutputBuffer,
    lane: usize,
    window_bytes: usize,
) {
    let guard = inbox.source_guard();
    let fetch = async {
        let mut reader = buffer.open(lane, Mode::Acknowledging { start: 0, window_bytes })?;
        while let Delivery::Page { batch, .. } = poll_fn(|cx| reader.poll_delivery(cx)).await? {
            inbox.push(index, false, ArrivedPage::Local(batch));
        }
        Result::Ok(())
    };
    let acknowledge = async {
        let mut progress = inbox.progress(index);
        while progress.changed().await.is_ok() {
            let consumed = progress.borrow_and_update().consumed;
            // `fetch` reports a failed buffer.
            let _ = buffer.acknowledge(lane, consumed, window_bytes);
        }
    };
    // Acknowledging outlasts the end of the lane: pages stay charged until they are consumed.
    let both = async { tokio::join!(async { guard.end(fetch.await) }, acknowledge) };
    tokio::select! {
        _ = both => {}
        () = inbox.closed() => {}
    }
    let _ = buffer.close_lane(lane);
}
