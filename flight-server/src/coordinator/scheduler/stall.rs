//! Notices a client that has stopped reading: rows wait for it, and its count stands still.

use std::time::{Duration, Instant};

use super::machine::QueryEvent;
use crate::Error;

/// After this long its query no longer keeps others out.
const STALLED_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct StallWatch {
    /// The client's count of rows, and since when it has had that.
    unchanged: Option<(u64, Instant)>,
    is_stalled: bool,
}

impl StallWatch {
    /// `read` is the client's count, if more rows wait. Returns what the scheduler must hear, or the query's error.
    pub fn look(
        &mut self,
        read: Option<u64>,
        timeout: Option<Duration>,
    ) -> Result<Option<QueryEvent>, Error> {
        if self.unchanged.map(|(count, _)| count) != read {
            self.unchanged = read.map(|count| (count, Instant::now()));
        }
        let stalled_for = self.unchanged.map_or(Duration::ZERO, |(_, since)| since.elapsed());
        if let Some(timeout) = timeout.filter(|timeout| stalled_for >= *timeout) {
            return Err(Error::failed(format!(
                "the client read nothing for {timeout:?} (client_timeout)"
            )));
        }
        let was_stalled = std::mem::replace(&mut self.is_stalled, stalled_for >= STALLED_AFTER);
        Ok((was_stalled != self.is_stalled).then_some(QueryEvent::Stalled(self.is_stalled)))
    }
}
