//! The readers' side of the protocol: opening, fetching, acknowledging and leaving.
//!
//! Each step runs under the buffer's lock and never waits. Where it has nothing yet, it says so, and
//! `reader` does the waiting.

use std::task::Waker;

use super::{Effects, Phase, Routing, State};
use crate::buffer::lane::{Lane, Mode, Status, Stored, register};
use crate::disk::Extent;
use crate::{Error, ErrorKind, Result};

/// Small pages on disk are read together, up to this much at a time.
const RUN_BYTES: usize = 1 << 20;

/// One reader's place in a lane.
#[derive(Debug)]
pub(in crate::buffer) struct ReadPosition {
    pub lane: usize,
    pub mode: Mode,
    /// The next page, for readers whose pages stay in the lane.
    next_page: u64,
    /// The rows before the first that the reader wants, counted from the start of `next_page`.
    pub rows_to_skip: u64,
    epoch: u64,
    took_a_page: bool,
    saw_the_end: bool,
    bytes_since_prompt: usize,
    /// The value of `writes` when this reader last swept up half-built pages.
    pub swept: u64,
}

impl ReadPosition {
    /// Passes the pages that hold only rows to skip, by their counts alone.
    fn skip_pages(&mut self, lane: &mut Lane) {
        while let Some(rows) = lane.get(self.next_page).map(|entry| entry.rows)
            && (1..=self.rows_to_skip).contains(&rows)
        {
            if self.next_page == lane.sent {
                lane.sent += 1;
                lane.counts.rows_out += rows;
            }
            self.rows_to_skip -= rows;
            self.next_page += 1;
        }
    }
}

#[derive(Debug)]
pub(in crate::buffer) enum Fetch {
    /// With `prompt`, the writers would gain from an acknowledgement as soon as this is consumed.
    Page {
        number: u64,
        stored: Stored,
        prompt: bool,
    },
    /// With `half_built`, the count of writes at which a sweep might find rows for this reader.
    NotYet {
        half_built: Option<u64>,
    },
    End {
        pages: u64,
        rows: u64,
    },
}

