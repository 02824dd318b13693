//! An ordered stream of messages that outlives its connections.
//!
//! Each side keeps what it sent until the other has counted it, so after a cut both go on where the
//! other stopped. Heartbeats are not counted or kept: a newer one is always on its way. A large body
//! goes ahead of its message in pieces, so that it is never taken for silence, and never starts afresh.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use arrow_flight::FlightData;
use bytes::Bytes;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, mpsc};
use tokio::time::{MissedTickBehavior, interval};
use tonic::Streaming;

use super::calls::Calls;
use crate::{Error, Result};

pub(crate) const HEARTBEAT: Duration = Duration::from_millis(250);
/// How long a worker inside the coordinator's process may take to connect again. It cannot be gone, only slow.
pub(crate) const EMBEDDED_RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
pub(crate) const NO_BODY: Bytes = Bytes::new();

const PIECE_BYTES: usize = 256 << 10;

pub(crate) fn encode(message: &impl Serialize, body: Bytes) -> FlightData {
    let text = serde_json::to_vec(message).expect("messages have only strings as keys");
    FlightData::new().with_app_metadata(text).with_data_body(body)
}

pub(crate) fn decode<T: DeserializeOwned>(data: &FlightData) -> Result<T> {
    serde_json::from_slice(&data.app_metadata)
        .map_err(|cause| Error::invalid(format!("a control message is garbled: {cause}")))
}

/// One connection.
pub(crate) struct Wire {
    pub incoming: Streaming<FlightData>,
    pub outgoing: mpsc::Sender<FlightData>,
}

#[derive(Debug)]
pub(crate) enum Ending {
    Broken,
    Silent,
    Garbled(Error),
}

#[derive(Default)]
pub(crate) struct Link {
    pub calls: Calls,
    unconfirmed: Mutex<Unconfirmed>,
    has_more: Notify,
    received: AtomicU64,
    /// The start of the next message's body.
    pieces: Mutex<Vec<u8>>,
}

#[derive(Default)]
struct Unconfirmed {
    /// Invariant: `messages[i]` is message number `first + i`.
    first: u64,
    messages: VecDeque<FlightData>,
}

impl Link {
    pub fn send(&self, message: &impl Serialize, mut body: Bytes) {
        let mut all = Vec::new();
        while body.len() > PIECE_BYTES {
            all.push(FlightData::new().with_data_body(body.split_to(PIECE_BYTES)));
        }
        all.push(encode(message, body));
        self.unconfirmed.lock().messages.extend(all);
        self.has_more.notify_one();
    }

    /// Sends at once the message that `make` makes of a call's number. The answer need not be awaited.
    pub fn call<M: Serialize, F: FnOnce(u64) -> M>(
        &self,
        make: F,
        body: Bytes,
    ) -> BoxFuture<'static, Result<usize>> {
        let (call, answer) = self.calls.begin();
        self.send(&make(call), body);
        Box::pin(answer)
    }

    fn whole_body(&self, last_piece: Bytes) -> Bytes {
        let mut body = std::mem::take(&mut *self.pieces.lock());
        if body.is_empty() {
            return last_piece;
        }
        body.extend_from_slice(&last_piece);
        body.into()
    }

    pub fn received(&self) -> u64 {
        self.received.load(Relaxed)
    }

    /// Talks over `wire` to a peer that has had `sent` messages, until it breaks or nothing has come
    /// for `patience`. It may be dropped at any time.
    ///
    /// Silence is counted in this side's own heartbeats, so a pause of this process blames nobody.
    pub async fn converse<In: DeserializeOwned, Beat: Serialize>(
        &self,
        wire: Wire,
        mut sent: u64,
        patience: Duration,
        mut heartbeat: impl FnMut() -> Beat,
        mut handle: impl FnMut(In, Bytes),
    ) -> Ending {
        let Wire { mut incoming, outgoing } = wire;
        let silent_beats = AtomicU32::new(0);
        let read = async {
            while let Ok(Some(data)) = incoming.message().await {
                silent_beats.store(0, Relaxed);
                // A heartbeat's header is the count of what its sender has had.
                let count = <[u8; 8]>::try_from(&data.data_header[..]).ok();
                match count {
                    Some(count) => self.confirm(u64::from_le_bytes(count)),
                    None => drop(self.received.fetch_add(1, Relaxed)),
                }
                if data.app_metadata.is_empty() {
                    self.pieces.lock().extend_from_slice(&data.data_body);
                    continue;
                }
                match decode(&data) {
                    Ok(heartbeat) if count.is_some() => handle(heartbeat, NO_BODY),
                    Ok(message) => handle(message, self.whole_body(data.data_body)),
                    Err(error) => return Ending::Garbled(error),
                }
            }
            Ending::Broken
        };
        let write = async {
            loop {
                let Some(message) = self.message(sent) else {
                    self.has_more.notified().await;
                    continue;
                };
                if outgoing.send(message).await.is_err() {
                    return Ending::Broken;
                }
                sent += 1;
            }
        };
        let beat = async {
            let mut ticks = interval(HEARTBEAT);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            while HEARTBEAT * silent_beats.fetch_add(1, Relaxed) <= patience {
                ticks.tick().await;
                if let Ok(room) = outgoing.try_reserve() {
                    let mut data = encode(&heartbeat(), Bytes::new());
                    data.data_header = self.received().to_le_bytes().to_vec().into();
                    room.send(data);
                }
            }
            Ending::Silent
        };
        tokio::select! {
            biased;
            ending = read => ending,
            ending = write => ending,
            ending = beat => ending,
        }
    }

    fn message(&self, number: u64) -> Option<FlightData> {
        let unconfirmed = self.unconfirmed.lock();
        unconfirmed.messages.get(number.checked_sub(unconfirmed.first)? as usize).cloned()
    }

    fn confirm(&self, count: u64) {
        let mut unconfirmed = self.unconfirmed.lock();
        while unconfirmed.first < count && unconfirmed.messages.pop_front().is_some() {
            unconfirmed.first += 1;
        }
    }
}
