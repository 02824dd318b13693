//! The disk's side of the protocol: which lanes are stalled, and which of their pages to write.
//!
//! It only decides, under the buffer's lock. `spill` does the writing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Effects, Phase, State};
use crate::buffer::lane::{Page, Status, Stored};
use crate::disk::Extent;

/// Writers resume after this much has been written, without waiting for the whole buffer.
const ROUND_BYTES: usize = 4 << 20;

#[derive(Debug)]
pub(in crate::buffer) struct SpillJob {
    pub lane: usize,
    pub number: u64,
    pub page: Arc<Page>,
}

impl State {
    /// The stall rule. Both clocks must have run out: readers that connect a moment apart, long
    /// after the buffer filled, have not stalled each other. Returns whether any lane stalled.
    pub fn mark_stalled(&mut self, timeout: Duration, now: Instant) -> bool {
        let long_ago = |since: Instant| now.saturating_duration_since(since) >= timeout;
        let is_starved = self.is_starved_elsewhere || self.is_starved(timeout, now);
        if self.suspended_writers.is_empty() || !is_starved {
            return false;
        }
        let mut stalled = false;
        for lane in &mut self.lanes {
            if lane.status == Status::Open
                && lane.starved_since.is_none()
                && long_ago(lane.active_at)
            {
                lane.spilling = true;
                stalled = true;
            }
        }
        stalled
    }

    pub fn is_starved(&self, timeout: Duration, now: Instant) -> bool {
        let mut waits = self.lanes.iter().filter_map(|lane| lane.starved_since);
        waits.any(|since| now.saturating_duration_since(since) >= timeout)
    }

    pub fn set_starved_elsewhere(&mut self, is_starved: bool, effects: &mut Effects) {
        self.is_starved_elsewhere = is_starved;
        effects.spill_wanted = is_starved;
    }

    /// The next pages to write, or `None` once there will never be any.
    pub fn spill_jobs(&mut self) -> Option<Vec<SpillJob>> {
        let finished = !matches!(self.phase, Phase::Filling);
        if !self.is_wanted() || (finished && !self.retain) {
            return None;
        }
        let mut jobs = Vec::new();
        let mut bytes = 0;
        // One page of each lane per pass: a broadcast page is freed only when all have let it go.
        while bytes < ROUND_BYTES {
            let before = jobs.len();
            for (index, lane) in self.lanes.iter_mut().enumerate().filter(|(_, l)| l.spilling) {
                let number = lane.spilled.max(lane.first);
                if let Some(Stored::Memory(page)) = lane.get(number).map(|entry| &entry.stored) {
                    bytes += page.bytes;
                    jobs.push(SpillJob { lane: index, number, page: Arc::clone(page) });
                    lane.spilled = number + 1;
                }
            }
            if jobs.len() == before {
                break;
            }
        }
        (!finished || !jobs.is_empty()).then_some(jobs)
    }

    pub fn spilled(&mut self, job: &SpillJob, extent: Extent, effects: &mut Effects) {
        if let Some(stored) = self.lanes[job.lane].move_to_disk(job.number, extent) {
            self.free(stored, effects);
        }
    }
}