impl State {
    fn check_lane(&self, lane: usize) -> Result<()> {
        let last = self.lanes.len() - 1;
        if lane > last {
            let message = format!("partition {lane} is out of range: the last one is {last}");
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        Ok(())
    }

    pub fn open(
        &mut self,
        index: usize,
        mode: Mode,
        effects: &mut Effects,
    ) -> Result<ReadPosition> {
        self.check_lane(index)?;
        self.check()?;
        let shared = self.routing == Routing::RoundRobin && matches!(mode, Mode::Plain { .. });
        let lane = &mut self.lanes[index];
        let (start, resuming) = match mode {
            Mode::Acknowledging { start, .. } => (start, lane.epoch > 0),
            Mode::Owned | Mode::Plain { .. } => (0, false),
        };
        let rows_to_skip = if let Mode::Plain { from_row } = mode { from_row } else { 0 };
        if rows_to_skip > 0 && !self.retain {
            let message = "only a retained partition can be read from a row; create the exchange \
                           with retain = true";
            return Err(Error::invalid(message));
        }
        let used = |how: &str| {
            Err(Error::conflict(format!(
                "partition {index} {how}; create the exchange with retain = true to read a \
                 partition more than once"
            )))
        };
        if lane.status == Status::Left {
            return used("was left half-read, and its remaining rows were dropped");
        }
        let exclusive = !self.retain && (!shared || lane.epoch > 0);
        if exclusive {
            if lane.counts.readers > 0 && !resuming && lane.status == Status::Open {
                return used("already has a reader");
            }
            if start < lane.first || (!resuming && (lane.sent > 0 || lane.status != Status::Open)) {
                return used("has already been read");
            }
        }
        if start > lane.sent {
            let sent = lane.sent;
            let message = format!("partition {index}: page {start} asked for, but {sent} sent");
            return Err(Error::invalid(message));
        }
        if let Mode::Acknowledging { window_bytes, .. } = mode {
            if self.retain {
                let message = "a retained partition is read with a bare ticket, or with ?from=ROW";
                return Err(Error::invalid(message));
            }
            lane.epoch += 1;
            lane.window_bytes = window_bytes;
            effects.wakers.append(&mut lane.wakers);
        }
        lane.counts.readers += 1;
        self.readers += 1;
        lane.active_at = effects.now;
        Ok(ReadPosition {
            lane: index,
            mode,
            next_page: start,
            rows_to_skip,
            epoch: lane.epoch,
            took_a_page: false,
            saw_the_end: false,
            bytes_since_prompt: 0,
            swept: 0,
        })
    }

    pub fn fetch(
        &mut self,
        position: &mut ReadPosition,
        waker: &Waker,
        effects: &mut Effects,
    ) -> Result<Fetch> {
        self.check()?;
        let acknowledging = matches!(position.mode, Mode::Acknowledging { .. });
        let stays = acknowledging || self.retain;
        let fair_share = self.budget.limit_bytes / self.lanes.len();
        let lane = &mut self.lanes[position.lane];
        if lane.status == Status::Left || lane.epoch != position.epoch {
            let message =
                format!("partition {} was closed, or taken by another reader", position.lane);
            return Err(Error::conflict(message));
        }
        position.skip_pages(lane);
        let number = if stays { position.next_page.max(lane.first) } else { lane.first };
        let fresh = number == lane.sent;
        let complete = matches!(self.phase, Phase::Sealed) && self.unclaimed.is_empty();
        if number == lane.end() && complete {
            if position.rows_to_skip > 0 {
                let rows = lane.counts.rows_in;
                let from = rows.saturating_add(position.rows_to_skip);
                return Err(Error::no_such_row(position.lane, rows, from));
            }
            lane.status = Status::Consumed;
            lane.starved_since = None;
            position.saw_the_end = true;
            return Ok(Fetch::End { pages: number, rows: lane.counts.rows_in });
        }
        if acknowledging && fresh && lane.unacknowledged_bytes >= lane.window_bytes.max(1) {
            register(&mut lane.wakers, waker);
            return Ok(Fetch::NotYet { half_built: None });
        }
        if number == lane.end()
            && let Some(entry) = self.unclaimed.pop_front()
        {
            lane.push(entry);
            if self.unclaimed.is_empty() && matches!(self.phase, Phase::Sealed) {
                self.lanes.iter_mut().for_each(|lane| effects.wakers.append(&mut lane.wakers));
            }
        }
        let lane = &mut self.lanes[position.lane];
        let Some(entry) = lane.get(number) else {
            return Ok(self.starve(position, waker, effects));
        };
        let stored = entry.stored.clone();
        let rows = entry.rows;
        let bytes = entry.bytes;
        if fresh {
            lane.sent += 1;
            lane.counts.rows_out += rows;
            lane.unacknowledged_bytes += if acknowledging { bytes } else { 0 };
        }
        lane.active_at = effects.now;
        position.next_page = number + 1;
        position.took_a_page = true;
        position.bytes_since_prompt += bytes;
        let prompt = position.bytes_since_prompt >= lane.window_bytes.min(fair_share) / 4
            || (position.next_page == lane.end() && !self.suspended_writers.is_empty());
        if prompt {
            position.bytes_since_prompt = 0;
        }
        if !stays && let Some(stored) = lane.pop() {
            self.free(stored, effects);
        }
        Ok(Fetch::Page { number, stored, prompt })
    }

    /// `first`, which was just fetched, and the small pages that follow it on disk. The more readers
    /// there are the fewer each gets, since what they have read is outside the budget.
    pub fn fetch_run(
        &mut self,
        first: Extent,
        position: &mut ReadPosition,
        waker: &Waker,
        effects: &mut Effects,
    ) -> Result<Vec<Extent>> {
        let share = RUN_BYTES.min(self.budget.limit_bytes / 2 / self.readers);
        let mut room = share.saturating_sub(first.bytes);
        let mut run = vec![first];
        while let Some(entry) = self.lanes[position.lane].get(position.next_page)
            && matches!(&entry.stored, Stored::Disk(extent) if extent.bytes <= room)
            && let Fetch::Page { stored: Stored::Disk(extent), .. } =
                self.fetch(position, waker, effects)?
        {
            room -= extent.bytes;
            run.push(extent);
        }
        Ok(run)
    }

    fn starve(&mut self, position: &ReadPosition, waker: &Waker, effects: &Effects) -> Fetch {
        let lane = &mut self.lanes[position.lane];
        register(&mut lane.wakers, waker);
        lane.starved_since.get_or_insert(effects.now);
        lane.spilling = self.retain;
        if self.budget.has_half_built() && position.swept != self.writes {
            return Fetch::NotYet { half_built: Some(self.writes) };
        }
        if !std::mem::replace(&mut lane.listening, true) {
            self.listening_lanes.push(position.lane);
        }
        Fetch::NotYet { half_built: None }
    }

    pub fn acknowledge(
        &mut self,
        index: usize,
        page: u64,
        window_bytes: usize,
        effects: &mut Effects,
    ) -> Result<()> {
        self.check_lane(index)?;
        self.check()?;
        let lane = &mut self.lanes[index];
        if lane.epoch == 0 {
            return Err(Error::conflict(format!(
                "partition {index} has no reader that acknowledges"
            )));
        }
        if page > lane.sent {
            let sent = lane.sent;
            let message = format!("partition {index}: {page} pages acknowledged, but {sent} sent");
            return Err(Error::invalid(message));
        }
        lane.window_bytes = window_bytes;
        lane.active_at = effects.now;
        effects.wakers.append(&mut lane.wakers);
        while self.lanes[index].first < page {
            let lane = &mut self.lanes[index];
            lane.unacknowledged_bytes -= lane.get(lane.first).map_or(0, |entry| entry.bytes);
            let Some(stored) = lane.pop() else { break };
            self.free(stored, effects);
        }
        Ok(())
    }

    pub fn close(&mut self, index: usize, effects: &mut Effects) -> Result<()> {
        self.check_lane(index)?;
        if self.retain {
            return Ok(());
        }
        self.empty_lane(index, effects);
        if self.lanes[index].status == Status::Open && self.check().is_ok() {
            self.lanes[index].status = Status::Left;
            self.wanted_lanes -= 1;
            if self.wanted_lanes == 0 {
                self.stop_writers(effects);
            }
        }
        Ok(())
    }

    /// A reader is gone. Returns whether that closed its lane or failed the buffer.
    pub fn leave(&mut self, position: &ReadPosition, effects: &mut Effects) -> bool {
        let lane = &mut self.lanes[position.lane];
        lane.counts.readers -= 1;
        self.readers -= 1;
        lane.active_at = effects.now;
        if lane.counts.readers == 0 {
            lane.starved_since = None;
            lane.wakers.clear();
        }
        match position.mode {
            _ if position.saw_the_end || self.retain => false,
            // A broken connection looks the same. The client resumes, or closes the lane itself.
            Mode::Acknowledging { .. } => false,
            Mode::Plain { .. } if !position.took_a_page => false,
            Mode::Plain { .. } if self.routing == Routing::RoundRobin => {
                let message = "a reader of this shared exchange left before the end, and the rows \
                               that had been sent to it may be lost";
                self.fail(Error::failed(message), effects);
                true
            }
            Mode::Plain { .. } | Mode::Owned => self.close(position.lane, effects).is_ok(),
        }
    }

    pub fn count_network_bytes(&mut self, lane: usize, bytes: usize) {
        self.lanes[lane].counts.network_bytes += bytes as u64;
    }
}
