//! The task that moves a buffer's pages to disk, so that neither writers nor readers block on it.
//!
//! It asks `state::stalls` which pages to write, writes them outside the lock, and reports back.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::Shared;
use super::state::SpillJob;
use crate::disk::Appender;
use crate::{Error, ErrorKind, Result, SpillStore};

#[derive(Clone, Copy, Debug)]
pub(super) enum Policy {
    Stalled(Duration),
    Everything,
}

pub(super) fn start(shared: &Arc<Shared>, store: &SpillStore, policy: Policy) -> Result<()> {
    let runtime = tokio::runtime::Handle::try_current()
        .map_err(|_| Error::invalid("a buffer that uses the disk needs a tokio runtime"))?;
    let weak = Arc::downgrade(shared);
    let appender = Appender::new(store);
    runtime.spawn(async move {
        if let Err(error) = run(&weak, appender, policy).await
            && let Some(shared) = weak.upgrade()
        {
            shared.fail(error);
        }
    });
    Ok(())
}

async fn run(weak: &Weak<Shared>, mut appender: Appender, policy: Policy) -> Result<()> {
    let (shortest, longest) = (Duration::from_millis(5), Duration::from_millis(250));
    let tick = match policy {
        Policy::Stalled(timeout) => (timeout / 8).clamp(shortest, longest),
        Policy::Everything => longest,
    };
    while let Some(shared) = weak.upgrade() {
        if let Policy::Stalled(timeout) = policy {
            shared.with(|state, effects| state.mark_stalled(timeout, effects.now));
        }
        let Some(jobs) = shared.with(|state, _| state.spill_jobs()) else { break };
        if jobs.is_empty() {
            let wanted = Arc::clone(&shared.spill_wanted);
            drop(shared);
            let _ = tokio::time::timeout(tick, wanted.notified()).await;
            continue;
        }
        let writing = tokio::task::spawn_blocking(move || {
            write(&shared, &mut appender, &jobs, policy)?;
            Ok::<_, Error>(appender)
        });
        appender = writing.await.map_err(|e| Error::failed(format!("spilling stopped: {e}")))??;
    }
    Ok(())
}

fn write(
    shared: &Shared,
    appender: &mut Appender,
    jobs: &[SpillJob],
    policy: Policy,
) -> Result<()> {
    let refused = |lane: usize, cause: std::io::Error| {
        let why = match policy {
            Policy::Stalled(_) => "is not being read",
            Policy::Everything => "is retained",
        };
        let message = format!("partition {lane} {why}, and cannot go to disk: {cause}");
        Error::new(ErrorKind::Exhausted, message)
    };
    let mut extents = Vec::with_capacity(jobs.len());
    for job in jobs {
        let extent = match job.page.extent.get() {
            Some(extent) => extent,
            None => {
                let extent = appender.append(&job.page.batch).map_err(|e| refused(job.lane, e))?;
                job.page.extent.get_or_init(|| extent)
            }
        };
        extents.push(extent.clone());
    }
    appender.flush().map_err(|cause| refused(jobs[0].lane, cause))?;
    shared.with(|state, effects| {
        jobs.iter().zip(extents).for_each(|(job, extent)| state.spilled(job, extent, effects));
    });
    Ok(())
}
